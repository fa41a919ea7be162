"""Attention for chunks of a prompt: `_prefill` for each block of queries, then `_append`."""

from typing import NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.chip import Chip
from fp4pass.kernels.cudnn_attention import causal_attention
from fp4pass.kernels.launchers.arguments import cdiv
from fp4pass.kernels.triton.cached_attention.shared import (
    LOG2_E,
    Call,
    add_block,
    base_2_scores,
    cached,
    columns,
    load_rows,
    nothing_seen,
    with_sink,
)

_APPENDED = 16  # tokens for each program


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


@triton.jit
def _sweep(
    state: tl.tuple,
    queries: tl.tensor,
    places: tl.tensor,
    source: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    RING: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Adds keys `begin` to `end` of a source to the state. `places` are the queries' among those.

    Unless MASKED, they must be whole blocks that every query sees.
    """
    keys, key_stride, values, value_stride = source
    for first in range(begin, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        slot = at % HEAD.window if RING else at
        valid = at < end if MASKED else None
        k = load_rows(keys, slot * key_stride, valid, HEAD.width)
        v = load_rows(values, slot * value_stride, valid, HEAD.value_width)
        scores = base_2_scores(tl.dot(queries, k.T), scale, HEAD.softcap)
        if MASKED:
            behind = places[:, None] - at[None, :]
            seen = (at < end)[None, :] & (behind >= 0)
            if HEAD.window:
                seen = seen & (behind < HEAD.window)
            scores = tl.where(seen, scores, -float("inf"))
        state = add_block(state, scores, v)
    return state


@triton.jit
def _head_of(x: tl.tensor, strides: tl.tuple, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Of [B, T, H, ...]."""
    return x + sequence.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]


@triton.jit(do_not_specialize=["slots", "tokens"])
def _prefill(
    new: tl.tuple,
    strides: tl.tuple,
    cache: tl.tuple,
    batch: tl.tuple,
    sinks: tl.tensor,
    own: tl.tensor,
    own_strides: tl.tuple,
    own_log_totals: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HEAD: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`own`, if given, is the new tokens' attention over each other, which is then not repeated."""
    head, b = tl.program_id(0), tl.program_id(2)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES  # the longest sweeps start first
    token, key_head = first + tl.arange(0, QUERIES), head // HEAD.group
    row, start, count = tl.load(batch[0] + b), tl.load(batch[1] + b), tl.load(batch[2] + b)
    start, count = tl.where(first < count, start, 0).to(tl.int32), count.to(tl.int32)
    real, heads = token < count, HEAD.key_heads * HEAD.group
    query = _head_of(new[0], strides[0], b, head)
    queries = load_rows(query, token.to(tl.int64) * strides[0][1], real, HEAD.width)

    state = nothing_seen(QUERIES, HEAD.value_width)
    if own is None:
        key, value = (
            _head_of(new[1], strides[1], b, key_head),
            _head_of(new[2], strides[2], b, key_head),
        )
        fresh = key, strides[1][1], value, strides[2][1]
        end = tl.where(first < count, tl.minimum(first + QUERIES, count), 0)
        if HEAD.window:
            begin = tl.maximum(first - HEAD.window + 1, 0)
        else:
            begin = tl.minimum(first, end)
            state = _sweep(state, queries, token, fresh, 0, begin, scale, HEAD, BLOCK, False, False)
        state = _sweep(state, queries, token, fresh, begin, end, scale, HEAD, BLOCK, False, True)
    else:  # normalised, so relative to the logarithm of its total, that total is one
        logs = tl.load(own_log_totals + (b * heads + head) * tokens + token, real, other=0.0)
        own = _head_of(own, own_strides, b, head)
        sums = load_rows(own, token * own_strides[1], real, HEAD.value_width)
        state = logs * LOG2_E, state[1] + 1, sums.to(tl.float32)

    held, places = cached(cache[0], cache[1], row, key_head, slots, HEAD), start + token
    if HEAD.window:
        begin = tl.maximum(start + first - HEAD.window + 1, 0)
    else:
        begin = start // BLOCK * BLOCK
        state = _sweep(state, queries, places, held, 0, begin, scale, HEAD, BLOCK, False, False)
    largest, total, sums = _sweep(
        state, queries, places, held, begin, start, scale, HEAD, BLOCK, HEAD.window > 0, True
    )

    if sinks is not None:
        total = with_sink(total, tl.where(real, largest, 0), tl.load(sinks + head))
    total = tl.where(real, total, 1)
    column = columns(HEAD.value_width)[None, :]
    out += ((b * tokens + token).to(tl.int64) * heads + head)[:, None] * HEAD.value_width + column
    result = tl.where(real[:, None], sums * (1 / total)[:, None], 0)
    tl.store(out, result, (token < tokens)[:, None] & (column < HEAD.value_width))


@triton.jit
def _copy_rows(
    source: tl.tensor,
    offsets: tl.tensor,
    cache: tl.tensor,
    slot: tl.tensor,
    kept: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    column, rows = columns(WIDTH)[None, :], load_rows(source, offsets, kept, WIDTH)
    tl.store(cache + slot[:, None] * WIDTH + column, rows, kept[:, None] & (column < WIDTH))


@triton.jit(do_not_specialize=["slots"])
def _append(
    new: tl.tuple,
    strides: tl.tuple,
    cache: tl.tuple,
    batch: tl.tuple,
    slots: tl.tensor,
    HEAD: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Position p goes to slot p % slots. Of two tokens with one slot, only the later is written."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    key_head, b = tl.program_id(1), tl.program_id(2)
    row, start, count = tl.load(batch[0] + b), tl.load(batch[1] + b), tl.load(batch[2] + b)
    keys, _, values, _ = cached(cache[0], cache[1], row, key_head, slots, HEAD)
    slot, kept = (start + token) % slots, (token < count) & (token >= count - slots)
    key, value = (
        _head_of(new[1], strides[1], b, key_head),
        _head_of(new[2], strides[2], b, key_head),
    )
    _copy_rows(key, token * strides[1][1], keys, slot, kept, HEAD.width)
    _copy_rows(value, token * strides[2][1], values, slot, kept, HEAD.value_width)


def _tile(width: int, chip: Chip) -> Tile:
    """One for every length, so that a kernel is built once. Others have less shared memory."""
    if not chip.has("wgmma"):
        return Tile(64, 64 if width <= 128 else 32, 4, 2)
    return Tile(64, 64, 4, 3) if width <= 128 else Tile(128, 64, 8, 2)


def launch(call: Call, out: Tensor, chip: Chip) -> None:
    (sequences, tokens, heads, _), head = out.shape, call.head
    common = {
        "new": call.new,
        "strides": tuple(x.stride()[:3] for x in call.new),
        "cache": call.cache,
        "batch": call.batch,
        "slots": call.slots,
        "HEAD": head,
    }
    own, log_totals = None, None
    if not head.window and not head.softcap:
        own, log_totals = causal_attention(*call.new, call.scale, chip) or (None, None)
    tile = _tile(max(head.width, head.value_width), chip)
    _prefill[(heads, cdiv(tokens, tile.queries), sequences)](
        **common,
        sinks=call.sinks,
        own=own,
        own_strides=None if own is None else own.stride()[:3],
        own_log_totals=log_totals,
        out=out,
        tokens=tokens,
        scale=call.scale,
        QUERIES=tile.queries,
        BLOCK=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    _append[(cdiv(tokens, _APPENDED), head.key_heads, sequences)](**common, TOKENS=_APPENDED)
