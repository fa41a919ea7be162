"""NVFP4 weights rounded to FP8, in plain torch: the definition of what cuda/widen_rows.cu makes.

That file explains the choice of a row's scale.
"""

import torch

from fp4pass.kernels import codec
from fp4pass.kernels.operands import FP8_CHANNEL, NVFP4, Experts, Projection

_TOP = 2.0**7  # what the power of two under a row's largest block scale becomes


def round_to_fp8(weight: Projection) -> Projection:
    """Round an NVFP4 weight, or a stack of them, to `fp8_channel` with no global scale."""
    codes = codec.decode_e2m1(weight.data).unflatten(-1, (-1, NVFP4.block_k))
    scales = codec.decode_e4m3(weight.untiled().scale) * codes.any(-1)
    largest = scales.abs().amax(-1).clamp(min=codec.E4M3_MIN)
    power = (largest.view(torch.int32) & 0x7F800000).view(torch.float32)
    steps = scales / power[..., None] * (_TOP / codec.E2M1_MAX)
    data = codec.encode_e4m3(codes * steps[..., None]).flatten(-2)
    scale = power * (codec.E2M1_MAX / _TOP)
    if weight.global_scale is not None:
        scale = scale * weight.global_scale.reshape(*scale.shape[:-1], -1)
    return weight._replace(format=FP8_CHANNEL, data=data, scale=scale, global_scale=None)


def rounded_layer(layer: Projection | Experts) -> Projection | Experts:
    """A linear's weight, or each weight of a block of experts, rounded in that way."""
    if isinstance(layer, Experts):
        return layer.of([round_to_fp8(weight) for weight in layer.projections])
    return round_to_fp8(layer)
