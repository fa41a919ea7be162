"""Routers as one op: golden graphs, their spellings, and what must stay as it is."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fp4pass
from tests.support.moe import ON_REFERENCE, E, H, block, fused
from tests.support.tracing import both_tracers, check, lower

X = torch.randn(5, H)
LOGITS = (torch.arange(5 * E).view(5, E) * 17 % 40 - 20) / 7  # no two are equal
OPTIONS = {"fusions": "routing", **ON_REFERENCE}


def routed(router):
    """`router` gives the weights, the ids, and anything else that is to be returned."""

    def forward(m, x, logits):
        weights, ids, *others = router(m, logits)
        return m.experts(x, ids, weights), *others

    return block(forward)


def softmax_first(m, logits):
    weights, ids = torch.topk(F.softmax(logits, dtype=torch.float, dim=-1), 2, dim=-1)
    weights /= weights.sum(dim=-1, keepdim=True)
    return weights.to(logits.dtype), ids


def grouped(m, logits, best=2, kept=1, masked=-torch.inf, mark=1, negate=True, seen=()):
    scores = logits.sigmoid()
    choice = scores + m.bias
    totals = choice.view(-1, 2, 4).topk(best, dim=-1)[0].sum(dim=-1)
    mask = torch.zeros_like(totals)
    mask.scatter_(1, torch.topk(totals, k=kept, dim=-1, sorted=False)[1], mark)
    spread = mask.unsqueeze(-1).expand(-1, 2, 4).reshape(-1, E).bool()
    ids = choice.masked_fill(~spread if negate else spread, masked).topk(3, sorted=False)[1]
    weights = scores.gather(1, ids)
    weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
    return weights * 2.5, ids, *({"scores": scores, "mask": mask}[name] for name in seen)


def settings(found):
    """The op's arguments between the logits and the target, or None if there is no such op."""
    lines = [line for line in found.text.splitlines() if "= routing(" in line]
    return " ".join(lines[0].split(", ")[1:-2]) if lines else None


