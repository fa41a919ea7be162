"""Data and measures that the tests share."""

import os
from pathlib import Path

import pytest
import torch

import fp4pass
from fp4pass.kernels.operands import Experts, Projection
from fp4pass.lowering.formats import FORMATS

ROOT = Path(__file__).resolve().parents[1]
# Checkpoints written by the real producers, and configs of public models. They are not ours to ship.
SHARED = Path(os.environ.get("FP4PASS_TEST_DATA", ROOT.parent / "shared"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"no test data in {SHARED}")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def relative_error(actual, expected):
    """NaN for a NaN anywhere, which fails every `<`."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return float((actual - expected).norm() / expected.norm())


def random_weight(format, *shape, device="cpu", **kwargs):
    """[(E,) N, K] with every code, and a different scale for each block and expert.

    The real weights have a standard deviation near K^-0.5, so outputs are about as large as inputs.
    """
    spec, (*experts, n, k) = FORMATS[format], shape
    data = torch.randint(256, (*experts, n, k // spec.per_byte), dtype=torch.uint8, device=device)
    if spec.bits == 8:
        data = torch.where(data & 0x7F == 0x7F, 0, data).view(torch.float8_e4m3fn)  # not NaN
    step = k**-0.5 / (3 if spec.bits == 4 else 100)
    spread = torch.exp2(3 * torch.rand((*experts, *spec.scale_shape(n, k)), device=device) - 2)
    if format == "nvfp4":
        scale = (64 * spread).to(torch.float8_e4m3fn)
        kwargs.setdefault("global_scale", step / 64 * (0.5 + torch.rand(experts, device=device)))
    elif spec.is_mx:
        scale = (127 + torch.log2(step * spread).round()).to(torch.uint8)
    else:
        scale = step * spread
    return fp4pass.QuantWeight(data, scale, format, **kwargs)


def random_experts(
    format, count, hidden, width, activation="silu", bias=False, device="cpu", **kwargs
):
    """`relu2` experts have no gate. `kwargs` go to each `QuantWeight`."""
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    if activation == "relu2":
        del shapes["gate"]
    weights = {
        name: random_weight(format, count, *shape, device=device, **kwargs)
        for name, shape in shapes.items()
    }
    biases = {
        f"{name}_bias": torch.randn(count, n, device=device)
        for name, (n, _) in shapes.items()
        if bias
    }
    gate, up, down = (weights.get(name) for name in ("gate", "up", "down"))
    return fp4pass.QuantExperts(gate, up, down, activation, **biases)


def random_routing(tokens, count, top_k, device="cpu"):
    """Distinct expert ids for each token, and float32 weights that sum to one."""
    scores, ids = torch.rand(tokens, count, device=device).topk(top_k)
    return ids, (4 * scores).softmax(-1)


def projection(weight, bias=None):
    """A `QuantWeight` as the kernels take it."""
    tensors = (weight.data, weight.scale, weight.global_scale, weight.input_scale, bias)
    return Projection(FORMATS[weight.format], *tensors)


def experts_block(module):
    """A `QuantExperts` as the kernels take it."""
    parts = (module.gate_proj, module.up_proj, module.down_proj)
    gate, up, down = (p and Projection(FORMATS[p.format], *p.operands()) for p in parts)
    return Experts(gate, up, down, module.activation)
