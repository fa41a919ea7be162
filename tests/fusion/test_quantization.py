"""The quantization of FP8 activations, written into the graph."""

import copy
import dataclasses
import threading

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fp4pass
from fp4pass.kernels import codec, reference, widening
from fp4pass.kernels.operands import Fp8Input
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.targets import arch_of
from fp4pass.ops import fp8_linear
from tests.support import refusals
from tests.support.helpers import random_weight, relative_error
from tests.support.tracing import Module, both_tracers, check, lower

K = 256
X = torch.randn(2, 3, K)
BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
FORMATS = {
    "fp8_tensor": "fp8_tensor",
    "fp8_token": "fp8_channel",
    "fp8_group": "fp8_block",
    "fp8_group_ue8m0": "fp8_block",
}
STATIC = 251 / 2**13
DECLARED = {"fusions": "all", "activations": "checkpoint"}
SM90 = {"fusions": "all", "target": "sm90", "assume_installed": True}


def linear(scheme, format=None, k=K, bias=False, input_scale=STATIC):
    weight = random_weight(format or FORMATS[scheme], 128, k)
    scale = weight.scale.log2().round().exp2() if scheme == "fp8_group_ue8m0" else weight.scale
    static = input_scale if scheme in ("fp8_tensor", "nvfp4") else None
    weight = fp4pass.QuantWeight(
        weight.data, scale, weight.format, weight.global_scale, static, input_scheme=scheme
    )
    return fp4pass.QuantLinear(weight, torch.randn(128) if bias else None)


def both(m, x):
    return m.a(x), m.b(x)


def pair(scheme, function=both, **kwargs):
    """Linears a and b, of which b has a bias. In eager mode too they quantize as declared."""
    module = Module(function)
    module.a, module.b = linear(scheme, **kwargs), linear(scheme, bias=True, **kwargs)
    return fp4pass.prepack(module, activations="checkpoint")


def folded(report):
    entries = report.to_dict()["fused"]
    return ["".join(e["layers"]) for e in entries if e["fusions"] == ["quantization"]]


def exported(model, x, **options):
    with torch.no_grad():
        return lower(model.to(x.dtype), x, tracer="export", **options)


def test_golden_token_scales():
    found = exported(pair("fp8_token"), torch.randn(32, K).to(BF16), **SM90)
    assert_expected_inline(
        found.text,
        """\
%0 = to(x, float32)
%1 = abs(%0)
%2 = amax(%1, [-1], True)
%3 = clamp(%2, 1e-30)
%4 = new_full(%3, [], 448.0)
%5 = div(%3, %4)
%6 = div(%0, %5)
%7 = clamp(%6, -448.0, 448.0)
%8 = _to_copy(%7, dtype=float8_e4m3fn)
%9 = clone(%8, memory_format=contiguous_format)
%10 = as_strided(%9, [32, 256], [256, 1])
%11 = fp8_linear(%10, %5, a_weight, a_weight_scale, None, None, fp8_channel, fp8_token, bfloat16, sm90, cublas)
%12 = fp8_linear(%10, %5, b_weight, b_weight_scale, None, b_bias, fp8_channel, fp8_token, bfloat16, sm90, cublas)
return %11, %12""",
    )
    assert "\nFused\na, b  quantization (" in str(found.reports[0])


def test_golden_static_scales():
    found = exported(pair("fp8_tensor"), torch.randn(32, K).to(BF16), **SM90)
    assert_expected_inline(
        found.text,
        """\
%0 = to(x, float32)
%1 = div(%0, a_input_scale)
%2 = clamp(%1, -448.0, 448.0)
%3 = _to_copy(%2, dtype=float8_e4m3fn)
%4 = fp8_linear(%3, a_input_scale, a_weight, a_weight_scale, None, None, fp8_tensor, fp8_tensor, bfloat16, sm90, cublas)
%5 = to(x, float32)
%6 = div(%5, b_input_scale)
%7 = clamp(%6, -448.0, 448.0)
%8 = _to_copy(%7, dtype=float8_e4m3fn)
%9 = fp8_linear(%8, b_input_scale, b_weight, b_weight_scale, None, b_bias, fp8_tensor, fp8_tensor, bfloat16, sm90, cublas)
return %4, %9""",
    )


