"""Attention for one new token a sequence, in one launch, with the steps around it.

The query heads that share a key head are the rows of one product. The cache's slots are dealt out
in blocks to several programs, the splits: split s of S takes blocks s, s + S and so on. The last
split that has a block is the finisher. It also takes the new token, waits for the others' parts,
and writes the result and the cache. Slots are taken in their own order, also in a ring, since a
softmax needs none.

A short context is bound by the chain of dependent loads: first the lengths together with all that
belongs to the new token, then the cache, and then, with several splits, the flags and the parts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.attention_steps import AttentionSteps, Rope
from fp4pass.kernels.chip import Chip, multiprocessors
from fp4pass.kernels.launchers.arguments import cdiv, next_power_of_2
from fp4pass.kernels.operands import Norm
from fp4pass.kernels.triton.cached_attention.shared import (
    LOWEST,
    Call,
    Head,
    add_block,
    base_2_scores,
    cached,
    columns,
    load_rows,
    nothing_seen,
    padded,
    with_dense_rows,
    with_sink,
)
from fp4pass.kernels.triton.flags import await_flags, raise_flag
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_FETCHED = tl.constexpr(32)  # 16-bit values that L2 fetches at once


class Tile(NamedTuple):
    rows: int  # the group of query heads, padded
    keys: int  # in a block
    warps: int
    programs: int  # for each multiprocessor
    most_splits: int
    merged: int  # parts that the finisher loads at once
    prefetched: int  # slots that are fetched into L2 before the lengths are known


class Pairs(NamedTuple):
    """The form of a `Rope`, on which the kernel is specialised."""

    width: int = 0
    interleaved: bool = False
    entries: int = 0  # in a row of its tables


@triton.jit
def _prefetch(start: tl.tensor, count: tl.tensor, MOST: tl.constexpr) -> None:
    """Asks L2 for `count` values, which are at most MOST. Nothing is read."""
    offsets = tl.minimum(tl.arange(0, (MOST + _FETCHED - 1) // _FETCHED) * _FETCHED, count - 1)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [start + offsets], tl.int32, False, 1
    )


@triton.jit
def _prefetch_block(
    source: tl.tuple, first: tl.tensor, slots: tl.tensor, HEAD: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    count = tl.minimum(slots - first, BLOCK)
    _prefetch(source[0] + first * HEAD.width, count * HEAD.width, BLOCK * padded(HEAD.width))
    _prefetch(
        source[2] + first * HEAD.value_width,
        count * HEAD.value_width,
        BLOCK * padded(HEAD.value_width),
    )


@triton.jit
def _rows_of(x: tl.tuple, sequence: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Where these heads begin. `x` is from `_with_strides`."""
    return x[0] + sequence.to(tl.int64) * x[1] + heads.to(tl.int64) * x[2]


