"""The reference is the oracle of exact comparisons, so only its input's values may matter."""

import copy

import pytest
import torch

import fp4pass
from fp4pass.kernels import codec, reference
from fp4pass.kernels.operands import Fp8Input, Fused, Norm
from fp4pass.lowering.formats import FORMATS, INPUT_SCHEMES
from fp4pass.ops import fp8_linear, fused_linear
from tests.support.helpers import projection, random_weight

pytestmark = pytest.mark.quick
K = 256


def quantized(x):
    return Fp8Input(x.to(torch.float8_e4m3fn), torch.tensor(0.3), "fp8_tensor", x.dtype)


OPS = {
    "linear": reference.linear,
    "rounded": lambda x, weight: reference.linear(x, weight, "fp8_tensor"),
    "fp8_linear": lambda x, weight: fp8_linear.definition(quantized(x), weight),
    "normed": lambda x, weight: fused_linear.definition(
        x, Fused([weight], Norm(torch.ones(K), 1e-6))
    )[0],
}


@pytest.mark.parametrize("op", OPS)
def test_strides_change_no_bit(op):
    weight = projection(random_weight("fp8_tensor", 128, K))
    by_columns = torch.randn(K, 8).T  # float32, where no rounding hides the order of a sum
    assert torch.equal(OPS[op](by_columns, weight), OPS[op](by_columns.contiguous(), weight))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("global_scale", [None, 0.3, torch.linspace(1, 2, 300)], ids=["", "1", "N"])
def test_a_weight_expanded_in_chunks_is_the_same_weight(format, global_scale, monkeypatch):
    monkeypatch.setattr(reference, "_CPU_CHUNK", 70 * K)
    weight, bias = random_weight(format, 300, K, global_scale=global_scale), torch.randn(300)
    actual = reference.linear(torch.eye(K), projection(weight, bias))
    assert torch.equal(actual, weight.dequantize().T + bias)


def test_the_table_of_e4m3_values_is_torchs_cast():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(16, 16).T
    assert torch.equal(codec.decode_e4m3(codes).view(torch.int32), codes.float().view(torch.int32))


def many_ties(scale):
    """In bf16 a value is often an exact fraction of its block's largest."""
    return (scale * torch.randn(256, K)).bfloat16()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", INPUT_SCHEMES)
def test_the_device_changes_no_bit_of_a_rounded_input(scheme):
    for scale in range(1, 9):
        x = many_ties(scale).float()
        on_the_gpu = codec.round_input(x.cuda(), scheme, None)
        assert torch.equal(on_the_gpu.cpu(), codec.round_input(x, scheme, None))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_the_device_changes_no_bit_of_a_rounded_weight(format):
    model = torch.nn.Sequential(*(torch.nn.Linear(K, 256, bias=False) for _ in range(8)))
    for scale, layer in enumerate(model, 1):
        layer.weight.data = many_ties(scale)
    on_the_gpu = fp4pass.quantize(copy.deepcopy(model).cuda(), format).cpu()
    for ours, theirs in zip(on_the_gpu, fp4pass.quantize(model, format), strict=True):
        assert torch.equal(*(codec.dequantize(layer.projection()) for layer in (ours, theirs)))
