"""The delta rule against its recurrence in float64: as defined, on a GPU, or in the interpreter.

A chunk rounds six things on the way to a result: the state, M, P, what the state misses, the updates
and the result. Each costs at most half an epsilon, and they are independent.
"""

import pytest
import torch
import torch.nn.functional as F

import fp4pass
from fp4pass.ops.delta_rule import OP
from tests.support.helpers import relative_error
from tests.support.sequences import Way, each_way, poison_padding, ragged
from tests.support.under_test import INTERPRETING, halves

ROUNDINGS = 6**0.5 / 2


def exact(query, key, value, g, beta, state, normalize):
    """One sequence's results, [T, H, V], and its new state."""
    q, k, v, g, beta, state = (x.cpu().double() for x in (query, key, value, g, beta, state))
    if normalize:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    out = torch.empty_like(v)
    for t in range(len(v)):
        state = state * g[t, :, None, None].exp()
        update = beta[t, :, None] * (v[t] - torch.einsum("hkv,hk->hv", state, k[t]))
        state = state + torch.einsum("hk,hv->hkv", k[t], update)
        out[t] = torch.einsum("hkv,hk->hv", state, q[t]) / q.shape[-1] ** 0.5
    return out, state


def random_inputs(way, batch, length, key_heads=1, heads=1, key_width=32, width=16):
    """Queries, keys and values are slices of one tensor, as they are of the convolution's result."""
    widths = [key_heads * key_width] * 2 + [heads * width]
    q, k, v = halves(batch, length, sum(widths)).to(way.device, way.dtype).split(widths, -1)
    g, beta = torch.randn(2, batch, length, heads)
    q, k = (x.unflatten(-1, (key_heads, key_width)) for x in (q, k))
    return q, k, v.unflatten(-1, (heads, width)), -F.softplus(g - 4), beta.sigmoid().to(way.dtype)


def error_of(way, inputs, normalize=True):
    """The larger of those of the results and of the new state, for one sequence."""
    _, key, value, *_ = inputs
    state = torch.randn(1, value.shape[2], key.shape[3], value.shape[3], device=way.device)
    expected, new = exact(*(x[0] for x in inputs), state[0], normalize)
    actual = way.run(OP, *inputs, state, None, None, normalize)
    errors = relative_error(actual[0], expected), relative_error(state[0], new)
    return torch.tensor(errors).max() / way.eps


@each_way
@pytest.mark.parametrize("length", [1, 128, 150])
def test_a_ragged_batch(way, length):
    """Unused states must stay as they are."""
    rows, counts = ragged(length)
    inputs = random_inputs(way, 4, length, key_heads=2, heads=4)
    for x in inputs:
        poison_padding(x, counts)
    state = torch.randn(5, 4, 32, 16, device=way.device)
    expected, new = torch.zeros(inputs[2].shape), state.to("cpu", copy=True)
    for b in counts.nonzero()[:, 0]:
        real = (x[b, : counts[b]] for x in inputs)
        expected[b, : counts[b]], new[rows[b]] = exact(*real, state[rows[b]], True)
    actual = way.run(OP, *inputs, state, rows, counts, True)
    assert relative_error(actual, expected) < ROUNDINGS * way.eps
    assert relative_error(state, new) < ROUNDINGS * way.eps
    assert torch.equal(state[1:3].cpu(), new[1:3]) and not actual[expected == 0].any()


@each_way
@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize(("key_width", "width"), [(128, 128), (128, 40), (5, 3), (96, 192)])
def test_head_sizes(way, length, key_width, width):
    assert error_of(way, random_inputs(way, 1, length, 1, 1, key_width, width)) < ROUNDINGS


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("key_width", [16, 32, 64, 96, 128])
@pytest.mark.parametrize("width", [16, 32, 64])
@pytest.mark.parametrize("less", [0, 3], ids=["aligned", "unaligned"])
def test_builds_of_the_scan(dtype, key_width, width, less):
    """Each is a build of its own, and Triton does not pipeline the loads of unaligned rows."""
    way = Way("triton", "cuda", dtype)
    assert error_of(way, random_inputs(way, 1, 200, 1, 2, key_width, width - less)) < ROUNDINGS


@each_way
@pytest.mark.parametrize("length", [1, 70])
def test_without_normalization(way, length):
    q, k, *rest = random_inputs(way, 1, length)
    assert error_of(way, (q, k / 8, *rest), normalize=False) < ROUNDINGS


@each_way
@pytest.mark.parametrize("decay", ["none", "strong", "total at times"])
def test_decays(way, decay):
    q, k, v, g, beta = random_inputs(way, 1, 200 if INTERPRETING else 1000)
    spikes = torch.where(torch.rand(g.shape) < 0.05, -torch.inf, g)
    g = {"none": 0 * g, "strong": -20 * torch.rand(g.shape), "total at times": spikes}[decay]
    assert error_of(way, (q, k, v, g, beta)) < ROUNDINGS


@each_way
def test_short_keys_with_large_values(way):
    """A key's factor times a value is beyond float16."""
    q, k, v, g, beta = random_inputs(way, 1, 70)
    k[:, ::3] *= 2**-12
    k[:, ::5] = 0
    assert error_of(way, (q, k, 256 * v, g, beta)) < ROUNDINGS


@each_way
@pytest.mark.parametrize("least_beta", [0.0, 0.9, 1.0])
def test_one_key_over_and_over(way, least_beta):
    """The worst case. The 64 updates of a chunk cancel, but their roundings add up."""
    q, k, v, g, beta = random_inputs(way, 1, 200)
    inputs = (
        k[:, :1].expand_as(q),
        k[:, :1].expand_as(k),
        v,
        0 * g,
        least_beta + (1 - least_beta) * beta,
    )
    assert error_of(way, inputs) < 64**0.5 / 2


@pytest.mark.parametrize(
    ("index", "operand", "message"),
    [
        (1, torch.ones(1, 3, 3, 8), "H a multiple of Hk"),
        (0, torch.ones(1, 3, 2, 8).half(), "query is torch.float16"),
        (3, torch.ones(1, 3, 2), r"g must have the shape \[1, 3, 4\]"),
        (5, torch.ones(1, 4, 8, 6).half(), "state must be float32"),
        (7, torch.ones(2, dtype=torch.int64), r"counts must have the shape \[1\]"),
    ],
)
def test_bad_operands(index, operand, message):
    shapes = (1, 3, 2, 8), (1, 3, 2, 8), (1, 3, 4, 6), (1, 3, 4), (1, 3, 4), (1, 4, 8, 6)
    operands = [*map(torch.ones, shapes), None, None, True, ""]
    operands[index] = operand
    with pytest.raises(fp4pass.Error, match=message):
        OP.canonical(*operands)
