"""A weight as the Triton kernels receive it: loading a tile exactly, and finishing a sum.

The decoding is cuda/decode.cuh's, which has the derivations. It works on bytes, so it needs no FP8
type, which Triton refuses on GPUs before sm89.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.launchers.arguments import outer_strides, prepare
from fp4pass.kernels.operands import Projection

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Strided(NamedTuple):
    base: Tensor
    expert_stride: int
    row_stride: int


class Weight(NamedTuple):
    data: Strided
    scale: Strided
    global_scale: Strided | tuple[()]  # Triton cannot pass on a tuple that holds None
    bias: Strided | tuple[()]


def strided(tensor: Tensor, stacked: bool) -> Strided:
    base = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return Strided(base, *outer_strides(tensor, stacked))


def weight_arguments(
    matrices: Sequence[Projection], dtype: torch.dtype
) -> tuple[Weight, Weight | None]:
    """The kernel arguments for up, and for gate if there is one."""

    def argument(w: Projection) -> Weight:
        stacked = w.data.dim() == 3
        optional = (() if t is None else strided(t, stacked) for t in (w.global_scale, w.bias))
        return Weight(strided(w.data, stacked), strided(w.scale, stacked), *optional)

    up, *gate = (argument(prepare(weight, dtype, 1)) for weight in matrices)
    return up, gate[0] if gate else None


@triton.jit
def rows_of(tensor: tl.tuple, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Pointers to the start of each row."""
    return tensor.base + expert.to(tl.int64) * tensor.expert_stride + rows * tensor.row_stride


@triton.jit
def load_columns(rows: tl.tensor, columns: tl.tensor, END: tl.constexpr) -> tl.tensor:
    """A tile, with zeros from column END on."""
    pointers = rows[:, None] + columns[None, :]
    if END % columns.numel.value == 0:
        tile = tl.load(pointers)
    else:
        tile = tl.load(pointers, mask=(columns < END)[None, :], other=0.0)
    return tile


