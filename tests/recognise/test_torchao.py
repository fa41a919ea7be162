"""The real torchao. `quantize_` refuses most of these below Blackwell, so they are made directly."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.support.helpers import relative_error
from tests.support.tracing import Module, both_tracers, check, lower

pytest.importorskip("torchao", reason="needs the test-sources extra")

from torchao.float8.inference import Float8MMConfig
from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
from torchao.prototype.mx_formats.config import ScaleCalculationMode as Mode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, QuantizeTensorToNVFP4Kwargs
from torchao.quantization import (
    Float8Tensor,
    Float8WeightOnlyConfig,
    Int8WeightOnlyConfig,
    PerBlock,
    PerRow,
    PerTensor,
    quantize_,
)
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

E4M3, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
N, K = 144, 96  # neither fills its last tile of scales
X = torch.randn(8, K, generator=torch.Generator().manual_seed(1))
EXACT = {"activations": "checkpoint"}


def quantized(config, dtype=torch.bfloat16):
    model = torch.nn.Sequential(torch.nn.Linear(K, N, dtype=dtype))
    quantize_(model, config)
    return model


def holding(weight):
    model = torch.nn.Linear(*weight.shape[::-1], bias=False)
    model.weight = torch.nn.Parameter(weight, requires_grad=False)
    return model


@both_tracers
def test_nvfp4_golden_graph(tracer):
    found = check(quantized(NVFP4WeightOnlyConfig()), X.bfloat16(), tracer=tracer)
    assert_expected_inline(
        found.text,
        """\
%0 = reshape(0_weight.scale, 2, 2, 32, 4, 4)
%1 = lowered_linear(x, 0_weight.qdata, %0, 0_weight.per_tensor_scale, None, 0_bias, nvfp4, cpu, 1:reference/16bit)
return %1""",
    )


def test_a_bias_by_keyword_is_left_to_torchao():
    """Some of its releases drop such a bias."""
    weight = Float8Tensor.from_hp(torch.randn(N, K).bfloat16(), granularity=PerRow())
    model = Module(lambda m, x: F.linear(x, m.w, bias=m.b), w=weight, b=torch.randn(N).bfloat16())
    assert "by keyword" in check(model, X.bfloat16()).reasons


@both_tracers
def test_float8_golden_graph(tracer):
    found = check(quantized(Float8WeightOnlyConfig()), X.bfloat16(), tracer=tracer)
    assert_expected_inline(
        found.text,
        """\
%0 = reshape(0_weight.scale, 144)
%1 = lowered_linear(x, 0_weight.qdata, %0, None, None, 0_bias, fp8_channel, cpu, 1:reference/16bit)
return %1""",
    )


@both_tracers
def test_mx_golden_graph(tracer):
    asked = QuantizeTensorToMXKwargs(FP4, scaling_mode=Mode.RCEIL)
    weight = MXTensor.to_mx(torch.randn(N, K), FP4, act_quant_kwargs=asked, is_swizzled_scales=True)
    found = check(holding(weight), X, tracer=tracer, **EXACT)
    assert_expected_inline(
        found.text,
        """\
