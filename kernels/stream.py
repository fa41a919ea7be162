"""Launches the kernels for few tokens: cuda/project.cu, cuda/combine.cu and cuda/fused.cu."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from fp4pass.kernels.arguments import Shape, aligned, prepare, weight_fields, with_aligned_rows
from fp4pass.kernels.chip import Chip, multiprocessors
from fp4pass.kernels.driver import Kernel
from fp4pass.kernels.operands import NVFP4, Experts, Fused, Projection

_MOST_GROUPS = 6
MOST_TOKENS = 16  # in one block


class Tile(NamedTuple):
    groups: int  # of 8 rows, counting gate's and up's
    warps: int
    depth: int  # chunks that a warp has in flight
    resident: int  # blocks that must fit a multiprocessor together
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


def choose_tile(
    total_groups: int, matrices: int, tokens: int, chunks: int, sms: int, dense: bool = False
) -> Tile:
    """Every multiprocessor gets 16 warps and, as nearly as can be, the same number of rows.

    A block reads all of x, so with more tokens fewer and taller blocks win.
    """
    share = -(-total_groups // (sms * matrices))  # for each multiprocessor, of each matrix
    tallest = _MOST_GROUPS // matrices
    if share <= tallest and (tokens > 4 or share % 2 or share == 2):
        groups, warps, resident = share * matrices, 16, 1
    elif share <= 2 * tallest:
        groups, warps, resident = -(-share // 2) * matrices, 8, 2
    elif matrices == 1 or dense:  # several waves: few warps, so that ends overlap starts
        groups, warps, resident = _MOST_GROUPS, 4, 3
    else:
        groups, warps, resident = 2, 4, 4
    if tokens > 8 and groups == _MOST_GROUPS:  # 16 warps of these would spill registers
        warps = min(warps, 8)
    room_for_two = tokens <= 8 and (groups <= 3 or warps == 4)  # in the registers
    warps = min(warps, max(2, _next_power_of_2(chunks)))
    return Tile(groups, warps, 2 if room_for_two and chunks > warps else 1, resident)


def project_tile(shape: Shape, matrices: int, tokens: int, pairs: int, sms: int) -> Tile:
    return choose_tile(-(-shape.n // 8) * matrices * pairs, matrices, tokens, _chunks(shape), sms)


def combine_tile(shape: Shape, top_k: int, tokens: int, sms: int) -> Tile:
    chunks = _chunks(shape)
    tile = choose_tile(-(-shape.n // 8) * tokens, 1, 1, chunks * top_k, sms)
    groups, splits = min(tile.groups, 4), min(max(1, tile.warps // top_k), chunks)
    warps = min(tile.warps, splits * top_k)
    depth = 2 if chunks > splits and groups <= 3 else 1
    return Tile(groups, warps, depth, tile.resident, splits)


def _chunks(shape: Shape) -> int:
    return -(-shape.k // (64 * shape.format.per_byte))


def _next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


@functools.cache
def project_kernel(
    shape: Shape,
    is_aligned: bool,
    gated: bool,
    tokens: int,
    routing: Routing | None,
    chip: Chip,
    sms: int,
) -> tuple[Kernel, int]:
    """The kernel, and the blocks that it needs for one tile of tokens or one routed pair."""
    matrices = 2 if gated else 1
    height, pairs = (1, tokens * routing.top_k) if routing else (tokens, 1)
    tile = project_tile(shape, matrices, height, pairs, sms)
    macros = _macros(shape, tile, is_aligned, routing, chip)
    macros.update(GATED=int(gated), ROUTED=int(routing is not None), TOKEN_TILES=-(-height // 8))
    blocks = -(-shape.n * matrices // (8 * tile.groups))
    return Kernel("project", macros, chip.binary, 32 * tile.warps), blocks


@functools.cache
def combine_kernel(
    shape: Shape, is_aligned: bool, tokens: int, routing: Routing, chip: Chip, sms: int
) -> tuple[Kernel, int]:
    """The kernel, and the blocks that it needs for one token."""
    tile = combine_tile(shape, routing.top_k, tokens, sms)
    macros = {**_macros(shape, tile, is_aligned, routing, chip), "TOKEN_TILES": 1}
    blocks = -(-shape.n // (8 * tile.groups))
    return Kernel("combine", macros, chip.binary, 32 * tile.warps), blocks


@functools.cache
def fused_kernel(
    shape: Shape,
    is_aligned: bool,
    tokens: int,
    parts: int,
    norm: bool,
    residual: bool,
    chip: Chip,
    sms: int,
) -> tuple[Kernel, int]:
    """The kernel and its blocks. `shape.n` is the sum of the outputs' widths."""
    matrices = 1 if shape.activation == "none" else parts
    groups = -(-shape.n // 8) * matrices
    tile = choose_tile(groups, matrices, tokens, _chunks(shape), sms, dense=True)
    macros = _macros(shape, tile, is_aligned, None, chip)
    macros.update(TOKENS=tokens, TOKEN_TILES=-(-tokens // 8), PARTS=parts, GATED=matrices - 1)
    macros.update(NORM=int(norm), RESIDUAL=int(residual))
    return Kernel("fused", macros, chip.binary, 32 * tile.warps), -(-groups // tile.groups)


def takes_norm(tokens: int, k: int) -> bool:
    """Each block repeats the norm, and keeps its result in 32 KiB of shared memory."""
    return tokens <= 4 and tokens * k <= 16384


def _is_aligned(weight: Projection) -> bool:
    """stream.cuh's ALIGNED."""
    paired_scales = weight.format != NVFP4 or weight.tiled or aligned(weight.scale, 2)
    return paired_scales and weight.data.shape[-1] % 16 == 0 and aligned(weight.data, 16)


def _token_class(tokens: int) -> int:
    """Experts are tuned for 1, 2 and 4 or more tokens, so that few kernels need building."""
    return min(_next_power_of_2(tokens), 4)


def linear(x: Tensor, weight: Projection, chip: Chip) -> Tensor:
    """[M, K] to [M, N]. Every 16 tokens read the weights again."""
    x, weight = with_aligned_rows(x, 16), prepare(weight, x.dtype, 8)
    tokens, device = x.shape[0], x.device
    height = min(max(4, _next_power_of_2(tokens)), MOST_TOKENS)
    shape = Shape(weight.format, weight.n, weight.k, x.dtype, weight.tiled)
    kernel, blocks = project_kernel(
        shape, _is_aligned(weight), False, height, None, chip, multiprocessors(device)
    )
    out = x.new_empty((tokens, weight.n))
    fields = (x.data_ptr(), x.stride(0), out.data_ptr(), tokens, 0, *weight_fields(weight))
    kernel.launch(device, blocks * -(-tokens // height), fields)
    return out


def fused(x: Tensor, layer: Fused, chip: Chip) -> list[Tensor]:
    """One launch, for up to MOST_TOKENS tokens and a norm that `takes_norm`."""
    x, weights = with_aligned_rows(x, 16), [prepare(w, x.dtype, 8) for w in layer.projections]
    first, activation = weights[0], layer.activation or "none"
    kernel, blocks = fused_kernel(
        Shape(first.format, sum(layer.widths), first.k, x.dtype, first.tiled, activation),
        *(all(map(_is_aligned, weights)), len(x), len(weights)),
        *(layer.norm is not None, layer.residual is not None, chip, multiprocessors(x.device)),
    )
    norm_fields = residual_fields = (0, 0)
    if layer.norm is not None:
        scale = with_aligned_rows(layer.norm.weight, 16)
        (floats,) = struct.unpack("Q", struct.pack("ff", layer.norm.eps, layer.norm.offset))
        norm_fields = scale.data_ptr(), floats
    if layer.residual is not None:
        residual = with_aligned_rows(layer.residual, 2)
        residual_fields = residual.data_ptr(), residual.stride(0)
    outputs = [x.new_empty((len(x), n)) for n in layer.widths]
    fields = [x.data_ptr(), x.stride(0), *norm_fields, *residual_fields]
    for out in outputs:
        fields += (out.data_ptr(), out.shape[1])
    for weight in weights:
        fields += weight_fields(weight)
    kernel.launch(x.device, blocks, fields)
    return outputs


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
        shape, _is_aligned(down), _token_class(tokens), routing, chip, multiprocessors(device)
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
    kernel, blocks = project_kernel(
        shape, is_aligned, gated, _token_class(len(x)), routing, chip, multiprocessors(x.device)
    )
    out = x.new_empty((*ids.shape, up.n))
    fields = [x.data_ptr(), x.stride(0), out.data_ptr(), x.shape[0], ids.data_ptr()]
    for weight in matrices:
        fields += weight_fields(weight)
    kernel.launch(x.device, blocks * ids.numel(), fields)
    return out
