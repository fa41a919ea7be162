"""The portable weight-only kernel: every format and legal shape, dense and grouped."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers.arguments import (
    BoundLinear,
    cdiv,
    next_power_of_2,
    same_tiles,
    scaling,
    with_aligned_rows,
)
from fp4pass.kernels.operands import Experts, Format, Groups, Projection
from fp4pass.kernels.triton import grouped
from fp4pass.kernels.triton.grouped import locate
from fp4pass.kernels.triton.weights import (
    accumulate,
    load_columns,
    output,
    weight_arguments,
)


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

    values = output(ups, gates, up, gate, expert, rows, SCALING, ACTIVATION)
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


def _height(tokens: int, chip: Chip) -> int:
    return min(max(16, next_power_of_2(tokens)), _most_tokens(chip))


def _constants(weight: Projection, activation: str, tile: Tile) -> tuple[int | str, ...]:
    """The kernel's arguments from N on."""
    format = weight.format.bits, scaling(weight.format), weight.tiled
    return weight.n, weight.k, *format, activation, tile.tokens, tile.rows, tile.step


def _launch(
    x: Tensor,
    matrices: Sequence[Projection],
    activation: str,
    groups: Groups | None,
    chip: Chip,
) -> Tensor:
    x, first = with_aligned_rows(x, x.itemsize), matrices[0]
    up, gate = weight_arguments(matrices, x.dtype)
    height = groups.height if groups else _height(len(x), chip)
    tile = choose_tile(height, first.format, x.dtype, len(matrices), chip)
    out = x.new_empty((x.shape[0], first.n))
    _matmul[(cdiv(len(x), tile.tokens) * cdiv(first.n, tile.rows),)](
        *(x, out, up, gate, groups and groups.tiles, len(x), x.stride(0)),
        *_constants(first, activation, tile),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def bind_linear(weight: Projection, dtype: torch.dtype, tokens: int, chip: Chip) -> BoundLinear:
    """For a prepared weight and a dense x. It skips Triton's look-up of the kernel on each call."""
    n, index, height = weight.n, weight.data.device.index, _height(tokens, chip)
    tile = choose_tile(height, weight.format, dtype, 1, chip)
    (up, _), constants = weight_arguments([weight], dtype), _constants(weight, "none", tile)
    with torch.cuda.device(index):
        kernel = _matmul.warmup(
            *(dtype, dtype, up, None, None, tokens, weight.k, *constants),
            grid=(1,),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        run = kernel[(cdiv(tokens, height) * cdiv(n, tile.rows), 1, 1)]
    addresses = tuple(part and (part[0].data_ptr(), *part[1:]) for part in up)

    def launch(x: Tensor, tokens: int, stride: int) -> Tensor:
        out = x.new_empty((*x.shape[:-1], n))
        with torch.cuda.device(index):
            run(x.data_ptr(), out.data_ptr(), addresses, None, None, tokens, stride, *constants)
        return out

    return BoundLinear(same_tiles(tokens, height, least=16), launch)


def linear(x: Tensor, weight: Projection, chip: Chip) -> Tensor:
    with torch.cuda.device_of(x):
        return _launch(x, [weight], "none", None, chip)


def experts(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, chip: Chip) -> Tensor:
    height = grouped.tile_tokens(ids.numel(), block.num_experts, _most_tokens(chip))
    return grouped.experts(partial(_launch, chip=chip), height, hidden, ids, weights, block)