@pytest.mark.quick
def test_golden_group_scales():
    found = exported(pair("fp8_group_ue8m0"), torch.randn(2, 16, K).to(BF16), **SM90)
    assert_expected_inline(
        found.text,
        """\
%0 = to(x, float32)
%1 = unflatten(%0, -1, [2, 128])
%2 = abs(%1)
%3 = amax(%2, [-1], True)
%4 = clamp(%3, 1e-30)
%5 = new_full(%4, [], 448.0)
%6 = div(%4, %5)
%7 = view(%6, int32)
%8 = add(%7, 8388607)
%9 = __rshift__(%8, 23)
%10 = clamp(%9, 0, 254)
%11 = _to_copy(%10, dtype=uint8)
%12 = _to_copy(%11, dtype=int32)
%13 = __lshift__(%12, 23)
%14 = view(%13, float32)
%15 = div(%1, %14)
%16 = clamp(%15, -448.0, 448.0)
%17 = _to_copy(%16, dtype=float8_e4m3fn)
%18 = squeeze(%14, -1)
%19 = clone(%17, memory_format=contiguous_format)
%20 = as_strided(%19, [2, 16, 2, 128], [4096, 256, 128, 1])
%21 = permute(%18, [2, 0, 1])
%22 = contiguous(%21)
%23 = permute(%22, [1, 2, 0])
%24 = fp8_linear(%20, %23, a_weight, a_weight_scale, None, None, fp8_block, fp8_group_ue8m0, bfloat16, sm90, deepgemm)
%25 = fp8_linear(%20, %23, b_weight, b_weight_scale, None, b_bias, fp8_block, fp8_group_ue8m0, bfloat16, sm90, deepgemm)
return %24, %25""",
    )


@both_tracers
@pytest.mark.parametrize("scheme", FORMATS)
@torch.no_grad()
def test_the_result_is_the_same_to_the_bit(scheme, tracer):
    model = pair(scheme).to(BF16)
    x = (torch.randn(K, 8) * torch.logspace(-6, 3, 8)).to(BF16).T  # a static scale saturates
    x[1], x[2, :128], x[3, 5], x[4, 200] = 0, 0, torch.nan, -torch.inf
    found = lower(model, x, tracer=tracer, **DECLARED)
    assert folded(found.reports[0]) == (["a", "b"] if scheme == "fp8_tensor" else ["ab"])
    assert "lowered_linear" not in found.ops
    actual = found.run(x)
    torch.testing.assert_close(actual, model(x), rtol=0, atol=0, equal_nan=True)
    assert actual[0][3].isnan().all() and not actual[0][1].any()


@both_tracers
@torch.no_grad()
def test_one_kernel_for_every_length_takes_a_dynamic_one(tracer):
    model = pair("fp8_group")
    dynamic = True if tracer == "compile" else (({1: torch.export.Dim("tokens")},),)
    found = lower(model, X, tracer=tracer, dynamic=dynamic, **DECLARED)
    for tokens in (9, 1, 0) if tracer == "export" else (9,):
        x = torch.randn(2, tokens, K)
        torch.testing.assert_close(found.run(x), model(x), rtol=0, atol=0)
    assert list(map(folded, found.reports)) == [["ab"]]


def of_a_concatenation(m, x):
    return both(m, torch.cat([x[..., :64], F.gelu(x[..., 64:])], -1))


@both_tracers
def test_a_concatenated_input_and_a_shared_result_are_stored(tracer):
    found = check(pair("fp8_token", of_a_concatenation), X, tracer=tracer, **DECLARED)
    assert found.ops.count("as_strided") == 2


