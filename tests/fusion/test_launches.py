"""Linears fused with each other and their neighbours: golden graphs, and what must stay apart."""

import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fp4pass
from fp4pass import QuantLinear
from tests.support.helpers import random_weight, relative_error
from tests.support.tracing import Module, both_tracers, check, lower

K = 64
X = torch.randn(1, 2, K)


def block(function, dtype=torch.float32, **formats):
    """Linears a, b and c of K outputs and d of 24, a norm's weight w, and a state of X's shape."""
    module = Module(function, w=torch.randn(K), state=torch.randn(X.shape))
    for name, n in {"a": K, "b": K, "c": K, "d": 24}.items():
        weight = random_weight(formats.get(name, "nvfp4"), n, K)
        setattr(module, name, QuantLinear(weight, torch.randn(n) if name == "b" else None))
    return module.to(dtype)


def normed(x, eps=0.3):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def fused(found):
    entries = [entry for report in found.reports for entry in report.to_dict()["fused"]]
    return [("".join(e["layers"]), *e["fusions"]) for e in entries]


def golden(function, fusions):
    compiled, exported = (
        check(block(function), X, tracer=tracer, fusions=fusions)
        for tracer in ("compile", "export")
    )
    assert exported.ops == compiled.ops
    return compiled.text.replace("_weight", "")


def test_shared_input():
    text = golden(lambda m, x: (m.a(x).cos(), m.d(x), m.b(x)), "shared_input")
    assert_expected_inline(
        text,
        """\
%0 = fused_linear(x, [a, d, b], [a_scale, d_scale, b_scale], [a_scale_2, d_scale_2, b_scale_2], [None, None, b_bias], nvfp4, None, 0.0, 0.0, '', None, cpu, reference)
%1 = getitem(%0, 0)
%2 = getitem(%0, 1)
%3 = getitem(%0, 2)
%4 = cos(%1)
return %4, %2, %3""",
    )


def test_activation():
    text = golden(lambda m, x: F.gelu(m.d(F.silu(m.a(x)) * m.b(x))), "activation")
    assert_expected_inline(
        text,
        """\
%0 = fused_linear(x, [b, a], [b_scale, a_scale], [b_scale_2, a_scale_2], [b_bias, None], nvfp4, None, 0.0, 0.0, silu, None, cpu, reference)
%1 = getitem(%0, 0)
%2 = fused_linear(%1, [d], [d_scale], [d_scale_2], [None], nvfp4, None, 0.0, 0.0, gelu, None, cpu, reference)
%3 = getitem(%2, 0)
return %3""",
    )


def test_residual():
    text = golden(lambda m, x: m.b(x + m.a(x)) + m.w, "residual")
    assert_expected_inline(
        text,
        """\
%0 = fused_linear(x, [a], [a_scale], [a_scale_2], [None], nvfp4, None, 0.0, 0.0, '', x, cpu, reference)
%1 = getitem(%0, 0)
%2 = fused_linear(%1, [b], [b_scale], [b_scale_2], [b_bias], nvfp4, None, 0.0, 0.0, '', w, cpu, reference)
%3 = getitem(%2, 0)
return %3""",
    )


def test_norm():
    text = golden(lambda m, x: m.a(m.w * normed(x)), "norm")
    assert_expected_inline(
        text,
        """\
%0 = fused_linear(x, [a], [a_scale], [a_scale_2], [None], nvfp4, w, 0.3, 0.0, '', None, cpu, reference)
%1 = getitem(%0, 0)
return %1""",
    )


def mlp(m, x):
    h = m.w * normed(x)
    return x + m.c(F.silu(m.a(h)) * m.b(h))


@pytest.mark.parametrize(
    ("fusions", "expected"),
    [
        (None, []),
        ("none", []),
        (["shared_input"], [("ab", "shared_input")]),
        (["activation"], [("ba", "activation")]),
        (["residual"], [("c", "residual")]),
        (["norm"], [("a", "norm"), ("b", "norm")]),
        ("norm, shared_input", [("ab", "shared_input", "norm")]),
        ("all", [("ba", "activation", "norm"), ("c", "residual")]),
    ],
)
def test_each_switch(fusions, expected):
    found = check(block(mlp), X, fusions=fusions)
    assert fused(found) == expected
    assert len(found.layers) == 3


