"""The delta rule reads queries and keys from before they were repeated for each value head."""

import pytest
import torch

from fp4pass.ops.delta_rule import OP
from tests.support.tracing import both_tracers, lower


def repeated(q, k):
    return q.repeat_interleave(2, dim=2), k.repeat_interleave(2, dim=2)


def tiled(q, k):
    return q.repeat(1, 1, 2, 1), k.repeat(1, 1, 2, 1)


def unequally(q, k):
    return q[:, :, :1].repeat_interleave(4, dim=2), k.repeat_interleave(2, dim=2)


def with_the_source_changed(q, k):
    copies = repeated(q, k)
    k.add_(1)
    return copies


def with_the_copy_changed(q, k):
    q, k = repeated(q, k)
    k[:, :, 0].add_(1)
    return q, k


class Rule(torch.nn.Module):
    def __init__(self, widen):
        super().__init__()
        self.widen = widen

    def forward(self, q, k, v, gate, state):
        heads, state = self.widen(q.clone(), k.clone()), state.clone()
        return OP.canonical(*heads, v, -gate, gate, state, None, None, True, ""), state + 0


@both_tracers
@pytest.mark.parametrize(
    "widen", [repeated, tiled, unequally, with_the_source_changed, with_the_copy_changed]
)
def test_only_plain_repeats_are_dropped(widen, tracer):
    shapes = (1, 3, 2, 8), (1, 3, 2, 8), (1, 3, 4, 6), (1, 3, 4), (1, 4, 8, 6)
    model, inputs = Rule(widen), [torch.rand(shape) for shape in shapes]
    found = lower(model, *inputs, tracer=tracer, fusions="kv_heads")
    torch.testing.assert_close(found.run(*inputs), model(*inputs))
    assert found.ops.count("lowered_delta_rule") == 1
    assert any("repeat" in op for op in found.ops) == (widen is not repeated)
