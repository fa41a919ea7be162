"""Quantizes activations for the FP8 and FP4 tensor cores. `codec.round_input` is the definition."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels import codec
from fp4pass.kernels.launchers.arguments import cdiv, next_power_of_2, with_aligned_rows
from fp4pass.kernels.operands import Fp8Input, Groups, Projection
from fp4pass.kernels.triton.grouped import owner_of
from fp4pass.kernels.triton.weights import decode_e8m0
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The columns that share a scale, for the schemes that have blocks.
BLOCKS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "fp8_group": 128, "fp8_group_ue8m0": 128}


class Quantized(NamedTuple):
    """x is about data * scale * global_scale."""

    data: Tensor  # uint8 [M, K / 2] or E4M3 [M, K]
    scale: Tensor  # [M, blocks], or tiled: E4M3, E8M0 or float32. Without blocks, [M, 1].
    global_scale: Tensor | None  # for NVFP4: float32 [], or [E] for rows sorted by expert


@triton.jit
def _ceil_e8m0(x: tl.tensor) -> tl.tensor:
    return tl.minimum((x.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23, 254)


@triton.jit
def _fp8_scale(largest: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.maximum(largest, 1e-30), 448.0)


@triton.jit
def _encode_e4m3(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -448.0, 448.0, tl.PropagateNan.ALL).to(tl.float8e4nv)


@triton.jit
def _encode_e2m1(x: tl.tensor) -> tl.tensor:
    """Counts the midpoints passed. A tie passes one only if that leads to an even code."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.uint8) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code = code + (size > 2.5) + (size >= 3.5) + (size > 5.0) + 8 * (x < 0).to(tl.uint8)
    even, odd = tl.split(tl.reshape(code, (x.numel // 2, 2)))
    return even | odd << 4


@triton.jit
def _quantize_rows(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    static: tl.tensor,
    tiles: tl.tensor,
    x_stride: tl.tensor,
    K: tl.constexpr,
    HEIGHT: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """FP8 with one scale for the row, which is its own unless there is a `static` one."""
    row = tl.program_id(0).to(tl.int64)
    expert, used = owner_of(tiles, row, HEIGHT)
    if not used:
        return
    x += row * x_stride
    if static is None:
        largest = tl.zeros((STEP,), tl.float32)
        for first in tl.static_range(0, K, STEP):
            column = first + tl.arange(0, STEP)
            values = tl.load(x + column, mask=column < K, other=0.0).to(tl.float32)
            largest = tl.maximum(largest, tl.abs(values))
        scale = _fp8_scale(tl.max(largest))
    else:
        scale = tl.load(static + expert)
    tl.store(scales + row, scale)
    for first in tl.static_range(0, K, STEP):
        column = first + tl.arange(0, STEP)
        values = tl.load(x + column, mask=column < K, other=1.0)  # dividing a zero is slow
        values = tl.div_rn(values.to(tl.float32), tl.broadcast_to(scale, values.shape))
        tl.store(data + row * K + column, _encode_e4m3(values), mask=column < K)


@triton.jit
def _quantize_blocks(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    static: tl.tensor,
    tiles: tl.tensor,
    x_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_block_stride: tl.tensor,
    K: tl.constexpr,
    SCHEME: tl.constexpr,
    BLOCK: tl.constexpr,
    TILED: tl.constexpr,
    HEIGHT: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (i, j) takes the j-th STEP columns of row i."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    row = tl.program_id(0).to(tl.int64)
    expert, used = owner_of(tiles, row, HEIGHT)
    if not used:
        return
    block = tl.program_id(1) * (STEP // BLOCK) + tl.arange(0, STEP // BLOCK)[:, None]
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * x_stride + column, mask=column < K, other=0.0).to(tl.float32)
    largest = tl.max(tl.abs(values), 1, keep_dims=True)
    FP4: tl.constexpr = SCHEME == "nvfp4" or SCHEME == "mxfp4"
    if FP4:  # which has no NaN, so the scale carries it
        largest += tl.sum(0 * values, 1, keep_dims=True)

    if SCHEME == "nvfp4":
        factor = tl.load(static + expert)
        wanted = tl.div_rn(largest, 6 * factor)
        stored = _encode_e4m3(tl.maximum(wanted, 2.0**-9, tl.PropagateNan.ALL))
        step = stored.to(tl.float32) * factor
    elif SCHEME == "mxfp4":
        stored = tl.div_rn(largest, 3.5).to(tl.int32, bitcast=True) >> 23
        step = decode_e8m0(stored)
    elif SCHEME == "mxfp8":
        stored = _ceil_e8m0(_fp8_scale(largest))
        step = decode_e8m0(stored)
    else:
        step = _fp8_scale(largest)
        if SCHEME == "fp8_group_ue8m0":
            step = decode_e8m0(_ceil_e8m0(step))
        stored = step

    if TILED:
        offset = row // 128 * scale_row_stride + row % 32 * 16 + row % 128 // 32 * 4
        offset += block // 4 * 512 + block % 4
    else:
        offset = row * scale_row_stride + block * scale_block_stride
    tl.store(scales + offset, stored, mask=block * BLOCK < K)
    values = tl.where(column < K, values, 1.0)  # dividing a zero is slow
    values = tl.div_rn(values, tl.broadcast_to(step, values.shape))
    if FP4:
        byte = tl.program_id(1) * (STEP // 2) + tl.arange(0, STEP // 2)
        tl.store(data + row * (K // 2) + byte, _encode_e2m1(values), mask=byte < K // 2)
    else:
        tl.store(data + row * K + column, _encode_e4m3(values), mask=column < K)


def static_scale(x: Tensor, scheme: str, matrices: Sequence[Projection]) -> Tensor | None:
    """The input's global scale, for a scheme that has one.

    Gate and up take the larger of theirs.
    """
    if scheme not in ("nvfp4", "fp8_tensor"):
        return None
    given = [weight.input_scale for weight in matrices if weight.input_scale is not None]
    if not given:
        return codec.dynamic_scale(x, scheme)
    return given[0].contiguous() if len(given) == 1 else torch.maximum(*given)


def quantize(
    x: Tensor,
    scheme: str,
    static: Tensor | None,
    groups: Groups | None = None,
    order: Literal["rows", "columns", "tiles"] = "rows",
    pdl: bool = False,
) -> Quantized:
    """Quantize [M, K] activations as `scheme` says.

    `order` is the layout of the scales; by columns, each column starts on 16 bytes. With `pdl`
    (programmatic dependent launch), the kernel for a scheme with blocks overlaps its neighbours.
    """
    x = with_aligned_rows(x, x.itemsize)
    (m, k), fp4 = x.shape, scheme in ("nvfp4", "mxfp4")
    block, step = BLOCKS.get(scheme), min(2048, next_power_of_2(k))
    blocks = cdiv(k, block) if block else 1
    kinds = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.uint8, "mxfp8": torch.uint8}
    dtype = kinds.get(scheme, torch.float32)
    if order == "tiles":  # the padding is read too
        shape = (cdiv(m, 128), cdiv(blocks, 4), 32, 4, 4)
        scale = x.new_zeros(shape, dtype=torch.uint8).view(dtype)
    elif order == "columns":
        scale = x.new_empty((blocks, cdiv(m, 4) * 4), dtype=dtype).T[:m]
    else:
        scale = x.new_empty((m, blocks), dtype=dtype)
    data = x.new_empty((m, k // 2 if fp4 else k), dtype=torch.uint8 if fp4 else torch.float8_e4m3fn)
    static = static if scheme in ("nvfp4", "fp8_tensor") else None
    operands = x, data, scale, static, groups and groups.tiles, x.stride(0)
    height = groups.height if groups else 0
    with torch.cuda.device_of(x):
        if block is None:
            _quantize_rows[(m,)](*operands, k, height, step, num_warps=max(1, step // 256))
        else:
            _quantize_blocks[(m, cdiv(k, step))](
                *(*operands, *scale.stride()[:2]),
                *(k, scheme, block, order == "tiles", height, max(block, step), pdl),
                launch_pdl=pdl,
                num_warps=max(1, step // 512),
            )
    return Quantized(data, scale, static if scheme == "nvfp4" else None)


def arranged(x: Fp8Input, order: Literal["rows", "columns"] = "rows", unit: int = 1) -> Quantized:
    """`x` as `quantize` lays it out, copying only a tensor that is not so already.

    Rows are added up to a multiple of `unit`. They are not set, and their products mean nothing.
    """
    (m, k), blocks = x.data.shape, x.scale.shape[1] if x.scale.dim() else 1
    rows, height = cdiv(m, unit) * unit, cdiv(m, 4) * 4
    data = _laid_out(x.data, (rows, k), (k, 1), rows * k)
    strides = (blocks, 1) if order == "rows" else (1, height)
    scale = _laid_out(x.scale.expand(m, blocks), (rows, blocks), strides, height * blocks)
    return Quantized(data, scale, None)


def _laid_out(given: Tensor, shape: tuple[int, int], strides: tuple[int, int], room: int) -> Tensor:
    """`given` with these strides, copied if need be.

    A copy has `room` elements, since a kernel may read the last column up to its padding.
    """
    if (given.shape, given.stride()) == (shape, strides) and given.data_ptr() % 16 == 0:
        return given
    copy = given.new_empty(room).as_strided(shape, strides)
    copy[: len(given)] = given
    return copy
