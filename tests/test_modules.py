"""`QuantWeight`, the modules and the reference, in eager mode on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fp4pass
from fp4pass import QuantExperts, QuantLinear, QuantWeight
from fp4pass.kernels import codec
from fp4pass.lowering.formats import FORMATS
from tests.support.helpers import random_experts, random_routing, random_weight, relative_error

pytestmark = pytest.mark.quick
E4M3 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def element_by_element(w):
    """The formats as docs/formats.md words them."""
    out = torch.empty(w.shape, dtype=torch.float64)
    data, scale = w.data.float().tolist(), w.scale.float().tolist()
    for n in range(w.shape[0]):
        for k in range(w.shape[1]):
            fp4 = w.format.endswith("fp4")
            code = E2M1[int(data[n][k // 2]) >> 4 * (k % 2) & 15] if fp4 else data[n][k]
            if w.format == "nvfp4":
                out[n, k] = code * scale[n][k // 16] * float(w.global_scale)
            elif w.format.startswith("mx"):
                out[n, k] = code * 2.0 ** (scale[n][k // 32] - 127)
            elif w.format == "fp8_block":
                out[n, k] = code * scale[n // 128][k // 128]
            else:
                out[n, k] = code * (scale if w.format == "fp8_tensor" else scale[n])
    return out


@pytest.mark.parametrize("format", FORMATS)
def test_linear_is_the_formats_definition(format):
    weight, bias = random_weight(format, 130, 160), torch.randn(130)
    real, layer = element_by_element(weight), QuantLinear(weight, bias)
    for shape in [(160,), (3, 160), (2, 1, 3, 160)]:
        for dtype, bound in (
            (torch.float32, 1e-6),
            (torch.bfloat16, 0.004),
            (torch.float16, 0.0005),
        ):
            x = torch.randn(shape).to(dtype)
            assert layer(x).dtype == dtype
            assert relative_error(layer(x), F.linear(x.double(), real, bias.double())) < bound
    assert layer(torch.empty(2, 0, 160)).shape == (2, 0, 130)


def test_fp4_rounds_ties_to_even_and_saturates():
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100, -0.26, -5.1])
    assert codec.decode_e2m1(codec.encode_e2m1(x)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -6]


@pytest.mark.parametrize(
    ("scheme", "input_scale", "values", "expected"),
    [
        ("nvfp4", 0.5, [6.0, 2.4, -0.3], [6, 2, -0.5]),  # a block scale of 2
        ("nvfp4", 2.0**-10, [100.0, 1.0], [2.625, 0.875]),  # the block scale stops at 448
        ("mxfp4", None, [6.9, 0.6], [6, 0.5]),
        ("mxfp4", None, [7.1, 0.6], [8, 1]),
        ("mxfp8", None, [449.0, 17.0], [448, 16]),
        ("fp8_tensor", 2.0, [1000.0, 35.0], [896, 36]),
        ("fp8_token", None, [1344.0, 53.0], [1344, 54]),
        ("fp8_group", None, [1344.0, 53.0], [1344, 54]),
        ("fp8_group_ue8m0", None, [1344.0, 53.0], [1280, 52]),
    ],
)
def test_input_schemes(scheme, input_scale, values, expected):
    one = torch.ones(())
    weight = QuantWeight(
        torch.eye(128).to(E4M3), one, "fp8_tensor", None, input_scale, input_scheme=scheme
    )
    layer, x = QuantLinear(weight), F.pad(torch.tensor(values), (0, 128 - len(values)))
    assert torch.equal(layer(x), x), "weight-only by default on the CPU"
    assert fp4pass.prepack(layer, activations="checkpoint")(x)[: len(values)].tolist() == expected


def oss(gate, up):
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


BY_HAND = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "relu2": lambda gate, up: up.relu() ** 2,
    "swiglu_oss": oss,
}


def experts_by_hand(module, activation, hidden, ids, weights):
    def apply(holder, e, x):
        w = QuantWeight(holder.weight, holder.weight_scale, holder.format, holder.weight_scale_2)
        return w.dequantize()[e] @ x + holder.bias[e]

    rows = []
    for x, row_ids, row_weights in zip(hidden, ids.tolist(), weights, strict=True):
        total = torch.zeros_like(x)
        for e, weight in zip(row_ids, row_weights, strict=True):
            if 0 <= e < module.num_experts:
                gate = module.gate_proj and apply(module.gate_proj, e, x)
                h = BY_HAND[activation](gate, apply(module.up_proj, e, x))
                total = total + weight * apply(module.down_proj, e, h)
        rows.append(total)
    return torch.stack(rows)


@pytest.mark.parametrize("own", [False, True], ids=["fused", "its own function"])
@pytest.mark.parametrize("activation", BY_HAND)
def test_experts_and_their_gradients(activation, own):
    module = random_experts("nvfp4", 3, 64, 80, activation, bias=True)
    if own:
        module.activation = BY_HAND[activation]
    hidden, weights = (6 * torch.randn(4, 64)).requires_grad_(), torch.rand(4, 2).requires_grad_()
    ids = torch.tensor([[0, 2], [2, 3], [-1, 0], [2, 2]])
    actual, expected = (
        module(hidden, ids, weights),
        experts_by_hand(module, activation, hidden, ids, weights),
    )
    assert relative_error(actual, expected) < 1e-6
    grads = (torch.autograd.grad(y.square().sum(), (hidden, weights)) for y in (actual, expected))
    assert all(relative_error(a, b) < 1e-5 for a, b in zip(*grads, strict=True))
    assert module(hidden[:0], ids[:0], weights[:0]).shape == (0, 64)


def test_linear_gradients():
    weight, bias = random_weight("nvfp4", 48, 32), torch.nn.Parameter(torch.randn(48))
    x = torch.randn(2, 3, 32, requires_grad=True)
    outputs = QuantLinear(weight, bias)(x), F.linear(x, weight.dequantize(), bias)
    grads = (torch.autograd.grad(y.square().sum(), (x, bias)) for y in outputs)
    assert all(relative_error(a, b) < 1e-6 for a, b in zip(*grads, strict=True))


def test_the_ops_pass_opcheck():
    layer = QuantLinear(random_weight("nvfp4", 48, 32), torch.randn(48))
    args = (torch.randn(3, 32, requires_grad=True), *layer.operands(), "nvfp4", "16bit", "")
    # The schema test compares operands with arithmetic that FP8 lacks.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    assert set(
        torch.library.opcheck(torch.ops.fp4pass.linear, args, test_utils=checks).values()
    ) == {"SUCCESS"}


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
def test_casts_and_copies_leave_the_weights_exact(format, tmp_path):
    layer, x = QuantLinear(random_weight(format, 48, 32)), torch.randn(3, 32)
    expected = layer(x)
    torch.save(layer, tmp_path / "layer.pt")
    for changed in (
        layer.half(),
        layer.to(torch.bfloat16),
        copy.deepcopy(layer).float(),
        torch.load(tmp_path / "layer.pt", weights_only=False),
    ):
        assert torch.equal(changed(x), expected)
    with pytest.raises(fp4pass.Error, match="cannot become"):
        layer.type(torch.float16)


def test_autocast():
    layer, x = QuantLinear(random_weight("nvfp4", 48, 32)), torch.randn(3, 32)
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(x)
    assert torch.equal(actual, layer(x.bfloat16()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(weight=torch.randn(48, 16)), "must be torch.uint8"),
        (lambda state: state.update(weight_scale_2=torch.tensor(torch.nan)), "NaN"),
        (lambda state: state.pop("weight_scale"), "weight_scale is missing"),
        (
            lambda state: state.update(QuantLinear(random_weight("nvfp4", 16, 32)).state_dict()),
            "not the layer's",
        ),
    ],
)
def test_load_state_dict_refuses_what_it_would_misread(change, message):
    layer, x = QuantLinear(random_weight("nvfp4", 48, 32)), torch.randn(3, 32)
    state, expected = QuantLinear(random_weight("nvfp4", 48, 32)).state_dict(), layer(x)
    change(state)
    with pytest.raises(fp4pass.Error, match=message):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer(x), expected)


CODES, ONES = torch.zeros(8, 16, dtype=torch.uint8), torch.ones(8, 2).to(E4M3)
NAN = torch.full((8, 2), torch.nan).to(E4M3)
FP8 = torch.zeros(8, 32).to(E4M3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((CODES, ONES, "int4"), "unknown format 'int4'"),
        ((CODES.float(), ONES, "nvfp4"), "data must be torch.uint8"),
        ((CODES[0], ONES, "nvfp4"), "must be a matrix"),
        ((CODES, ONES.float(), "nvfp4"), "scales must be torch.float8_e4m3fn"),
        ((CODES, ONES.T, "nvfp4"), r"needs \[8, 2\]"),
        ((CODES, None, "nvfp4"), "scale must be a tensor"),
        ((torch.zeros(128, 116, dtype=torch.uint8), torch.ones(128, 14).to(E4M3), "nvfp4"), "K=232 .* 16"),
        ((CODES, NAN, "nvfp4"), "scale holds NaN"),
        ((CODES, (-ONES.float()).to(E4M3), "nvfp4"), "negative"),
        ((CODES, torch.full((8, 1), 255, dtype=torch.uint8), "mxfp4"), "scale holds NaN"),
        ((NAN, torch.ones(()), "fp8_tensor"), "data holds NaN"),
        ((FP8, torch.ones(8), "fp8_tensor"), r"needs \[\]"),
        ((CODES, ONES, "nvfp4", torch.ones(3)), r"global_scale has shape \[3\]"),
        ((CODES, ONES, "nvfp4", float("inf")), "global_scale holds NaN or infinity"),
    ],
)  # fmt: skip
def test_a_bad_weight_is_an_error(args, message):
    with pytest.raises(fp4pass.Error, match=message):
        QuantWeight(*args)


def test_bad_layers_and_calls_are_errors():
    wide, narrow = random_weight("nvfp4", 2, 64, 32), random_weight("nvfp4", 2, 32, 64)
    linear, experts = QuantLinear(random_weight("nvfp4", 8, 32)), QuantExperts(wide, wide, narrow)
    x, (ids, weights) = torch.randn(3, 32), random_routing(3, 2, 2)
    for action, message in [
        (lambda: QuantLinear(wide), "one matrix"),
        (lambda: QuantLinear(random_weight("nvfp4", 8, 32), torch.ones(9)), r"shape \[8\]"),
        (lambda: QuantExperts(wide, wide, wide), r"down \[2, 64, 32\]"),
        (lambda: QuantExperts(wide, wide, random_weight("mxfp4", 2, 32, 64)), "quantized alike"),
        (lambda: QuantExperts(wide, wide, narrow, "tanh"), "unknown activation"),
        (lambda: QuantExperts(None, wide, narrow, "swiglu_oss"), "need a gate"),
        (lambda: linear(torch.randn(3, 31)), "K=32"),
        (lambda: linear(x.double()), "not torch.float64"),
        (lambda: linear(x.to("meta")), "the input is on meta"),
        (lambda: experts(x, ids[:2], weights[:2]), r"\[3, 32\], \[2, 2\]"),
        (lambda: experts(x, weights, ids), "topk_ids must be int32 or int64"),
    ]:
        with pytest.raises(fp4pass.Error, match=message):
            action()


def test_experts_that_calibration_never_reached_stay_weight_only(caplog):
    """vLLM issue 45212: their input scale was inverted, and only some prompts gave NaN."""
    module = random_experts("nvfp4", 4, 128, 128, input_scale=torch.tensor([0.01, 0.01, 0, 1e-42]))
    assert "experts 2, 3" in caplog.text
    args = torch.randn(4, 128).half(), torch.arange(4)[:, None], torch.ones(4, 1)
    expected = module(*args)
    assert expected.isfinite().all()
    assert torch.equal(fp4pass.prepack(module, activations="checkpoint")(*args), expected)
    (layer,) = fp4pass.explain(module, *args, target="sm120", assume_installed=True).to_dict()[
        "layers"
    ]
    assert {choice["activations"] for choice in layer["choices"]} == {"16bit"}
    with pytest.raises(fp4pass.Error, match="input scale of zero"):
        random_experts("nvfp4", 4, 128, 128, input_scale=0.01).load_state_dict(module.state_dict())
