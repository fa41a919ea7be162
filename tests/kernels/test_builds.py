"""Our kernels, built for every architecture that they claim, and disassembled. No GPU is needed."""

import re
import subprocess
from unittest import mock

import pytest
import torch
import triton

from fp4pass.kernels.launchers import experts, fused, hopper, stream, tiled, widen
from fp4pass.kernels.operands import Fused, Norm
from fp4pass.kernels.runtime import driver, nvrtc
from fp4pass.kernels.triton import attention, scaled, weight_only
from fp4pass.lowering import plan
from fp4pass.lowering.backends import triton as triton_backend
from fp4pass.lowering.choice import choose
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import ARCHS, GPUS, Target, arch_named
from fp4pass.lowering.toolchain import installed_toolchain
from fp4pass.ops.experts import ExpertsCall
from tests.support.helpers import (
    TEST_ALL,
    experts_block,
    projection,
    random_experts,
    random_routing,
    random_weight,
)
from tests.support.offline import compiling_for

pytestmark = pytest.mark.skipif(nvrtc.version() is None, reason="this torch brings no NVRTC")
BF16, FP16 = torch.bfloat16, torch.float16
CASES = [(format, dtype) for format in FORMATS for dtype in (BF16, FP16)]


def spread_over(archs):
    """Two cases on sm90, and one on each other architecture, in turn."""
    on_sm90 = CASES if TEST_ALL else [("nvfp4", BF16), ("fp8_block", FP16)]
    params = []
    for i, arch in enumerate(archs):
        marks = [pytest.mark.quick] if arch.name == "sm110" else []  # which needs a recent Triton
        for format, dtype in on_sm90 if arch.name == "sm90" else [CASES[5 * i % len(CASES)]]:
            dtype = dtype if arch.has("bf16") else FP16
            params.append(
                pytest.param(arch, format, dtype, id=f"{arch.name}-{format}-{dtype}", marks=marks)
            )
    return params


@pytest.fixture
def launched(monkeypatch):
    """The CUDA kernels that the code under test launches, on a card of 132 multiprocessors."""
    kernels = []
    monkeypatch.setattr(driver.Kernel, "launch", lambda self, *args: kernels.append(self))
    monkeypatch.setattr(hopper, "tensor_map", lambda *args: ())
    for module in (stream, experts, tiled, hopper):
        monkeypatch.setattr(module, "multiprocessors", lambda device: 132)
    return kernels


def disassemble(kernel, folder):
    """Its machine code, and all the shared memory that it needs."""
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(nvrtc.compile_source(f"{kernel.name}.cu", kernel.macros, kernel.binary))
    tools = triton.knobs.nvidia
    usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin], text=True)
    static = int(re.search(r"REG:\d+ STACK:\d+ SHARED:(\d+)", usage)[1])
    code = subprocess.check_output([tools.nvdisasm.path, "-c", cubin], text=True)
    return code, static + kernel.shared_memory


def run_both_ops(module, format, dtype, tokens, arch, n=512):
    module.linear(
        torch.empty(tokens, 1024, dtype=dtype), projection(random_weight(format, n, 1024)), arch
    )
    block = experts_block(random_experts(format, 2, 512, 256, bias=True))
    module.experts(
        torch.empty(tokens, 512, dtype=dtype), *random_routing(tokens, 2, 2), block, arch
    )


@pytest.mark.parametrize(
    ("arch", "format", "dtype"), spread_over([a for a in GPUS if a.has("bf16")])
)
def test_stream(arch, format, dtype, launched, tmp_path):
    run_both_ops(stream, format, dtype, 16, arch, n=5120)  # the tile with the most shared memory
    x, row = torch.empty(4, 4096, dtype=dtype), projection(random_weight(format, 1, 4096))
    weight = row._replace(data=row.data.expand(2112, -1))
    fused.fused(x, Fused([weight, weight], Norm(x[0], 1e-6), "silu", x[:, :2112]), arch)
    if arch.name in ("sm80", "sm120") or (arch.name, format) == ("sm90", "nvfp4") or TEST_ALL:
        block = experts_block(random_experts(format, 2, 512, 256))
        stream.experts(x[:1, :512], *random_routing(1, 2, 2), block, arch)
        assert [kernel.name for kernel in launched[5:]] == ["project", "combine"]
    names = [kernel.name for kernel in launched[:5]]
    assert names == ["project", "gather", "gather", "weigh", "fused"]
    assert launched.pop(3).build()
    in_bf16 = dtype == BF16 or FORMATS[format].is_mx
    for kernel in launched:
        if arch.name == "sm110" and installed_toolchain().ptxas < arch.min_cuda:
            # It assembles, but this Triton's disassembler predates the architecture.
            assert nvrtc.compile_source(f"{kernel.name}.cu", kernel.macros, kernel.binary)
            ptx = nvrtc.compile_source(f"{kernel.name}.cu", kernel.macros, "compute_110").decode()
            assert f"m16n8k16.row.col.f32.{'bf16' if in_bf16 else 'f16'}" in ptx
            shared = int(re.search(r"\.shared .*\[(\d+)\]", ptx)[1])
        else:
            code, shared = disassemble(kernel, tmp_path)
            assert f"HMMA.16816.F32{'.BF16' if in_bf16 else ''} " in code
            assert re.search(r"LDG\.E\.NA\S*\.128", code)
            assert ("LDGSTS" in code) == (FORMATS[format].bits == 4 and kernel is launched[0])
            assert ("ACQBULK" in code) == arch.has("pdl")
            if arch.has("pdl"):
                assert code.index("ACQBULK") < code.index("LDG"), "a load before the wait"
        assert 0 < shared <= arch.shared_memory


