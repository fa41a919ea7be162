"""Experts with their shared expert and residual as one op, and what must stay apart."""

import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fp4pass
from fp4pass.graph import nodes
from fp4pass.ops import moe_block
from tests.support.families import tiny_family
from tests.support.helpers import DEVICES, random_routing, relative_error
from tests.support.moe import ON_REFERENCE, WIDTH, E, H, block, fused, shared_expert
from tests.support.tracing import both_tracers, check, lower

OPTIONS = {"fusions": "moe_block"}


def inputs(tokens=3, dtype=torch.float32):
    return torch.randn(1, tokens, H, dtype=dtype), *random_routing(tokens, E, 2)


def summed(function, **settings):
    """`function` is given the module, x [1, T, H], and a call of the experts on x."""

    def forward(m, x, ids, weights):
        return function(m, x, lambda: m.experts(x.view(-1, H), ids, weights).view(x.shape))

    return block(forward, **settings)


def gated(m, x, experts):
    shared = shared_expert(m, x)
    return x + (experts() + x[..., :1].sigmoid() * shared)


def ungated(m, x, experts):
    return experts() + shared_expert(m, x) + x


def parts(found):
    """What each op was given besides its routed experts."""
    calls = [n for g in found.graphs for n in g.graph.nodes if n.target is moe_block.OP.emitted]
    names = "down_data", "output", "logit"
    given = (
        [name for name in names if nodes.argument(call, f"shared_{name}")]
        + ["residual"] * bool(nodes.argument(call, "residual"))
        for call in calls
    )
    return "; ".join(" ".join(each).replace("down_data", "path") for each in given)


def test_golden():
    text = check(summed(gated), *inputs(), **OPTIONS).text
    assert_expected_inline(
        re.sub(r"(\w+)_weight, \w+, \w+, None, None", r"\1", text),
        """\
%0 = view(x, -1, 64)
%1 = getitem(x, [..., :1])
%2 = moe_block(%0, args_1, args_2, experts_gate_proj, experts_up_proj, experts_down_proj, silu, nvfp4, gate, up, down, None, %1, x, cpu, reference)
%3 = reshape(%2, 1, 3, 64)
return %3""",
    )


def twice_read(m, x, experts):
    y = experts()
    return y + x, y


def returned_shared(m, x, experts):
    shared = shared_expert(m, x)
    return experts() + shared + x, shared


def written_between(m, x, experts):
    y = experts()
    x.mul_(2)
    return y + x


def written_copy(m, x, experts):
    copy = x.clone()
    copy.add_(1)
    return experts() + shared_expert(m, copy)


def written_logit(m, x, experts):
    logit = x[..., :1] * 2
    shared = logit.sigmoid() * x
    logit.zero_()
    return experts() + shared


def squared(m, x, experts):
    return experts() + m.down(F.relu(m.up(x)).square())


