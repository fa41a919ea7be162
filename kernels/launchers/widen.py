"""Launches cuda/widen_rows.cu: FP4 weights to FP8."""

import functools

import torch

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers.arguments import Shape, prepare, weight_fields
from fp4pass.kernels.operands import FP8_CHANNEL, Projection
from fp4pass.kernels.runtime.driver import Kernel


@functools.cache
def widen_kernel(shape: Shape, chip: Chip) -> Kernel:
    """The kernel. A thread holds up to 128 weights, unless K is above 131072."""
    threads = 32 * min(-(-shape.k // (32 * 128)), 32)
    return Kernel("widen_rows", {**shape.macros(chip), "THREADS": threads}, chip.binary, threads)


def widen(weight: Projection, chip: Chip) -> Projection:
    """Convert an FP4 weight, or a stack of them, to `fp8_channel` with no global scale."""
    rows, block_bytes = weight.data.shape[:-1], 16 if weight.format.is_mx else 8
    source = prepare(weight._replace(bias=None), torch.bfloat16, block_bytes)
    data = weight.data.new_empty((*rows, weight.k), dtype=FP8_CHANNEL.data_dtype)
    scale = weight.data.new_empty(rows, dtype=torch.float32)
    shape = Shape(weight.format, weight.n, weight.k, torch.bfloat16, weight.tiled)
    fields = (*weight_fields(source), data.data_ptr(), scale.data_ptr())
    widen_kernel(shape, chip).launch(data.device, rows.numel(), fields)
    return weight._replace(format=FP8_CHANNEL, data=data, scale=scale, global_scale=None)