@torch.no_grad()
def test_an_exported_program_takes_other_strides_than_it_was_traced_with():
    model, x = pair("fp8_token"), torch.randn(K, 8).T
    found = lower(model, x.contiguous(), tracer="export", **DECLARED)
    torch.testing.assert_close(found.run(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["checkpoint", "tiled"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_widened_weights_share_a_quantization(format, layout):
    model, x = pair("16bit", format=format), torch.zeros(1024, K, dtype=BF16)
    for layer in (model.a, model.b):
        layer.set_layout(layout)
    found = exported(model, x, **SM90, activations="fp8")
    assert folded(found.reports[0]) == ["ab"] and "lowered_linear" not in found.ops


def written_through_a_view(m, x):
    x = x.clone()
    first = m.a(x)
    x[..., 0].add_(5)
    return first, m.b(x)


@both_tracers
def test_a_write_to_the_input_ends_the_sharing(tracer):
    found = check(pair("fp8_token", written_through_a_view), X, tracer=tracer, **DECLARED)
    assert folded(found.reports[0]) == ["a", "b"]


def scale_written(m, x):
    first = m.a(x)
    m.a.input_scale.mul_(64)
    second = m.a(x)
    m.a.input_scale.div_(64)
    return first, second


@pytest.mark.parametrize(
    ("function", "casts"), [(lambda m, x: (m.a(x), m.a(x)), 1), (scale_written, 2)]
)
def test_a_static_scale_is_shared_until_it_is_written(function, casts):
    assert check(pair("fp8_tensor", function), X, **DECLARED).ops.count("_to_copy") == casts


def test_schemes_do_not_mix_and_other_fusions_go_on():
    model = pair("fp8_token", lambda m, x: (*both(m, x), F.silu(m.c(x))))
    model.b, model.c = linear("fp8_group"), linear("16bit", "nvfp4")
    found = check(fp4pass.prepack(model, activations="checkpoint"), X, **DECLARED)
    assert folded(found.reports[0]) == ["a", "b"] and "fused_linear" in found.ops


def transposed_later(m, x):
    x = x.clone()
    return m.a(x), x.transpose_(0, 2)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (lambda: pair("fp8_token"), {"batch_invariant": True}, "batch_invariant"),
        (lambda: pair("fp8_tensor", input_scale=None), {}, "no static scale"),
        (lambda: pair("fp8_group", k=160), {}, "K=160 is not a multiple"),
        (lambda: pair("fp8_token", transposed_later), {}, "reshaped in place"),
        (lambda: pair("nvfp4", format="nvfp4"), {}, "does not quantize"),
        (lambda: pair("mxfp8", format="mxfp8"), {}, "does not quantize"),
    ],
)
def test_near_misses(model, options, reason):
    model = model()
    found = check(model, X[..., : model.a.in_features], tracer="export", **DECLARED, **options)
    assert "fp8_linear" not in found.ops and reason in str(found.reports[0].to_dict()["hints"])


@pytest.mark.parametrize(
    ("tokens", "options", "backend"),
    [
        (16, {}, None),
        (17, {}, "cublas"),
        (17, {"allowed_backends": ["triton"]}, "triton"),
        (17, {"activations": "16bit"}, None),
        (17, {"fusions": "shared_input"}, None),
        (17, {"activations": "checkpoint", "allowed_backends": ["reference"]}, None),
        (17, {"activations": "checkpoint", "target": "sm80"}, None),
        (17, {"dynamic": (({0: torch.export.Dim("tokens")},),)}, None),
    ],
)
def test_it_follows_the_choice(tokens, options, backend):
    x, options = torch.randn(tokens, K).to(BF16), {**SM90, "activations": "auto", **options}
    (graph,) = exported(pair("fp8_token", lambda m, x: m.a(x)), x, **options).graphs
    calls = graph.graph.find_nodes(op="call_function", target=fp8_linear.OP.emitted)
    assert [call.args[-1] for call in calls] == ([backend] if backend else [])


def test_weights_in_a_layout_of_a_provider_stay_out():
    model, x = pair("fp8_token").to(BF16), torch.randn(32, K).to(BF16)
    options = {"target": "sm90", "assume_installed": True, "activations": "auto"}
    fp4pass.prepack(model, allowed_backends=["marlin"], **options)
    found = exported(model, x, allowed_backends=["cublas"], fusions="all", **options)
    assert found.ops == ["lowered_linear"] * 2 and "marlin layout" in str(found.reports[0])


@both_tracers
def test_gradients_are_kept(tracer):
    model, x = pair("fp8_token", lambda m, x: m.a(x)), X.clone().requires_grad_()
    found = lower(model, x, tracer=tracer, **DECLARED)
    actual, expected = (torch.autograd.grad(run(x).sum(), x)[0] for run in (found.run, model))
    assert torch.equal(actual, expected) and "fp8_linear" not in found.ops


@pytest.mark.quick
def test_a_program_is_saved_and_loaded_and_refuses_gradients(tmp_path):
    model = pair("fp8_group_ue8m0", lambda m, x: m.b(x))
    with torch.no_grad():
        program, _ = fp4pass.rewrite(torch.export.export(model, (X,)), **DECLARED)
    torch.export.save(program, tmp_path / "folded.pt2")
    loaded = torch.export.load(tmp_path / "folded.pt2").module()
    assert torch.equal(loaded(X), model(X))
    with pytest.raises(fp4pass.Error, match="no gradient"):
        loaded(X.clone().requires_grad_()).sum().backward()


def test_the_op_checks_its_scales():
    weight = random_weight("fp8_block", 128, K)
    operands = (
        X.view(2, 3, 2, 128).to(E4M3),
        torch.ones(2, 3, 1),
        weight.data,
        weight.scale,
        None,
        None,
    )
    with pytest.raises(fp4pass.Error, match=r"with float32 scales \[2, 3, 2\]"):
        fp8_linear.OP.emitted(*operands, "fp8_block", "fp8_group", BF16, "cpu", "reference")


def strided_input(scheme, tokens, order, device="cpu"):
    """With scales in `order`, and data that is a transposed view."""
    groups = torch.randn(tokens, K, device=device).unflatten(
        1, (-1, codec.FP8_SCHEMES[scheme] or K)
    )
    data, scale = codec.quantize_fp8(groups, scheme, torch.tensor(STATIC, device=device))
    if scale.dim():
        scale = scale[..., 0] if order == "rows" else scale[..., 0].T.contiguous().T
    return Fp8Input(data.flatten(1).T.contiguous().T, scale, scheme, BF16)


@pytest.mark.parametrize("order", ["rows", "columns"])
@pytest.mark.parametrize("tokens", [1, 6, 8])
def test_any_strides_are_arranged_as_the_kernels_need(tokens, order):
    inputs = pytest.importorskip("fp4pass.kernels.triton.inputs", reason="needs Triton")
    x, height = strided_input("fp8_group", tokens, order), tokens + -tokens % 4
    for wanted, unit, strides in (
        ("rows", 1, (2, 1)),
        ("columns", 1, (1, height)),
        ("columns", 4, (1, height)),
    ):
        data, scale, _ = inputs.arranged(x, wanted, unit)
        assert (data.stride(), scale.stride()) == ((K, 1), strides)
        assert len(data) == len(scale) == tokens + -tokens % unit
        assert torch.equal(data[:tokens].float(), x.data.float())
        assert torch.equal(scale[:tokens], x.scale)
        again = inputs.arranged(x._replace(data=data, scale=scale), wanted, unit)
        assert (again.data.data_ptr(), again.scale.data_ptr()) == (
            data.data_ptr(),
            scale.data_ptr(),
        )


KINDS = [
    *((format, scheme) for scheme, format in FORMATS.items()),
    ("fp8_tensor", "fp8_token"),
    ("fp8_channel", "fp8_tensor"),
]
GPU_CASES = [
    *((backend, *kind, BF16) for backend in ("cublas", "triton") for kind in KINDS),
    ("cublas", "fp8_channel", "fp8_token", FP16),
    ("cublas", "mxfp4", "fp8_token", BF16),
    ("deepgemm", "fp8_block", "fp8_group", BF16),
    ("deepgemm", "fp8_block", "fp8_group_ue8m0", BF16),
]
BOUND = 0.006  # as in test_backends.py: a product is rounded, and then again with its bias


def without_ties(tokens, k, dtype):
    """[2, tokens, k], with a scale of its own for each group of 128.

    Inductor's division may be off in the last bits, which at a tie moves a code by a whole step.
    Each largest magnitude and the static scale is the prime 251 times a power of two, so that no
    quotient comes near a tie. A division by a power of two is exact anyway.
    """
    groups = (torch.randn(2, tokens, k // 128, 128) * 64).round().clamp(-251, 251)
    groups[..., 0] = 251
    return (groups * torch.randint(-9, -2, (*groups.shape[:-1], 1)).exp2()).flatten(2).to(dtype)


def on_the_gpu(model, x, backend, format):
    """A copy of `model` there, and the options that make `backend` quantize its inputs."""
    activations = "fp8" if format == "mxfp4" else "checkpoint"
    options = {"allowed_backends": [backend], "activations": activations, "fusions": "all"}
    for problem in model.a.problems(x.dtype):
        refusals.require(backend, dataclasses.replace(problem, op="fp8_linear"))
    return copy.deepcopy(model).cuda(), options


@pytest.fixture
def quantizations(monkeypatch):
    """The launches of our own quantization kernels, but for a trial call's, which has its own thread."""
    from fp4pass.kernels.triton import inputs

    launches, own = [], threading.current_thread()

    def note(*args, **kwargs):
        if threading.current_thread() is own:
            launches.append(1)

    for kernel in (inputs._quantize_rows, inputs._quantize_blocks):
        monkeypatch.setattr(kernel, "pre_run_hooks", [note])
    return launches


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "format", "scheme", "dtype"), GPU_CASES, ids=str)
@torch.no_grad()
def test_through_inductor(backend, format, scheme, dtype, quantizations):
    """With the tokens a multiple of 4 and not, and replayed from a CUDA graph."""
    model = pair(scheme, lambda m, x: both(m, 2 * x), format=format, k=640).to(dtype)
    exact = copy.deepcopy(model).float()
    model, options = on_the_gpu(model, without_ties(32, 640, dtype), backend, format)
    settings = {**options, "mode": "reduce-overhead"}
    compiled = torch.compile(
        model, backend="fp4pass", fullgraph=True, dynamic=False, options=settings
    )
    for tokens in (32, 39):
        for _ in range(3):
            x = without_ties(tokens, 640, dtype)
            x[0, 1] = 0
            for actual, expected in zip(compiled(x.cuda()), exact(x.float()), strict=True):
                assert actual.dtype == dtype and relative_error(actual, expected) < BOUND
    x[0, 2, 300] = torch.nan
    poisoned = compiled(x.cuda())[0].isnan().cpu()
    assert poisoned[0, 2].all() and poisoned.any(-1).sum() == 1
    assert not quantizations


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "scheme"),
    [("cublas", "fp8_token"), ("cublas", "fp8_group"), ("deepgemm", "fp8_group")],
)
@torch.no_grad()
def test_a_dynamic_length_through_inductor(backend, scheme, quantizations):
    model = pair(scheme, lambda m, x: both(m, 2 * x)).to(BF16)
    exact = copy.deepcopy(model).float()
    model, options = on_the_gpu(model, without_ties(32, K, BF16), backend, FORMATS[scheme])
    compiled = torch.compile(
        model, backend="fp4pass", fullgraph=True, dynamic=True, options=options
    )
    for tokens in (20, 33, 1):
        x = without_ties(tokens, K, BF16)
        assert relative_error(compiled(x.cuda())[1], exact(x.float())[1]) < BOUND
    assert not quantizations


