"""Where to cut a layer, so that codes and scales still pair up in each part."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from fp4pass.kernels.operands import Format

Axis = Literal["N", "K", "E"]  # outputs (column-parallel), inputs (row-parallel), or experts
Parts = tuple[range, ...]  # by rank

_SLACK = 1.1  # how much larger a part may be to get a round size, which more kernels accept


@dataclass(frozen=True)
class Cut:
    axis: Axis
    parts: Parts
    paired: bool = False  # column- then row-parallel: what passes between them stays split


def scale_block(format: Format | None, axis: Axis) -> int:
    """The rows or columns that a cut should keep together."""
    return (format and (format.block_n if axis == "N" else format.block_k)) or 1


def fits(part: range, format: Format | None, axis: Axis) -> bool:
    """Whether this part of a weight is a weight of the same format."""
    block = scale_block(format, axis)
    if format is not None and format.block_n not in (None, 1):
        # A tile may be partial, so a part can also lie inside one and share its scale.
        return part.start % block == 0 or part.start // block == (part.stop - 1) // block
    return part.start % block == part.stop % block == 0


def best(choices: Sequence[Parts]) -> Parts | None:
    """The first of `choices` whose largest part is within a tenth of the most even choice's."""
    largest = [max(map(len, parts)) for parts in choices]
    even = (c for c, size in zip(choices, largest, strict=True) if size <= _SLACK * min(largest))
    return next(even, None)


def evenly(size: int, count: int) -> Parts:
    return tuple(range(*ends) for ends in pairwise(size * i // count for i in range(count + 1)))


def divide(whole: range, units: Sequence[int], count: int) -> Parts:
    """Cut `whole` into `count` parts, at multiples of `units[0]`.

    If that gives too few blocks, each is cut further by the next unit. If even the last unit is too
    coarse, there are fewer parts.
    """
    if not units:
        return ()
    unit, *finer = units
    blocks = -(-len(whole) // unit)
    if blocks >= count:
        return tuple(whole[run.start * unit : run.stop * unit] for run in evenly(blocks, count))
    # Backwards, so that the last block, which may be partial, gets the fewest.
    sharers = reversed(evenly(count, blocks))
    return tuple(
        part
        for index, ranks in enumerate(sharers)
        for part in divide(whole[index * unit : (index + 1) * unit], finer, len(ranks))
    )
