"""Key and value heads are not copied for each query head."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers import relative_error
from tracing import Module, both_tracers, check

Q, KEYS, VALUES = torch.randn(2, 6, 1, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 4)
MASK = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]]).bool().view(2, 1, 1, 5)
attend = F.scaled_dot_product_attention


def expanded(t):
    batch, heads, length, width = t.shape
    return t[:, :, None].expand(batch, heads, 3, length, width).reshape(batch, -1, length, width)


def interleaved(t):
    return t.repeat_interleave(3, dim=1)


def lowered(function, q=Q, **options):
    model = Module(lambda m, q: function(q, m.k, m.v, m.mask), k=KEYS, v=VALUES, mask=MASK)
    return check(model, q, **{"fusions": "kv_heads", **options})


def masked(q, k, v, mask):
    return attend(q, expanded(k), expanded(v), mask, scale=0.7)


def test_golden():
    assert_expected_inline(
        lowered(masked).text,
        """\
%0 = getitem(k, [slice(None, None, None), slice(None, None, None), None])
%1 = getitem(v, [slice(None, None, None), slice(None, None, None), None])
%2 = unflatten(x, 1, [-1, 3])
%3 = squeeze(%2, 3)
%4 = squeeze(%0, 2)
%5 = squeeze(%1, 2)
%6 = scaled_dot_product_attention(%3, %4, %5, mask)
%7 = flatten(%6, 1, 2)
%8 = unsqueeze(%7, 2)""",
    )


def test_switch():
    assert lowered(masked, fusions="norm").ops.count("expand") == 2


@both_tracers
@pytest.mark.parametrize("repeat", [expanded, interleaved])
def test_spellings(repeat, tracer):
    def twice(q, k, v, mask):
        scores = (q @ repeat(k).transpose(2, 3)).masked_fill(~mask, -torch.inf)
        written_out = torch.matmul(scores.softmax(-1), repeat(v))
        return written_out.view(2, 24), attend(q, repeat(k), repeat(v), attn_mask=mask[0, 0])

    assert not {"expand", "repeat_interleave"} & set(lowered(twice, tracer=tracer).ops)


@torch.no_grad()
def test_the_length_and_the_batch_stay_dynamic():
    model = Module(lambda m, q, k: attend(q, expanded(k), expanded(k)))
    q, k = torch.randn(3, 6, 1, 8), torch.randn(3, 2, 7, 8)
    for tensor, axis in ((q, 0), (k, 0), (k, 2)):
        torch._dynamo.mark_dynamic(tensor, axis)
    found = check(model, q, k, fusions="kv_heads")
    assert relative_error(found.run(Q, KEYS), model(Q, KEYS)) < 1e-5
    assert len(found.graphs) == 1 and "expand" not in found.ops


def tiled(t):
    return t[:, None].expand(2, 3, 2, 5, -1).reshape(2, 6, 5, -1)


def cache_written(q, k, v, mask):
    k = k.clone()
    keys = expanded(k)
    k.mul_(2)
    return attend(q, keys, expanded(v))


NEAR_MISSES = {
    "heads in another order": lambda q, k, v, mask: attend(q, tiled(k), tiled(v)),
    "only the keys": lambda q, k, v, mask: attend(q, expanded(k), tiled(v)),
    "causal": lambda q, k, v, mask: attend(q, expanded(k), expanded(v), is_causal=True),
    "a mask for each head": lambda q, k, v, mask: attend(q, expanded(k), expanded(v), q[..., :5]),
    "two positions": lambda q, k, v, mask: masked(torch.cat([q, -q], 2), k, v, mask),
    "one query head": lambda q, k, v, mask: q[:, :1] @ expanded(k).mT,
    "repeated positions": lambda q, k, v, mask: q[:, :2] @ k.repeat_interleave(3, 2).mT,
    "cache written": cache_written,
    "copy written": lambda q, k, v, mask: attend(q, expanded(k).mul_(2), expanded(v)),
}


@pytest.mark.parametrize("function", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses(function):
    assert not lowered(function).reports[0].to_dict()["fused"]
