"""The kernels of the delta rule and its convolution, compiled for each architecture without a GPU."""

import re
import subprocess

import pytest
import torch
import triton

from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.problem import Sizes
from fp4pass.lowering.targets import ARCHS, GPUS, Target
from fp4pass.lowering.toolchain import installed_toolchain
from fp4pass.ops import delta_layer
from tests.kernels.test_delta_layer import random_operands
from tests.support.offline import compiling_for, descriptors_from_unset_registers
from tests.support.sequences import Way

BF16, FP16 = torch.bfloat16, torch.float16
KERNELS = BACKENDS["triton"].kernels


def run_layer(arch, batch, length, dtype=BF16, width=128):
    x, rows = torch.empty(batch, length, 5 * width, dtype=dtype), torch.arange(batch)
    window = torch.empty(batch + 1, 5 * width, 4, dtype=dtype)
    x = KERNELS["causal_conv"].run(x, window[0], None, window, rows, rows, "silu", arch)
    heads = x.unflatten(2, (5, width)).split((1, 1, 3), 2)
    gate, state = torch.empty(batch, length, 3), torch.empty(batch + 1, 3, width, width)
    KERNELS["delta_rule"].run(*heads, gate, gate, state, rows, rows, True, arch)


CASES = [(arch.name, BF16, 128) for arch in GPUS if arch.has("bf16")] + [("sm86", FP16, 128)]


@pytest.mark.parametrize(("name", "dtype", "width"), CASES)
def test_they_fit_and_use_the_tensor_cores(name, dtype, width):
    arch = ARCHS[name]
    if installed_toolchain().ptxas < arch.min_cuda:
        pytest.skip(f"this Triton cannot assemble for {name}")
    with compiling_for(arch) as kernels:
        for length in (100, 1):
            run_layer(arch, 1, length, dtype, width)
    assert all(kernel.metadata.shared <= arch.shared_memory for kernel in kernels)
    instruction = r"wgmma\.mma_async" if arch.has("wgmma") else r"mma\.sync|tcgen05\.mma"
    with_products = [kernel.name for kernel in kernels if re.search(instruction, kernel.asm["ptx"])]
    assert with_products == ["_prepare", "_scan"]


@pytest.mark.parametrize(("dtype", "widths"), [(FP16, (32, 32, 13)), (BF16, (64, 64, 13))])
def test_narrow_unaligned_heads_are_assembled_rightly(dtype, widths):
    heads = torch.empty(1, 100, 1, sum(widths), dtype=dtype).split(widths, -1)
    gate, state = torch.empty(1, 100, 1), torch.empty(1, 1, *widths[1:])
    with compiling_for(ARCHS["sm90"]) as kernels:
        KERNELS["delta_rule"].run(*heads, gate, gate, state, None, None, True, ARCHS["sm90"])
    assert not any(map(descriptors_from_unset_registers, kernels))


def test_no_length_or_batch_compiles_anew():
    arch = ARCHS["sm90"]
    with compiling_for(arch) as kernels:
        for batch in (1, 2, 16):
            for length in (1, 2, 17, 64, 256):
                run_layer(arch, batch, length)
    assert len({kernel.hash for kernel in kernels}) == 5  # three for a prompt, and two for decode


def run_fused(arch, batch, length, dtype=BF16):
    way = Way("triton", "cpu", dtype)
    operands = random_operands(way, batch, length, heads=(16, 48), widths=(128, 128), states=1)
    KERNELS["delta_layer"].run(*operands, torch.arange(batch), torch.arange(batch), arch)


@pytest.mark.parametrize(("name", "dtype"), [case[:2] for case in CASES])
def test_the_fused_layer_builds(name, dtype):
    arch = ARCHS[name]
    if installed_toolchain().ptxas < arch.min_cuda:
        pytest.skip(f"this Triton cannot assemble for {name}")
    with compiling_for(arch) as kernels:
        run_fused(arch, 1, 1, dtype)
    early, waits, late = kernels[0].asm["ptx"].rpartition("griddepcontrol.wait")
    assert bool(waits) == ("prefetch.global.L2" in early) == arch.has("pdl")
    assert not re.search(r"\b(ld|st|atom)\.global", early)  # the guess at a row is volatile
    assert late.count("ld.global.v4.b32") == late.count("st.global.v4.b32") == 32


@pytest.mark.parametrize("name", ["sm80", "sm90"])
def test_the_fused_layer_has_two_builds_and_neither_spills(name, tmp_path):
    with compiling_for(ARCHS[name]) as kernels:
        for batch, length in ((1, 1), (16, 1), (1, 2), (3, 8)):
            run_fused(ARCHS[name], batch, length)
    builds = {kernel.hash: kernel for kernel in kernels}
    assert len(builds) == 2
    for kernel in builds.values():
        (cubin := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        assert " STACK:0 " in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (Sizes.of("delta_rule", BF16, key_width=129), "keys of up to 128 values, not 129"),
        (Sizes.of("causal_conv", BF16, taps=9), "convolutions over up to 8 tokens, not 9"),
        (delta_layer.problem(BF16, 4, 128, 192), "value heads of up to 128 values, not 192"),
    ],
)
def test_larger_sizes_are_refused(problem, expected):
    assert BACKENDS["triton"].offers(problem, Target.of(ARCHS["sm90"])) == f"takes {expected}"