@triton.jit
def _gather(rows: tl.tensor, column: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The first COUNT of these columns of each row, padded with zeros."""
    wanted = tl.arange(0, column.shape[0]) < COUNT
    return tl.load(rows[:, None] + column[None, :], wanted[None, :], other=0.0)


@triton.jit
def _pairing(WIDTH: tl.constexpr, PAIRS: tl.constexpr) -> tl.tuple:
    """For each column: whether it is the first of its pair, the other one, and its table entry."""
    column = columns(WIDTH)
    if PAIRS.interleaved:
        is_first, mate, pair = column % 2 == 0, column ^ 1, column // 2
    else:
        is_first = column < PAIRS.width // 2
        mate = tl.where(is_first, column + PAIRS.width // 2, column - PAIRS.width // 2)
        pair = tl.where(is_first, column, mate)
    return is_first, mate, column if PAIRS.entries == PAIRS.width else pair


@triton.jit
def _load_pairs(rows: tl.tensor, WIDTH: tl.constexpr, PAIRS: tl.constexpr) -> tl.tuple:
    """Rows, and the same with each pair swapped. A second load is quicker than an exchange."""
    mate = _pairing(WIDTH, PAIRS)[1]
    return _gather(rows, columns(WIDTH), WIDTH), _gather(rows, mate, PAIRS.width)


@triton.jit
def _normed_and_turned(
    loaded: tl.tuple,
    norm: tl.tuple,
    weights: tl.tuple,
    angles: tl.tuple,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """`loaded` and the norm's `weights` are from `_load_pairs`. The result is rounded once."""
    x, mates = loaded[0].to(tl.float32), loaded[1].to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) * (1 / WIDTH) + norm[1])[:, None]
        x = x * factor * (weights[0].to(tl.float32) + norm[2])
        mates = mates * factor * (weights[1].to(tl.float32) + norm[2])
    if angles is not None:
        mates = tl.where(_pairing(WIDTH, PAIRS)[0][None, :], -mates, mates)
        turned = x * angles[0].to(tl.float32) + mates * angles[1].to(tl.float32)
        x = tl.where(columns(WIDTH)[None, :] < PAIRS.width, turned, x)
    return x.to(loaded[0].dtype)