CASES = {
    "a gated shared expert": (gated, {}, "path logit residual"),
    "a shared expert": (ungated, {}, "path residual"),
    "twice as wide": (gated, {"width": 2 * WIDTH}, "path logit residual"),
    "a residual": (lambda m, x, experts: x + experts(), {}, "residual"),
    "two blocks": (lambda m, x, experts: (experts() + x) + (experts() + x), {}, "residual; output residual"),
    "another width": (gated, {"width": 48}, "output logit residual"),
    "another format": (ungated, {"shared": "mxfp4"}, "output residual"),
    "another activation": (ungated, {"activation": "gelu"}, "output residual"),
    "no gate": (squared, {"activation": "relu2"}, "path"),
    "a gate in the routed ones alone": (lambda m, x, e: e() + m.down(F.silu(m.up(x))), {}, "residual"),
    "another input": (lambda m, x, e: e() + shared_expert(m, x.flip(1)), {}, "residual"),
    "a gate for each column": (lambda m, x, e: e() + x.sigmoid() * shared_expert(m, x), {}, "residual"),
    "a returned shared expert": (returned_shared, {}, "output residual"),
    "a written copy": (written_copy, {}, "residual"),
    "a written logit": (written_logit, {}, "residual"),
    "a write before the sum": (written_between, {}, ""),
    "a second reader": (twice_read, {}, ""),
    "a broadcast": (lambda m, x, experts: experts() + x[:, :1], {}, ""),
    "another dtype": (lambda m, x, experts: experts() + x.half(), {}, ""),
    "an alpha": (lambda m, x, experts: experts().add(x, alpha=2), {}, ""),
    "other rows": (lambda m, x, experts: experts().view(-1, 32) + x.view(-1, 32), {}, ""),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_what_is_read(name):
    function, settings, expected = CASES[name]
    model, (x, *picks) = summed(function, **settings), inputs()
    with torch.no_grad():
        found = lower(model, x.clone(), *picks, **OPTIONS)
        torch.testing.assert_close(found.run(x.clone(), *picks), model(x.clone(), *picks))
    assert parts(found) == expected
    assert "path" not in expected or "lowered_linear" not in found.ops


def test_a_router_that_stays_and_writes_in_place():
    def forward(m, x, ids, weights):
        rows = x[0]
        shared, weights = shared_expert(m, rows), weights * 2
        weights /= weights.amax()
        return m.experts(rows, ids, weights) + shared

    assert parts(check(block(forward), *inputs(), **OPTIONS)) == "path"


@torch.no_grad()
def test_one_graph_holds_up_to_the_most_tokens():
    model, first = summed(gated), inputs()
    for tensor, axis in zip(first, (1, 0, 0), strict=True):
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    found = lower(model, *first, **OPTIONS)
    for tokens, graphs in ((64, 1), (65, 2)):
        args = inputs(tokens)
        torch.testing.assert_close(found.run(*args), model(*args))
        assert len(found.graphs) == graphs and fused(found) == ["moe_block"]


@pytest.mark.parametrize(
    ("tokens", "options", "reason"),
    [
        (16, {}, None),
        (17, {}, "takes 1 to 16 tokens"),  # from which these experts are sorted
        (1, {"batch_invariant": True}, "batch_invariant"),
        (1, {"allowed_backends": ["triton"]}, "triton has no moe_block kernel"),
    ],
)
@torch.no_grad()
def test_it_follows_the_choice(tokens, options, reason):
    model, args = summed(gated, dtype=torch.bfloat16), inputs(tokens, torch.bfloat16)
    report = fp4pass.explain(model, *args, target="sm90", **OPTIONS, **options)
    assert ("moe_block(" in report.graph) == (reason is None)
    assert reason is None or reason in str(report)


def test_not_where_a_gradient_may_be_needed():
    x, *picks = inputs()
    assert not fused(lower(summed(ungated), x.requires_grad_(), *picks, **OPTIONS))


def test_the_op_refuses_what_its_kernels_cannot_read():
    *first, logit, residual = next(moe_block.OP.samples("cpu", torch.float32)).calls[0]
    for last, message in (
        ((*first, logit, residual[:, 1:]), "residual must be 1 rows of 256"),
        ((*first, logit.half(), residual), "shared_logit must be 1 rows of 1 in torch.float32"),
        ((*first[:-1], residual, logit, residual), "as its output alone"),
        ((*first[:-16], *[None] * 16, logit, residual), "no shared expert"),
    ):
        with pytest.raises(fp4pass.Error, match=message):
            moe_block.OP.emitted(*last, "cpu", "reference")


class Block(torch.nn.Module):
    """The MoE half of a family's layer, without its norm."""

    def __init__(self, family, **settings):
        super().__init__()
        self.mlp = fp4pass.quantize(tiny_family(family, **settings), "nvfp4").model.layers[1].mlp
        for name, tensor in self.mlp.state_dict().items():
            if name.startswith(("gate.", "router.")):  # some start as zeros
                tensor.normal_(std=0.15)

    def forward(self, x):
        out = self.mlp(x)
        return x + (out[0] if isinstance(out, tuple) else out)


FAMILIES = {
    "qwen3_moe": ({"norm_topk_prob": True}, "residual"),
    "qwen3_5_moe_text": ({}, "path logit residual"),
    "qwen3_next": ({"shared_expert_intermediate_size": 48}, "output logit residual"),
    "mixtral": ({}, "residual"),
    "gpt_oss": ({}, "residual"),
    "deepseek_v3": ({"n_routed_experts": 8, "n_group": 2}, "path residual"),
    "glm4_moe": ({}, "path residual"),
}


@both_tracers
@pytest.mark.parametrize("family", FAMILIES)
def test_only_linears_and_views_remain_of_a_family(family, tracer):
    settings, expected = FAMILIES[family]
    model, x = Block(family, **settings), torch.randn(1, 1, H)
    found = check(model, x, tracer=tracer, fusions="all", **ON_REFERENCE)
    assert parts(found) == expected
    ops = [op for op in found.ops if op not in ("view", "reshape", "getitem")]
    launches = {"lowered_linear", "fused_linear", "routing", "moe_block"}
    assert set(ops) - {"_assert_tensor_metadata"} <= launches
    assert "routing" in ops


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_through_inductor(device):
    """This router is in float32, so that no tie makes eager mode pick other experts."""
    model = Block("deepseek_v3", **FAMILIES["deepseek_v3"][0]).bfloat16().to(device)
    options = {"fusions": "all", **(ON_REFERENCE if device == "cpu" else {})}
    compiled = torch.compile(model, backend="fp4pass", fullgraph=True, options=options)
    for tokens in (1, 5) if device == "cuda" else (1,):
        x = torch.randn(1, tokens, H, dtype=torch.bfloat16, device=device)
        assert relative_error(compiled(x), model(x)) < 2**-7
    assert "moe_block(" in fp4pass.explain(model, x, **options).graph
