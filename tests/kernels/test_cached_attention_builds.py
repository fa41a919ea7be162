"""The kernels of attention over a KV cache, compiled without a GPU."""

import re
import subprocess

import pytest
import torch
import triton

from fp4pass.kernels.triton import cached_attention as kernels
from fp4pass.lowering.targets import ARCHS
from tests.kernels.test_attention_layer import LAYERS, converted, random_steps
from tests.kernels.test_cached_attention import operands
from tests.support.offline import compiling_for

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def on_an_h100(monkeypatch):
    monkeypatch.setattr(kernels.decode, "multiprocessors", lambda device: 132)


@pytest.mark.parametrize(
    ("name", "width", "window"),
    [("sm80", 128, 0), ("sm90", 128, 0), ("sm90", 256, 0), ("sm90", 64, 128), ("sm120", 256, 512)],
)
def test_they_fit_and_use_the_tensor_cores(name, width, window):
    arch, cache = ARCHS[name], torch.empty(2, 1, 2, 512, width, dtype=BF16)
    rest = *torch.zeros(3, 1, dtype=torch.int64), torch.empty(8), 0.1, 30.0 * bool(window), window
    with compiling_for(arch) as built:
        for tokens in (1, 512):
            new = torch.empty(1, tokens, 12, width, dtype=BF16).split([8, 2, 2], 2)
            kernels.attend(*new, *cache, *rest, arch)
    assert [kernel.name for kernel in built] == ["_decode", "_prefill", "_append"]
    assert all(kernel.metadata.shared <= arch.shared_memory for kernel in built)
    decode, prefill, _ = (kernel.asm["ptx"] for kernel in built)
    assert "mma.sync" in decode and "mma" in prefill and "cp.async" in prefill


def build_layer(arch, layer, batch=1, **changes):
    kind, steps = LAYERS[layer]
    given = operands(1, [300] * batch, [1] * batch, **kind | changes)
    given, steps = converted((given, random_steps(given, **steps)), BF16, "cpu")
    with compiling_for(arch) as built:
        kernels.attend(*given, arch, steps)
    (kernel,) = built
    return kernel


@pytest.mark.parametrize("layer", ["norms", "gate", "ring"])
def test_on_hopper_a_layer_spills_nothing_and_waits_before_it_touches_memory(layer, tmp_path):
    (path := tmp_path / "kernel.cubin").write_bytes(build_layer(ARCHS["sm90"], layer).asm["cubin"])
    code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    assert not re.search(r"\b(STL|LDL)\b", code)
    before, wait, _ = code.partition("ACQBULK")  # which is griddepcontrol.wait
    assert wait and not re.search(r"\b(LDG|STG|ATOMG)\b", before)


@pytest.mark.parametrize(("name", "layer"), [("sm80", "gate"), ("sm86", "odd")])
def test_a_layer_fits_ampere(name, layer):
    kernel = build_layer(ARCHS[name], layer)
    assert kernel.metadata.shared <= ARCHS[name].shared_memory
    assert "griddepcontrol" not in kernel.asm["ptx"]


def test_no_batch_or_window_compiles_anew():
    built = [build_layer(ARCHS["sm90"], "ring", batch) for batch in (1, 2, 16)]
    built.append(build_layer(ARCHS["sm90"], "ring", window=0))
    assert len({kernel.hash for kernel in built}) == 1
