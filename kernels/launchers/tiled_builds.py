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


TILES = (
    Tile(8, 8, 4, 2, 1, 1),
    Tile(8, 8, 2, 2, 1, 2),
    Tile(4, 8, 4, 2, 1, 1),
    Tile(8, 8, 4, 1, 1, 2),
    Tile(4, 8, 4, 1, 2, 1),
    Tile(4, 8, 4, 1, 1, 2),
    Tile(4, 4, 4, 1, 2, 2),
    Tile(4, 4, 4, 1, 1, 2),
    Tile(4, 4, 2, 1, 2, 2),
    Tile(2, 4, 2, 1, 2, 1),
    Tile(4, 2, 4, 1, 1, 4),
    Tile(4, 2, 2, 1, 2, 2),
    Tile(2, 2, 2, 1, 1, 2),
)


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
    tile, (blocks, streamed) = plan.tile, plan.split
    steps = cdiv(k, SLICE * tile.splits)
    in_turn = plan.tiles / blocks if streamed else cdiv(plan.tiles, blocks)
    step = tile.warps / 4 * tile.groups * (13 * tile.token_tiles + 30)
    step = max(step, tile.stage_bytes(format) / 24)
    return (
        cdiv(blocks, sms) * in_turn * steps * step + bool(streamed) * tile.slots * tile.tokens / 4
    )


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


def grouped_height(format: Format, pairs: int, experts: int, chip: Chip) -> int:
    """The tokens in an expert's tile: a quarter more than its mean, so that most fit one tile."""
    heights = sorted({tile.tokens for tile in usable_tiles(format, chip)})
    return next((h for h in heights if 4 * h * experts >= 5 * pairs), heights[-1])


def grouped_tile(format: Format, n: int, k: int, height: int, chip: Chip) -> Tile:
    return next(tile for tile in usable_tiles(format, chip) if tile.tokens == height)


def prefetched_columns(format: Format, tile: Tile) -> int:
    return 8 * 512 // format.bits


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
    shared = tile.shared_bytes(shape.format, chip)
    macros = shape.macros(chip) | results.macros()
    macros |= {name.upper(): value for name, value in tile._asdict().items()}
    macros.update(TOKENS=tile.tokens, STAGES=tile.stages(shape.format, chip), SHARED_BYTES=shared)
    macros.update(ROW_TILES=row_tiles, WHOLE=int(whole), GROUPED=int(grouped))
    macros.update(PREFETCH=prefetched_columns(shape.format, tile))
    return Kernel("tiled", macros, chip.binary, 32 * tile.warps, shared)
