"""The tiles of cuda/tiled.cu, the cost by which one is chosen, and its macros."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers.arguments import Results, Shape, cdiv
from fp4pass.kernels.launchers.schedule import Split, split
from fp4pass.kernels.operands import FP8_BLOCK, Format
from fp4pass.kernels.runtime.driver import Kernel

SLICE = 64
_MOST_SHARED = 99 << 10  # for a block: the least that any of these GPUs allows
_MOST_STAGES = 6


class Tile(NamedTuple):
    groups: int  # of 8 rows in a warp, counting gate's and up's
    token_tiles: int  # of 8 tokens in a warp
    row_warps: int
    token_warps: int
    splits: int  # warps along K
    resident: int  # blocks that must fit a multiprocessor together

    @property
    def warps(self) -> int:
        return self.row_warps * self.token_warps * self.splits

    @property
    def slots(self) -> int:
        """Its weight rows, counting gate's and up's."""
        return 8 * self.groups * self.row_warps

    @property
    def tokens(self) -> int:
        return 8 * self.token_tiles * self.token_warps

    def stage_bytes(self, format: Format) -> int:
        scales = 4 * self.slots if format.block_k else 16
        size = self.splits * (SLICE * (2 * self.tokens + self.slots * format.bits // 8) + scales)
        return cdiv(size, 128) * 128

    def stages(self, format: Format, chip: Chip) -> int:
        """The system keeps 1 KiB of a multiprocessor's shared memory for each block."""
        room = min(_MOST_SHARED, (chip.shared_memory + 1024) // self.resident - 1024)
        return min(_MOST_STAGES, (room - 8 * self.slots) // self.stage_bytes(format))

    def shared_bytes(self, format: Format, chip: Chip) -> int:
        exchanged = self.warps * 128 * self.groups * self.token_tiles if self.splits > 1 else 0
        return max(self.stages(format, chip) * self.stage_bytes(format), exchanged) + 8 * self.slots


# Of those with the same tokens, experts take the first.
TILES = (
    Tile(4, 16, 8, 1, 1, 1),
    Tile(4, 8, 4, 2, 1, 1),
    Tile(4, 8, 4, 1, 1, 2),
    Tile(4, 8, 8, 1, 1, 1),
    Tile(4, 4, 4, 1, 1, 2),
    Tile(4, 4, 2, 1, 2, 2),
    Tile(4, 4, 2, 1, 4, 1),
    Tile(2, 4, 2, 1, 2, 1),
    Tile(4, 2, 2, 1, 2, 2),
    Tile(2, 2, 2, 1, 1, 2),
)

# In cycles, fitted to times on an H100.
_MMAS, _DECODING = 14, 48  # a warp's, in a step: for 8 rows and 8 tokens, and for 8 rows
_BARRIER = 200  # between two steps
_WEIGHT_BYTES_A_CYCLE = 25  # that one multiprocessor can load
_HANDING_OVER, _SUMS_A_CYCLE = 4700, 19  # if blocks share tiles


def usable_tiles(format: Format, chip: Chip) -> list[Tile]:
    """Those with three stages or more. Block FP8 keeps two sets of sums, so it has fewer."""
    most_sums = 64 if format == FP8_BLOCK else 128
    return [
        tile
        for tile in TILES
        if tile.stages(format, chip) >= 3 and 2 * tile.groups * tile.token_tiles <= most_sums
    ]


class Plan(NamedTuple):
    tile: Tile
    row_tiles: int
    tiles: int
    split: Split


def plan_with(
    tile: Tile, widths: Sequence[int], matrices: int, k: int, token_tiles: int, sms: int
) -> Plan:
    row_tiles = sum(cdiv(n * matrices, tile.slots) for n in widths)
    tiles, steps = row_tiles * token_tiles, cdiv(k, SLICE * tile.splits)
    return Plan(tile, row_tiles, tiles, split(tiles, steps, sms * tile.resident))


def cycles(plan: Plan, format: Format, k: int, sms: int) -> float:
    """The time of the busiest multiprocessor. It has four tensor cores, which its blocks share."""
    tile, (blocks, streamed) = plan.tile, plan.split
    arithmetic = tile.warps / 4 * tile.groups * (_MMAS * tile.token_tiles + _DECODING)
    loads = tile.slots * SLICE * tile.splits * format.bits / 8 / _WEIGHT_BYTES_A_CYCLE
    together = cdiv(blocks, sms)
    step = max(together * arithmetic + _BARRIER, together * loads)
    whole_tile = step * cdiv(k, SLICE * tile.splits)
    if not streamed:
        return cdiv(plan.tiles, blocks) * whole_tile
    sums = (1 + cdiv(blocks, plan.tiles)) * tile.slots * tile.tokens
    return plan.tiles / blocks * whole_tile + _HANDING_OVER + sums / _SUMS_A_CYCLE


@functools.lru_cache(maxsize=4096)
def dense_plan(
    format: Format,
    widths: tuple[int, ...],
    matrices: int,
    k: int,
    tokens: int,
    chip: Chip,
    sms: int,
) -> Plan:
    plans = (
        plan_with(tile, widths, matrices, k, cdiv(tokens, tile.tokens), sms)
        for tile in usable_tiles(format, chip)
    )
    return min(plans, key=lambda plan: cycles(plan, format, k, sms))


def grouped_tile(format: Format, pairs: int, experts: int, chip: Chip) -> Tile:
    """It holds a quarter more than an expert's mean of tokens, so that most fit one tile.

    An expert's last tile is half empty, so one above 64 tokens pays only if it fills two.
    """
    mean = pairs / experts
    tiles = [tile for tile in usable_tiles(format, chip) if tile.tokens <= max(64, mean / 2)]
    wanted = min(1.25 * mean, max(tile.tokens for tile in tiles))
    return min((tile for tile in tiles if tile.tokens >= wanted), key=lambda tile: tile.tokens)


def reserved_bytes(tile: Tile, format: Format, chip: Chip) -> int:
    """The shared memory to ask for, which is so much that no more than `resident` blocks fit.

    Blocks that start early go wherever there is room, and would crowd some multiprocessors.
    """
    one_too_many = chip.shared_memory // (tile.resident + 1) if chip.has("pdl") else 0
    return max(tile.shared_bytes(format, chip), one_too_many)


@functools.cache
def tiled_kernel(
    shape: Shape,
    results: Results,
    tile: Tile,
    row_tiles: int,
    whole: bool,
    grouped: bool,
    chip: Chip,
) -> Kernel:
    shared = reserved_bytes(tile, shape.format, chip)
    macros = shape.macros(chip) | results.macros()
    macros |= {name.upper(): value for name, value in tile._asdict().items()}
    macros.update(TOKENS=tile.tokens, STAGES=tile.stages(shape.format, chip), SHARED_BYTES=shared)
    macros.update(ROW_TILES=row_tiles, WHOLE=int(whole), GROUPED=int(grouped))
    return Kernel("tiled", macros, chip.binary, 32 * tile.warps, shared)
