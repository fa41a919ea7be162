"""Key and value heads are not copied for each query head."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fp4pass
from tests.support.helpers import relative_error
from tests.support.tracing import Module, both_tracers, check, lower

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
%0 = getitem(k, [:, :, None])
%1 = getitem(v, [:, :, None])
%2 = unflatten(x, 1, [-1, 3])
%3 = squeeze(%2, 3)
%4 = squeeze(%0, 2)
%5 = squeeze(%1, 2)
%6 = scaled_dot_product_attention(%3, %4, %5, mask, scale=0.7)
%7 = flatten(%6, 1, 2)
%8 = unsqueeze(%7, 2)
return %8""",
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


def for_our_kernel(function, target="sm90", dtype=torch.bfloat16, requires_grad=False):
    """Lowered for a GPU, and so not run."""
    k, v, q = KEYS.to(dtype), -KEYS.to(dtype), Q.to(dtype).requires_grad_(requires_grad)
    model = Module(lambda m, q: function(q, m.k, m.v, m.mask), k=k, v=v, mask=MASK)
    with torch.set_grad_enabled(requires_grad):
        return lower(model, q, tracer="export", target=target, fusions="attention")


def test_our_kernel_golden():
    found = for_our_kernel(masked)
    assert_expected_inline(
        found.text,
        """\
%0 = unsqueeze(k, 2)
%1 = unsqueeze(v, 2)
%2 = squeeze(%0, 2)
%3 = squeeze(%1, 2)
%4 = attention(x, %2, %3, mask, 0.7, sm90, triton)
return %4""",
    )
    with pytest.raises(fp4pass.Error, match="lowered for sm90, but its tensors are on the CPU"):
        found.run(Q.bfloat16())


SPELLINGS = {
    "expanded": masked,
    "interleaved": lambda q, k, v, mask: attend(q, interleaved(k), interleaved(v)),
    "grouped by torch": lambda q, k, v, mask: attend(q, k, v, mask[0, 0], enable_gqa=True),
    "not grouped": lambda q, k, v, mask: attend(q[:, :2], k, v, attn_mask=mask),
    "repeated otherwise": lambda q, k, v, mask: attend(q, tiled(k), tiled(v)),
}
NOT_OURS = {
    **{name: NEAR_MISSES[name] for name in ("only the keys", "causal", "two positions")},
    "a mask for each head": lambda q, k, v, mask: masked(q, k, v, q[..., :5] > 0),
    "a mask that is added": lambda q, k, v, mask: masked(q, k, v, mask.to(q.dtype)),
    "narrower values": lambda q, k, v, mask: masked(q, k, v[..., :4], mask),
    "one cache for the batch": lambda q, k, v, mask: attend(q[:, :2], k[:1], v[:1]),
    "one query head": lambda q, k, v, mask: attend(q[:, :1], k, v),
    "dropout": lambda q, k, v, mask: attend(q[:, :2], k, v, dropout_p=0.5),
}


@pytest.mark.parametrize("function", SPELLINGS.values(), ids=SPELLINGS)
def test_our_kernel_takes(function):
    assert "attention" in for_our_kernel(function).ops


@pytest.mark.parametrize("function", NOT_OURS.values(), ids=NOT_OURS)
def test_our_kernel_leaves(function):
    assert "attention" not in for_our_kernel(function).ops


@pytest.mark.parametrize(
    "setting",
    [{"target": "sm75", "dtype": torch.float16}, {"dtype": torch.float32}, {"requires_grad": True}],
)
def test_our_kernel_needs(setting):
    assert "attention" not in for_our_kernel(masked, **setting).ops


@pytest.mark.parametrize("backend", ["triton", "reference", "direct"])
def test_our_kernel_obeys_allowed_backends(backend):
    model = Module(lambda m, q: masked(q, m.k, m.v, m.mask), k=KEYS, v=-KEYS, mask=MASK).half()
    options = {"target": "sm90", "fusions": "attention", "allowed_backends": [backend]}
    with torch.no_grad():
        graph = fp4pass.explain(model, Q.half(), **options).graph
    assert ("sm90, triton" in graph) == (backend == "triton")


@pytest.mark.gpu
@both_tracers
@pytest.mark.parametrize("function", SPELLINGS.values(), ids=SPELLINGS)
def test_our_kernel_in_a_graph(function, tracer):
    model = Module(lambda m, q: function(q, m.k, m.v, m.mask), k=KEYS, v=-KEYS, mask=MASK)
    q = Q.cuda().half()
    expected = model.half().float()(q.cpu().float()).half()
    found = check(model.cuda().half(), q, expected=expected, tracer=tracer, fusions="attention")
    assert "attention" in found.ops
