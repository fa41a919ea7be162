"""One rewrite with two results and a write, as a fused op with a state needs it."""

import operator

import pytest
import torch

from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import argument, op_name
from fp4pass.graph.rewrite import Rewrite, apply, keeps_order
from tests.support.tracing import Module, both_tracers


@torch.library.custom_op("rewrite_test::step", mutates_args=["state"])
def step(x: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    state.add_(x.exp())
    return x.sin(), x.cos()


step.register_fake(lambda x, state: (torch.empty_like(x), torch.empty_like(x)))


def fuse(module):
    named = {op_name(node): node for node in module.graph.nodes}
    sin, cos, exp, write = (named[name] for name in ("sin", "cos", "exp", "add_"))

    def emit(build):
        both = build(torch.ops.rewrite_test.step.default, argument(sin, 0), argument(write, 0))
        return [build(operator.getitem, both, index) for index in range(2)]

    flow, rewrite = Flow(module), Rewrite(sin, (sin, cos), emit, covered=(exp,), writes=(write,))
    if keeps_order(flow, rewrite):
        apply(module.graph, flow, [rewrite])
    module.graph.lint()
    module.recompile()
    return [op_name(node) for node in module.graph.nodes if node.op.startswith("call")]


def fused_ops(function, tracer):
    """The ops that are left, once the results and the state have been compared with eager mode."""
    model, ops = Module(lambda m, x, state: function(x, state)), []
    ours, theirs = torch.randn(2, 4).repeat(2, 1, 1)
    ours, theirs = ([t.clone() for t in pair] for pair in (ours, theirs))
    if tracer == "export":
        run = torch.export.export(model, tuple(ours)).module()
        ops += fuse(run)
    else:
        run = torch.compile(model, backend=lambda gm, _: ops.extend(fuse(gm)) or gm, fullgraph=True)
    torch.testing.assert_close((run(*ours), ours), (model(*theirs), theirs))
    return ops


def adjacent(x, state):
    first = x.sin()
    state.add_(x.exp())
    return first * x.cos(), state * 2


def read_before_the_write(x, state):
    first, old = x.sin(), state[:2] * 2
    state.add_(x.exp())
    return first * x.cos(), old


def written_between_the_results(x, state):
    first = x.sin()
    state.add_(x.exp())
    x[:2].mul_(2)
    return first * x.cos()


@both_tracers
def test_results_and_writes_move_to_one_op(tracer):
    ops = fused_ops(adjacent, tracer)
    assert "rewrite_test::step" in ops and not {"sin", "cos", "exp", "add_"} & set(ops)


@both_tracers
def test_a_covered_node_stays_for_its_other_users(tracer):
    def shared(x, state):
        first = x.sin()
        state.add_(grown := x.exp())
        return first * x.cos(), grown

    assert {"rewrite_test::step", "exp"} <= set(fused_ops(shared, tracer))


@both_tracers
@pytest.mark.parametrize("function", [read_before_the_write, written_between_the_results])
def test_nothing_moves_past_a_read_or_a_write(function, tracer):
    assert "rewrite_test::step" not in fused_ops(function, tracer)