def mlp(m, x):
    h = F.rms_norm(x, [K])
    return m.c(F.silu(m.a(h)) * m.b(h))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "scheme"),
    [("cublas", "fp8_token"), ("triton", "fp8_tensor"), ("deepgemm", "fp8_group")],
)
@torch.no_grad()
def test_no_quantization_kernel_of_ours_is_launched(backend, scheme, quantizations):
    """Unrounded inputs move some codes, so both are measured against unquantized activations."""
    model, x = pair(scheme, mlp), torch.randn(256, K).to(BF16)
    model.c = linear(scheme, k=128)
    model = model.to(BF16)
    exact = fp4pass.prepack(copy.deepcopy(model).float(), activations="16bit")(x.float())
    model, options = on_the_gpu(model, x, backend, FORMATS[scheme])
    launches, errors = [], []
    for fusions in ("none", "quantization"):
        torch.compiler.reset()
        quantizations.clear()
        settings = {**options, "fusions": fusions}
        out = torch.compile(model, backend="fp4pass", fullgraph=True, options=settings)(x.cuda())
        launches.append(len(quantizations))
        errors.append(relative_error(out, exact))
    assert launches == [3, 0]
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@torch.no_grad()
def test_nvfp4_is_widened_behind_a_concatenation(dtype, quantizations):
    """Replayed from a CUDA graph. a's scales are tiled, and b has a bias."""

    def function(m, x):
        return both(m, torch.cat([x[..., :128], -x[..., 128:]], -1))

    model = pair("fp8_token", function, format="nvfp4", k=640).to("cuda", dtype)
    model.a.set_layout("tiled")
    refusals.require("cublas", *model.b.problems(dtype), may_round_weights=True)
    weights = [widening.round_to_fp8(layer.projection()) for layer in (model.a, model.b)]
    options = {"activations": "fp8", "mode": "reduce-overhead"}
    compiled = torch.compile(model, backend="fp4pass", fullgraph=True, options=options)
    for _ in range(3):
        x = without_ties(520, 640, dtype).cuda()
        rows = torch.cat([x[..., :128], -x[..., 128:]], -1).flatten(0, 1).float()
        for actual, weight in zip(compiled(x), weights, strict=True):
            expected = reference.linear(rows, weight, "fp8_token")
            assert relative_error(actual.flatten(0, 1), expected) < BOUND
    assert not quantizations


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "format", "scheme", "dtype"), GPU_CASES, ids=str)
@torch.no_grad()
def test_each_backend_takes_any_strides(backend, format, scheme, dtype):
    model = pair(scheme, format=format).to(dtype)
    model, _ = on_the_gpu(model, torch.randn(32, K).to(dtype), backend, format)
    weight, arch = model.b.projection(), arch_of(torch.device("cuda"))
    for tokens, order in ((1, "rows"), (30, "columns"), (32, "rows"), (32, "columns")):
        x = strided_input(scheme, tokens, order, "cuda")._replace(dtype=dtype)
        expected = fp8_linear.definition(x._replace(dtype=torch.float32), weight)
        actual = BACKENDS[backend].kernels["fp8_linear"].run(x, weight, arch)
        assert relative_error(actual, expected) < BOUND
