"""Data and measures that the tests share."""

import os
from pathlib import Path

import pytest

from fp4pass.kernels import reference
from fp4pass.kernels.operands import Experts, Projection
from fp4pass.lowering import layouts
from fp4pass.lowering.formats import FORMATS
from fp4pass.samples import random_experts, random_routing, random_weight  # noqa: F401

ROOT = Path(__file__).resolve().parents[2]
# Checkpoints written by the real producers, and configs of public models. They are not ours to ship.
SHARED = Path(os.environ.get("FP4PASS_TEST_DATA", ROOT.parent / "shared"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"no test data in {SHARED}")
TEST_ALL = "FP4PASS_TEST_ALL" in os.environ  # also the slow variants
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def relative_error(actual, expected):
    """NaN for a NaN anywhere, which fails every `<`."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return float((actual - expected).norm() / expected.norm())


def projection(weight, bias=None):
    """A `QuantWeight` as the kernels take it."""
    tensors = (weight.data, weight.scale, weight.global_scale, weight.input_scale, bias)
    return Projection(FORMATS[weight.format], *tensors)


def experts_block(module):
    """A `QuantExperts` as the kernels take it."""
    parts = (module.gate_proj, module.up_proj, module.down_proj)
    gate, up, down = (part and part.projection() for part in parts)
    return Experts(gate, up, down, module.activation)


def rounding_experts(hidden, ids, weights, block, scheme, arch):
    """Experts in plain torch that round each product to 16 bits, as the real kernels do."""
    block, out = block.of(layouts.readable(block.projections)), 0
    for index in range(block.num_experts):
        gate, up, down = (weight and weight.expert(index) for weight in block[:3])
        x = hidden
        if up:
            first = (w and reference.linear(x, w, scheme).float() for w in (gate, up))
            x = reference.activate(block.activation, *first).to(x.dtype)
        out += reference.linear(x, down, scheme) * (weights * (ids == index)).sum(1, keepdim=True)
    return out.to(hidden.dtype)