%0 = view(weight.scale, uint8)
%1 = reshape(%0, 2, 1, 32, 4, 4)
%2 = lowered_linear(x, weight.qdata, %1, None, None, None, mxfp4, cpu, 1:reference/as_mxfp4_ceil)
return %2""",
    )


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [(FP4, Mode.FLOOR), (FP4, Mode.EVEN), (E4M3, Mode.RCEIL), (E4M3, Mode.FLOOR)],
)
def test_mx_scaling_modes(dtype, mode):
    asked = QuantizeTensorToMXKwargs(dtype, scaling_mode=mode)
    model = holding(MXTensor.to_mx(torch.randn(N, K), dtype, act_quant_kwargs=asked))
    found = check(model, X, tracer="export", **EXACT)
    assert found.layers == [("linear", "mxfp4" if dtype == FP4 else "mxfp8")]


@both_tracers
@pytest.mark.parametrize("input_scale", ["dynamic", torch.tensor(0.002), None])
def test_nvfp4_with_quantized_activations(input_scale, tracer):
    dynamic = isinstance(input_scale, str)
    weight = NVFP4Tensor.to_nvfp4(
        torch.randn(N, K),
        per_tensor_scale=torch.tensor(0.003),
        act_per_tensor_scale=None if dynamic else input_scale,
        is_swizzled_scales=True,
        act_quant_kwargs=QuantizeTensorToNVFP4Kwargs(use_dynamic_per_tensor_scale=dynamic),
    )
    scale = X.abs().max() / (6 * 448) if dynamic else input_scale
    expected = NVFP4Tensor.to_nvfp4(X, per_tensor_scale=scale).dequantize() @ weight.dequantize().T
    found = check(holding(weight), X, expected=expected, tracer=tracer, **EXACT)
    assert found.layers == [("linear", "nvfp4")]


@both_tracers
@pytest.mark.parametrize(
    ("format", "weights", "inputs"),
    [
        ("fp8_tensor", PerTensor(), PerTensor()),
        ("fp8_channel", PerRow(), PerRow()),
        ("fp8_block", PerBlock([128, 128]), None),
    ],
)
def test_float8_granularities(format, weights, inputs, tracer):
    x = torch.randn(8, 256)
    weight = Float8Tensor.from_hp(
        torch.randn(128, 256),
        granularity=weights,
        mm_config=Float8MMConfig(),
        act_quant_kwargs=inputs and QuantizeTensorToFloat8Kwargs(granularity=inputs),
    )
    rounded = x if inputs is None else Float8Tensor.from_hp(x, granularity=inputs).dequantize()
    expected = rounded @ weight.dequantize().T
    found = check(holding(weight), x, expected=expected, tracer=tracer, **EXACT)
    assert found.layers == [("linear", format)]


@both_tracers
def test_an_explicit_dequantize_is_read_as_plain_code(tracer):
    model = quantized(NVFP4WeightOnlyConfig())[0]
    model = Module(lambda m, x: x @ m.weight.dequantize().t(), weight=model.weight.data)
    found = check(model, X.bfloat16(), tracer=tracer)
    assert found.layers == [("linear", "nvfp4")], found.reasons


def test_a_transposed_weight_and_the_gradient_to_the_input():
    weight = NVFP4Tensor.to_nvfp4(torch.randn(N, K))
    x = X.clone().requires_grad_()
    found = lower(Module(lambda m, x: torch.mm(x, m.weight.t()), weight=weight), x)
    assert found.layers == [("linear", "nvfp4")]
    (gradient,) = torch.autograd.grad(found.run(x).sum(), x)
    assert relative_error(gradient, weight.dequantize().sum(0).expand_as(x)) < 1e-5


def test_float8_experts_in_grouped_mm():
    weight = Float8Tensor.from_hp(torch.randn(3, 32, K).bfloat16())
    model = Module(lambda m, x, ends: F.grouped_mm(x, m.weight.mT, offs=ends), weight=weight)
    found = check(model, X.bfloat16(), torch.tensor([3, 3, 8], dtype=torch.int32))
    assert found.layers == [("experts", "fp8_channel")], found.reasons


def test_one_graph_serves_two_instances():
    first, second = (quantized(NVFP4WeightOnlyConfig()) for _ in range(2))
    x = X.bfloat16()
    found = lower(lambda model, x: model(x), first, x)
    assert relative_error(found.run(second, x), second(x)) < 2**-7
    assert len(found.graphs) == 1


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (Int8WeightOnlyConfig(), "is not one of NVFP4Tensor"),
        (Float8WeightOnlyConfig(torch.float8_e5m2), "holds float8_e5m2"),
    ],
)
def test_other_types_are_left_alone(config, reason):
    found = check(quantized(config), X.bfloat16())
    assert found.layers == []
    assert reason in found.reasons
