"""Where in a stored tensor each element of a weight finds its code or its scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from fp4pass.graph.build import Builder, is_row_major, memory_order
from fp4pass.graph.nodes import Unproved, shape_of, value
from fp4pass.kernels.tiling import tiled_shape
from fp4pass.recognise.indices import Index, cases, ravel, unravel

Point = tuple[Index, Index, Index]  # expert, row, column


@dataclass(frozen=True)
class Window:
    """A stored tensor seen as [experts, rows, columns], of which every `step`th row is used.

    Element (e, n, k) of the weight reads [e, start + step * (n // block_n), k // block_k].
    """

    order: tuple[int, ...]  # of the tensor's axes in memory
    stored_shape: tuple[int, ...]
    weight_shape: tuple[int, int, int]
    block: tuple[int, int, int]
    start: int = 0
    step: int = 1
    tiled: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(-(-s // b) for s, b in zip(self.weight_shape, self.block, strict=True))

    @property
    def stored_rows(self) -> int:
        experts, _, columns = self.shape
        return math.prod(self.stored_shape) // (experts * columns)

    def in_memory(self, position: Index) -> Index:
        if list(self.order) == sorted(self.order):
            return position
        coordinates = unravel(position, self.stored_shape)
        shape = [self.stored_shape[axis] for axis in self.order]
        return ravel([coordinates[axis] for axis in self.order], shape)

    def explains(self, reads: Sequence[tuple[Point, Index]]) -> bool:
        """Whether every element of the weight reads the position that this window gives it."""
        experts, rows, columns = self.shape
        tiles, size = tiled_shape(rows, columns), math.prod(self.stored_shape)
        if self.tiled and (experts, size) != (1, math.prod(tiles)):
            return False
        last = self.start + self.step * (rows - 1)
        fits = size % (experts * columns) == 0 and self.step > 0 and last < self.stored_rows
        if not (self.tiled or fits):
            return False

        def agrees(e: Index, n: Index, k: Index, position: Index) -> bool:
            e, n, k = (c // b for c, b in zip((e, n, k), self.block, strict=True))
            if self.tiled:
                (tile, a, b), (group, block) = unravel(n, (tiles[0], 4, 32)), divmod(k, 4)
                return self.in_memory(position) == ravel((tile, group, b, a, block), tiles)
            row = n * self.step + self.start
            expected = ravel((e, row, k), (experts, self.stored_rows, columns))
            return self.in_memory(position) == expected

        return all(all(cases((*point, position), agrees)) for point, position in reads)

    def view(self, build: Builder, node: Node, stacked: bool, with_columns: bool = True) -> Node:
        """[(experts,) rows, (columns)], or the tiles."""
        node = build.permute(node, self.order)
        experts, rows, columns = self.shape
        if self.tiled:
            return build.reshape(node, *tiled_shape(rows, columns))
        shape = (experts,) * stacked + (self.stored_rows,) + (columns,) * with_columns
        return build.rows(build.reshape(node, *shape), int(stacked), self.start, rows, self.step)


def storage_order(node: Node) -> tuple[int, ...]:
    traced = value(node)
    order = range(len(shape_of(node))) if is_row_major(traced) else memory_order(traced)
    if not is_row_major(traced, order):
        raise Unproved("a tensor that its weight is stored in has gaps between its elements")
    return tuple(order)