NORMS = {
    "llama": lambda x, w: w * normed(x.float()).to(x.dtype),
    "gpt-oss": lambda x, w: (w * normed(x.float())).to(x.dtype),
    "gemma": lambda x, w: (normed(x.float()) * (1.0 + w.float())).type_as(x),
    "square": lambda x, w: (0.3 + x.square().mean(dim=2, keepdim=True)).rsqrt() * x * w,
    "product": lambda x, w: x * torch.rsqrt(torch.mean(x * x, [-1], True) + 0.3) * w,
    "torch": lambda x, w: F.rms_norm(x, [K], w, 0.3),
}


@both_tracers
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_spellings_of_a_norm(norm, tracer):
    model = block(lambda m, x: m.a(norm(x, m.w)), torch.float16)
    found = check(model, X.half(), tracer=tracer, fusions="all")
    assert found.ops == ["fused_linear", "getitem"]


def with_root(root):
    return lambda m, x: m.w * (x * torch.rsqrt(root(m, x)))


def written_meanwhile(m, x):
    x = x.clone()
    h = m.w * normed(x)
    x.add_(1)
    return h


NOT_NORMS = {
    "another axis": with_root(lambda m, x: x.pow(2).mean(1, keepdim=True) + 0.3),
    "two axes": with_root(lambda m, x: x.pow(2).mean((1, 2), keepdim=True) + 0.3),
    "a sum": with_root(lambda m, x: x.pow(2).sum(-1, keepdim=True) + 0.3),
    "fourth power": with_root(lambda m, x: x.pow(4).mean(-1, keepdim=True) + 0.3),
    "of another tensor": with_root(lambda m, x: m.state.pow(2).mean(-1, keepdim=True) + 0.3),
    "scaled eps": with_root(lambda m, x: x.pow(2).mean(-1, keepdim=True).add(0.3, alpha=9)),
    "eps for each column": with_root(lambda m, x: x.pow(2).mean(-1, keepdim=True) + m.w.abs()),
    "a weight for each token": lambda m, x: m.state * normed(x),
    "rounded on the way": lambda m, x: m.w * normed(x).bfloat16().float(),
    "with a bias": lambda m, x: m.w * normed(x) + m.w,
    "over two axes": lambda m, x: F.rms_norm(x, [2, K], m.state[0], 0.3),
    "written meanwhile": written_meanwhile,
}


@pytest.mark.parametrize("function", NOT_NORMS.values(), ids=NOT_NORMS)
def test_near_misses_of_a_norm(function):
    assert not fused(check(block(lambda m, x: m.a(function(m, x))), X, fusions="all"))


def test_a_norm_with_other_readers_is_kept_by_the_launch():
    def function(m, x):
        h = m.w * normed(x)
        return h.cos(), m.a(h.view(-1, K)), m.d(h)

    assert_expected_inline(
        golden(function, "all"),
        """\
%0 = extended_linear(x, [a, d], [a_scale, d_scale], [a_scale_2, d_scale_2], [None, None], nvfp4, w, 0.3, 0.0, '', None, True, False, cpu, reference)
%1 = getitem(%0, 0)
%2 = getitem(%0, 1)
%3 = getitem(%0, 2)
%4 = reshape(%2, 2, 64)
%5 = cos(%1)
return %5, %4, %3""",
    )


@pytest.mark.parametrize(("tokens", "kept"), [(4, 0), (5, 1)])
def test_launches_repeat_a_small_norm_and_share_a_larger_one(tokens, kept):
    model = block(lambda m, x: (m.a(h := m.w * normed(x)), m.b(h)), b="mxfp4")
    found = check(model, torch.randn(tokens, K), fusions="all")
    assert "rsqrt" not in found.ops and found.ops.count("extended_linear") == kept


