"""The portable weight-only kernel: every format and legal shape, dense and grouped."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4pass.kernels.arguments import prepare, scaling, with_aligned_rows
from fp4pass.kernels.chip import Chip
from fp4pass.kernels.operands import Experts, Format, Projection
from fp4pass.kernels.triton import grouped
from fp4pass.kernels.triton.weights import (
    accumulate,
    activate,
    finish,
    load_columns,
    weight_argument,
)


@triton.jit
def locate(
    tiles: tl.tensor, tokens: tl.tensor, ROW_TILES: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tuple:
    """This program's expert, first token, number of tokens and tile of rows."""
    program = tl.program_id(0)
    if tiles is None:
        # Bands of 8 token tiles, so that programs running together share both operands in L2.
        band, within = program // (8 * ROW_TILES), program % (8 * ROW_TILES)
        height = tl.minimum(tl.cdiv(tokens, TOKENS) - 8 * band, 8)
        first, row_tile = (8 * band + within % height) * TOKENS, within // height
        expert, count = 0 * program, tl.minimum(tokens - first, TOKENS)
    else:
        entry, row_tile = tiles + 3 * (program // ROW_TILES), program % ROW_TILES
        expert, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return expert, first.to(tl.int64), count, row_tile


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    out: tl.tensor,
    up: tl.tuple,
    gate: tl.tuple,
    tiles: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    SCALING: tl.constexpr,
    TILED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """out = activate(gate(x), up(x)), computed transposed: the A operand stays in registers."""
    expert, first, count, row_tile = locate(tiles, tokens, (N + ROWS - 1) // ROWS, TOKENS)
    if count == 0:
        return
    # Tokens and rows past the end repeat the last one, and are not stored.
    token, row = tl.arange(0, TOKENS), row_tile * ROWS + tl.arange(0, ROWS)
    inputs = x + (first + tl.minimum(token, count - 1)) * x_stride
    rows = tl.minimum(row, N - 1).to(tl.int64)

    ups, gates = tl.zeros((ROWS, TOKENS), tl.float32), tl.zeros((ROWS, TOKENS), tl.float32)
    for k in range(0, K, STEP):
        xs = load_columns(inputs, k + tl.arange(0, STEP), K).T
        ups = accumulate(ups, xs, up, expert, rows, k, K, BITS, SCALING, TILED)
        if gate is not None:
            gates = accumulate(gates, xs, gate, expert, rows, k, K, BITS, SCALING, TILED)

    ups = finish(ups, up, expert, rows, SCALING)
    if gate is None:
        values = activate(ups, None, ACTIVATION)
    else:
        values = activate(finish(gates, gate, expert, rows, SCALING), ups, ACTIVATION)
    mask = (token < count)[None, :] & (row < N)[:, None]
    tl.store(out + (first + token)[None, :] * N + row[:, None], values, mask=mask)


class Tile(NamedTuple):
    tokens: int
    rows: int  # of each matrix
    step: int  # along K
    warps: int
    stages: int


def _most_tokens(chip: Chip) -> int:
    return 128 if chip.has("bf16") else 32  # Triton has no tensor-core path for Turing


def choose_tile(tokens: int, format: Format, dtype: torch.dtype, matrices: int, chip: Chip) -> Tile:
    scales_products = scaling(format) == "block" or (format.is_mx and dtype == torch.float16)
    step = 128 if tokens <= 64 else 64
    if (format.is_mx and dtype == torch.float16) or not chip.has("bf16"):
        step = 32
    rows = 128 if tokens == 128 and matrices == 1 and not scales_products else 64
    warps = 8 if tokens == 128 and matrices == 2 else 4
    stage_bytes = step * (2 * tokens + matrices * rows)
    return Tile(tokens, rows, step, warps, min(4, chip.shared_memory // stage_bytes - 1))


def _launch(
    x: Tensor,
    matrices: Sequence[Projection],
    activation: str,
    tiles: Tensor | None,
    tokens_per_tile: int,
    chip: Chip,
) -> Tensor:
    x, first = with_aligned_rows(x, x.itemsize), matrices[0]
    up, gate, *_ = (*(weight_argument(prepare(w, x.dtype, 1)) for w in matrices), None)
    tile = choose_tile(tokens_per_tile, first.format, x.dtype, len(matrices), chip)
    token_tiles = triton.cdiv(x.shape[0], tile.tokens) if tiles is None else tiles.shape[0]
    out = x.new_empty((x.shape[0], first.n))
    _matmul[(token_tiles * triton.cdiv(first.n, tile.rows),)](
        *(x, out, up, gate, tiles, x.shape[0], x.stride(0)),
        N=first.n,
        K=first.k,
        BITS=first.format.bits,
        SCALING=scaling(first.format),
        TILED=first.tiled,
        ACTIVATION=activation,
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def linear(x: Tensor, weight: Projection, chip: Chip) -> Tensor:
    tokens = min(max(16, triton.next_power_of_2(x.shape[0])), _most_tokens(chip))
    with torch.cuda.device_of(x):
        return _launch(x, [weight], "none", None, tokens, chip)


def experts(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, chip: Chip) -> Tensor:
    tokens = grouped.tile_tokens(ids.numel(), block.num_experts, _most_tokens(chip))

    def matmul(x: Tensor, matrices: Sequence[Projection], activation: str, tiles: Tensor) -> Tensor:
        return _launch(x, matrices, activation, tiles, tokens, chip)

    return grouped.experts(matmul, tokens, hidden, ids, weights, block)
