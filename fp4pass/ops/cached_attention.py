"""`cached_attention`: causal attention of new tokens over a KV cache, which it extends in place.

    query, key, value     [B, T, heads, D], for the new tokens
    keys, values          [R, key heads, slots, D], the cache. Position p is in slot p % slots
    rows, starts, counts  [B]: each sequence's row of the cache, the tokens that it holds already,
                          and how many of the T are real

Padding gives zeros, and must be finite. A sequence with no real token leaves the cache alone, and
its row need not exist. With a `window`, a token sees that many positions, itself included, and the
cache has that many slots. A `softcap` or `window` of zero is none.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels.errors import Error
from fp4pass.lowering.problem import Sizes
from fp4pass.ops.op import BoundOp, Sample

_QUERIES = 256  # at a time, to bound the scores' memory


def definition(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: Tensor,
    starts: Tensor,
    counts: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    window: int,
) -> Tensor:
    out, slots = query.new_zeros((*query.shape[:3], value.shape[3])), keys.shape[2]
    wide = torch.promote_types(query.dtype, torch.float32)
    for b, (row, start, count) in enumerate(torch.stack((rows, starts, counts), 1).tolist()):
        if count == 0:
            continue
        held = min(start, slots)
        at = torch.arange(start - held, start + count, device=query.device)
        seen = []
        for cache, new in ((keys[row], key[b, :count]), (values[row], value[b, :count])):
            seen.append(torch.cat((cache[:, at[:held] % slots], new.transpose(0, 1)), 1).to(wide))
            cache[:, at[held:][-slots:] % slots] = new[-slots:].transpose(0, 1)
        for first in range(0, count, _QUERIES):
            tokens = slice(first, min(first + _QUERIES, count))
            behind = at[held:][tokens, None] - at
            hidden = (behind < 0) | (behind >= window) if window else behind < 0
            queries = query[b, tokens].to(wide) * scale
            out[b, tokens] = _attend(queries, seen[0], seen[1], hidden, sinks, softcap)
    return out


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, sinks: Tensor | None, cap: float
) -> Tensor:
    """[T, H, D] over [key heads, L, D], less the [T, L] pairs that are `hidden`."""
    scores = torch.einsum("thgd,hld->hgtl", query.unflatten(1, (len(keys), -1)), keys)
    if cap:
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:  # one more score, whose value is zero
        extra = sinks.to(scores.dtype).reshape(len(keys), -1, 1, 1).expand(-1, -1, len(query), 1)
        scores = torch.cat((scores, extra), -1)
    weights = scores.softmax(-1)[..., : keys.shape[1]]
    return torch.einsum("hgtl,hld->thgd", weights, values).flatten(1, 2)


def sizes(query: Tensor, key: Tensor, value: Tensor) -> Sizes:
    group, width = query.shape[2] // key.shape[2], max(query.shape[3], value.shape[3])
    return Sizes.of(OP.name, query.dtype, group=int(group), width=int(width))


def _problem(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, *rest: Any
) -> Sizes:
    if len({tensor.dtype for tensor in (query, key, value, keys, values)}) > 1:
        raise Error("the queries, keys and values of cached_attention must have one dtype")
    if not (keys.is_contiguous() and values.is_contiguous()):
        raise Error("the cache of cached_attention must be contiguous")
    return sizes(query, key, value)


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    """A decode step and two chunks, of which the longer reaches cuDNN where there is one."""
    random = functools.partial(torch.randn, dtype=dtype, device=device)
    integers = functools.partial(torch.tensor, device=device)
    calls: list[tuple[Any, ...]] = []
    for tokens in (1, 70, 4096 if device.type == "cuda" else 300):
        new = random(2, tokens, 4, 64), random(2, tokens, 2, 64), random(2, tokens, 2, 64)
        batch = integers([2, 0]), integers([300, 5]), integers([tokens, -(-tokens // 2)])
        calls.append((*new, *random(2, 3, 2, 300 + tokens, 64), *batch, random(4), 0.2, 0.0, 0))
        calls.append((*new, *random(2, 3, 2, 50, 64), *batch, None, 0.2, 3.0, 50))
    yield Sample(_problem(*calls[0]), calls)


OP = BoundOp(
    name="cached_attention",
    operands="Tensor query, Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, "
    "Tensor rows, Tensor starts, Tensor counts, Tensor? sinks, float scale, float softcap, "
    "int window",
    definition=definition,
    empty=lambda query, key, value, *rest: query.new_empty((*query.shape[:3], value.shape[3])),
    problem=_problem,
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
)
