"""Launches cuda/tiled.cu: any format and many tokens, from sm80 on."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass.kernels.chip import Chip, multiprocessors
from fp4pass.kernels.launchers import tiled_builds as builds
from fp4pass.kernels.launchers.arguments import (
    BoundLinear,
    Results,
    Shape,
    aligned,
    cdiv,
    new_outputs,
    prepare,
    weight_fields,
    with_aligned_rows,
)
from fp4pass.kernels.launchers.schedule import Split
from fp4pass.kernels.launchers.tiled_builds import Plan, Tile
from fp4pass.kernels.operands import NVFP4, Experts, Format, Fused, Groups, Projection

_TOKEN_UNIT = 16  # every tile's height is a multiple of it


def fits(format: Format, k: int) -> bool:
    """Whether the kernel takes this weight. It copies rows in units of 16 bytes."""
    return k * format.bits % 128 == 0


def reads_scales(weight: Projection) -> bool:
    """Whether each slice's scales lie in one aligned word, all of which may be read.

    They do if K is a multiple of 64 and N is even.
    """
    scale = weight.scale
    if weight.tiled or weight.format.scale_dtype == torch.float32:
        return True
    in_whole_words = (scale.data_ptr() | scale.untyped_storage().nbytes()) % 4 == 0
    return in_whole_words and aligned(scale, 4 if weight.format == NVFP4 else 2)


def _prepared(weight: Projection, dtype: torch.dtype) -> Projection:
    weight = prepare(weight, dtype, 16)
    if reads_scales(weight):
        return weight
    blocks = weight.scale.shape[-1]
    padded = F.pad(weight.scale.view(torch.uint8), (0, 4 - blocks % 4))
    return weight._replace(scale=padded.view(weight.scale.dtype))


def _bind(
    layer: Fused, dtype: torch.dtype, plan: Plan, groups: Groups | None, chip: Chip
) -> Callable[[Tensor, int, int], list[Tensor]]:
    """The launch for prepared weights. It keeps their addresses, and none of their tensors."""
    tile, (blocks, streamed), device = plan.tile, plan.split, layer.projections[0].data.device
    whole = not layer.wide and all(n % 8 == 0 for n in layer.widths)
    kernel = builds.tiled_kernel(
        Shape.of(layer, dtype), Results.of(layer), tile, plan.row_tiles, whole, bool(groups), chip
    )
    weights = [field for weight in layer.projections for field in weight_fields(weight)]
    schedule = plan.tiles, streamed, 0 if groups is None else groups.tiles.data_ptr()
    flag_bytes = cdiv(blocks * tile.warps, 2) * 16
    scratch_bytes = flag_bytes + blocks * tile.slots * tile.tokens * 4
    widths, residual, wide = layer.widths, layer.residual, layer.wide

    def launch(x: Tensor, tokens: int, stride: int) -> list[Tensor]:
        outputs, written = new_outputs(x, widths, residual, wide)
        scratch = x.new_empty(scratch_bytes, dtype=torch.uint8) if streamed else None
        flags = 0 if scratch is None else scratch.data_ptr()
        work = tokens, *schedule, flags, flags + flag_bytes
        kernel.launch(device, blocks, (x.data_ptr(), stride, *work, *written, *weights))
        return outputs

    return launch


def _bind_dense(
    layer: Fused, dtype: torch.dtype, tokens: int, chip: Chip
) -> Callable[[Tensor, int, int], list[Tensor]]:
    first = layer.projections[0]
    plan = builds.dense_plan(
        first.format,
        tuple(layer.widths),
        matrices=len(layer.projections) // len(layer.widths),
        k=first.k,
        tokens=cdiv(tokens, _TOKEN_UNIT) * _TOKEN_UNIT,
        chip=chip,
        sms=multiprocessors(first.data.device),
    )
    return _bind(layer, dtype, plan, None, chip)


def fused(x: Tensor, layer: Fused, chip: Chip) -> list[Tensor]:
    """One launch, for a layer without a norm. See fused.py."""
    layer = layer._replace(projections=[_prepared(w, x.dtype) for w in layer.projections])
    return _bind_dense(layer, x.dtype, len(x), chip)(x, len(x), x.stride(0))


def linear(x: Tensor, weight: Projection, chip: Chip) -> Tensor:
    return fused(with_aligned_rows(x, 16), Fused([weight]), chip)[0]


def bind_linear(
    weight: Projection, dtype: torch.dtype, tokens: int, chip: Chip
) -> BoundLinear | None:
    """Bind a prepared weight's launch, unless each call must copy its scales."""
    if not reads_scales(weight):
        return None
    launch, most = (
        _bind_dense(Fused([weight]), dtype, tokens, chip),
        cdiv(tokens, _TOKEN_UNIT) * _TOKEN_UNIT,
    )
    return BoundLinear(range(most - _TOKEN_UNIT + 1, most + 1), lambda *call: launch(*call)[0])


def experts(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, chip: Chip) -> Tensor:
    from fp4pass.kernels.triton import grouped

    tile = builds.grouped_tile(block.down.format, ids.numel(), block.num_experts, chip)
    matmul = functools.partial(grouped_matmul, tile=tile, chip=chip)
    return grouped.experts(matmul, tile.tokens, hidden, ids, weights, block)


def grouped_matmul(
    x: Tensor,
    matrices: Sequence[Projection],
    activation: str,
    groups: Groups,
    tile: Tile,
    chip: Chip,
) -> Tensor:
    """Each tile of rows through its own expert. A block takes one tile: few of them are in use."""
    first, prepared = matrices[0], [_prepared(weight, x.dtype) for weight in matrices]
    layer = Fused(prepared, activation=activation)
    row_tiles = cdiv(first.n * len(matrices), tile.slots)
    tiles = row_tiles * len(groups.tiles)
    plan = Plan(tile, row_tiles, tiles, Split(tiles, 0))
    return _bind(layer, x.dtype, plan, groups, chip)(x, len(x), x.stride(0))[0]
