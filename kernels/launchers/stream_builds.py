"""The tiles and macros of the kernels for few tokens, which stream.py launches."""

import functools
from typing import NamedTuple

import torch

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers.arguments import (
    Results,
    Shape,
    cdiv,
    next_power_of_2,
)
from fp4pass.kernels.launchers.routing import Routing
from fp4pass.kernels.runtime.driver import Kernel

MOST_TOKENS = 16  # in one block, but for `tile_for_32`
_MOST_GROUPS = 6
_MOST_STAGED_WARPS = 12  # cuda/staging.cuh gives each 4 KiB, and a block can declare 48


class Tile(NamedTuple):
    groups: int  # of 8 rows, counting gate's and up's
    warps: int
    depth: int  # chunks that a warp has in flight
    resident: int  # blocks that must fit a multiprocessor together
    splits: int = 1  # in `combine`, the warps that share one slot

    def blocks(self, rows: int) -> int:
        return -(-rows // (8 * self.groups))


def tile_macros(
    shape: Shape, tile: Tile, is_aligned: bool, routing: Routing | None, chip: Chip
) -> dict[str, int | str]:
    return {
        **shape.macros(chip),
        **{name.upper(): value for name, value in tile._asdict().items()},
        **(routing or Routing(1, 1, torch.int32, torch.float32)).macros(),
        "ALIGNED": int(is_aligned),
    }


def choose_tile(
    total_groups: int, matrices: int, tokens: int, chunks: int, sms: int, dense: bool = False
) -> Tile:
    """Choose a tile that gives each multiprocessor 16 warps and about the same number of rows.

    A block reads all of x, so with more tokens it is faster to have fewer blocks of more rows.
    """
    share = -(-total_groups // (sms * matrices))  # for each multiprocessor, of each matrix
    tallest = _MOST_GROUPS // matrices
    if share <= tallest and (tokens > 4 or share % 2 or share == 2):
        groups, warps, resident = share * matrices, 16, 1
    elif share <= 2 * tallest:
        groups, warps, resident = -(-share // 2) * matrices, 8, 2
    elif 3 * tallest < share <= 4 * tallest and tokens <= 8 and (matrices == 1 or dense):
        return Tile(_MOST_GROUPS, 4, 1, 4)  # one chunk in flight saves registers: one wave fits
    elif matrices == 1 or dense:  # several waves: small blocks, so that they overlap
        groups, warps, resident = _MOST_GROUPS, 4, 3
    else:
        groups, warps, resident = 2, 4, 4
    room_for_two = tokens <= 8 and (groups <= 3 or warps == 4)  # in the registers
    warps = min(warps, max(2, next_power_of_2(chunks)))
    return Tile(groups, warps, 2 if room_for_two and chunks > warps else 1, resident)


def project_tile(
    shape: Shape, matrices: int, tokens: int, pairs: int, sms: int, dense: bool = False
) -> Tile:
    groups = -(-shape.n // 8) * matrices * pairs
    tile = choose_tile(groups, matrices, tokens, row_chunks(shape), sms, dense)
    if tokens <= 8:
        return tile
    if shape.format.bits == 4:
        most_warps = _MOST_STAGED_WARPS // tile.resident
    else:
        most_warps = 12 if tile.groups >= 5 else 16  # more would spill registers
    return tile._replace(warps=min(tile.warps, most_warps))


def row_chunks(shape: Shape) -> int:
    return -(-shape.k * shape.format.bits // 512)


@functools.cache
def project_kernel(
    shape: Shape, is_aligned: bool, tokens: int, chip: Chip, sms: int
) -> tuple[Kernel, int]:
    """The kernel, and the blocks that it needs for one tile of tokens."""
    tile = project_tile(shape, 1, tokens, 1, sms)
    macros = tile_macros(shape, tile, is_aligned, None, chip)
    macros.update(GATED=0, ROUTED=0, TOKEN_TILES=-(-tokens // 8))
    return Kernel("project", macros, chip.binary, 32 * tile.warps), tile.blocks(shape.n)


def prefetched_columns(shape: Shape, rows: int) -> int:
    """How much of a multiprocessor's `rows` L2 fetches while the kernel before still runs.

    It is 32 KiB, in runs of 512 bytes. More, or shorter runs, would hold up the loads themselves.
    """
    runs = (32 << 10) // (512 * rows)
    return min(shape.k, runs * 8 * 512 // shape.format.bits)


def tile_for_32(shape: Shape, matrices: int, sms: int) -> Tile | None:
    """The tile for 17 to 32 tokens, if this kernel is the faster one for the weight.

    Each block reads all of x, so one on each multiprocessor must cover the rows. Decoding FP4 would
    need more warps than there is room for.
    """
    groups = cdiv(shape.n, 8 * sms) * matrices
    if shape.format.bits == 4 or groups > 5:  # the partial sums must fit 48 KiB
        return None
    return Tile(groups, 8, 2 if groups > 3 else 3, 1)


@functools.cache
def fused_kernel(
    shape: Shape, results: Results, is_aligned: bool, tokens: int, norm: bool, chip: Chip, sms: int
) -> tuple[Kernel, int]:
    """The kernel for up to `tokens`, and its blocks."""
    matrices = 2 if results.gated else 1
    tall = tile_for_32(shape, matrices, sms) if tokens > MOST_TOKENS else None
    tile = tall or project_tile(shape, matrices, tokens, 1, sms, dense=True)
    blocks = tile.blocks(shape.n * matrices)
    prefetched = prefetched_columns(shape, cdiv(blocks, sms) * 8 * tile.groups)
    macros = tile_macros(shape, tile, is_aligned, None, chip) | results.macros()
    macros.update(TOKENS=tokens, TOKEN_TILES=-(-tokens // 8), NORM=int(norm), PREFETCH=prefetched)
    return Kernel("fused", macros, chip.binary, 32 * tile.warps), blocks
