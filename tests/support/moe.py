"""Routers and MoE blocks as models write them, for the tests of their fusions and kernels."""

import os

import pytest
import torch
import torch.nn.functional as F

from fp4pass import QuantLinear
from fp4pass.generation.cuda_graphs import Recorder
from fp4pass.lowering.targets import ARCHS, arch_of
from tests.support import emulator
from tests.support.helpers import random_experts, random_weight
from tests.support.tracing import Module
from tests.support.under_test import to_device

E, H, WIDTH = 8, 64, 32
ON_REFERENCE = {"allowed_backends": ["reference"]}
each_place = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.bfloat16, id="emulated", marks=emulator.needs_gcc),
        pytest.param("cuda", torch.bfloat16, id="bf16", marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, id="fp16", marks=pytest.mark.gpu),
    ],
)


def launch(launcher, device, *args):
    """In the emulator, or on a GPU, where a replay from a CUDA graph must give the same bits."""
    if device == "cpu":
        with emulator.emulating():
            return launcher(*args, ARCHS["sm90"])
    args, gpu = to_device(args, device), torch.device(device, 0)
    first = launcher(*args, arch_of(gpu))
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):  # a capture cannot allocate then
        return to_device(first, "cpu")
    expected = first if isinstance(first, tuple) else (first,)
    copies = [torch.empty_like(tensor) for tensor in expected]

    def run():
        results = launcher(*args, arch_of(gpu))
        for copy, result in zip(copies, results if len(copies) > 1 else [results], strict=True):
            copy.copy_(result)

    replay = Recorder(gpu).record(run, None)
    for copy in copies:
        copy.fill_(-7)
    replay()
    torch.testing.assert_close(copies, list(expected), rtol=0, atol=0, equal_nan=True)
    return to_device(first, "cpu")


def block(function, shared="nvfp4", width=WIDTH, activation="silu", dtype=torch.float32):
    """Experts, a shared expert's gate, up and down, and a router's correction bias."""
    module = Module(function, bias=torch.rand(E) / 2)
    module.experts = random_experts("nvfp4", E, H, WIDTH, activation)
    for name, shape in {"gate": (width, H), "up": (width, H), "down": (H, width)}.items():
        setattr(module, name, QuantLinear(random_weight(shared, *shape)))
    return module.to(dtype)


def shared_expert(m, x):
    return m.down(F.silu(m.gate(x)) * m.up(x))


def fused(found):
    entries = [entry for report in found.reports for entry in report.to_dict()["fused"]]
    return [name for entry in entries for name in entry["fusions"]]