@both_tracers
def test_golden(tracer):
    text = check(routed(grouped), X, LOGITS, tracer=tracer, **OPTIONS).text
    lines = [
        line.partition(", experts_")[0] for line in text.replace("args_1", "logits").split("\n")
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
%0 = routing(logits, bias, 3, sigmoid, float32, True, 1e-20, 2.5, 2, 1, -inf, cpu, reference)
%1 = getitem(%0, 1)
%2 = getitem(%0, 0)
%3 = lowered_experts(x, %1, %2
return %3""",
    )


def after(function, first=lambda logits: logits.softmax(-1)):
    """A router that applies `function` to the top-k's values."""

    def router(m, logits):
        top = first(logits).topk(2)
        weights, *others = function(top.values)
        return weights, top.indices, *others

    return router


def gathered(choose, score=torch.sigmoid):
    def router(m, logits):
        scores = score(logits)
        ids = choose(m, scores).topk(2)[1]
        return torch.gather(scores, dim=-1, index=ids), ids

    return router


def total(w):
    return w.sum(-1, True)


def overwritten(m, logits):
    logits = logits * 2
    scores = logits.sigmoid()
    logits.neg_()
    return scores.topk(2)


def shifted_ids(m, logits):
    scores = logits.sigmoid()
    ids = scores.topk(2)[1]
    ids.clamp_(max=3)
    return scores.gather(1, ids), ids


SOFTMAX, SIGMOID = "None 2 softmax float32", "None 2 sigmoid float32"
PLAIN, DIVIDED, NO_GROUPS = "False 0.0 1.0 1 1 0.0", "True 0.0 1.0 1 1 0.0", "1 1 0.0"
GROUPED = "bias 3 sigmoid float32 True 1e-20 2.5"
CASES = {
    "softmax first": (softmax_first, f"{SOFTMAX} {DIVIDED}"),
    "softmax last": (after(lambda w: [w.softmax(1)], torch.clone), f"{SOFTMAX} {DIVIDED}"),
    "a factor": (after(lambda w: [3 * w], torch.sigmoid), f"{SIGMOID} False 0.0 3.0 {NO_GROUPS}"),
    "an eps": (after(lambda w: [w / (0.5 + total(w))]), f"{SOFTMAX} True 0.5 1.0 {NO_GROUPS}"),
    "a bias": (gathered(lambda m, s: m.bias + s), f"bias 2 sigmoid float32 {PLAIN}"),
    "every group": (lambda m, x: grouped(m, x, kept=2), f"{GROUPED} {NO_GROUPS}"),
    "masked by zero": (lambda m, x: grouped(m, x, masked=0.0), f"{GROUPED} 2 1 0.0"),
    "returned scores": (lambda m, x: grouped(m, x, seen=["scores"]), f"{GROUPED} 2 1 -inf"),
    # The op ends where the rest is something else, or something else reads along.
    "returned values": (after(lambda w: [w / total(w), w]), f"{SOFTMAX} {PLAIN}"),
    "a sum over tokens": (after(lambda w: [w / w.sum(0, True)]), f"{SOFTMAX} {PLAIN}"),
    "the inverse": (after(lambda w: [total(w) / w]), f"{SOFTMAX} {PLAIN}"),
    "a second division": (
        after(lambda w: [(s := w.softmax(1)) / (total(s) + 1)], torch.clone),
        f"{SOFTMAX} {DIVIDED}",
    ),
    "the smallest": (lambda m, x: x.softmax(-1).topk(2, largest=False), None),
    "a softmax over tokens": (lambda m, x: x.softmax(0).topk(2), None),
    "no scores": (lambda m, x: x.topk(2), None),
    "float64": (after(lambda w: [w.float()], lambda x: x.double().softmax(-1)), None),
    "returned logits of the picks": (after(lambda w: [w.softmax(1), w], torch.clone), None),
    "a softmax with a bias": (gathered(lambda m, s: s + m.bias, lambda x: x.softmax(-1)), None),
    "rounded before the bias": (gathered(lambda m, s: s + m.bias, lambda x: x.half().sigmoid()), None),
    "a bias that counts twice": (gathered(lambda m, s: s.add(m.bias, alpha=2)), None),
    "other scores": (gathered(lambda m, s: s.cos() + m.bias), None),
    "three for a group": (lambda m, x: grouped(m, x, best=3), None),
    "the worst groups": (lambda m, x: grouped(m, x, negate=False), None),
    "no marks": (lambda m, x: grouped(m, x, mark=0), None),
    "a returned mask": (lambda m, x: grouped(m, x, seen=["mask"]), None),
    "overwritten logits": (overwritten, None),
    "overwritten ids": (shifted_ids, None),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_what_is_read(name):
    router, expected = CASES[name]
    found = check(routed(router), X, LOGITS, **OPTIONS)
    assert settings(found) == expected
    assert ("topk" in found.ops) == (expected is None)


@both_tracers
def test_any_number_of_tokens(tracer):
    model, tokens = routed(grouped), {0: torch.export.Dim.AUTO}
    dynamic = ((tokens, tokens),) if tracer == "export" else True
    with torch.no_grad():
        found = lower(model, X, LOGITS, tracer=tracer, dynamic=dynamic, **OPTIONS)
        many = torch.randn(300, H), torch.randn(300, E)
        torch.testing.assert_close(found.run(*many), model(*many))
    assert fused(found) == ["routing"]


def test_tied_logits_keep_each_weight_with_its_id():
    def router(m, logits):
        weights, ids = softmax_first(m, logits)
        return weights, ids, weights, ids

    logits = torch.tensor([[0, 1, 0, 1, 1, 0, 0, 1], [0, 0, 0, 0, 0, 0, 0, 1]]).bfloat16()
    with torch.no_grad():
        found = lower(routed(router), X[:2], logits, **OPTIONS)
        _, weights, ids = found.run(X[:2], logits)
    assert ids.tolist() == [[1, 3], [7, 0]]
    assert torch.equal(weights, logits.float().gather(1, ids).softmax(-1).bfloat16())


def test_a_top_k_that_routes_nothing_stays():
    model = block(lambda m, x, logits: (m.up(x), *(t.float() for t in softmax_first(m, logits))))
    assert not fused(check(model, X, LOGITS, **OPTIONS))


def test_not_where_a_gradient_may_be_needed():
    logits = LOGITS.clone().requires_grad_()
    found = lower(routed(after(lambda w: [w])), X, logits, **OPTIONS)
    assert not fused(found) and "gradients are enabled" in str(found.reports[0])


@torch.no_grad()
def test_the_kernels_limits():
    def report(experts, target):
        logits = torch.randn(5, experts)
        return fp4pass.explain(routed(softmax_first), X, logits, target=target, fusions="routing")

    assert "routing(" in report(1024, "sm80").graph
    assert "takes up to 1024 experts, not 1025" in str(report(1025, "sm90"))
    assert "older than Ampere" in str(report(8, "sm75"))