@pytest.mark.parametrize(
    ("arch", "format", "dtype"), spread_over([a for a in GPUS if a.has("bf16")])
)
def test_tiled(arch, format, dtype, launched, tmp_path):
    """The tile for the most tokens, which needs the most registers."""
    row = projection(random_weight(format, 1, 1024))
    weight = row._replace(data=row.data.expand(8192, -1))
    tiled.linear(torch.empty(1, 1024, dtype=dtype).expand(4096, -1), weight, arch)
    (kernel,) = launched
    reserved = arch.shared_memory // 2 if arch.has("pdl") else 0  # to keep a second block out
    assert kernel.shared_memory <= max(99 << 10, reserved)
    if arch.name == "sm110" and installed_toolchain().ptxas < arch.min_cuda:
        assert kernel.build()  # this Triton's disassembler predates the architecture
        return
    code, _ = disassemble(kernel, tmp_path)
    assert "HMMA.16816.F32" in code and "LDGSTS.E.BYPASS" in code
    assert ("ACQBULK" in code) == arch.has("pdl")
    assert not arch.has("pdl") or code.index("ACQBULK") < code.index("LDG")


def test_an_unknown_gpu_gets_ptx(launched):
    run_both_ops(stream, "nvfp4", BF16, 1, arch := arch_named("sm130"))
    tiled.linear(torch.empty(40, 64, dtype=BF16), projection(random_weight("nvfp4", 64, 64)), arch)
    assert all(b".target sm_80" in kernel.build() for kernel in launched)


@pytest.mark.parametrize(
    ("format", "dtype", "tokens"),
    [
        ("nvfp4", BF16, 32),
        ("nvfp4", BF16, 192),
        ("nvfp4", BF16, 4096),
        ("nvfp4", FP16, 192),
        ("mxfp4", BF16, 32),
        ("mxfp4", BF16, 4096),
    ],
)
def test_hopper_pipeline(format, dtype, tokens, launched, tmp_path):
    arch = ARCHS["sm90"]
    with mock.patch.object(triton.JITFunction, "run"):  # the sort, which test_triton compiles
        run_both_ops(hopper, format, dtype, tokens, arch, n=4096)
    assert len(launched) == 3
    for kernel in launched:
        code, shared = disassemble(kernel, tmp_path)
        assert f"HGMMA.64x{kernel.macros['TOKENS']}x16.F32" in code
        assert "UTMALDG" in code
        assert "DEPBAR.LE gsb0, 0x1" in code, "the assembler serialised the wgmmas"
        # The 1 KiB that the system reserves is in the static figure, and not in the limit.
        assert (shared - 1024) * kernel.macros["RESIDENT"] <= arch.shared_memory


def test_the_fused_pipeline(launched, tmp_path):
    x, weight = torch.empty(64, 1024, dtype=BF16), projection(random_weight("nvfp4", 512, 1024))
    fused.fused(x, Fused([weight] * 3, Norm(x[0], 1e-6)), ARCHS["sm90"])
    fused.fused(x, Fused([weight] * 2, None, "silu", x[:, :512]), ARCHS["sm90"])
    kinds = [(kernel.name, kernel.macros["ARRANGED"]) for kernel in launched]
    assert kinds == [("rms_norm", 1), ("pipeline", 1), ("pipeline", 0)]
    for kernel in launched[1:]:
        code, _ = disassemble(kernel, tmp_path)
        assert "DEPBAR.LE gsb0, 0x1" in code and " STL" not in code


def test_a_large_layer_has_its_input_arranged(launched):
    row = projection(random_weight("nvfp4", 1, 5120))
    weight = row._replace(data=row.data.expand(34816, -1))
    hopper.linear(torch.empty(64, 5120, dtype=BF16), weight, ARCHS["sm90"])
    assert [kernel.name for kernel in launched if kernel.build()] == ["arrange", "pipeline"]