@both_tracers
@pytest.mark.parametrize(
    "function",
    [
        lambda m, h: m.a(h) + h,
        lambda m, h: m.a(h) + h.cos(),
        lambda m, h: (h.mul_(2).cos(), m.a(h)),
    ],
)
def test_a_launch_is_not_moved_up_to_a_norm_past_what_it_needs(function, tracer):
    model = block(lambda m, x: function(m, m.w * normed(x)))
    assert "rsqrt" in check(model, X, tracer=tracer, fusions="all").ops


def with_plain(function, dtype=torch.float32):
    model = block(function)
    model.p, model.q = torch.nn.Linear(K, 8), torch.nn.Linear(K, 1, bias=False)
    return model.to(dtype).requires_grad_(False)


PLAIN = {"fusions": "all", "allowed_backends": ["reference"]}


def test_plain_linears():
    def function(m, x):
        h = m.w * normed(x)
        return m.a(h), m.p(h), m.q(h)

    found = check(with_plain(function), X, **PLAIN)
    assert_expected_inline(
        found.text.replace("_weight", ""),
        """\
%0 = fused_linear(x, [a], [a_scale], [a_scale_2], [None], nvfp4, w, 0.3, 0.0, '', None, cpu, reference)
%1 = getitem(%0, 0)
%2 = fused_linear(x, [p, q], [], [None, None], [p_bias, None], 16bit, w, 0.3, 0.0, '', None, cpu, reference)
%3 = getitem(%2, 0)
%4 = getitem(%2, 1)
return %1, %3, %4""",
    )
    others = {**PLAIN, "fusions": ["shared_input", "norm"]}
    assert check(with_plain(function), X, **others).ops.count("linear") == 2


@pytest.mark.parametrize(("tokens", "left"), [(32, 0), (33, 1)])
def test_a_lone_plain_linear_stays_on_cublas_for_many_tokens(tokens, left):
    model = with_plain(lambda m, x: (m.p(x), m.q(x), m.p(2 * x)))
    assert check(model, torch.randn(tokens, K), **PLAIN).ops.count("linear") == left


@both_tracers
def test_a_router_in_float32_is_not_rounded(tracer):
    def function(m, x):
        h = F.rms_norm(x, [K], m.w, 0.3)
        return F.linear(x.view(-1, K).float(), m.p.weight.float()) + m.p.bias.float(), m.a(h)

    found = check(with_plain(function, torch.bfloat16), X.bfloat16(), tracer=tracer, **PLAIN)
    assert "linear" not in found.ops and "extended_linear" in found.ops


NOT_PLAIN = {
    "a computed weight": lambda m, x: F.linear(x, m.p.weight * 2),
    "a vector": lambda m, x: F.linear(x, m.w),
    "one bias for all": lambda m, x: F.linear(x[0], m.p.weight, m.w[0]),
    "in float64": lambda m, x: F.linear(x.double(), m.p.weight.double()).float(),
}


@both_tracers
@pytest.mark.parametrize("function", NOT_PLAIN.values(), ids=NOT_PLAIN)
def test_near_misses_of_a_plain_linear(function, tracer):
    assert "linear" in check(with_plain(function), X, tracer=tracer, **PLAIN).ops


def test_a_plain_linear_that_is_trained_stays():
    model = with_plain(lambda m, x: m.p(x)).requires_grad_()
    assert lower(model, X, **PLAIN).ops == ["linear"]


def input_written(m, x):
    x = x.clone()
    first = m.a(x)
    x[..., 0].add_(5)
    return first, m.b(x)


def weight_written(m, x):
    first = m.a(x)
    m.b.bias.data.zero_()
    return first, m.b(x)


def output_written(m, x):
    y = m.a(x)
    y.mul_(2)
    return y + x


def input_written_before_the_sum(m, x):
    x = x.clone()
    y = m.a(x)
    x.mul_(2)
    return y + x


