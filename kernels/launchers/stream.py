"""Launches the kernels for few tokens, which cuda/stream.cuh describes."""

import torch
from torch import Tensor

from fp4pass.kernels.chip import Chip, multiprocessors
from fp4pass.kernels.launchers import stream_builds as builds
from fp4pass.kernels.launchers.arguments import (
    BoundLinear,
    Results,
    Shape,
    is_aligned,
    new_outputs,
    next_power_of_2,
    norm_fields,
    prepare,
    same_tiles,
    weight_fields,
    with_aligned_rows,
)
from fp4pass.kernels.launchers.experts import experts as experts
from fp4pass.kernels.launchers.stream_builds import MOST_TOKENS as MOST_TOKENS
from fp4pass.kernels.operands import Fused, Projection


def takes_norm(tokens: int, k: int) -> bool:
    """Whether an RMSNorm can be fused. Each block computes it, into 32 KiB of shared memory."""
    return tokens <= 4 and next_power_of_2(tokens) * k <= 16384


def linear(x: Tensor, weight: Projection, chip: Chip) -> Tensor:
    """[M, K] to [M, N]. The weights are read once for every 16 tokens."""
    x, weight = with_aligned_rows(x, 16), prepare(weight, x.dtype, 8)
    return bind_linear(weight, x.dtype, len(x), chip).launch(x, len(x), x.stride(0))


def bind_linear(weight: Projection, dtype: torch.dtype, tokens: int, chip: Chip) -> BoundLinear:
    """Bind a prepared weight's launch, for all token counts that use the same grid as `tokens`."""
    n, device, fixed = weight.n, weight.data.device, weight_fields(weight)
    height = min(max(4, next_power_of_2(tokens)), MOST_TOKENS)
    shape = Shape(weight.format, n, weight.k, dtype, weight.tiled)
    kernel, blocks = builds.project_kernel(
        shape, is_aligned(weight), height, chip, multiprocessors(device)
    )
    token_tiles = -(-tokens // height)

    def launch(x: Tensor, tokens: int, stride: int) -> Tensor:
        out = x.new_empty((*x.shape[:-1], n))
        fields = (x.data_ptr(), stride, out.data_ptr(), tokens, 0, *fixed)
        kernel.launch(device, blocks * token_tiles, fields)
        return out

    return BoundLinear(same_tiles(tokens, height, least=4), launch)


def takes(x: Tensor, layer: Fused) -> bool:
    """Whether `fused` is the kernel for this many tokens."""
    if not MOST_TOKENS < len(x) <= 2 * MOST_TOKENS:
        return len(x) <= MOST_TOKENS
    shape, sms = Shape.of(layer, x.dtype), multiprocessors(x.device)
    return builds.tile_for_32(shape, 2 if Results.of(layer).gated else 1, sms) is not None


def fused(x: Tensor, layer: Fused, chip: Chip) -> list[Tensor]:
    """One launch, for a layer that it `takes` and a norm that `takes_norm`. See fused.py."""
    weights = [prepare(w, x.dtype, 8) for w in layer.projections]
    kernel, blocks = builds.fused_kernel(
        Shape.of(layer, x.dtype),
        Results.of(layer),
        is_aligned=all(map(is_aligned, weights)),
        tokens=next_power_of_2(len(x)),
        norm=layer.norm is not None,
        chip=chip,
        sms=multiprocessors(x.device),
    )
    kept = [x.new_empty(x.shape)] if layer.keeps_input else []
    outputs, written = new_outputs(x, layer.widths, layer.residual, layer.wide)
    fields = [x.data_ptr(), x.stride(0), len(x), *norm_fields(layer.norm)]
    fields += (kept[0].data_ptr() if kept else 0, *written)
    for weight in weights:
        fields += weight_fields(weight)
    kernel.launch(x.device, blocks, fields)
    return kept + outputs
