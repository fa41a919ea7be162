"""Quantized weights times quantized activations, on the FP8 and block-scaled tensor cores."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers.arguments import cdiv, scaling
from fp4pass.kernels.operands import Experts, Fp8Input, Groups, Projection
from fp4pass.kernels.triton import epilogue, grouped, inputs
from fp4pass.kernels.triton.grouped import locate
from fp4pass.kernels.triton.weights import (
    load_columns,
    load_scale_bytes,
    output,
    rows_of,
    weight_arguments,
)

_STEP = tl.constexpr(128)  # along K: one block of the float32 scales


@triton.jit
def _accumulate(
    sums: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    SCALING: tl.constexpr,
    TILED: tl.constexpr,
) -> tl.tensor:
    """sums [rows, tokens] += weight[rows, k : k + 128] @ x.T, with the block scales of both."""
    columns = k // (8 // BITS) + tl.arange(0, _STEP * BITS // 8)
    codes = load_columns(rows_of(weight.data, expert, rows), columns, K * BITS // 8)
    if SCALING == "row" or SCALING == "block":
        # Hopper's FP8 accumulator keeps few bits, so each step's product is added in float32.
        factors = x_scales.T
        if SCALING == "block":
            factors *= tl.load(rows_of(weight.scale, expert, rows // 128) + k // 128)[:, None]
        sums += tl.dot(codes.to(tl.float8e4nv, bitcast=True), x.T) * factors
    else:
        BLOCK: tl.constexpr = 16 if SCALING == "e4m3" else 32
        blocks = k // BLOCK + tl.arange(0, _STEP // BLOCK)
        scales = load_scale_bytes(weight.scale, expert, rows, blocks, K // BLOCK, TILED)
        if SCALING == "e4m3":
            scales = scales.to(tl.float8e4nv, bitcast=True)
        W_TYPE: tl.constexpr = "e2m1" if BITS == 4 else "e4m3"
        X_TYPE: tl.constexpr = "e2m1" if x.dtype == tl.uint8 else "e4m3"
        sums = tl.dot_scaled(codes, scales, W_TYPE, x.T, x_scales, X_TYPE, sums)
    return sums


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    x_scale: tl.tensor,
    x_global_scale: tl.tensor,
    out: tl.tensor,
    up: tl.tuple,
    gate: tl.tuple,
    tiles: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    X_BITS: tl.constexpr,
    X_BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    SCALING: tl.constexpr,
    TILED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """out = activate(gate(x), up(x)). X_BLOCK is 0 if a token has a single scale."""
    expert, first, count, row_tile = locate(tiles, tokens, (N + ROWS - 1) // ROWS, TOKENS)
    if count == 0:
        return
    token, row = tl.arange(0, TOKENS), row_tile * ROWS + tl.arange(0, ROWS)
    source, rows = first + tl.minimum(token, count - 1), tl.minimum(row, N - 1).to(tl.int64)
    X_BYTES: tl.constexpr = K * X_BITS // 8

    ups, gates = tl.zeros((ROWS, TOKENS), tl.float32), tl.zeros((ROWS, TOKENS), tl.float32)
    for k in range(0, K, _STEP):
        columns = k // (8 // X_BITS) + tl.arange(0, _STEP * X_BITS // 8)
        xs = load_columns(x + source * X_BYTES, columns, X_BYTES)
        if X_BLOCK == 0:
            scales = tl.load(x_scale + source)[:, None]
        else:
            BLOCKS: tl.constexpr = (K + X_BLOCK - 1) // X_BLOCK
            blocks = k // X_BLOCK + tl.arange(0, _STEP // X_BLOCK)
            scales = load_columns(x_scale + source * BLOCKS, blocks, BLOCKS)
        ups = _accumulate(ups, xs, scales, up, expert, rows, k, K, BITS, SCALING, TILED)
        if gate is not None:
            gates = _accumulate(gates, xs, scales, gate, expert, rows, k, K, BITS, SCALING, TILED)

    if x_global_scale is not None:
        factor = tl.load(x_global_scale + expert)
        ups, gates = ups * factor, gates * factor
    values = output(ups, gates, up, gate, expert, rows, SCALING, ACTIVATION)
    mask = (token < count)[None, :] & (row < N)[:, None]
    tl.store(out + (first + token)[None, :] * N + row[:, None], values, mask=mask)


def _launch(
    x: Tensor,
    matrices: Sequence[Projection],
    activation: str,
    groups: Groups | None,
    scheme: str,
    chip: Chip,
) -> Tensor:
    quantized = inputs.quantize(x, scheme, inputs.static_scale(x, scheme, matrices), groups)
    multiply = partial(_multiply, quantized, x.dtype, groups, inputs.BLOCKS.get(scheme, 0), chip)
    if len(matrices) == 1 or matrices[0].format.scale_dtype == torch.float32:
        return multiply(matrices, activation)
    # For tcgen05, Triton 3.6 cannot compile two block-scaled products that share an operand.
    products = [multiply([weight], "none") for weight in matrices]
    finished = [weight._replace(global_scale=None, bias=None) for weight in matrices]
    return epilogue.finish(products, finished, activation, groups)


def _multiply(
    quantized: inputs.Quantized,
    dtype: torch.dtype,
    groups: Groups | None,
    x_block: int,
    chip: Chip,
    matrices: Sequence[Projection],
    activation: str,
) -> Tensor:
    x, first = quantized.data, matrices[0]
    height = groups.height if groups else 64 if len(x) <= 64 else 128
    # tcgen05 takes block scales only in tiles of 128 rows.
    rows = 64 if first.format.scale_dtype == torch.float32 else 128
    stage_bytes = 144 * (height + rows * len(matrices))
    out = x.new_empty((len(x), first.n), dtype=dtype)
    _matmul[(cdiv(len(x), height) * cdiv(first.n, rows),)](
        *(*quantized, out, *weight_arguments(matrices, dtype), groups and groups.tiles, len(x)),
        N=first.n,
        K=first.k,
        X_BITS=4 if x.dtype == torch.uint8 else 8,
        X_BLOCK=x_block,
        BITS=first.format.bits,
        SCALING=scaling(first.format),
        TILED=first.tiled,
        ACTIVATION=activation,
        TOKENS=height,
        ROWS=rows,
        num_warps=8 if height * rows * len(matrices) > 8192 else 4,
        num_stages=min(4, max(2, chip.shared_memory // stage_bytes)),
    )
    return out


def linear(x: Tensor, weight: Projection, scheme: str, chip: Chip) -> Tensor:
    with torch.cuda.device_of(x):
        return _launch(x, [weight], "none", None, scheme, chip)


def fp8_linear(x: Fp8Input, weight: Projection, chip: Chip) -> Tensor:
    x_block = inputs.BLOCKS.get(x.scheme, 0)
    with torch.cuda.device_of(x.data):
        return _multiply(inputs.arranged(x), x.dtype, None, x_block, chip, [weight], "none")


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, chip: Chip
) -> Tensor:
    height = grouped.tile_tokens(ids.numel(), block.num_experts, most=64, least=32)
    matmul = partial(_launch, scheme=scheme, chip=chip)
    return grouped.experts(matmul, height, hidden, ids, weights, block)