APART = {
    "input written": input_written,
    "output written": output_written,
    "input written before the sum": input_written_before_the_sum,
    "in place": lambda m, x: F.silu(m.a(x), inplace=True),
    "used twice": lambda m, x: (F.silu(y := m.a(x)), y + x),
    "its shape used": lambda m, x: ((y := m.a(x)) + x).flatten().view_as(y),
    "scaled sum": lambda m, x: torch.add(x, m.a(x), alpha=2),
    "difference": lambda m, x: x - m.a(x),
    "doubled": lambda m, x: (y := m.a(x)) + y,
    "a number": lambda m, x: m.a(x) + 1,
    "broadcast up": lambda m, x: m.a(x[:, :1]) + x,
    "broadcast across": lambda m, x: m.a(x) + x[..., :1],
    "wider sum": lambda m, x: (m.a(x) + x.double()).float(),
    "plain relu": lambda m, x: F.relu(m.a(x)),
    "cubed relu": lambda m, x: F.relu(m.a(x)) ** 3,
}


@both_tracers
@pytest.mark.parametrize("function", APART.values(), ids=APART)
def test_near_misses(function, tracer):
    assert not fused(check(block(function), X, tracer=tracer, fusions="all"))


def test_a_linear_is_not_moved_above_a_write_to_its_operands():
    assert not fused(check(block(weight_written), X, fusions="all"))


@both_tracers
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.a(x) * F.gelu(m.b(x), approximate="tanh"), [("ab", "activation")]),
        (lambda m, x: F.relu(m.a(x)).square() + x, [("a", "activation", "residual")]),
        (lambda m, x: F.silu(m.a(x)) * m.b(m.state), [("a", "activation")]),
        (lambda m, x: (F.silu(m.a(x)) * (y := m.b(x)), y), [("ab", "shared_input")]),
        (lambda m, x: m.a(x) + m.b(m.state), [("a", "residual")]),
        (lambda m, x: [m.d(x) * i for i in range(1, 11)], [("d" * 8, "shared_input"), ("dd", "shared_input")]),
    ],
)  # fmt: skip
def test_what_is_fused_instead(function, expected, tracer):
    assert fused(check(block(function), X, tracer=tracer, fusions="all")) == expected


def test_formats_do_not_mix():
    model = block(lambda m, x: (F.silu(m.a(x)) * m.b(x), m.c(x), m.d(x)), b="mxfp4", d="mxfp4")
    assert fused(check(model, X, fusions="all")) == [("ac", "shared_input"), ("bd", "shared_input")]


@pytest.mark.parametrize(
    ("tokens", "options", "reason"),
    [
        (65, {}, "takes 1 to 64 tokens, not 65"),
        (2, {"allowed_backends": ["triton"]}, "triton has no fused_linear kernel"),
        (2, {"batch_invariant": True}, "batch_invariant"),
    ],
)
@torch.no_grad()
def test_the_report_says_why_not(tokens, options, reason):
    model, x = block(mlp, torch.bfloat16), torch.randn(tokens, K).bfloat16()
    report = fp4pass.explain(model, x, target="sm90", fusions="all", **options).to_dict()
    assert not report["fused"] and reason in report["hints"][-1]


@torch.no_grad()
def test_activations_that_the_checkpoint_quantizes_stay_quantized():
    model = Module(lambda m, x: x + m.a(x))
    model.a = QuantLinear(random_weight("nvfp4", K, K, input_scheme="nvfp4", input_scale=0.01))
    report = fp4pass.explain(model, X, fusions="all", activations="checkpoint").to_dict()
    assert not report["fused"] and "does not quantize" in report["hints"][-1]


@torch.no_grad()
def test_the_report_gives_the_fused_kernel_its_own_evidence():
    report = fp4pass.explain(block(mlp, torch.bfloat16), X.bfloat16(), target="sm89", fusions="all")
    assert "\nFused\nb, a  activation, norm (compiled)\nc     residual (compiled)\n" in str(report)


@torch.no_grad()
def test_one_fused_graph_serves_a_range_of_counts():
    model = block(mlp)
    found = lower(model, X, dynamic=True, fusions="all")
    for tokens, graphs in ((3, 1), (64, 1), (65, 2), (300, 2), (17, 2)):
        x = torch.randn(1, tokens, K)
        assert relative_error(found.run(x), model(x)) < 1e-5 and len(found.graphs) == graphs
    assert [bool(report.to_dict()["fused"]) for report in found.reports] == [True, False]


