"""What is shown at the traced size must hold at the others, or be guarded, or be left alone."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fp4pass
from tests.recognise import test_expert_blocks as blocks
from tests.recognise import test_scaled_mm as scaled
from tests.support.helpers import relative_error
from tests.support.tracing import Module, both_tracers, lower

E4M3 = torch.float8_e4m3fn


@torch.no_grad()
def at_two_sizes(model, first, second, tracer, axes=None, **options):
    """Lowers for `first`, and checks both. By default each argument's first axis is dynamic."""
    axes = axes or [{0: Dim.DYNAMIC}] * len(first)
    dynamic = True if tracer == "compile" else (tuple(axes),)
    found = lower(model, *first, tracer=tracer, dynamic=dynamic, **options)
    for args in (first, second):
        assert relative_error(found.run(*args), model(*args)) < 1e-5
    return found


ROWS = {
    "start": lambda w, i: w[torch.arange(i, i + 16)],
    "keywords": lambda w, i: w.index_select(0, torch.arange(end=i + 16, start=i)),
    "step": lambda w, i: w[torch.arange(0, 16 * i, i)],
    "narrow": lambda w, i: w.narrow(0, i, 16),
}


@both_tracers
@pytest.mark.parametrize("rows", ROWS)
def test_an_integer_that_picks_rows(rows, tracer):
    def forward(m, x, given):
        return F.linear(x, ROWS[rows](m.data.float(), given.shape[0]) * m.scale)

    model = Module(forward, data=torch.randn(64, 64).to(E4M3), scale=torch.tensor(0.37))
    first, second = ((torch.randn(5, 64), torch.zeros(n)) for n in (3, 4))
    at_two_sizes(model, first, second, tracer, [None, {0: Dim.AUTO}])


def zeroed(h):
    h = h.clone()
    h[6:] = 0
    return h


def tokens_of(h):
    return torch.arange(h.shape[0])


CAPACITIES = {  # none changes three tokens
    "mask": lambda h: h * (tokens_of(h) < 6)[:, None, None],
    "quotient": lambda h: h * (1 - tokens_of(h) // 6)[:, None, None],
    "table": lambda h: h * torch.cat([torch.ones(6), torch.zeros(6)])[tokens_of(h)][:, None, None],
    "clamped rows": lambda h: h[tokens_of(h).clamp(max=5)],
    "written": zeroed,
}


@both_tracers
@pytest.mark.parametrize("capacity", CAPACITIES)
def test_an_expert_block_that_treats_later_tokens_differently(capacity, tracer):
    if (capacity, tracer) == ("written", "export"):
        pytest.skip("export itself limits the tokens to 6")
    model = blocks.einsum_block()
    model.adapt = lambda m, x, ids, gate, up: (gate, CAPACITIES[capacity](up))
    found = at_two_sizes(model, blocks.inputs(3), blocks.inputs(9), tracer)
    assert found.ops.count("lowered_experts") >= 3


@both_tracers
def test_an_expert_block_that_moves_every_token_alike_is_one_op(tracer):
    model = blocks.einsum_block()
    model.adapt = lambda m, x, ids, gate, up: (
        gate.transpose(0, 1).transpose(0, 1),
        up[tokens_of(up)],
    )
    assert len(at_two_sizes(model, blocks.inputs(3), blocks.inputs(9), tracer).layers) == 1


@both_tracers
def test_a_dynamic_top_k(tracer):
    axes = [None, {1: Dim.DYNAMIC}, {1: Dim.DYNAMIC}]
    at_two_sizes(blocks.einsum_block(), blocks.inputs(5, 2), blocks.inputs(5, 3), tracer, axes)


@both_tracers
def test_a_quantizer_that_drops_later_tokens(tracer):
    def quantize(m, x):
        keep = (tokens_of(x) < 6)[:, None]
        return ((x / m.input_scale).clamp(-448, 448) * keep).to(E4M3), m.input_scale

    model, _ = scaled.fp8_linear("fp8_tensor", quantize)
    first, second = ((torch.randn(n, scaled.K),) for n in (3, 9))
    assert "decode_input" in at_two_sizes(model, first, second, tracer, **scaled.EXACT).ops


def scores(m, q, keys):
    return q @ (keys.float() * 0.37).T


def cached(length):
    return torch.randn(2, 64), torch.randn(length, 64).to(E4M3)


@both_tracers
def test_an_fp8_input_of_dynamic_length(tracer):
    found = at_two_sizes(Module(scores), cached(8), cached(16), tracer, [None, {0: Dim.DYNAMIC}])
    assert len(found.layers) == (2 if tracer == "compile" else 0)  # a graph for each length


@torch.no_grad()
def test_a_size_that_is_marked_dynamic_is_not_guarded():
    q, keys = cached(8)
    torch._dynamo.mark_dynamic(keys, 0)
    assert "dynamic shape" in lower(Module(scores), q, keys).reasons


@torch.no_grad()
def test_lower_cannot_guard_once_dynamo_is_done():
    kept = []
    run = torch.compile(scores, backend=lambda *given: kept.append(given) or given[0], dynamic=True)
    run(None, *cached(8))
    assert not fp4pass.lower(*kept[0]).to_dict()["layers"]
