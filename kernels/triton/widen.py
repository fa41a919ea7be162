"""MXFP4 to FP8 with a scale for each row, for GPUs whose tensor cores take nothing narrower.

A row's largest block scale becomes 2^6, so its largest code, 6, becomes 384 of E4M3's 448. E4M3
goes down to 2^-9, the code 0.5 at a scale of 2^-8. So a weight is exact unless its block's scale is
over 2^14 times smaller than that largest one, and else off by at most 2^-15 of the row's largest
weight. Blocks of zeros do not count, as their scale may be anything.
"""

import torch

import triton
import triton.language as tl
from fp4pass.kernels.operands import FP8_CHANNEL, Projection
from fp4pass.kernels.triton.weights import decode_e2m1, decode_e8m0, rows_of, weight_arguments

_TOP_EXPONENT = tl.constexpr(6)


@triton.jit
def _widen(
    weight: tl.tuple,
    data: tl.tensor,
    scales: tl.tensor,
    N: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A program takes one row, as [blocks, 32]."""
    index = tl.program_id(0).to(tl.int64)
    expert, row, block = index // N, index % N, tl.arange(0, PADDED)[:, None]
    start = rows_of(weight.data, expert, row) + 16 * block
    codes = tl.load(start + tl.arange(0, 16)[None, :], mask=block < BLOCKS, other=0)
    stored = tl.load(rows_of(weight.scale, expert, row) + block, mask=block < BLOCKS, other=0)
    exponents = tl.where(tl.max(codes & 0x77, 1, keep_dims=True) > 0, stored.to(tl.int32), 0)
    top = tl.max(exponents)
    # 2^-8 times a value, in fp16, has E4M3's fields 7 bits up: decode.cuh's move, backwards.
    factors = decode_e8m0(tl.maximum(exponents - top + _TOP_EXPONENT - 8 + 127, 0)).to(tl.float16)
    bits = decode_e2m1(codes, factors, tl.float16).to(tl.uint16, bitcast=True)
    values = (bits >> 8 & 0x80 | (bits & 0x7FFF) + 0x40 >> 7).to(tl.uint8)
    columns = 32 * block + tl.arange(0, 32)[None, :]
    tl.store(data + index * (32 * BLOCKS) + columns, values, mask=block < BLOCKS)
    tl.store(scales + index, decode_e8m0(top) * 2.0**-_TOP_EXPONENT)


def widen(weight: Projection) -> Projection:
    """A dense weight or a stack, as `fp8_channel`."""
    rows, blocks = weight.data.shape[:-1], weight.k // 32
    data = weight.data.new_empty((*rows, weight.k))
    scale = weight.data.new_empty(rows, dtype=torch.float32)
    source, _ = weight_arguments([weight.untiled()._replace(bias=None)], torch.float16)
    padded = triton.next_power_of_2(blocks)
    with torch.cuda.device_of(data):
        _widen[(rows.numel(),)](
            source, data, scale, weight.n, blocks, padded, num_warps=min(16, max(1, padded // 32))
        )
    return weight._replace(format=FP8_CHANNEL, data=data.view(FP8_CHANNEL.data_dtype), scale=scale)
