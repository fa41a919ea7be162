"""Attention over a KV cache: the definition against torch, and the kernels against the definition."""

import pytest
import torch
import torch.nn.functional as F

from fp4pass.kernels.triton import cached_attention as kernels
from fp4pass.lowering.targets import ARCHS, arch_of
from fp4pass.ops.cached_attention import definition
from tests.support.helpers import relative_error
from tests.support.under_test import INTERPRETING, halves

DEVICE = "cpu" if INTERPRETING else "cuda"
on_a_gpu = (lambda test: test) if INTERPRETING else pytest.mark.gpu
KINDS = {
    "plain": {},
    "window": {"window": 37},
    "window of one": {"window": 1},
    "sinks and cap": {"sinks": True, "softcap": 2.0},
    "odd sizes": {"group": 3, "width": 24, "value_width": 40},
}
if not INTERPRETING:
    KINDS |= {
        "wide": {"group": 8, "width": 256, "value_width": 256},
        "128": {"width": 128, "value_width": 128},
    }


@pytest.fixture(params=[torch.float16] if INTERPRETING else [torch.float16, torch.bfloat16])
def dtype(request, monkeypatch):
    if INTERPRETING:
        monkeypatch.setattr(kernels.decode, "multiprocessors", lambda device: 6)
    return request.param


def operands(
    tokens, starts, counts, group=2, width=16, value_width=16, window=0, softcap=0.0, sinks=False
):
    """What the cache does not hold yet is NaN. A sequence without tokens has no row."""
    batch, slots = len(starts), window or max(starts) + tokens
    query = halves(batch, 2 * group, tokens, width).transpose(1, 2)
    key, value = halves(batch, tokens, 2, width + value_width).split([width, value_width], -1)
    cache = [halves(batch, 2, slots, size) for size in (width, value_width)]
    rows = [batch - 1 - b if count else 10**6 for b, count in enumerate(counts)]
    for row, start in zip(reversed(range(batch)), starts, strict=True):
        cache[0][row, :, start:] = cache[1][row, :, start:] = torch.nan
    where = map(torch.tensor, (rows, starts, counts))
    return [
        query,
        key,
        value,
        *cache,
        *where,
        halves(2 * group) if sinks else None,
        0.3,
        softcap,
        window,
    ]


def chip():
    return ARCHS["sm80"] if INTERPRETING else arch_of(torch.device("cuda"))


def check(given, dtype):
    """The weights and the result are each rounded once, and once more between two kernels."""

    def moved(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.to(DEVICE, dtype if x.is_floating_point() else None)

    ours = list(map(moved, given))
    assert (
        relative_error(kernels.attend(*ours, chip()), definition(*given)) < torch.finfo(dtype).eps
    )
    for actual, expected in zip(ours[3:5], given[3:5], strict=True):
        torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("window", [0, 5])
def test_the_definition_in_any_chunks_is_causal_attention(window):
    query, key, value = torch.randn(1, 300, 4, 8), *torch.randn(2, 1, 300, 2, 8)
    behind = torch.arange(300)[:, None] - torch.arange(300)
    mask = (behind >= 0) & (behind < (window or 300))
    heads_first = (t.transpose(1, 2) for t in (query, key, value))
    expected = F.scaled_dot_product_attention(*heads_first, mask, scale=0.3, enable_gqa=True)
    cache, pieces = torch.zeros(2, 1, 2, window or 300, 8), []
    for start, end in ((0, 3), (3, 4), (4, 290), (290, 291), (291, 300)):
        new = (F.pad(t[:, start:end], (0, 0, 0, 0, 0, 2), value=9) for t in (query, key, value))
        where = torch.tensor([[0], [start], [end - start]])
        out = definition(*new, *cache, *where, None, 0.3, 0.0, window)
        assert not out[:, -2:].any()
        pieces.append(out[:, :-2])
    assert relative_error(torch.cat(pieces, 1), expected.transpose(1, 2)) < 1e-6


@on_a_gpu
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_ragged_decode_step(kind, dtype):
    longest = 200 if INTERPRETING else 5000
    check(operands(1, [longest], [1], **kind), dtype)
    check(operands(1, [0, 64, 7, 37], [1, 1, 0, 1], **kind), dtype)


@on_a_gpu
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_padded_chunks_after_a_prefix(kind, dtype):
    check(operands(140, [0, 75, 9], [70, 131, 0], **kind), dtype)
    check(operands(3, [30], [2], **kind), dtype)


@on_a_gpu
@pytest.mark.parametrize("kind", [KINDS["plain"], KINDS["odd sizes"], {"sinks": True}])
def test_it_goes_on_from_another_kernels_result(kind, dtype, monkeypatch):
    def in_plain_torch(query, key, value, scale, chip):
        q, k, v = (
            t.float().repeat_interleave(query.shape[2] // t.shape[2], 2)
            for t in (query, key, value)
        )
        scores = torch.einsum("bthd,blhd->bhtl", q, k) * scale
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        out = torch.einsum("bhtl,blhd->bthd", scores.softmax(-1), v)
        return out.to(dtype).contiguous(), scores.logsumexp(-1)

    monkeypatch.setattr(kernels.prefill, "causal_attention", in_plain_torch)
    check(operands(70, [0, 75], [70, 31], **kind), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128, 256])
def test_long_chunks_start_on_cudnn(width, dtype, monkeypatch):
    real, used = kernels.prefill.causal_attention, []
    monkeypatch.setattr(
        kernels.prefill, "causal_attention", lambda *a: used.append(real(*a)) or used[-1]
    )
    check(operands(4096, [333], [3900], width=width, value_width=width, sinks=True), dtype)
    assert (used[0] is not None) == (chip().has("wgmma") or chip().has("tcgen05"))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [13, 32, 72, 100, 192])
@pytest.mark.parametrize("value_width", [13, 32, 72, 128])
def test_heads_of_any_width(width, value_width, dtype):
    """Triton does not pipeline the loads of unaligned rows, so those builds differ the most."""
    check(operands(200, [150], [190], width=width, value_width=value_width), dtype)


@on_a_gpu
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("tokens", [1, 5])
def test_scores_far_from_zero(sign, tokens, dtype):
    given = operands(tokens, [100], [tokens], sinks=sign > 0)
    given[0].fill_(64), given[1].fill_(sign * 100)
    given[3][:, :, :100] = sign * (64 + torch.arange(100.0))[:, None]
    check(given, dtype)
