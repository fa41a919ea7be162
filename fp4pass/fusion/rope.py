"""Reading a rotary position embedding (RoPE) backwards from its result.

Models spell it with slices, chunks, `cat`, `stack` and `repeat_interleave` in many ways. So no
spelling is matched. Each column of the last axis is followed through those to where it came from,
and must then be what the formula says:

    x[i] * cos[e] - x[mate] * sin[e]   for the first of a pair, with a plus for the second
    x[i]                               beyond the values that are turned
"""

import itertools
from collections import Counter
from typing import Any, NamedTuple

from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import nodes
from fp4pass.graph.nodes import argument, arguments, dtype_of, has_shape, op_name, value


class Columns(NamedTuple):
    """`node[..., first : first + size]`."""

    node: Node
    first: int
    size: int


class Rope(NamedTuple):
    """x has the result's shape. The tables broadcast against it, in all axes but the last."""

    x: Columns
    cos: Columns
    sin: Columns
    width: int
    interleaved: bool
    nodes: list[Node]  # all between those three and the result, which is among them


class _Column(NamedTuple):
    node: Node
    at: int

    def plus(self, distance: int) -> "_Column":
        return _Column(self.node, self.at + distance)


_Signed = tuple[int, _Column]
_Product = tuple[int, frozenset[_Column]]  # a sign and its factors


