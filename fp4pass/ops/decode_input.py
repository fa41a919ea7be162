"""The op that turns an already quantized input back into 16 bits, for a weight-only kernel.

It is opaque so that Inductor never has to compile for FP4 or FP8 on a GPU without them.
"""

import torch
from torch import Tensor

from fp4pass.kernels import codec
from fp4pass.kernels.operands import FP8_BLOCK
from fp4pass.kernels.tiling import tiled_shape, untile_scales
from fp4pass.lowering.formats import format_named


def decode_input(data: Tensor, scale: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    """[M, K] from `_scaled_mm`'s first operand and its scales, which go with `format`'s."""
    spec, rows = format_named(format), data.shape[0]
    values = codec.decode_e2m1(data.view(torch.uint8)) if spec.bits == 4 else data.float()
    if spec.block_k is None:
        return (values * scale.float().reshape(-1, 1)).to(dtype).contiguous()
    blocks = values.shape[1] // spec.block_k
    if spec != FP8_BLOCK:
        tiles = scale.view(spec.scale_dtype).reshape(tiled_shape(rows, blocks))
        scale = codec.decode_scale(untile_scales(tiles, rows, blocks))
    scaled: Tensor = values.unflatten(1, (blocks, -1)) * scale[..., None]
    return scaled.flatten(1).to(dtype).contiguous()


def _fake(data: Tensor, scale: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(
        (data.shape[0], data.shape[1] * format_named(format).per_byte), dtype=dtype
    )


torch.library.custom_op("fp4pass::decode_input", decode_input, mutates_args=()).register_fake(_fake)
DECODE_INPUT = torch.ops.fp4pass.decode_input.default