@torch.no_grad()
def test_a_count_gets_no_guard_for_a_linear_that_stays_alone():
    found = lower(block(lambda m, x: m.a(x)), X, dynamic=True, fusions="all")
    found.run(torch.randn(1, 300, K))
    assert len(found.graphs) == 1


@torch.no_grad()
@pytest.mark.parametrize(("most", "is_fused"), [(64, True), (65, False)])
def test_a_declared_range_is_kept(most, is_fused):
    x, shapes = X.clone(), {"args": ({1: torch.export.Dim("tokens", max=most)},)}
    exported = check(block(mlp), x, tracer="export", dynamic=shapes, fusions="all")
    assert exported.run(torch.randn(1, 0, K)).shape == (1, 0, K)
    torch._dynamo.mark_dynamic(x, 1, min=2, max=most)
    for found in (exported, check(block(mlp), x, fusions="all")):
        assert bool(fused(found)) == is_fused
        assert is_fused or "dynamic, and may pass 64" in str(found.reports[0])


@both_tracers
@pytest.mark.parametrize("trainable", ["input", "norm", "residual"])
def test_gradients_are_kept(trainable, tracer):
    model = block(lambda m, x: m.a(m.w * normed(x)) + m.state).requires_grad_(False)
    x = X.clone()
    leaf = {"input": x, "norm": model.w, "residual": model.state}[trainable].requires_grad_()
    (expected,) = torch.autograd.grad(model(x).square().sum(), leaf)
    found = lower(model, x, tracer=tracer, fusions="all")
    (actual,) = torch.autograd.grad(found.run(x).square().sum(), leaf)
    assert relative_error(actual, expected) < 1e-5


def test_gradients_are_kept_where_the_graph_enables_them():
    model, x = block(torch.enable_grad()(lambda m, x: x + m.a(x))), X.clone().requires_grad_()
    with torch.no_grad():
        assert not fused(lower(model, x, fusions="all"))


def test_a_program_fused_without_gradients_refuses_them():
    with torch.no_grad():
        found = lower(block(mlp), X, tracer="export", fusions="all")
    with pytest.raises(fp4pass.Error, match="fused ops have no gradient"):
        found.run(X.clone().requires_grad_()).sum().backward()


@torch.no_grad()
@pytest.mark.quick
def test_a_fused_program_is_saved_and_loaded(tmp_path):
    model = block(mlp)
    program, _ = fp4pass.rewrite(torch.export.export(model, (X,)), fusions="all")
    torch.export.save(program, tmp_path / "fused.pt2")
    loaded = torch.export.load(tmp_path / "fused.pt2")
    assert loaded.graph_module.code.count("fused_linear.default") == 2
    assert relative_error(loaded.module()(X), model(X)) < 1e-5


@pytest.mark.parametrize("fusions", ["norms", ["all", "norm"], True])
def test_bad_names(fusions):
    with pytest.raises(fp4pass.Error, match=r"unknown fusion|must be a list of names"):
        fp4pass.explain(block(mlp), X, fusions=fusions)


def written(m, a, b):
    a[..., ::2].add_(b[..., 1::2].clone())
    return a


STEPS = [
    *[lambda m, a, b: m.a(a), lambda m, a, b: m.b(a), lambda m, a, b: m.c(a)] * 3,
    *[lambda m, a, b: a + b, lambda m, a, b: m.w * normed(a)] * 2,
    lambda m, a, b: F.silu(a),
    lambda m, a, b: F.silu(m.a(a)) * m.b(a),
    lambda m, a, b: a * b.tanh(),
    lambda m, a, b: a.view(X.shape),
    lambda m, a, b: a.mT.contiguous().mT,
    lambda m, a, b: (a + b).reshape(-1).view_as(a),
    written,
]


@both_tracers
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, tracer):
    """Each step takes two of the last few values. Some alias them, and one writes to them."""
    choose = random.Random(seed)
    program = [
        (choose.choice(STEPS), choose.randint(1, 3), choose.randint(1, 4)) for _ in range(14)
    ]

    def function(m, x):
        values = [x * factor for factor in (1, 2, 3, 4)]
        for step, a, b in program:
            values.append(step(m, values[-a], values[-b]))
        return values[-3:]

    check(block(function), X, tracer=tracer, fusions="all")
