"""Causal attention of new tokens over a KV cache and over each other, which also extends the cache.

Lengths are read on the device, so one CUDA graph serves them all, and the work follows them and not
the size of the cache. Everything is the online softmax in base 2: a running largest score, and the
sums that are relative to it.

New tokens are read from their own tensors and written to the cache last. A layer with a window can
thus keep just that many positions, as a ring, however long a chunk of the prompt is.

    prefill   `_prefill` for each block of queries, then `_append`
    decode    `_decode` for several stretches of the cache at once, then `_finish` for each head
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.chip import Chip, multiprocessors
from fp4pass.kernels.cudnn_attention import causal_attention
from fp4pass.kernels.launchers.arguments import cdiv
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_LOWEST = tl.constexpr(-1e38)  # a first largest score; -inf less itself would be NaN
_LOG2_E = tl.constexpr(math.log2(math.e))
_MOST_SPLITS = 32
_APPENDED = 16  # tokens for each program


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


@triton.jit
def _base_2_scores(products: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(s / CAP) if there is a cap, where tanh(y) = 2 sigmoid(2y) - 1."""
    if CAP != 0:
        scores = (2 * tl.sigmoid(products * (2 * scale / CAP)) - 1) * (CAP * _LOG2_E)
    else:
        scores = products * (scale * _LOG2_E)
    return scores


