"""Code written for FP8 or FP4 tensor cores, most of which cannot run on a CPU as it is."""

import pytest
import torch
from expecttest import assert_expected_inline

import fp4pass
from fp4pass.kernels import codec
from fp4pass.kernels.operands import MXFP8, NVFP4
from fp4pass.kernels.tiling import tile_scales
from tests.support.helpers import random_weight, relative_error
from tests.support.tracing import Module, both_tracers, check, lower

E4M3, FP4, E8M0 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
N, K = 128, 512
X = torch.randn(2, 4, K, generator=torch.Generator().manual_seed(1))
EXACT = {"activations": "checkpoint"}


def static(m, x):
    return (x / m.input_scale).clamp(-448, 448).to(E4M3), m.input_scale


def per_tensor(m, x):
    scale = 448 / x.abs().max().float().clamp(min=1e-12)
    return (x.float() * scale).to(E4M3), scale.reciprocal()


def per_token(m, x, most=None):
    scale = x.abs().amax(1, keepdim=True).float().clamp(1e-12, most) / 448
    return (x / scale).clamp(-448, 448).to(E4M3), scale


def per_group(m, x):
    groups = x.float().view(x.shape[0], -1, 128)
    scale = groups.abs().amax(2, keepdim=True).clamp(1e-4) / 448
    return (groups / scale).to(E4M3).view_as(x), scale.squeeze(2).t().contiguous().t()


def fp8_forward(m, x):
    a, scale = m.quantize(m, x.reshape(-1, K))
    scale_b = (
        m.scale.t() if m.scale.dim() == 2 else m.scale.view(1, -1) if m.scale.dim() else m.scale
    )
    out = torch._scaled_mm(a, m.data.t(), scale, scale_b, bias=m.bias, out_dtype=x.dtype)
    return out.view(*x.shape[:-1], N)


def fp8_linear(format, quantize):
    w = random_weight(format, N, K)
    model = Module(
        fp8_forward, data=w.data, scale=w.scale, input_scale=torch.tensor(0.005), bias=None
    )
    model.quantize = quantize
    return model, w


def plan_of(found):
    (op,) = [n for n in found.graphs[0].graph.nodes if "lowered_linear" in str(n.target)]
    return op.args[-1]


def expected_of(rounded, w):
    return (rounded @ w.dequantize().T).view(2, 4, N)


@pytest.mark.quick
@both_tracers
def test_golden_graph(tracer):
    model, _ = fp8_linear("fp8_tensor", static)
    model.bias = torch.randn(N).bfloat16()
    found = check(model, X.bfloat16(), tracer=tracer, **EXACT)
    assert_expected_inline(
        found.text,
        """\
%0 = reshape(x, -1, 512)
%1 = lowered_linear(%0, data, scale, None, input_scale, bias, fp8_tensor, cpu, 1:reference/as_fp8_tensor)
%2 = view(%1, 2, 4, 128)
return %2""",
    )


@both_tracers
@pytest.mark.parametrize(
    ("format", "quantize", "scheme"),
    [
        ("fp8_tensor", per_tensor, "fp8_tensor"),
        ("fp8_channel", per_token, "fp8_token"),
        ("fp8_block", per_group, "fp8_group"),
    ],
)
def test_dynamic_quantizers_become_schemes(format, quantize, scheme, tracer):
    model, w = fp8_linear(format, quantize)
    expected = expected_of(codec.round_input(X.view(-1, K), scheme, None), w)
    found = check(model, X, expected=expected, tracer=tracer, **EXACT)
    assert found.layers == [("linear", format)]
    assert set(found.ops) <= {"reshape", "view", "lowered_linear"}


def test_a_quantizer_in_bfloat16_with_dynamic_tokens():
    model, _ = fp8_linear("fp8_channel", per_token)
    found = lower(model, X.bfloat16(), dynamic=True, **EXACT)
    assert "fp8_token" in plan_of(found)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_quantizer_that_rounds_its_scale_to_16_bits(dtype):
    def quantize(m, x):
        scale = x.abs().amax(1, keepdim=True) / 448
        return (x / scale).clamp(-448, 448).to(E4M3), scale.float()

    model, _ = fp8_linear("fp8_channel", quantize)
    assert "fp8_token" in plan_of(lower(model, X.to(dtype), **EXACT))


def bounded(m, x):
    return per_token(m, x, most=3e4)


def with_a_margin(m, x):
    a, scale = per_token(m, x)
    return (a.float() / 3).to(E4M3), scale * 3


def column_dropped(m, x):
    a, scale = per_token(m, x)
    a[:, 7] = 0
    return a, scale


