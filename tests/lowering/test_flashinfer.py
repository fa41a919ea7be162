"""The calls to FlashInfer, whose kernels need a Blackwell GPU.

They are bound to the installed library's real signatures, and their operands are then evaluated as
its documentation and source say. That checks what we pass, and nothing about the kernels.
"""

import contextlib
import dataclasses
import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fp4pass import trial
from fp4pass.kernels import codec, reference
from fp4pass.kernels.operands import MXFP4, MXFP8, NVFP4, Projection
from fp4pass.kernels.tiling import tile_scales, untile_scales
from fp4pass.kernels.triton import inputs
from fp4pass.lowering import layouts, providers, warm_up
from fp4pass.lowering.backends import cutlass
from fp4pass.lowering.targets import ARCHS, Target
from fp4pass.preferences import Preferences
from tests.lowering.test_choice import problem
from tests.support.helpers import (
    experts_block,
    projection,
    random_experts,
    random_routing,
    random_weight,
    relative_error,
)

flashinfer = pytest.importorskip("flashinfer")


def decode(format, data, scale):
    """A matrix from its codes, and its tiled scales in FlashInfer's shape."""
    data = data.view(format.data_dtype)
    n, k = len(data), data.shape[1] * format.per_byte
    tiled = scale.view(format.scale_dtype).reshape(-(-n // 128), -1, 32, 4, 4)
    return codec.dequantize(
        Projection(format, data, untile_scales(tiled, *format.scale_shape(n, k)))
    )


def bound_to(real, evaluate):
    def call(*args, **kwargs):
        arguments = inspect.signature(real).bind(*args, **kwargs)
        arguments.apply_defaults()
        return evaluate(SimpleNamespace(**arguments.arguments))

    return call


def mm_fp4(c):
    flashinfer.gemm.gemm_base._check_mm_fp4_problem_size(
        c.a, c.b, c.a_descale, c.b_descale, c.alpha, c.out_dtype
    )
    assert c.backend == "cutlass" and c.b.T.is_contiguous() and c.b_descale.T.is_contiguous()
    return (decode(NVFP4, c.a, c.a_descale) @ decode(NVFP4, c.b.T, c.b_descale.T).T * c.alpha).to(
        c.out_dtype
    )


def mxfp8_quantize(c):
    assert c.is_sf_swizzled_layout
    quantized = codec.quantize(c.input.float(), MXFP8)
    return quantized.data, tile_scales(quantized.scale).flatten()


def cutlass_fused_moe(c):
    assert (c.token_selected_experts.dtype, c.token_final_scales.dtype) == (
        torch.int32,
        torch.float32,
    )
    assert c.fc1_expert_weights.dtype == torch.int64 and c.use_fused_finalize is False
    if c.use_mxfp8_act_scaling:
        format, x = MXFP4, decode(MXFP8, c.input, c.input_sf)
        (blocks1, alpha1, blocks2, alpha2), multiplier1, multiplier2 = c.quant_scales, None, None
    else:
        format, x = NVFP4, c.input.float()
        multiplier1, blocks1, alpha1, multiplier2, blocks2, alpha2 = c.quant_scales
    assert blocks1.dtype == torch.int32 and blocks1.shape[:2] == c.fc1_expert_weights.shape[:2]

    def project(x, e, multiplier, data, blocks, alpha, bias):
        if multiplier is not None:
            x = codec.round_input(x * multiplier[e], "nvfp4", torch.tensor(1.0))
        assert bias is None or bias.dtype == c.output_dtype
        return x @ decode(format, data[e], blocks[e]).T * alpha[e] + (
            0 if bias is None else bias[e]
        )

    for ids in c.token_selected_experts.tolist():  # its sort for large batches drops a repeat
        assert all(e == -1 or ids.count(e) == 1 for e in ids)
    out = torch.zeros(c.output.shape)
    for token, slot in (c.token_selected_experts >= 0).nonzero().tolist():
        e = c.token_selected_experts[token, slot]
        h = project(
            x[token, None],
            e,
            multiplier1,
            c.fc1_expert_weights,
            blocks1,
            alpha1,
            c.fc1_expert_biases,
        )
        up, gate = h.chunk(2, 1)
        if c.swiglu_alpha is not None:
            gate, limit = gate.clamp(max=c.swiglu_limit[e]), c.swiglu_limit[e]
            h = (
                gate
                * torch.sigmoid(c.swiglu_alpha[e] * gate)
                * (up.clamp(-limit, limit) + c.swiglu_beta[e])
            )
        elif c.activation_type.is_gated:
            gates = {
                "Swiglu": F.silu,
                "Geglu": F.gelu,
                "GegluTanh": lambda g: F.gelu(g, approximate="tanh"),
            }
            h = gates[c.activation_type.name](gate) * up
        else:
            assert c.activation_type.name == "Relu2"
            h = h.relu().square()
        h = codec.round_input(h, "mxfp8", None) if c.use_mxfp8_act_scaling else h
        y = project(h, e, multiplier2, c.fc2_expert_weights, blocks2, alpha2, c.fc2_expert_biases)
        out[token] += c.token_final_scales[token, slot] * y[0]
    c.output.copy_(out)


@pytest.fixture(autouse=True)
def library(monkeypatch):
    monkeypatch.setenv("FP4PASS_TUNE", "0")
    moe = bound_to(flashinfer.fused_moe.cutlass_fused_moe, cutlass_fused_moe)
    stand_in = SimpleNamespace(
        mm_fp4=bound_to(flashinfer.mm_fp4, mm_fp4),
        mxfp8_quantize=bound_to(flashinfer.mxfp8_quantize, mxfp8_quantize),
        fused_moe=SimpleNamespace(cutlass_fused_moe=moe),
        tllm_enums=flashinfer.tllm_enums,
        jit=flashinfer.jit,
    )
    monkeypatch.setattr(providers, "library", lambda backend: stand_in)
    return stand_in


@pytest.fixture
def linear(monkeypatch):
    def quantize(x, scheme, static, order):  # test_backends.py shows the kernel equal to this
        quantized = codec.quantize(x.float(), NVFP4, static)
        return quantized.data, tile_scales(quantized.scale), static

    monkeypatch.setattr(inputs, "quantize", quantize)

    def error(n=160, tokens=7):
        weight = projection(random_weight("nvfp4", n, 96, input_scale=0.004))
        x = torch.randn(tokens, 96).half()
        actual = cutlass.linear(x, *layouts.convert([weight], "tiled"), "nvfp4", ARCHS["sm120"])
        return relative_error(actual, reference.linear(x.float(), weight, "nvfp4"))

    return error


def test_linear(linear):
    assert linear() < 0.0005


def test_linear_makes_the_device_of_its_input_current(linear, library, monkeypatch):
    """mm_fp4 sets no device, so a layer on a second GPU would launch on the first."""
    guards, real = [], library.mm_fp4

    @contextlib.contextmanager
    def device_of(tensor):
        guards.append(tensor.device)
        yield
        guards.pop()

    def guarded(a, **rest):
        assert guards[-1:] == [a.device]
        return real(a, **rest)

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    library.mm_fp4 = guarded
    assert linear() < 0.0005


@pytest.mark.parametrize(
    ("format", "scheme", "activation", "bias"),
    [
        ("nvfp4", "nvfp4", "silu", False),
        ("nvfp4", "nvfp4", "gelu", False),
        ("nvfp4", "nvfp4", "gelu_tanh", True),
        ("nvfp4", "nvfp4", "relu2", False),
        ("mxfp4", "mxfp8", "swiglu_oss", True),
    ],
)
def test_experts(format, scheme, activation, bias):
    """Both widths need padding, and gate and up have different global scales."""
    scales = torch.linspace(0.004, 0.02, 4)
    block = experts_block(random_experts(format, 4, 160, 96, activation, bias, input_scale=scales))
    hidden, routing = 4 * torch.randn(6, 160), random_routing(6, 5, 2)
    packed = block.of(layouts.convert(block.projections, "cutlass"))
    actual = cutlass.experts(hidden, *routing, packed, scheme, ARCHS["sm120"])
    assert relative_error(actual, reference.experts(hidden, *routing, block, scheme)) < 1e-5


def test_an_expert_that_a_token_names_twice_counts_twice():
    block = experts_block(random_experts("nvfp4", 4, 128, 128, input_scale=0.01))
    ids = torch.tensor([[2, 2, 2], [1, 3, 1], [0, 3, 3], [4, 4, 0], [-1, 1, -1], [0, 1, 2]])
    hidden, weights = torch.randn(6, 128), torch.rand(6, 3)
    weights[3, 1] = torch.nan  # of no expert
    packed = block.of(layouts.convert(block.projections, "cutlass"))
    actual = cutlass.experts(hidden, ids, weights, packed, "nvfp4", ARCHS["sm120"])
    assert relative_error(actual, reference.experts(hidden, ids, weights, block, "nvfp4")) < 1e-5


def test_each_shape_and_number_of_experts_per_token_is_tuned_once(linear, monkeypatch):
    tuned = []
    monkeypatch.delenv("FP4PASS_TUNE")
    monkeypatch.setattr(warm_up, "_ready", set())
    monkeypatch.setattr(warm_up, "_tune", lambda kernel, shape, device: tuned.append(shape))
    for n, tokens in ((160, 7), (160, 40), (192, 7)):
        linear(n, tokens)
    block = experts_block(random_experts("nvfp4", 4, 128, 128, input_scale=0.01))
    block = block.of(layouts.convert(block.projections, "cutlass"))
    for tokens, top_k in ((2, 1), (3, 1), (2, 2)):
        operands = torch.randn(tokens, 128), *random_routing(tokens, 4, top_k), block
        cutlass.experts(*operands, "nvfp4", ARCHS["sm120"])
    assert [shape[0] for shape in tuned] == ["linear", "linear", "experts", "experts"]


@pytest.mark.parametrize(
    ("op", "format", "scheme", "activation"),
    [
        ("linear", "nvfp4", "nvfp4", ""),
        ("experts", "nvfp4", "nvfp4", "silu"),
        ("experts", "nvfp4", "nvfp4", "relu2"),
        ("experts", "mxfp4", "mxfp8", "swiglu_oss"),
    ],
)
def test_the_trial_call_is_one_that_it_takes(op, format, scheme, activation, linear, monkeypatch):
    monkeypatch.setattr(providers, "load_fault", lambda backend: None)
    monkeypatch.setattr(Target, "gpu", lambda target: torch.device("cpu"))
    monkeypatch.setattr(trial, "_results", {})
    kind = {"activation": activation, "gated": activation not in ("", "relu2")}
    asked = dataclasses.replace(problem(op, format, scheme), **kind)
    choice = Preferences("fp8" if format == "mxfp4" else "auto", ("cutlass",)).choose(
        asked, Target(ARCHS["sm120"], is_here=True)
    )
    assert choice.steps[0].backend == "cutlass" and list(trial._results.values()) == [None]


def test_flashinfer_reads_our_tiled_scales_back():
    from flashinfer.gemm.gemm_bf16_fp4 import _unswizzle_sf_128x4

    scale = torch.randint(256, (200, 6), dtype=torch.uint8)
    assert torch.equal(_unswizzle_sf_128x4(tile_scales(scale).flatten(), 200, 6), scale)
