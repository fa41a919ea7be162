"""The tiles and macros of the kernels that experts.py launches."""

import functools

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers.arguments import Shape
from fp4pass.kernels.launchers.routing import Routing
from fp4pass.kernels.launchers.stream_builds import (
    Tile,
    choose_tile,
    project_tile,
    row_chunks,
    tile_macros,
)
from fp4pass.kernels.runtime.driver import Kernel

# What memory delivers for each multiprocessor in the 2 microseconds between two launches.
_PREFETCHED_BYTES = 48 << 10


def pair_tile(shape: Shape, matrices: int, pairs: int, sms: int) -> Tile:
    """The tile of `project`."""
    return project_tile(shape, matrices, 1, pairs, sms)


def prefetched_bytes(shape: Shape, rows: int, is_one_wave: bool, sms: int) -> int:
    """How much `project` prefetches of each of the picked experts' `rows` in the down projection.

    With several waves, the early ones would prefetch while memory is busy, and long before the use.
    """
    lines = _PREFETCHED_BYTES * sms // (128 * rows) if is_one_wave else 0
    return min(128 * lines, shape.n // shape.format.per_byte)


def combine_tile(shape: Shape, routing: Routing, tokens: int, sms: int) -> Tile:
    chunks, paths = row_chunks(shape), routing.paths
    tile = choose_tile(-(-shape.n // 8) * tokens, 1, 1, chunks * paths, sms)
    # A shared expert makes 9 paths of 8, and a few more warps cost less than a second turn.
    most = tile.warps * 5 // 4 if routing.shared else tile.warps
    groups, splits = min(tile.groups, 4), min(max(1, most // paths), chunks)
    depth = 2 if chunks > splits and groups <= 3 else 1
    return Tile(groups, min(most, splits * paths), depth, tile.resident, splits)


def gather_tile(shape: Shape) -> Tile:
    """Blocks are small, as the experts in use are not known here."""
    warps = 4 if row_chunks(shape) >= 8 else 2
    return Tile(4, warps, 2, 16 // warps)


@functools.cache
def project_kernel(
    shape: Shape,
    is_aligned: bool,
    gated: bool,
    down_rows: int,
    tokens: int,
    routing: Routing,
    chip: Chip,
    sms: int,
) -> tuple[Kernel, int]:
    """The kernel, and the blocks that it needs for one pair."""
    matrices, pairs = 2 if gated else 1, tokens * routing.paths
    tile = pair_tile(shape, matrices, pairs, sms)
    blocks = tile.blocks(shape.n * matrices)
    macros = tile_macros(shape, tile, is_aligned, routing, chip)
    macros.update(GATED=int(gated), ROUTED=1, TOKEN_TILES=1)
    is_one_wave = blocks * pairs <= sms * tile.resident
    if size := prefetched_bytes(shape, down_rows * pairs, is_one_wave, sms):
        macros.update(DOWN_BYTES=size, DOWN_ROWS=down_rows)
    return Kernel("project", macros, chip.binary, 32 * tile.warps), blocks


@functools.cache
def combine_kernel(
    shape: Shape, is_aligned: bool, tokens: int, routing: Routing, chip: Chip, sms: int
) -> tuple[Kernel, int]:
    """The kernel, and the blocks that it needs for one token."""
    tile = combine_tile(shape, routing, tokens, sms)
    macros = {**tile_macros(shape, tile, is_aligned, routing, chip), "TOKEN_TILES": 1}
    return Kernel("combine", macros, chip.binary, 32 * tile.warps), tile.blocks(shape.n)


@functools.cache
def gather_kernel(
    shape: Shape,
    is_aligned: bool,
    gated: bool,
    pairs: int,
    slots: int,
    starts_early: bool,
    routing: Routing,
    chip: Chip,
) -> tuple[Kernel, int]:
    """The kernel for up to `pairs`, and the blocks that it needs for one expert.

    `slots` pairs share a row of x.
    """
    tile = gather_tile(shape)
    macros = tile_macros(shape, tile, is_aligned, routing, chip)
    macros.update(GATED=int(gated), TOKEN_TILES=1, PAIRS=pairs, SLOTS=slots)
    macros.update(BY_EXPERT=int(pairs > routing.experts))
    rows = shape.n * (2 if gated else 1)
    kernel = Kernel("gather", macros, chip.binary, 32 * tile.warps, starts_early=starts_early)
    return kernel, tile.blocks(rows)


@functools.cache
def weigh_kernel(shape: Shape, routing: Routing, chip: Chip) -> tuple[Kernel, int]:
    """The kernel, and the blocks that it needs for one token."""
    macros = {**shape.macros(chip), **routing.macros(), "THREADS": 256}
    return Kernel("weigh", macros, chip.binary, 256), -(-shape.n // 256)
