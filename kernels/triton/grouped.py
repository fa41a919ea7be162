"""Experts for many tokens, around any matrix kernel that can follow a table of tiles.

The (token, slot) pairs are sorted by expert and their inputs gathered in that order, each expert's
starting a new tile of rows. Nothing is read on the host, and nothing is added atomically, so CUDA
graphs capture it and results repeat bit for bit.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.launchers.arguments import cdiv, next_power_of_2
from fp4pass.kernels.operands import Experts, Groups, Projection

# (rows, [up] or [up, gate], activation, groups) -> rows
Matmul = Callable[[Tensor, Sequence[Projection], str, Groups], Tensor]


@triton.jit
def locate(
    tiles: tl.tensor, tokens: tl.tensor, ROW_TILES: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tuple:
    """A matrix kernel's expert, first token, number of tokens and tile of rows.

    `tiles` is None for a dense product.
    """
    program = tl.program_id(0)
    if tiles is None:
        # Bands of 8 token tiles, so that programs running together share both operands in L2.
        band, within = program // (8 * ROW_TILES), program % (8 * ROW_TILES)
        height = tl.minimum(tl.cdiv(tokens, TOKENS) - 8 * band, 8)
        tile, row_tile = 8 * band + within % height, within // height
        expert, count = 0 * program, tl.minimum(tokens - tile * TOKENS, TOKENS)
    else:
        tile, row_tile = program // ROW_TILES, program % ROW_TILES
        expert, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    return expert, tile.to(tl.int64) * TOKENS, count, row_tile


@triton.jit
def owner_of(tiles: tl.tensor, row: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """A row's expert, and whether the row is in use."""
    if tiles is None:
        expert, used = 0 * row, row >= 0
    else:
        entry = tiles + 2 * (row // HEIGHT)
        expert, used = tl.load(entry), row % HEIGHT < tl.load(entry + 1)
    return expert, used


@triton.jit(do_not_specialize=["pairs"])
def _sort(
    ids: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    pairs: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Program e lists expert e's pairs in `order`, from starts[e] on."""
    expert = tl.program_id(0)
    before, first = tl.zeros((STEP,), tl.int32), 0
    while first < pairs:  # the interpreter of Triton 3.6 cannot take a range up to an argument
        pair = first + tl.arange(0, STEP)
        id = tl.load(ids + pair, mask=pair < pairs, other=-1)
        before += ((id >= 0) & (id < expert)).to(tl.int32)
        first += STEP
    end, first = tl.sum(before), 0
    tl.store(starts + expert, end, mask=expert == 0)
    while first < pairs:
        pair = first + tl.arange(0, STEP)
        mine = tl.load(ids + pair, mask=pair < pairs, other=-1) == expert
        position = end + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(order + position, pair, mask=mine)
        end += tl.sum(mine.to(tl.int32))
        first += STEP
    tl.store(starts + expert + 1, end)


@triton.jit
def _gather(
    hidden: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    hidden_stride: tl.tensor,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARRANGED: tl.constexpr,
) -> None:
    """Program (i, j) works out tile i, and copies the j-th stretch of each of its rows."""
    tile = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    firsts = tl.load(starts + experts, mask=experts < EXPERTS, other=0)
    counts = tl.load(starts + experts + 1, mask=experts < EXPERTS, other=0) - firsts
    spans = tl.cdiv(counts, TOKENS)
    within = tile - (tl.cumsum(spans) - spans)  # this tile's place among each expert's
    owner = (within >= 0) & (within < spans)
    first = tl.sum(tl.where(owner, firsts + within * TOKENS, 0))
    count = tl.sum(tl.where(owner, tl.minimum(counts - within * TOKENS, TOKENS), 0))
    offset = tl.arange(0, TOKENS)
    row, pair = (
        tile * TOKENS + offset,
        tl.load(order + first + offset, mask=offset < count, other=0),
    )
    if tl.program_id(1) == 0:
        tl.store(tiles + 2 * tile, tl.sum(tl.where(owner, experts, 0)))
        tl.store(tiles + 2 * tile + 1, count)
        tl.store(positions + pair, row, mask=offset < count)

    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (offset < count)[:, None] & (column < K)
    values = tl.load(hidden + (pair // TOP_K).to(tl.int64)[:, None] * hidden_stride + column, mask)
    if ARRANGED:  # column 8t + 4e + i goes to 8i + 2t + e
        values = values.reshape(TOKENS, COLUMNS // 32, 8, 4).trans(0, 1, 3, 2)
        values = values.reshape(TOKENS, COLUMNS)
    tl.store(rows + row.to(tl.int64)[:, None] * K + column, values, mask)


@triton.jit
def _combine(
    rows: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[t] = sum over slots j of weights[t, j] * rows[positions[t, j]]."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        id = tl.load(ids + pair)
        routed = (id >= 0) & (id < EXPERTS)
        row = tl.load(positions + pair, mask=routed, other=0).to(tl.int64)
        weight = tl.load(weights + pair, mask=routed, other=0.0).to(tl.float32)
        values = tl.load(rows + row * N + column, mask=routed & (column < N), other=0.0)
        total += weight * values.to(tl.float32)
    tl.store(out + token * N + column, total, mask=column < N)


def tile_tokens(pairs: int, experts: int, most: int, least: int = 16) -> int:
    """The tokens in a tile: a quarter more than an expert's mean, so that most fit one tile."""
    return int(min(max(least, next_power_of_2(5 * pairs // (4 * experts))), most))


def experts(
    matmul: Matmul,
    height: int,
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    block: Experts,
    arranged: bool = False,
) -> Tensor:
    """Run an MoE block: sort and gather the tokens, call `matmul` on them, and sum the results.

    If `arranged`, the first product gets its columns in the order of cuda/arrange.cu.
    """
    hidden = hidden if hidden.stride(1) == 1 else hidden.contiguous()
    ids, weights = ids.contiguous(), weights.contiguous()
    top_k, pairs, count, k = ids.shape[1], ids.numel(), block.num_experts, hidden.shape[1]
    most_tiles = min(pairs, pairs // height + count)
    order, positions, starts, tiles = (
        ids.new_empty(shape, dtype=torch.int32)
        for shape in ((pairs,), (pairs,), (count + 1,), (most_tiles, 2))
    )
    rows, groups = hidden.new_empty((most_tiles * height, k)), Groups(tiles, height)
    with torch.cuda.device_of(hidden):
        _sort[(count,)](ids, order, starts, pairs, STEP=512 if pairs <= 2048 else 4096)
        columns = 8192 // height
        _gather[(most_tiles, cdiv(k, columns))](
            *(hidden, rows, tiles, positions, order, starts, hidden.stride(0)),
            *(k, top_k, count, next_power_of_2(count), height, columns, arranged),
        )
        if block.up is not None:
            rows = matmul(rows, block.first, block.activation, groups)
        rows = matmul(rows, [block.down], "none", groups)
        return weighted_sum(rows, ids, weights, positions, count)


def weighted_sum(
    rows: Tensor, ids: Tensor, weights: Tensor, positions: Tensor, experts: int
) -> Tensor:
    (tokens, top_k), n = ids.shape, rows.shape[1]
    out = rows.new_empty((tokens, n))
    _combine[(tokens, cdiv(n, 1024))](rows, out, ids, weights, positions, n, top_k, experts, 1024)
    return out
