"""The counters of a cache are stepped together."""

import pytest
import torch
from expecttest import assert_expected_inline

from fp4pass.cli.generation import through_generate
from fp4pass.graph.nodes import op_name
from tests.support.checkpoints import tiny_model
from tests.support.generation import generated
from tests.support.tracing import Module, both_tracers, lower


def lowered(function, **options):
    """Also checks the results and the counters, over two calls."""
    ours, theirs = (Module(function, **{k: torch.tensor(ord(k)) for k in "abc"}) for _ in range(2))
    x = torch.arange(3)
    found = lower(ours, x, **{"fusions": "counters", **options})
    theirs.load_state_dict(ours.state_dict())
    for _ in range(2):
        assert torch.equal(found.run(x), theirs(x))
    assert list(ours.buffers()) == list(theirs.buffers())
    return found


def layers(m, x):
    for counter in (m.a, m.b, m.c):
        x = x * counter
        counter.add_(2)
    return x


@both_tracers
def test_golden(tracer):
    assert_expected_inline(
        lowered(layers, tracer=tracer).text,
        """\
%0 = mul(x, a)
%1 = mul(%0, b)
%2 = mul(%1, c)
%3 = _foreach_add_([a, b, c], 2)
return %2""",
    )


def test_switch():
    assert lowered(layers, fusions="norm").ops.count("add_") == 3


NEAR_MISSES = {
    "read afterwards": lambda m, x: (m.a.add_(1), x * m.a, m.b.add_(1))[1],
    "its result is read": lambda m, x: (x * m.a.add_(1), m.b.add_(1))[0],
    "a view is read": lambda m, x: (view := m.a[None], m.a.add_(1), x * view, m.b.add_(1))[2],
    "other steps": lambda m, x: (m.a.add_(1), m.b.add_(2), m.c.add_(1, alpha=3), x + 1)[3],
    "stepped twice": lambda m, x: (m.a.add_(1), m.a.add_(1), x + 1)[2],
}


@both_tracers
@pytest.mark.parametrize("function", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses(function, tracer):
    assert "_foreach_add_" not in lowered(function, tracer=tracer).ops


def test_a_decode_step_has_one(graphs):
    model = tiny_model("llama", num_hidden_layers=2)
    prompt, answer = [1, 2], []
    through_generate(model, True, ["counters"])(torch.tensor([prompt]), 5, answer.append)
    assert answer == generated(model, prompt, 5)
    (graph,) = graphs
    names = list(map(op_name, graph.graph.nodes))
    assert (names.count("_foreach_add_"), names.count("add_")) == (1, 0)
