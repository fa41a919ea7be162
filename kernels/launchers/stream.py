"""Launches the kernels for few tokens, which cuda/stream.cuh describes."""

import torch
from torch import Tensor

from fp4pass.kernels.chip import Chip, multiprocessors
from fp4pass.kernels.launchers import stream_builds as builds
from fp4pass.kernels.launchers.arguments import (
    BoundLinear,
    Results,
    Shape,
    aligned,
    new_outputs,
    next_power_of_2,
    norm_fields,
    prepare,
    same_tiles,
    weight_fields,
    with_aligned_rows,
)
from fp4pass.kernels.launchers.stream_builds import Routing
from fp4pass.kernels.operands import NVFP4, Experts, Fused, Projection

MOST_TOKENS = 16  # in one block
MOST_PAIRS = 512  # of a token and an expert, that a block of cuda/gather.cu looks through


def takes_norm(tokens: int, k: int) -> bool:
    """Whether an RMSNorm can be fused. Each block computes it, into 32 KiB of shared memory."""
    return tokens <= 4 and next_power_of_2(tokens) * k <= 16384


def _is_aligned(weight: Projection) -> bool:
    """Whether the weight can be read with the wide loads of stream.cuh's ALIGNED."""
    paired_scales = weight.format != NVFP4 or weight.tiled or aligned(weight.scale, 2)
    return paired_scales and weight.k * weight.format.bits % 128 == 0 and aligned(weight.data, 16)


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
        shape, _is_aligned(weight), False, height, None, chip, multiprocessors(device)
    )
    token_tiles = -(-tokens // height)

    def launch(x: Tensor, tokens: int, stride: int) -> Tensor:
        out = x.new_empty((*x.shape[:-1], n))
        fields = (x.data_ptr(), stride, out.data_ptr(), tokens, 0, *fixed)
        kernel.launch(device, blocks * token_tiles, fields)
        return out

    return BoundLinear(same_tiles(tokens, height, least=4), launch)


def fused(x: Tensor, layer: Fused, chip: Chip) -> list[Tensor]:
    """One launch, for up to MOST_TOKENS tokens and a norm that `takes_norm`. See fused.py."""
    weights = [prepare(w, x.dtype, 8) for w in layer.projections]
    kernel, blocks = builds.fused_kernel(
        Shape.of(layer, x.dtype),
        Results.of(layer),
        is_aligned=all(map(_is_aligned, weights)),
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


def experts(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, chip: Chip) -> Tensor:
    """Run an MoE block for a few tokens. Each block finds its own tokens, so no sort is needed."""
    hidden, ids, weights = with_aligned_rows(hidden, 16), ids.contiguous(), weights.contiguous()
    routing = Routing(block.num_experts, ids.shape[1], ids.dtype, weights.dtype)
    run = _expert_by_expert if len(ids) > 2 and ids.numel() <= MOST_PAIRS else _pair_by_pair
    return run(hidden, ids, weights, block, routing, chip)


def _pair_by_pair(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, routing: Routing, chip: Chip
) -> Tensor:
    """Two launches, in which every (token, slot) pair reads its expert for itself."""
    (tokens, top_k), device, dtype = ids.shape, hidden.device, hidden.dtype
    down = prepare(block.down, dtype, 8)
    if block.up is None:
        x = hidden[:, None].expand(-1, top_k, -1)
    else:
        x = _project(hidden, ids, block, routing, chip)
    shape = Shape(down.format, down.n, down.k, dtype, down.tiled)
    kernel, blocks = builds.combine_kernel(
        shape, _is_aligned(down), min(tokens, 2), routing, chip, multiprocessors(device)
    )
    out = hidden.new_empty((tokens, down.n))
    fields = (x.data_ptr(), *x.stride()[:2], out.data_ptr(), ids.data_ptr(), weights.data_ptr())
    kernel.launch(device, blocks * tokens, (*fields, *weight_fields(down)))
    return out


def _project(x: Tensor, ids: Tensor, block: Experts, routing: Routing, chip: Chip) -> Tensor:
    """[T, H] to [T, top_k, I]. A slot whose id is out of range is left unwritten."""
    matrices = [prepare(w, x.dtype, 8) for w in block.first]
    up = matrices[0]
    shape = Shape(up.format, up.n, up.k, x.dtype, up.tiled, block.activation)
    is_aligned, gated = all(map(_is_aligned, matrices)), block.gate is not None
    kernel, blocks = builds.project_kernel(
        shape, is_aligned, gated, min(len(x), 2), routing, chip, multiprocessors(x.device)
    )
    out = x.new_empty((*ids.shape, up.n))
    fields = [x.data_ptr(), x.stride(0), out.data_ptr(), x.shape[0], ids.data_ptr()]
    for weight in matrices:
        fields += weight_fields(weight)
    kernel.launch(x.device, blocks * ids.numel(), fields)
    return out


def _expert_by_expert(
    x: Tensor, ids: Tensor, weights: Tensor, block: Experts, routing: Routing, chip: Chip
) -> Tensor:
    """Three launches, which read an expert once for every 8 tokens that pick it."""
    if block.up is not None:
        x = _gather(x, ids, block.first, block.activation, routing, chip)
    rows, down = _gather(x, ids, [block.down], "none", routing, chip), block.down
    kernel, blocks = builds.weigh_kernel(Shape(down.format, down.n, 0, x.dtype), routing, chip)
    out = x.new_empty((len(ids), down.n))
    fields = [tensor.data_ptr() for tensor in (rows, out, ids, weights)]
    kernel.launch(x.device, blocks * len(ids), fields)
    return out


def _gather(
    x: Tensor,
    ids: Tensor,
    matrices: list[Projection],
    activation: str,
    routing: Routing,
    chip: Chip,
) -> Tensor:
    """[T or T * top_k, K] to [T * top_k, N]. A slot whose id is out of range is left unwritten."""
    matrices = [prepare(w, x.dtype, 8) for w in matrices]
    up, pairs = matrices[0], ids.numel()
    kernel, blocks = builds.gather_kernel(
        Shape(up.format, up.n, up.k, x.dtype, up.tiled, activation),
        *(all(map(_is_aligned, matrices)), len(matrices) == 2, max(32, next_power_of_2(pairs))),
        *(pairs // len(x), routing, chip),
    )
    out = x.new_empty((pairs, up.n))
    fields = [x.data_ptr(), x.stride(0), out.data_ptr(), pairs, ids.data_ptr()]
    for weight in matrices:
        fields += weight_fields(weight)
    owners = routing.experts if kernel.macros["BY_EXPERT"] else pairs
    kernel.launch(x.device, blocks * owners, fields)
    return out