@triton.jit
def _load_rows(
    base: tl.tensor, offsets: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Rows of WIDTH values, padded with zeros. `valid` is None where all rows are."""
    column = _columns(WIDTH)[None, :]
    pointers = base + offsets[:, None] + column
    if valid is not None:
        rows = tl.load(pointers, valid[:, None] & (column < WIDTH), other=0.0)
    elif column.shape[1] > WIDTH:
        rows = tl.load(pointers, column < WIDTH, other=0.0)
    else:
        rows = tl.load(pointers)
    return rows


@triton.constexpr_function
def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def _columns(WIDTH: tl.constexpr) -> tl.tensor:
    return tl.arange(0, _padded(WIDTH))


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
    largest, total, sums = state
    keys, key_stride, values, value_stride = source
    for first in range(begin, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        slot = at % HEAD.window if RING else at
        valid = at < end if MASKED else None
        k = _load_rows(keys, slot * key_stride, valid, HEAD.width)
        v = _load_rows(values, slot * value_stride, valid, HEAD.value_width)
        scores = _base_2_scores(tl.dot(queries, k.T), scale, HEAD.softcap)
        if MASKED:
            behind = places[:, None] - at[None, :]
            seen = (at < end)[None, :] & (behind >= 0)
            if HEAD.window:
                seen = seen & (behind < HEAD.window)
            scores = tl.where(seen, scores, -float("inf"))
        earlier, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - largest[:, None]), tl.exp2(earlier - largest)
        total = total * fading + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * fading[:, None])
    return largest, total, sums


@triton.jit
def _nothing_seen(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    sums = tl.zeros((ROWS, _padded(WIDTH)), tl.float32)
    return tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32), sums


@triton.jit
def _with_sink(
    total: tl.tensor, largest: tl.tensor, sinks: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """A sink is one more score, whose value is zero."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * _LOG2_E - largest)
    return total


@triton.jit
def _cached(
    keys: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    slots: tl.tensor,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """One head of one row of the cache, as a source."""
    first = (row * HEAD.key_heads + head) * slots
    return (
        keys + first * HEAD.width,
        HEAD.width,
        values + first * HEAD.value_width,
        HEAD.value_width,
    )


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
    queries = _load_rows(query, token.to(tl.int64) * strides[0][1], real, HEAD.width)

    state = _nothing_seen(QUERIES, HEAD.value_width)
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
        sums = _load_rows(own, token * own_strides[1], real, HEAD.value_width)
        state = logs * _LOG2_E, state[1] + 1, sums.to(tl.float32)

    held, places = _cached(cache[0], cache[1], row, key_head, slots, HEAD), start + token
    if HEAD.window:
        begin = tl.maximum(start + first - HEAD.window + 1, 0)
    else:
        begin = start // BLOCK * BLOCK
        state = _sweep(state, queries, places, held, 0, begin, scale, HEAD, BLOCK, False, False)
    largest, total, sums = _sweep(
        state, queries, places, held, begin, start, scale, HEAD, BLOCK, HEAD.window > 0, True
    )

    total = tl.where(real, _with_sink(total, tl.where(real, largest, 0), sinks, head), 1)
    column = _columns(HEAD.value_width)[None, :]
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
    column, rows = _columns(WIDTH)[None, :], _load_rows(source, offsets, kept, WIDTH)
    tl.store(cache + slot[:, None] * WIDTH + column, rows, kept[:, None] & (column < WIDTH))


@triton.jit
def _write(
    new: tl.tuple,
    strides: tl.tuple,
    cache: tl.tuple,
    batch: tl.tuple,
    b: tl.tensor,
    key_head: tl.tensor,
    token: tl.tensor,
    slots: tl.tensor,
    HEAD: tl.constexpr,
) -> None:
    """Position p goes to slot p % slots. Of two tokens with one slot, only the later is written."""
    row, start, count = tl.load(batch[0] + b), tl.load(batch[1] + b), tl.load(batch[2] + b)
    keys, _, values, _ = _cached(cache[0], cache[1], row, key_head, slots, HEAD)
    slot, kept = (start + token) % slots, (token < count) & (token >= count - slots)
    key, value = (
        _head_of(new[1], strides[1], b, key_head),
        _head_of(new[2], strides[2], b, key_head),
    )
    _copy_rows(key, token * strides[1][1], keys, slot, kept, HEAD.width)
    _copy_rows(value, token * strides[2][1], values, slot, kept, HEAD.value_width)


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
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    _write(new, strides, cache, batch, tl.program_id(2), tl.program_id(1), token, slots, HEAD)


@triton.jit
def _stretch(
    start: tl.tensor, splits: tl.tensor, HEAD: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The first cached position that a token at `start` sees, and the positions for each split."""
    begin = tl.maximum(start - HEAD.window + 1, 0) if HEAD.window else 0 * start
    return begin, tl.cdiv(start - begin, splits * BLOCK) * BLOCK


@triton.jit(do_not_specialize=["slots"])
def _decode(
    query: tl.tensor,
    query_strides: tl.tuple,
    cache: tl.tuple,
    batch: tl.tuple,
    parts: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The query heads that share a key head are the rows of one product.

    A part is a head's weighted sum, then its largest score and the sum of its weights.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    split, key_head, b = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, start, count = tl.load(batch[0] + b), tl.load(batch[1] + b), tl.load(batch[2] + b)
    start, splits = tl.where(count > 0, start, 0).to(tl.int32), tl.num_programs(0)
    begin, length = _stretch(start, splits, HEAD, BLOCK)
    begin += split * length
    if begin >= start:
        return
    member = _columns(HEAD.group)
    head, real = key_head * HEAD.group + member, member < HEAD.group
    queries = _load_rows(query + b * query_strides[0], head * query_strides[2], real, HEAD.width)
    largest, total, sums = _sweep(
        _nothing_seen(member.shape[0], HEAD.value_width),
        queries,
        start + 0 * member,
        _cached(cache[0], cache[1], row, key_head, slots, HEAD),
        begin,
        tl.minimum(begin + length, start),
        scale,
        HEAD,
        BLOCK,
        RING=HEAD.window > 0,
        MASKED=True,
    )
    column = _columns(HEAD.value_width)
    parts += ((b * HEAD.key_heads * HEAD.group + head) * splits + split) * (column.shape[0] + 4)
    tl.store(parts[:, None] + column[None, :], sums, real[:, None])
    tl.store(parts + column.shape[0], largest, real)
    tl.store(parts + column.shape[0] + 1, total, real)


@triton.jit(do_not_specialize=["slots", "splits"])
def _finish(
    new: tl.tuple,
    strides: tl.tuple,
    cache: tl.tuple,
    batch: tl.tuple,
    sinks: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges a head's parts with the new token's own key and value, and puts those in the cache."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    head, b = tl.program_id(0), tl.program_id(1)
    key_head, only = head // HEAD.group, tl.zeros((1,), tl.int32)
    start, count = tl.load(batch[1] + b), tl.load(batch[2] + b)
    query = _load_rows(_head_of(new[0], strides[0], b, head), only, None, HEAD.width)
    key = _load_rows(_head_of(new[1], strides[1], b, key_head), only, None, HEAD.width)
    value = _load_rows(_head_of(new[2], strides[2], b, key_head), only, None, HEAD.value_width)
    own = _base_2_scores(tl.sum(query.to(tl.float32) * key.to(tl.float32)), scale, HEAD.softcap)

    start, index = tl.where(count > 0, start, 0).to(tl.int32), b * tl.num_programs(0) + head
    begin, length = _stretch(start, splits, HEAD, BLOCK)
    split, column = tl.arange(0, MOST_SPLITS), _columns(HEAD.value_width)
    used = begin + split * length < start
    parts += (index * splits + split) * (column.shape[0] + 4)
    scores = tl.load(parts + column.shape[0], used, other=_LOWEST)
    totals = tl.load(parts + column.shape[0] + 1, used, other=0.0)
    sums = tl.load(parts[:, None] + column[None, :], used[:, None], other=0.0)

    largest = tl.maximum(tl.max(scores), own)
    fading, weight = tl.exp2(scores - largest), tl.exp2(own - largest)
    total = _with_sink(tl.sum(totals * fading) + weight, largest, sinks, head)
    result = tl.sum(sums * fading[:, None], 0) + weight * tl.reshape(value, column.shape)
    result = tl.where(count > 0, result / total, 0)
    tl.store(out + index * HEAD.value_width + column, result, column < HEAD.value_width)
    if head % HEAD.group == 0:
        _write(new, strides, cache, batch, b, key_head, only, slots, HEAD)


class Head(NamedTuple):
    """What the kernels are specialised on."""

    key_heads: int
    group: int  # query heads for each of those
    width: int
    value_width: int
    window: int
    softcap: float


def _prefill_tile(width: int, chip: Chip) -> Tile:
    """One for every length, so that a kernel is built once. Others have less shared memory."""
    if not chip.has("wgmma"):
        return Tile(64, 64 if width <= 128 else 32, 4, 2)
    return Tile(64, 64, 4, 3) if width <= 128 else Tile(128, 64, 8, 2)


def _decode_tile(width: int) -> Tile:
    return Tile(1, 64 if width <= 128 else 32, 4, 3)


class _Call(NamedTuple):
    """The arguments that the kernels share, under the kernels' names."""

    new: tuple[Tensor, Tensor, Tensor]
    strides: tuple[tuple[int, ...], ...]
    cache: tuple[Tensor, Tensor]
    batch: tuple[Tensor, Tensor, Tensor]
    slots: int
    HEAD: Head


def attend(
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
    chip: Chip,
) -> Tensor:
    """The operands are those of fp4pass/ops/cached_attention.py."""
    query, key, value = (t if t.stride(3) == 1 else t.contiguous() for t in (query, key, value))
    sequences, tokens, heads, width = query.shape
    _, key_heads, slots, value_width = values.shape
    call = _Call(
        new=(query, key, value),
        strides=tuple(t.stride()[:3] for t in (query, key, value)),
        cache=(keys, values),
        batch=(rows.contiguous(), starts.contiguous(), counts.contiguous()),
        slots=slots,
        HEAD=Head(key_heads, heads // key_heads, width, value_width, window, softcap),
    )
    out = query.new_empty((sequences, tokens, heads, value_width))
    launch = _launch_decode if tokens == 1 else _launch_prefill
    with torch.cuda.device_of(query):
        launch(call, None if sinks is None else sinks.contiguous(), scale, out, chip)
    return out


def _launch_decode(
    call: _Call, sinks: Tensor | None, scale: float, out: Tensor, chip: Chip
) -> None:
    (sequences, _, heads, _), head = out.shape, call.HEAD
    tile, pdl = _decode_tile(max(head.width, head.value_width)), chip.has("pdl")
    wanted = 2 * multiprocessors(out.device) // (sequences * head.key_heads)
    splits = max(1, min(wanted, _MOST_SPLITS))
    shape = sequences * heads * splits, _padded(head.value_width) + 4
    parts = out.new_empty(shape, dtype=torch.float32)
    _decode[(splits, head.key_heads, sequences)](
        query=call.new[0],
        query_strides=call.strides[0],
        cache=call.cache,
        batch=call.batch,
        parts=parts,
        slots=call.slots,
        scale=scale,
        HEAD=head,
        BLOCK=tile.keys,
        PDL=pdl,
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=pdl,
    )
    _finish[(heads, sequences)](
        **call._asdict(),
        sinks=sinks,
        parts=parts,
        out=out,
        splits=splits,
        scale=scale,
        BLOCK=tile.keys,
        MOST_SPLITS=_MOST_SPLITS,
        PDL=pdl,
        launch_pdl=pdl,
    )


def _launch_prefill(
    call: _Call, sinks: Tensor | None, scale: float, out: Tensor, chip: Chip
) -> None:
    (sequences, tokens, heads, _), head = out.shape, call.HEAD
    own, log_totals = None, None
    if not head.window and not head.softcap:
        own, log_totals = causal_attention(*call.new, scale, chip) or (None, None)
    tile = _prefill_tile(max(head.width, head.value_width), chip)
    _prefill[(heads, cdiv(tokens, tile.queries), sequences)](
        **call._asdict(),
        sinks=sinks,
        own=own,
        own_strides=None if own is None else own.stride()[:3],
        own_log_totals=log_totals,
        out=out,
        tokens=tokens,
        scale=scale,
        QUERIES=tile.queries,
        BLOCK=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    _append[(cdiv(tokens, _APPENDED), head.key_heads, sequences)](
        **call._asdict(), TOKENS=_APPENDED
    )