@triton.jit
def load_scale_bytes(
    scale: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    TILED: tl.constexpr,
) -> tl.tensor:
    if TILED:
        starts = rows_of(scale, expert, rows // 128) + rows % 32 * 16 + rows % 128 // 32 * 4
        offsets = blocks // 4 * 512 + blocks % 4
        tile = tl.load(starts[:, None] + offsets[None, :], mask=(blocks < BLOCKS)[None, :], other=0)
    else:
        tile = load_columns(rows_of(scale, expert, rows), blocks, BLOCKS)
    return tile


@triton.jit
def _as_float16(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def decode_e4m3(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Bytes to the values that they hold, as fp16 or bf16."""
    signed = codes.to(tl.int8, bitcast=True).to(tl.int32)
    if dtype == tl.float16:
        values = _as_float16(signed << 7 & 0xBF80, dtype) * tl.full((), 2.0**8, dtype)
    else:
        values = _as_float16(signed << 4 & 0x87F0, dtype) * tl.full((), 2.0**120, dtype)
    return values


@triton.jit
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    """Bytes to float32. Byte 0 is 2^-127, a subnormal whose top mantissa bit is set."""
    return tl.maximum(codes.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def _pair_of(values: tl.tensor) -> tl.tensor:
    """Each 16-bit value twice in a uint32."""
    return values.to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


@triton.jit
def _multiply_pairs(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Multiplies the halves of two uint32 tensors as 16-bit floats."""
    if _INTERPRETED:  # which has no inline assembly
        low = _as_float16(a, dtype) * _as_float16(b, dtype)
        high = _as_float16(a >> 16, dtype) * _as_float16(b >> 16, dtype)
        product = _pair_of(low) & 0xFFFF | _pair_of(high) << 16
    else:
        half: tl.constexpr = "mul.rn.f16x2 $0, $1, $2;"
        brain: tl.constexpr = "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }"
        code: tl.constexpr = half if dtype == tl.float16 else brain
        product = tl.inline_asm_elementwise(code, "=r,r,r", [a, b], tl.uint32, True, 1)
    return product


@triton.jit
def _spread(scales: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, blocks] to [rows, WIDTH], each scale repeated over its block."""
    ROWS: tl.constexpr = scales.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    repeated = tl.broadcast_to(scales[:, :, None], (ROWS, BLOCKS, WIDTH // BLOCKS))
    return tl.reshape(repeated, (ROWS, WIDTH))


@triton.jit
def decode_e2m1(codes: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Bytes [rows, W] to values [rows, 2W], times `scales` [rows, blocks] of the same dtype."""
    nibbles = codes.to(tl.uint32) * 0x1001 & 0x000F000F  # the odd one goes to the upper half
    if dtype == tl.float16:
        moved = (nibbles << 12 | nibbles << 9) & 0x8E008E00
        deficit = tl.full(codes.shape, 0x74007400, tl.uint32)  # 2^14
    else:
        moved = nibbles * 0x1040 & 0x81C081C0
        deficit = tl.full(codes.shape, 0x7E807E80, tl.uint32)  # 2^126
    pairs = _multiply_pairs(moved, deficit, dtype)
    if scales is not None:
        pairs = _multiply_pairs(pairs, _spread(_pair_of(scales), codes.shape[1]), dtype)
    return tl.interleave(_as_float16(pairs, dtype), _as_float16(pairs >> 16, dtype))


@triton.jit
def accumulate(
    sums: tl.tensor,
    x: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    SCALING: tl.constexpr,
    TILED: tl.constexpr,
) -> tl.tensor:
    """sums [rows, tokens] += weight[rows, k : k + STEP] @ x [STEP, tokens].

    Scales that the 16-bit type holds exactly go on the weights, and the others on the product:
    float32 ones, and MX scales in fp16. STEP must then lie within one block.
    """
    STEP: tl.constexpr = x.shape[0]
    columns = k // (8 // BITS) + tl.arange(0, STEP * BITS // 8)
    codes = load_columns(rows_of(weight.data, expert, rows), columns, K * BITS // 8)
    scales, after = None, None
    if SCALING == "block":
        after = tl.load(rows_of(weight.scale, expert, rows // 128) + k // 128)[:, None]
    elif SCALING != "row":
        BLOCK: tl.constexpr = 16 if SCALING == "e4m3" else 32
        blocks = k // BLOCK + tl.arange(0, STEP // BLOCK)
        stored = load_scale_bytes(weight.scale, expert, rows, blocks, K // BLOCK, TILED)
        if SCALING == "e4m3":
            scales = decode_e4m3(stored, x.dtype)
        elif x.dtype == tl.bfloat16:
            scales = decode_e8m0(stored).to(tl.bfloat16)
        else:
            after = decode_e8m0(stored)
    if BITS == 4:
        values = decode_e2m1(codes, scales, x.dtype)
    else:
        values = decode_e4m3(codes, x.dtype)
        if scales is not None:
            values *= _spread(scales, STEP)
    if after is None:
        sums = tl.dot(values, x, sums)
    else:
        sums += tl.dot(values, x) * after
    return sums


@triton.jit
def finish(
    sums: tl.tensor, weight: tl.tuple, expert: tl.tensor, rows: tl.tensor, SCALING: tl.constexpr
) -> tl.tensor:
    """Applies what is constant along a row, in float32."""
    if SCALING == "row":
        sums *= tl.load(rows_of(weight.scale, expert, rows))[:, None]
    if len(weight.global_scale) > 0:
        sums *= tl.load(rows_of(weight.global_scale, expert, rows))[:, None]
    if len(weight.bias) > 0:
        sums += tl.load(rows_of(weight.bias, expert, rows)).to(tl.float32)[:, None]
    return sums


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """reference.py's activations; `up` is None for f(gate) alone. A NaN passes through each."""
    if ACTIVATION == "silu":
        gate *= tl.sigmoid(gate)
    elif ACTIVATION == "gelu":
        gate *= 0.5 * (1 + tl.erf(0.70710678 * gate))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 = sigmoid(2y)
        gate *= tl.sigmoid(1.59576912 * (gate + 0.044715 * gate * gate * gate))
    elif ACTIVATION == "relu2":
        gate = tl.where(gate < 0, 0.0, gate * gate)
    elif ACTIVATION == "swiglu_oss":
        gate = tl.where(gate > 7, 7.0, gate)
        gate *= tl.sigmoid(1.702 * gate)
        up = tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up)) + 1
    if up is not None:
        gate *= up
    return gate


@triton.jit
def output(
    ups: tl.tensor,
    gates: tl.tensor,
    up: tl.tuple,
    gate: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    SCALING: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """From sums [rows, tokens] to results. `gate` may be None."""
    ups = finish(ups, up, expert, rows, SCALING)
    if gate is None:
        values = activate(ups, None, ACTIVATION)
    else:
        values = activate(finish(gates, gate, expert, rows, SCALING), ups, ACTIVATION)
    return values
