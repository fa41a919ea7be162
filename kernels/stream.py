"""Launches the kernels for few tokens: cuda/project.cu and cuda/combine.cu."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fp4pass.kernels.arguments import Shape, aligned, prepare, weight_fields, with_aligned_rows
from fp4pass.kernels.chip import Chip, multiprocessors
from fp4pass.kernels.driver import Kernel
from fp4pass.kernels.operands import NVFP4, Experts, Projection


class Tile(NamedTuple):
    groups: int  # of 8 rows, counting gate's and up's
    warps: int
    depth: int  # chunks that a warp has in flight
    prefetch_bytes: int  # of each row
    resident: int = 1  # blocks that must fit a multiprocessor together
    splits: int = 1  # in `combine`, the warps that share one slot


class Routing(NamedTuple):
    experts: int
    top_k: int
    id_dtype: torch.dtype
    weight_dtype: torch.dtype


def _macros(
    shape: Shape, tile: Tile, is_aligned: bool, routing: Routing | None, chip: Chip
) -> dict[str, int | str]:
    routing = routing or Routing(1, 1, torch.int32, torch.float32)
    return {
        **shape.macros(chip),
        **{name.upper(): value for name, value in tile._asdict().items()},
        "ALIGNED": int(is_aligned),
        "EXPERTS": routing.experts,
        "TOP_K": routing.top_k,
        "ID": "i64" if routing.id_dtype == torch.int64 else "int",
        "ROUTING": str(routing.weight_dtype).removeprefix("torch."),
    }


def project_tile(shape: Shape, matrices: int, copies: int, token_tiles: int, sms: int) -> Tile:
    return Tile(2, 8, 2, 2048, 2)


def combine_tile(shape: Shape, top_k: int, sms: int) -> Tile:
    return Tile(2, 8, 2, 2048, 2, 2)


@functools.cache
def project_kernel(
    shape: Shape,
    is_aligned: bool,
    gated: bool,
    token_tiles: int,
    routing: Routing | None,
    chip: Chip,
    sms: int,
) -> tuple[Kernel, int]:
    """The kernel, and the blocks that it needs for one tile of tokens or one routed pair."""
    matrices = 2 if gated else 1
    tile = project_tile(shape, matrices, routing.top_k if routing else 1, token_tiles, sms)
    macros = _macros(shape, tile, is_aligned, routing, chip)
    macros.update(GATED=int(gated), ROUTED=int(routing is not None), TOKEN_TILES=token_tiles)
    blocks = -(-shape.n * matrices // (8 * tile.groups))
    return Kernel("project", macros, chip.binary, 32 * tile.warps), blocks


@functools.cache
def combine_kernel(
    shape: Shape, is_aligned: bool, routing: Routing, chip: Chip, sms: int
) -> tuple[Kernel, int]:
    """The kernel, and the blocks that it needs for one token."""
    tile = combine_tile(shape, routing.top_k, sms)
    macros = {**_macros(shape, tile, is_aligned, routing, chip), "TOKEN_TILES": 1}
    blocks = -(-shape.n // (8 * tile.groups))
    return Kernel("combine", macros, chip.binary, 32 * tile.warps), blocks


def _is_aligned(weight: Projection) -> bool:
    """stream.cuh's ALIGNED."""
    paired_scales = weight.format != NVFP4 or weight.tiled or aligned(weight.scale, 2)
    return paired_scales and weight.data.shape[-1] % 16 == 0 and aligned(weight.data, 16)


def linear(x: Tensor, weight: Projection, chip: Chip) -> Tensor:
    """[M, K] to [M, N]. Every 16 tokens read the weights again."""
    x, weight = with_aligned_rows(x, 16), prepare(weight, x.dtype, 8)
    tokens, device = x.shape[0], x.device
    token_tiles = 1 if tokens <= 8 else 2
    shape = Shape(weight.format, weight.n, weight.k, x.dtype, weight.tiled)
    kernel, blocks = project_kernel(
        shape, _is_aligned(weight), False, token_tiles, None, chip, multiprocessors(device)
    )
    out = x.new_empty((tokens, weight.n))
    fields = (x.data_ptr(), x.stride(0), out.data_ptr(), tokens, 0, *weight_fields(weight))
    kernel.launch(device, blocks * -(-tokens // (8 * token_tiles)), fields)
    return out


def experts(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, chip: Chip) -> Tensor:
    """Two launches and no sort. Every (token, slot) pair reads its expert for itself."""
    hidden, ids, weights = with_aligned_rows(hidden, 16), ids.contiguous(), weights.contiguous()
    (tokens, top_k), device, dtype = ids.shape, hidden.device, hidden.dtype
    routing = Routing(block.num_experts, top_k, ids.dtype, weights.dtype)
    down = prepare(block.down, dtype, 8)
    if block.up is None:
        x = hidden[:, None].expand(-1, top_k, -1)
    else:
        x = _project(hidden, ids, block, routing, chip)
    shape = Shape(down.format, down.n, down.k, dtype, down.tiled)
    kernel, blocks = combine_kernel(
        shape, _is_aligned(down), routing, chip, multiprocessors(device)
    )
    out = hidden.new_empty((tokens, down.n))
    fields = (x.data_ptr(), *x.stride()[:2], out.data_ptr(), ids.data_ptr(), weights.data_ptr())
    kernel.launch(device, blocks * tokens, (*fields, *weight_fields(down)))
    return out


def _project(x: Tensor, ids: Tensor, block: Experts, routing: Routing, chip: Chip) -> Tensor:
    """[T, H] to [T, top_k, I]. A slot whose id is out of range is left unwritten."""
    matrices = [prepare(w, x.dtype, 8) for w in (block.up, block.gate) if w is not None]
    up = matrices[0]
    shape = Shape(up.format, up.n, up.k, x.dtype, up.tiled, block.activation)
    is_aligned, gated = all(map(_is_aligned, matrices)), block.gate is not None
    kernel, blocks = project_kernel(
        shape, is_aligned, gated, 1, routing, chip, multiprocessors(x.device)
    )
    out = x.new_empty((*ids.shape, up.n))
    fields = [x.data_ptr(), x.stride(0), out.data_ptr(), x.shape[0], ids.data_ptr()]
    for weight in matrices:
        fields += weight_fields(weight)
    kernel.launch(x.device, blocks * ids.numel(), fields)
    return out