@pytest.mark.parametrize(("arch", "format", "dtype"), spread_over(GPUS))
def test_triton(arch, format, dtype):
    if installed_toolchain().ptxas < arch.min_cuda:
        pytest.skip(f"this Triton cannot assemble for {arch.name}")
    with compiling_for(arch) as kernels:
        for tokens in (64, 4096) if format == "nvfp4" else (4096,):
            run_both_ops(weight_only, format, dtype, tokens, arch)
    assert all(kernel.metadata.shared <= arch.shared_memory for kernel in kernels)
    products = [kernel for kernel in kernels if kernel.name == "_matmul"]
    assert len(products) >= 3
    instruction = "mma.sync" if arch.has("bf16") else "fma.rn.f32"
    if arch.has("wgmma") or arch.has("tcgen05"):
        instruction = "wgmma.mma_async" if arch.has("wgmma") else "tcgen05.mma"
    assert all(instruction in kernel.asm["ptx"] for kernel in products)


@pytest.mark.parametrize("name", ["sm89", "sm90"])
@pytest.mark.parametrize(("format", "bits"), [("mxfp4", 128), ("nvfp4", 64)])
def test_widening_moves_whole_vectors(format, bits, name, launched, tmp_path):
    widen.widen(projection(random_weight(format, 2, 16, 2880)), ARCHS[name])
    code, _ = disassemble(*launched, tmp_path)
    assert "STG.E.128" in code and re.search(rf"LDG\S*\.{bits}", code) and "E4M3" in code


@pytest.mark.parametrize("arch", [a for a in GPUS if a.has("bf16")], ids=lambda arch: arch.name)
def test_attention(arch, monkeypatch):
    """With the most heads and the widest that it takes."""
    if installed_toolchain().ptxas < arch.min_cuda:
        pytest.skip(f"this Triton cannot assemble for {arch.name}")
    monkeypatch.setattr(attention, "multiprocessors", lambda device: 132)
    query, cache = (torch.empty(1, *shape, 256, dtype=BF16) for shape in ((32, 1), (1, 4096)))
    with compiling_for(arch) as kernels:
        attention.attend(query, cache, cache, torch.ones(4096, dtype=torch.bool), 1.0)
    assert "mma.sync" in kernels[0].asm["ptx"]
    assert all(kernel.metadata.shared <= arch.shared_memory for kernel in kernels)


QUANTIZED = [
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
    ("mxfp4", "mxfp8"),
    ("mxfp8", "mxfp8"),
    ("fp8_block", "fp8_group"),
    ("fp8_channel", "fp8_token"),
]


def quantized_cases():
    """All that the choice can pick with the installed Triton, but one FP8 case on most GPUs."""
    for i, arch in enumerate(GPUS):
        for format, scheme in (
            QUANTIZED if arch.name == "sm90" else [*QUANTIZED[:4], QUANTIZED[4 + i % 2]]
        ):
            problem = Problem("linear", FORMATS[format], 512, 1024, BF16, scheme)
            offers = triton_backend.offers(problem, Target.of(arch))
            if not isinstance(offers, str) and any(
                o.scheme == scheme and not o.emulated for o in offers
            ):
                marks = [pytest.mark.quick] if arch.name in ("sm110", "sm121") else []
                yield pytest.param(
                    arch, format, scheme, id=f"{arch.name}-{format}-{scheme}", marks=marks
                )


@pytest.mark.parametrize(("arch", "format", "scheme"), list(quantized_cases()))
def test_triton_with_quantized_activations(arch, format, scheme):
    """Triton quietly multiplies in bf16 where it lacks the instruction, so look for it."""
    weight = projection(random_weight(format, 512, 1024, input_scale=0.01))
    block = experts_block(random_experts(format, 2, 512, 512, input_scale=0.01))
    with compiling_for(arch) as kernels:
        scaled.linear(torch.empty(300, 1024, dtype=BF16), weight, scheme, arch)
        scaled.experts(
            torch.empty(40, 512, dtype=BF16), *random_routing(40, 2, 2), block, scheme, arch
        )
    assert all(kernel.metadata.shared <= arch.shared_memory for kernel in kernels)
    products = [kernel.asm["ptx"] for kernel in kernels if kernel.name == "_matmul"]
    fp8 = r"mma\S*\.(e4m3\.e4m3|kind::f8f6f4)"
    instruction = fp8 if format.startswith("fp8") else r"mma\S*\.block_scale"
    assert len(products) >= 3 and all(re.search(instruction, ptx) for ptx in products)


@pytest.mark.parametrize("name", ["sm89", "sm120", "sm121"])
def test_block_fp8_experts_fit_the_smaller_shared_memory(name):
    """SGLang PR 28038: its default tiles needed 147,456 bytes."""
    arch, block = ARCHS[name], experts_block(random_experts("fp8_block", 8, 1024, 1024))
    with compiling_for(arch) as kernels:
        for tokens in (1, 64, 4096):
            call = ExpertsCall(
                torch.empty(tokens, 1024, dtype=BF16), *random_routing(tokens, 8, 2), block
            )
            choice = choose(call.problem("fp8_group"), Target.of(arch), "auto", ("triton",))
            call.run(plan.encode(choice), arch)
    assert sum(kernel.name == "_matmul" for kernel in kernels) == 6
    assert max(kernel.metadata.shared for kernel in kernels) <= 101_376