def read(result: Node) -> Rope | None:
    reader = _Reader(result)
    columns = reader.columns(result)
    sums = [reader.products(column) for column in columns]
    if not sums or len(sums[0]) != 2:
        return None
    (_, with_cos), (_, with_sin) = sorted(sums[0], key=lambda product: -product[0])
    for (x, cos), (mate, sin) in itertools.product(*map(_in_both_orders, (with_cos, with_sin))):
        width = sum(column != (1, x.plus(i)) for i, column in enumerate(columns))
        is_plain = all(columns[i] == (1, x.plus(i)) for i in range(width, len(columns)))
        whole = Columns(*x, len(columns))
        if mate.node is not x.node or width % 2 or not is_plain or not _is_like(x.node, result):
            continue
        for interleaved, entries in itertools.product((False, True), (width, width // 2)):
            expected = (_formula(i, x, cos, sin, width, interleaved, entries) for i in range(width))
            if all(Counter(a) == Counter(b) for a, b in zip(sums, expected, strict=False)):
                tables = Columns(*cos, entries), Columns(*sin, entries)
                inside = reader.between(result, {x.node, cos.node, sin.node})
                return Rope(whole, *tables, width, interleaved, inside)
    return None


def _in_both_orders(factors: frozenset[_Column]) -> list[tuple[_Column, _Column]]:
    return list(itertools.permutations(sorted(factors), 2))


def _is_like(x: Node, result: Node) -> bool:
    return has_shape(x, (*value(result).shape[:-1], value(x).shape[-1]))


def _formula(
    i: int, x: _Column, cos: _Column, sin: _Column, width: int, interleaved: bool, entries: int
) -> list[_Product]:
    if interleaved:
        (pair, is_second), distance = divmod(i, 2), 1
    else:
        (is_second, pair), distance = divmod(i, width // 2), width // 2
    sign, entry = 1 if is_second else -1, i if entries == width else pair
    return [
        (1, frozenset((x.plus(i), cos.plus(entry)))),
        (sign, frozenset((x.plus(i - sign * distance), sin.plus(entry)))),
    ]


class _Reader:
    """Follows columns through tensors of the result's dtype, whose last axis has a fixed size."""

    def __init__(self, result: Node) -> None:
        self._dtype = dtype_of(result)
        self._known: dict[Node, list[_Signed]] = {}
        self._passed: set[Node] = set()  # the nodes that a column was followed through

    def columns(self, node: Any) -> list[_Signed]:
        """Where each column was last computed, and with which sign. Empty if it is not followed."""
        traced = value(node)
        if not (torch_private.is_plain(traced) and traced.dim() and traced.dtype == self._dtype):
            return []
        if torch_private.symbols(traced.shape[-1:]):
            return []
        if node not in self._known:
            size, moved = nodes.shape_of(node)[-1], self._moved(node)
            if moved is not None and len(moved) == size:
                self._passed.add(node)
            else:
                moved = [(1, _Column(node, at)) for at in range(size)]
            self._known[node] = moved
        return self._known[node]

    def products(self, signed: _Signed) -> list[_Product]:
        """Those of a column's two terms that are products, if it is a sum."""
        sign, column = signed
        signs = sign, -sign if op_name(column.node) == "sub" else sign
        found = []
        for outer, (inner, term) in zip(signs, self._operands(column, "add", "sub"), strict=False):
            if factors := self._operands(term, "mul"):
                (a_sign, a), (b_sign, b) = factors
                found.append((outer * inner * a_sign * b_sign, frozenset((a, b))))
        return found

    def between(self, result: Node, sources: set[Node]) -> list[Node]:
        found, inside = [result], self._passed - sources
        for node in found:
            found += [n for n in node.all_input_nodes if n in inside and n not in found]
        return found

    def _operands(self, column: _Column, *names: str) -> list[_Signed]:
        """The two columns from which one of these pointwise ops computes a column."""
        if op_name(column.node) not in names:
            return []
        both = list(map(self.columns, arguments(column.node)))
        if [len(each) for each in both] != [nodes.shape_of(column.node)[-1]] * 2:
            return []
        self._passed.add(column.node)
        return [each[column.at] for each in both]

    def _moved(self, node: Node) -> list[_Signed] | None:
        """The columns of an op that only moves or negates them, less any that are not followed."""
        name, source = op_name(node), argument(node, 0)
        if name == "neg" and len(arguments(node)) == 1:
            return [(-sign, column) for sign, column in self.columns(source)]
        if name == "cat" and _is_along_last_axis(node):
            return list(itertools.chain(*self._pieces(node)))
        if name == "repeat_interleave" and _is_along_last_axis(node):
            times = argument(node, "repeats")
            if isinstance(times, int):
                return [column for column in self.columns(source) for _ in range(times)]
        if _interleaves(node):
            self._passed.add(source)
            return list(itertools.chain(*zip(*self._pieces(source), strict=False)))
        if name == "getitem" and (span := _span_of_piece(node)):
            self._passed.add(source)
            return self.columns(argument(source, 0))[span]
        span = _span_of_slice(node)
        return self.columns(source)[span] if span else None

    def _pieces(self, joined: Node) -> list[list[_Signed]]:
        given = argument(joined, 0)
        is_plain = isinstance(given, list | tuple) and argument(joined, "out") is None
        return list(map(self.columns, given)) if is_plain else []


def _is_along_last_axis(node: Node) -> bool:
    axis = argument(node, "dim")
    return isinstance(axis, int) and axis in (-1, value(node).dim() - 1)


def _interleaves(node: Node) -> bool:
    """Whether it is `stack(pieces, -1).flatten(-2)`."""
    stack = argument(node, 0)
    if not (nodes.is_reshape(node) and op_name(stack) == "stack" and _is_along_last_axis(stack)):
        return False
    return has_shape(node, (*value(stack).shape[:-2], value(node).shape[-1]))


def _span_of_piece(node: Node) -> slice | None:
    """The columns that one result of a `chunk` or `split` of the last axis has."""
    split, index = argument(node, 0), argument(node, 1)
    if op_name(split) not in ("chunk", "split", "split_with_sizes") or not isinstance(index, int):
        return None
    sizes = [piece.shape[-1] for piece in value(split)]
    if nodes.axes(split, "dim") != [value(node).dim() - 1] or torch_private.symbols(sizes):
        return None
    first = sum(map(torch_private.hint, sizes[:index]))
    return slice(first, first + torch_private.hint(sizes[index]))


def _span_of_slice(node: Node) -> slice | None:
    """The `a:b` of `x[..., a:b]` or `x[:, :, a:b]`. Export writes one that takes all as `alias`."""
    name, index = op_name(node), argument(node, 1)
    if name == "alias":
        return slice(None)
    if name == "slice" and _is_along_last_axis(node):
        span = slice(*(argument(node, key) for key in ("start", "end", "step")))
    elif name == "getitem" and nodes.is_tensor(argument(node, 0)) and isinstance(index, tuple):
        takes_all = index[:-1] in ((...,), (slice(None),) * (value(argument(node, 0)).dim() - 1))
        if not (index and takes_all and isinstance(span := index[-1], slice)):
            return None
    else:
        return None
    ends = span.start, span.stop, span.step
    return span if all(isinstance(end, int | None) for end in ends) else None
