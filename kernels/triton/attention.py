"""Attention for one new position, which never reads what the mask hides.

The query heads that share a key and value head are the rows of one product. The cache's blocks are
dealt out to several programs in turn, so that one that is partly filled still keeps them all busy,
and a second launch merges their results. Both follow the online softmax: a running largest score,
and the sums that are relative to it.
"""

import math

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.chip import multiprocessors
from fp4pass.kernels.launchers.arguments import cdiv, next_power_of_2

_LOWEST = tl.constexpr(-1e38)  # a first largest score; -inf less itself would be NaN
_MOST_SPLITS = 32


@triton.jit
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    parts: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    mask_strides: tl.tuple,
    length: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """A part is a head's weighted sum, then its largest score and the sum of its weights."""
    batch, head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    splits, head = tl.num_programs(2), head.to(tl.int64)
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    in_query, query_head = (row < GROUP)[:, None] & (column < WIDTH), head * GROUP + row
    query += batch * query_strides[0] + query_head[:, None] * query_strides[1]
    queries = tl.load(query + column, in_query, other=0.0)
    keys += batch * key_strides[0] + head * key_strides[1] + column
    values += batch * value_strides[0] + head * value_strides[1] + column

    largest, total = tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        position = ((step * splits + split) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
        seen = position < length
        if mask is not None:
            at = batch * mask_strides[0] + position * mask_strides[1]
            seen = tl.load(mask + at, seen, other=0) != 0
        read = seen[:, None] & (column < WIDTH)
        k = tl.load(keys + position[:, None] * key_strides[2], read, other=0.0)
        v = tl.load(values + position[:, None] * value_strides[2], read, other=0.0)
        scores = tl.where(seen[None, :], tl.dot(queries, k.T) * scale, -float("inf"))
        earlier, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - largest[:, None]), tl.exp2(earlier - largest)
        total = total * fading + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * fading[:, None])

    parts += ((batch * tl.num_programs(1) * GROUP + query_head) * splits + split) * (COLUMNS + 4)
    tl.store(parts[:, None] + column, sums, (row < GROUP)[:, None])
    tl.store(parts + COLUMNS, largest, row < GROUP)
    tl.store(parts + COLUMNS + 1, total, row < GROUP)


@triton.jit
def _merge(
    parts: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A head that sees nothing gives zeros, as in torch."""
    head, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    parts += (head * SPLITS + tl.arange(0, SPLITS)) * (COLUMNS + 4)
    largest = tl.load(parts + COLUMNS)
    fading = tl.exp2(largest - tl.max(largest))
    total = tl.sum(tl.load(parts + COLUMNS + 1) * fading)
    sums = tl.sum(tl.load(parts[:, None] + column[None, :]) * fading[:, None], 0)
    tl.store(out + head * WIDTH + column, sums / tl.where(total == 0, 1, total), column < WIDTH)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """[B, H * G, 1, D] over [B, H, L, D]. `mask` is boolean, and broadcasts to [B, 1, 1, L]."""
    query, keys, values = (t if t.stride(3) == 1 else t.contiguous() for t in (query, keys, values))
    batch, heads, length, width = keys.shape
    mask = None if mask is None else mask.expand(batch, 1, 1, length)[:, 0, 0].view(torch.uint8)
    group = query.shape[1] // heads
    rows, columns = (max(16, next_power_of_2(size)) for size in (group, width))
    block = min(64, 8192 // columns)
    blocks, wanted = cdiv(length, block), 2 * multiprocessors(query.device) // heads
    splits = min(next_power_of_2(max(1, min(blocks, wanted))), _MOST_SPLITS)
    parts = query.new_empty((batch * heads * group, splits, columns + 4), dtype=torch.float32)
    out = query.new_empty(query.shape)
    with torch.cuda.device_of(query):
        _attend[(batch, heads, splits)](
            *(query, keys, values, mask, parts, query.stride(), keys.stride(), values.stride()),
            *(None if mask is None else mask.stride(), length, scale * math.log2(math.e)),
            *(group, width, rows, columns, block, cdiv(blocks, splits)),
            num_stages=2,
        )
        _merge[(len(parts),)](parts, out, width, columns, splits, num_warps=2)
    return out
