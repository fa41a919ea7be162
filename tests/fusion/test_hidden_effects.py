"""No fusion moves a read across a write, and none depends on how a call is spelled."""

import pytest
import torch
import torch.nn.functional as F

from tests.fusion.test_launches import X, block, fused
from tests.graph.test_flow import step
from tests.support.tracing import Module, both_tracers, check

aten = torch.ops.aten
WRITES = {
    "dropout": lambda x: F.dropout(x, 0.1, training=False).add_(1),
    "batch_norm": lambda x: F.batch_norm(x[0].cos(), x[0, 0], x[0, 1], training=True),
    "instance_norm": lambda x: F.instance_norm(x.cos().mT, x[0, 0], x[0, 1]),
    "embedding": lambda x: F.embedding(torch.tensor([0]), x[0], max_norm=0.5),
    "a custom op": lambda x: step(x.cos(), x),
}


def between_two_linears(function):
    def forward(m, x):
        x = x * 2
        first = m.a(x)
        function(x)
        return first, m.b(x)

    return block(forward)


@both_tracers
@pytest.mark.parametrize("name", WRITES)
def test_a_linear_is_not_moved_above_a_write(name, tracer):
    assert not fused(check(between_two_linears(WRITES[name]), X, tracer=tracer, fusions="all"))


@both_tracers
def test_an_op_that_declares_its_writes_hinders_nothing_else(tracer):
    model = between_two_linears(lambda x: step(F.dropout(x[0], 0.1, training=False), x[0].cos()))
    assert fused(check(model, X, tracer=tracer, fusions="all")) == [("ab", "shared_input")]


@both_tracers
def test_an_input_that_is_transposed_in_place_later(tracer):
    def forward(m, x):
        x = x * 2
        y = m.a(x) + x
        return y, x.transpose_(1, 2)

    check(block(forward), X, tracer=tracer, fusions="all")


@both_tracers
def test_a_layer_written_with_keywords(tracer):
    def forward(m, x):
        mean = torch.mean(axis=[-1], input=torch.pow(input=x, exponent=2), keepdims=True)
        h = torch.mul(other=m.w, input=x.mul(other=torch.rsqrt(input=mean.add(0.3, alpha=1))))
        gated = aten.mul(self=F.silu(input=m.a(h), inplace=False), other=m.b(h))
        return torch.add(other=m.c(gated), input=x)

    found = check(block(forward), X, tracer=tracer, fusions="all")
    assert fused(found) == [("ba", "activation", "norm"), ("c", "residual")]


@both_tracers
@pytest.mark.parametrize(
    "transpose",
    [
        lambda k: torch.transpose(input=k, dim0=2, dim1=3),
        lambda k: aten.transpose(self=k, dim0=-1, dim1=-2),
        lambda k: torch.permute(dims=(0, 1, -1, -2), input=k),
    ],
)
def test_attention_written_with_keywords(transpose, tracer):
    def scores(m, q, k):
        keys = torch.repeat_interleave(input=k, dim=-3, repeats=2)
        return torch.matmul(other=transpose(keys), input=q)

    q, k = torch.randn(2, 4, 1, 8), torch.randn(2, 2, 5, 8)
    assert fused(check(Module(scores), q, k, tracer=tracer, fusions="all")) == [("", "kv_heads")]