def nearly_to_the_top(m, x):
    scale = x.abs().amax(1, keepdim=True) / 447
    return (x / scale).to(E4M3), scale


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_clamp_near_the_largest_value_that_the_scale_does_not_see_is_kept(dtype):
    def quantize(m, x):
        scale, most = x.abs().amax(1, keepdim=True).float() / 448, torch.finfo(dtype).max / 3
        return (x.clamp(-most, most) / scale).to(E4M3), scale

    model, _ = fp8_linear("fp8_channel", quantize)
    assert "fp8_token" not in plan_of(lower(model, X.to(dtype), **EXACT))


@pytest.mark.parametrize("quantize", [bounded, with_a_margin, column_dropped, nearly_to_the_top])
def test_any_other_quantizer_is_kept(quantize):
    model, w = fp8_linear("fp8_channel", quantize)
    a, scale = quantize(model, X.view(-1, K))
    found = check(model, X, expected=expected_of(a.float() * scale, w), **EXACT)
    assert found.layers == [("linear", "fp8_channel")]
    assert "decode_input" in found.ops


@both_tracers
def test_the_quantizer_of_an_expanded_input_is_kept(tracer):
    model, w = fp8_linear("fp8_tensor", lambda m, x: per_tensor(m, x[:1].expand_as(x)))
    a, scale = model.quantize(model, X.view(-1, K))
    found = check(model, X, expected=expected_of(a.float() * scale, w), tracer=tracer, **EXACT)
    assert found.layers == [("linear", "fp8_tensor")] and "decode_input" in found.ops


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_static_scale_that_is_rounded_only_after_it_divides_is_kept(dtype):
    def quantize(m, x):
        return static(m, x)[0], m.input_scale.to(dtype).float()

    model, w = fp8_linear("fp8_tensor", quantize)
    a, scale = quantize(model, X.view(-1, K))
    found = check(model, X, expected=expected_of(a.float() * scale, w), **EXACT)
    assert "decode_input" in found.ops


def nvfp4_forward(m, x):
    x = x.view(-1, K)
    factor = m.input_scale if m.static else x.abs().max() / (6 * 448)
    a = codec.quantize(x, NVFP4, factor)
    scales = (tile_scales(a.scale).flatten(), m.scale)
    out = torch._scaled_mm(a.data.view(FP4), m.data.view(FP4).t(), *scales, out_dtype=x.dtype)
    return (out * (factor * m.factor)).view(2, 4, N)


@both_tracers
@pytest.mark.parametrize("is_static", [True, False])
def test_nvfp4_written_for_blackwell(is_static, tracer):
    w, input_scale = random_weight("nvfp4", N, K), torch.tensor(0.002)
    buffers = {"data": w.data, "scale": tile_scales(w.scale).flatten(), "factor": w.global_scale}
    model = Module(nvfp4_forward, **buffers, input_scale=input_scale)
    model.static = is_static
    rounded = codec.round_input(X.view(-1, K), "nvfp4", input_scale if is_static else None)
    found = check(model, X, expected=expected_of(rounded, w), tracer=tracer, **EXACT)
    assert "nvfp4" in plan_of(found)


def test_mxfp8_through_the_functional_interface():
    F, w = torch.nn.functional, random_weight("mxfp8", N, K)
    how = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4

    def forward(m, x):
        a = codec.quantize(x.view(-1, K), MXFP8)
        scale = tile_scales(a.scale).flatten().view(E8M0)
        out = F.scaled_mm(a.data, m.data.t(), scale, how[0], m.scale, how[0], how[1], how[1])
        return out.view(2, 4, N)

    model = Module(forward, data=w.data, scale=tile_scales(w.scale).flatten().view(E8M0))
    expected = expected_of(codec.round_input(X.view(-1, K), "mxfp8", None), w).bfloat16()
    assert "mxfp8" in plan_of(check(model, X, expected=expected, tracer="export", **EXACT))


def test_code_for_hopper_gets_a_kernel_on_ampere():
    model, w = fp8_linear("fp8_channel", per_token)
    (layer,) = fp4pass.explain(model, X.bfloat16(), target="sm80").to_dict()["layers"]
    assert {(c["backend"], c["activations"]) for c in layer["choices"]} == {("direct", "16bit")}
    assert relative_error(lower(model, X).run(X), expected_of(X.view(-1, K), w)) < 1e-5


def test_a_weight_that_is_quantized_on_every_call_is_left_alone():
    def forward(m, x):
        a, scale = static(m, x.view(-1, K))
        return torch._scaled_mm(a, m.weight.to(E4M3).t(), scale, scale, out_dtype=x.dtype)

    found = check(Module(forward, weight=torch.randn(N, K), input_scale=torch.tensor(0.1)), X)
    assert found.layers == []
    assert "not a stored weight" in found.reasons
