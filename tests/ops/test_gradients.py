"""What the backward pass computes in pieces, and how little it holds."""

import weakref

import pytest
import torch

import fp4pass
from fp4pass.lowering.formats import FORMATS
from fp4pass.ops import linear
from tests.support.helpers import DEVICES, random_routing, random_weight, relative_error


def peak_bytes(action):
    """The most that torch's allocator holds on the CPU during `action`, beyond what it held."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        action()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", FORMATS)
def test_a_linear_in_chunks_of_rows(format, device, monkeypatch):
    monkeypatch.setattr(linear, "_GRADIENT_CHUNK", 128 * 160)
    weight = random_weight(format, 304, 160, device=device)
    x = torch.randn(2, 3, 160).to(device, torch.bfloat16).requires_grad_()
    grad = torch.randn(2, 3, 304).to(x)
    fp4pass.QuantLinear(weight)(x).backward(grad)
    assert relative_error(x.grad, grad.float() @ weight.dequantize()) < 5e-3


def test_a_result_can_be_changed_in_place():
    weight, x = random_weight("nvfp4", 64, 32), torch.randn(2, 3, 32, requires_grad=True)
    outputs = fp4pass.QuantLinear(weight)(x), x @ weight.dequantize().T
    assert relative_error(*(torch.autograd.grad(y.relu_().sum(), x)[0] for y in outputs)) < 1e-6


def test_a_linear_does_not_keep_its_input():
    layer = fp4pass.QuantLinear(random_weight("nvfp4", 64, 32))
    x = 2 * torch.randn(4, 32, requires_grad=True)
    storage, out = weakref.ref(x.untyped_storage()), layer(x)
    del x
    assert storage() is None and out.requires_grad


def test_a_linear_is_never_decoded_whole(monkeypatch):
    monkeypatch.setattr(linear, "_GRADIENT_CHUNK", 1 << 16)
    layer = fp4pass.QuantLinear(random_weight("nvfp4", 1024, 1024))
    out = layer(torch.randn(4, 1024, requires_grad=True))
    assert 4 << 16 <= peak_bytes(out.sum().backward) < 2 * 1024 * 1024


def test_experts_are_decoded_one_at_a_time():
    count, size = 16, 256
    block = fp4pass.QuantExperts(*(random_weight("mxfp4", count, size, size) for _ in range(3)))
    out = block(torch.randn(32, size, requires_grad=True), *random_routing(32, count, 4, "cpu"))
    one_expert = 3 * size * size * 4
    assert one_expert <= peak_bytes(out.sum().backward) < 2 * one_expert