@triton.jit
def _part(parts: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Where a split's state is handed over: for each query its sums, and then the two numbers."""
    rows = parts + (index * ROWS + tl.arange(0, ROWS)) * (padded(WIDTH) + 4)
    return rows + padded(WIDTH), rows + padded(WIDTH) + 1, rows[:, None] + columns(WIDTH)[None, :]


@triton.jit
def _load_part(part: tl.tuple, used: tl.tensor) -> tl.tuple:
    return (
        tl.load(part[0], used, other=LOWEST, cache_modifier=".cg"),
        tl.load(part[1], used, other=0.0, cache_modifier=".cg"),
        tl.load(part[2], used, other=0.0, cache_modifier=".cg"),
    )


@triton.jit
def _joined(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """The state after the keys of two states."""
    largest = tl.maximum(a[0], b[0])
    of_a, of_b = tl.exp2(a[0] - largest), tl.exp2(b[0] - largest)
    return largest, a[1] * of_a + b[1] * of_b, a[2] * of_a[:, None] + b[2] * of_b[:, None]


@triton.jit
def _merged(
    parts: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """Joins a range of parts, always in the same order."""
    state = nothing_seen(ROWS, WIDTH)
    for first in tl.range(begin, end, AT_ONCE, num_stages=1):
        loaded = ()  # type: tl.tuple
        for i in tl.static_range(AT_ONCE):
            loaded += (_load_part(_part(parts, first + i, WIDTH, ROWS), first + i < end),)
        for i in tl.static_range(AT_ONCE):
            state = _joined(state, loaded[i])
    return state


@triton.jit(do_not_specialize=["cache_rows", "slots", "window"])
def _decode(
    new: tl.tuple,
    cache: tl.tuple,
    batch: tl.tuple,
    sinks: tl.tensor,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    tables: tl.tuple,
    gate: tl.tuple,
    parts: tl.tensor,
    flags: tl.tensor,
    out: tl.tensor,
    cache_rows: tl.tensor,
    slots: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEAD: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """What all query heads share is loaded once for each, so that all has one layout."""
    key_head, b, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    member, splits, begin = tl.arange(0, TILE.rows), tl.num_programs(2), split * TILE.keys
    head, same = key_head * HEAD.group + tl.minimum(member, HEAD.group - 1), 0 * member
    if PDL:
        gdc_launch_dependents()
        if begin < TILE.prefetched:  # a sequence's row is most often its place in the batch
            likely = tl.minimum(b, cache_rows - 1).to(tl.int64)
            _prefetch_block(
                cached(cache[0], cache[1], likely, key_head, slots, HEAD),
                begin,
                slots,
                HEAD,
                TILE.keys,
            )
        if split == 0:
            for i in tl.static_range(3):
                _prefetch(batch[i] + b, 1, 1)
            if sinks is not None:
                _prefetch(sinks + key_head * HEAD.group, 1, 1)
            if query_norm is not None:
                _prefetch(query_norm[0], HEAD.width, padded(HEAD.width))
            if key_norm is not None:
                _prefetch(key_norm[0], HEAD.width, padded(HEAD.width))
            if tables is not None:
                for i in tl.static_range(2):
                    _prefetch(tables[i][0] + b * tables[i][1], PAIRS.entries, padded(PAIRS.entries))
        gdc_wait()

    row, start, count = tl.load(batch[0] + b), tl.load(batch[1] + b), tl.load(batch[2] + b)
    query = _load_pairs(_rows_of(new[0], b, head), HEAD.width, PAIRS)
    key = _load_pairs(_rows_of(new[1], b, key_head + same), HEAD.width, PAIRS)
    column = columns(HEAD.value_width)
    value = _gather(_rows_of(new[2], b, key_head + same), column, HEAD.value_width)
    query_weights, key_weights, angles = None, None, None
    if query_norm is not None:
        query_weights = _load_pairs(query_norm[0] + same, HEAD.width, PAIRS)
    if key_norm is not None:
        key_weights = _load_pairs(key_norm[0] + same, HEAD.width, PAIRS)
    if tables is not None:
        entry = _pairing(HEAD.width, PAIRS)[2]
        angles = (
            _gather(tables[0][0] + b * tables[0][1] + same, entry, PAIRS.width),
            _gather(tables[1][0] + b * tables[1][1] + same, entry, PAIRS.width),
        )
    if sinks is not None:
        sink = tl.load(sinks + head)
    if gate is not None:
        gates = _gather(_rows_of(gate, b, head), column, HEAD.value_width)
    tl.debug_barrier()  # or ptxas moves those loads below the return, where they wait for `start`

    start = tl.where(count > 0, start, 0).to(tl.int32)
    held = tl.minimum(start, slots)
    finisher = tl.minimum(tl.maximum(held - 1, 0) // TILE.keys, splits - 1)
    if split > finisher:
        return
    keys, _, values, _ = cached(cache[0], cache[1], row.to(tl.int64), key_head, slots, HEAD)
    at = begin + tl.arange(0, TILE.keys)
    k = load_rows(keys, at * HEAD.width, at < held, HEAD.width)
    v = load_rows(values, at * HEAD.value_width, at < held, HEAD.value_width)

    queries = _normed_and_turned(query, query_norm, query_weights, angles, HEAD.width, PAIRS)
    largest, total, sums = nothing_seen(TILE.rows, HEAD.value_width)
    own_key = key[0]
    if split == finisher:
        own_key = _normed_and_turned(key, key_norm, key_weights, angles, HEAD.width, PAIRS)
        product = tl.sum(queries.to(tl.float32) * own_key.to(tl.float32), 1)
        largest = base_2_scores(product, scale, HEAD.softcap)
        total, sums = total + 1, value.to(tl.float32)

    slot = start % slots  # the new token's. In a full ring, its position has just left the window
    expired, state = tl.where(window > 0, slot, -1), (largest, total, sums)
    for first in tl.range(begin, held, splits * TILE.keys, num_stages=1):
        at = first + tl.arange(0, TILE.keys)
        ahead = at + splits * TILE.keys  # each block is loaded while the one before is used
        scores = base_2_scores(tl.dot(queries, k.T), scale, HEAD.softcap)
        k = load_rows(keys, ahead * HEAD.width, ahead < held, HEAD.width)
        seen = (at < held) & (at != expired)
        state = add_block(state, tl.where(seen[None, :], scores, -float("inf")), v)
        v = load_rows(values, ahead * HEAD.value_width, ahead < held, HEAD.value_width)

    team = (b * HEAD.key_heads + key_head) * splits
    if split < finisher:
        part = _part(parts, team + split, HEAD.value_width, TILE.rows)
        for i in tl.static_range(3):
            tl.store(part[i], state[i])
        raise_flag(flags + team + split)
        return
    if finisher > 0:
        others = tl.arange(0, TILE.most_splits)
        await_flags(flags + team + others, others < finisher)
        rest = _merged(parts, team, team + finisher, HEAD.value_width, TILE.rows, TILE.merged)
        state = _joined(state, rest)

    largest, total, sums = state
    if sinks is not None:
        total = with_sink(total, largest, sink)
    result = tl.where(count > 0, sums * (1 / total)[:, None], 0)
    if gate is not None:
        result *= tl.sigmoid(gates.to(tl.float32))
    out += (b * HEAD.key_heads * HEAD.group + head) * HEAD.value_width
    _store(out, result, member < HEAD.group, HEAD.value_width)
    writes = (member == 0) & (count > 0)
    _store(keys + slot * HEAD.width + same, own_key, writes, HEAD.width)
    _store(values + slot * HEAD.value_width + same, value, writes, HEAD.value_width)


@triton.jit
def _store(rows: tl.tensor, x: tl.tensor, kept: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = columns(WIDTH)[None, :]
    tl.store(rows[:, None] + column, x, kept[:, None] & (column < WIDTH))


def _tile(head: Head) -> Tile:
    """A thread holds 64 registers of a block of keys and values, and as many of the parts."""
    rows, width = max(4, next_power_of_2(head.group)), padded(max(head.width, head.value_width))
    warps = 8 if rows * width > 1024 or width > 128 else 4
    keys, merged = min(128, warps * 2048 // width), min(8, warps * 2048 // (rows * width))
    return Tile(rows, keys, warps, 8 // warps, 32, merged, 512)


def _with_strides(x: Tensor) -> tuple[Tensor, int, int]:
    """[B, 1, heads, D] with the strides of its sequences and heads."""
    return x, x.stride(0), x.stride(2)


def _norm(norm: Norm | None) -> tuple[Tensor, float, float] | None:
    return norm and (norm.weight.contiguous(), norm.eps, norm.offset)


def _tables(rope: Rope) -> tuple[tuple[Tensor, int], ...]:
    """Each with the stride of its sequences."""
    tables = map(with_dense_rows, (rope.cos, rope.sin))
    return tuple((table, table.stride(0) if len(table) > 1 else 0) for table in tables)


def launch(call: Call, steps: AttentionSteps, out: Tensor, chip: Chip) -> None:
    head, rope, tile, pdl = call.head, steps.rope, _tile(call.head), chip.has("pdl")
    teams = len(out) * head.key_heads
    wanted = tile.programs * multiprocessors(out.device) // teams
    splits = max(1, min(wanted, tile.most_splits, cdiv(call.slots, tile.keys)))
    parts = teams * splits * tile.rows, padded(head.value_width) + 4
    # Splits come last, so that the programs that a short context needs are the first to start.
    _decode[(head.key_heads, len(out), splits)](
        new=tuple(map(_with_strides, call.new)),
        cache=call.cache,
        batch=call.batch,
        sinks=call.sinks,
        query_norm=_norm(steps.query_norm),
        key_norm=_norm(steps.key_norm),
        tables=rope and _tables(rope),
        gate=None if steps.gate is None else _with_strides(with_dense_rows(steps.gate)),
        parts=out.new_empty(parts, dtype=torch.float32),
        flags=out.new_empty(teams * splits, dtype=torch.int64),
        out=out,
        cache_rows=len(call.cache[0]),
        slots=call.slots,
        window=head.window,
        scale=call.scale,
        HEAD=head._replace(window=0),  # layers with and without one share a build
        PAIRS=Pairs(rope.width, rope.interleaved, rope.cos.shape[1]) if rope else Pairs(),
        TILE=tile,
        PDL=pdl,
        num_warps=tile.warps,
        launch_pdl=pdl,
    )
