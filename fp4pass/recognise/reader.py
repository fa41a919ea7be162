"""Read a traced slice backwards: from a position in its result to the term for that element.

A traced slice holds only ATen overloads, whose arguments are already in their schema's order.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from fp4pass.graph.nodes import (
    INDICES,
    Unproved,
    argument,
    dtype_of,
    nearby,
    numel,
    op_name,
    shape_of,
    value,
)
from fp4pass.recognise import terms
from fp4pass.recognise.indices import Index, ravel, unravel
from fp4pass.recognise.terms import Apply, Constant, Load, Position, Term

aten = torch.ops.aten

MAX_TABLE = 1024  # entries
_IN_ORDER = {"view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze", "clone"}
_IN_ORDER |= {"alias", "detach", "detach_", "lift_fresh", "lift_fresh_copy"}
_STRIDED = {"permute", "t", "transpose", "expand", "slice", "select", "split", "split_with_sizes"}
_STRIDED |= {"unbind", "diagonal", "unfold"}
# Elementwise, but not tagged so in every version of torch.
_ELEMENTWISE = {"_to_copy", "view", "masked_fill", "floor_divide", "__rshift__", "__lshift__"}
_ELEMENTWISE |= {"gelu", "silu", "ldexp", "where", "rsub", "hardtanh"}
_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLED_WITH = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2, "fill": 1}
GATHERS = {"index", "index_select", "embedding", "gather", "take"}

Route = Callable[[Term, int], Index]


class Reader:
    """`route` gives the row that a run-time index picks out of so many, where that is allowed.

    `tables` holds the values of the leaves that are literals or go into look-up tables.
    """

    def __init__(
        self, module: fx.GraphModule, route: Route, tables: Mapping[int, Tensor] | None = None
    ) -> None:
        self.module, self.route, self.tables = module, route, tables or {}
        self.leaves = {n: i for i, n in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._known: dict[tuple[Node, Index], Term] = {}

    def at(self, node: Node, position: Index) -> Term:
        """The element at a row-major position."""
        if (node, position) not in self._known:
            self._known[node, position] = self.read(node, position)
        return self._known[node, position]

    def read(self, node: Node, position: Index) -> Term:
        name, source = op_name(node), argument(node, 0)
        if node in self.leaves and self.leaves[node] not in self.tables:
            return Load(self.leaves[node], position, dtype_of(node))
        if node.op != "call_function":
            return self._literal(self._value(node), position)
        if name in _IN_ORDER and dtype_of(node) == dtype_of(source):
            return self.at(source, position)
        if name in _STRIDED or (name == "getitem" and op_name(source) in _STRIDED):
            return self._strided(node, position)
        if name in _FILLED:
            return Constant(_FILLED[name], dtype_of(node))
        if name in _FILLED_WITH and not isinstance(fill := node.args[_FILLED_WITH[name]], Node):
            return Constant(fill, dtype_of(node))
        if name in GATHERS:
            return self._gather(node, position)
        if rule := getattr(self, f"_read_{name}", None):
            term: Term = rule(node, unravel(position, shape_of(node)))
            return term if term.dtype == dtype_of(node) else _cast(term, dtype_of(node))
        tags = getattr(node.target, "tags", ())
        pure = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
        if pure or name in _ELEMENTWISE:
            return self._elementwise(node, position)
        if "empty" in name:
            raise Unproved("some of its elements are never written")
        culprit = op_name(source) if name == "getitem" else name
        raise Unproved(f"it is computed by {culprit}, which is neither elementwise nor a move")

    def _in(self, node: Node, coordinates: list[Index]) -> Term:
        return self.at(node, ravel(coordinates, shape_of(node)))

    def _broadcast(self, node: Node, coordinates: list[Index]) -> Term:
        shape = shape_of(node)
        own = coordinates[len(coordinates) - len(shape) :]
        return self._in(node, [c if s > 1 else Index() for c, s in zip(own, shape, strict=True)])

    def _strided(self, node: Node, position: Index) -> Term:
        """Read through a view. Its strides on a contiguous tensor give each element's source."""
        maker = argument(node, 0) if op_name(node) == "getitem" else node
        source = argument(maker, 0)
        blank = torch.empty(shape_of(source), device="meta")
        assert callable(maker.target)
        view = maker.target(blank, *maker.args[1:], **maker.kwargs)
        view = view if maker is node else view[node.args[1]]
        if not view.is_contiguous():
            pairs = zip(unravel(position, view.shape), view.stride(), strict=True)
            position = sum((coordinate * stride for coordinate, stride in pairs), Index())
        return self.at(source, position + view.storage_offset())

    def _elementwise(self, node: Node, position: Index) -> Term:
        shape, name = shape_of(node), op_name(node)

        def read(arg: Node) -> Term:
            if name == "view" and shape_of(arg) != shape:
                raise Unproved("its bytes are regrouped into a type of another size")
            if numel(arg) in (1, numel(node)):
                term = self.at(arg, position if numel(arg) > 1 else Index())
            else:
                term = self._broadcast(arg, unravel(position, shape))
            if not shape_of(arg) and not terms.loads(term):
                return Constant(terms.evaluate(term, {}).item(), term.dtype, rank=0)
            return term

        if any(isinstance(arg, Node) for arg in node.kwargs.values()):
            raise Unproved(f"its {name} has a tensor as a keyword argument")
        args = tuple(read(arg) if isinstance(arg, Node) else arg for arg in node.args)
        if isinstance(args[0], Position) and dtype_of(node) in INDICES:
            floors = name == "floor_divide" or node.kwargs.get("rounding_mode") == "floor"
            if name == "_to_copy":
                return Position(args[0].index, dtype_of(node))
            if floors and isinstance(args[1], int) and args[1] > 0:
                return Position(args[0].index // args[1], dtype_of(node))
        return Apply(node.target, tuple(map(_settled, args)), node.kwargs, dtype_of(node))

    def _literal(self, tensor: Tensor, position: Index) -> Term:
        touched = tensor.flatten()[position.least : position.greatest + 1].tolist()
        if len(set(map(repr, touched))) > 1:
            position.constant()
        return Constant(touched[0], tensor.dtype)

    def _gather(self, node: Node, position: Index) -> Term:
        source, axis, chooser = gather_parts(node)
        shape, chosen = shape_of(source), shape_of(chooser)
        if op_name(node) == "take":
            shape = (numel(source),)
        if op_name(node) == "gather":
            coordinates = unravel(position, chosen)
            term = self.at(chooser, position)
        else:
            coordinates = unravel(position, (*shape[:axis], numel(chooser), *shape[axis + 1 :]))
            term = self.at(chooser, coordinates[axis])
        if any(load.dtype.itemsize == 1 for load in terms.loads(term)):
            others = [0 if a == axis else c.constant() for a, c in enumerate(coordinates)]
            where = tuple(slice(None) if a == axis else c for a, c in enumerate(others))
            table = self._value(source).reshape(shape)[where]
            return Apply(operator.getitem, (table, term), {}, dtype_of(node))
        if terms.loads(term):
            row = self.route(term, shape[axis])
        else:
            row = term.index if isinstance(term, Position) else Index(int(terms.evaluate(term, {})))
            row = row + shape[axis] if row.is_below(0) else row
        coordinates[axis] = row
        return self.at(source, ravel(coordinates, shape))

    def _value(self, node: Node) -> Any:
        """Evaluate a small tensor that is made of literals and tables."""
        if node.op == "get_attr":
            return getattr(self.module, str(node.target))
        if node in self.leaves and self.leaves[node] in self.tables:
            return self.tables[self.leaves[node]]
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        large = isinstance(value(node), Tensor) and numel(node) > MAX_TABLE
        if node in self.leaves or large or random or "empty" in op_name(node):
            raise Unproved("its codes index a table whose values are not known when compiling")
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._value)
        assert callable(node.target)
        return node.target(*args, **kwargs)

    def _read_arange(self, node: Node, at: list[Index]) -> Term:
        start, _, step = (0, *node.args, 1) if len(node.args) == 1 else (*node.args, 1)[:3]
        if isinstance(start, int) and isinstance(step, int) and dtype_of(node) in INDICES:
            return Position(at[0] * step + start, dtype_of(node))
        return self._literal(self._value(node), at[0])

    def _read_copy(self, node: Node, at: list[Index]) -> Term:
        return self._broadcast(argument(node, 1), at)

    _read_fill = _read_copy

    def _read_repeat(self, node: Node, at: list[Index]) -> Term:
        source = argument(node, 0)
        shape = shape_of(source)
        own = at[len(at) - len(shape) :]
        return self._in(source, [divmod(c, size)[1] for c, size in zip(own, shape, strict=True)])

    def _read_flip(self, node: Node, at: list[Index]) -> Term:
        for axis in argument(node, 1):
            at[axis] = at[axis] * -1 + (shape_of(node)[axis] - 1)
        return self._in(argument(node, 0), at)

    def _read_stack(self, node: Node, at: list[Index]) -> Term:
        which = at.pop(argument(node, "dim")).constant()
        return self._in(argument(node, 0)[which], at)

    def _read_cat(self, node: Node, at: list[Index]) -> Term:
        axis = argument(node, "dim")
        for part in filter(numel, argument(node, 0)):
            if at[axis].is_below(shape_of(part)[axis]):
                break
            at[axis] += -shape_of(part)[axis]
        return self._in(part, at)

    def _read_constant_pad_nd(self, node: Node, at: list[Index]) -> Term:
        source = argument(node, 0)
        for back, before in enumerate(argument(node, 1)[::2], 1):
            at[-back] += -before
            if at[-back].is_below(0) or not at[-back].is_below(shape_of(source)[-back]):
                return Constant(argument(node, "value"), dtype_of(node))
        return self._in(source, at)

    def _read_slice_scatter(self, node: Node, at: list[Index]) -> Term:
        axis = argument(node, "dim")
        bounds = (argument(node, key) for key in ("start", "end", "step"))
        start, end, step = slice(*bounds).indices(shape_of(node)[axis])
        if not at[axis].is_below(start) and at[axis].is_below(end):
            quotient, rest = divmod(at[axis] + -start, step)
            if rest.is_below(1):
                at[axis] = quotient
                return self._in(argument(node, 1), at)
        return self._in(argument(node, 0), at)

    def _read_select_scatter(self, node: Node, at: list[Index]) -> Term:
        base, part, axis, index = (argument(node, i) for i in range(4))
        index %= shape_of(node)[axis]
        if at[axis].is_below(index) or not at[axis].is_below(index + 1):
            return self._in(base, at)
        del at[axis]
        return self._in(part, at)

    def _read_index_put(self, node: Node, at: list[Index]) -> Term:
        """Read `x[mask] = number`, and refuse any other `index_put`."""
        base, (mask, *more), fill = (argument(node, i) for i in range(3))
        masked = not more and dtype_of(mask) == torch.bool and shape_of(mask) == shape_of(base)
        if not masked or numel(fill) != 1 or argument(node, "accumulate"):
            raise Unproved("it is written to at positions that depend on a tensor")
        args = (self._in(mask, at), self.at(fill, Index()), self._in(base, at))
        return Apply(aten.where.self, tuple(map(_settled, args)), {}, dtype_of(node))


def _cast(term: Term, dtype: torch.dtype) -> Term:
    return Apply(aten._to_copy.default, (_settled(term),), {}, dtype)


def _settled(arg: Any) -> Any:
    """Turn a position into a constant for arithmetic, which takes a case for each of its values."""
    return Constant(arg.index.constant(), arg.dtype) if isinstance(arg, Position) else arg


def gather_parts(node: Node) -> tuple[Node, int, Node]:
    """The tensor that is indexed, the axis and the tensor of indices."""
    source, name = argument(node, 0), op_name(node)
    if name in ("index_select", "gather"):
        return source, argument(node, 1) % len(shape_of(source)), argument(node, 2)
    if name != "index":
        return source, 0, argument(node, 1)
    (axis, chooser), *more = [(a, c) for a, c in enumerate(argument(node, 1)) if c is not None]
    if more or dtype_of(chooser) not in INDICES:
        raise Unproved("it is indexed by a mask or by several tensors at once")
    return source, axis, chooser


def table_leaves(module: fx.GraphModule) -> list[int]:
    """The leaves that go into a table which codes index."""
    leaves = list(module.graph.find_nodes(op="placeholder"))

    def sources(node: Node) -> list[Node]:
        return [other for other in nearby(node, len(module.graph.nodes)) if other in leaves]

    found: set[Node] = set()
    for node in module.graph.nodes:
        if op_name(node) in GATHERS:
            table, _, chooser = gather_parts(node)
            if any(dtype_of(leaf).itemsize == 1 for leaf in sources(chooser)):
                found.update(sources(table))
    return [i for i, leaf in enumerate(leaves) if leaf in found and 1 < numel(leaf) <= MAX_TABLE]


def outputs(module: fx.GraphModule) -> list[Node]:
    return list(argument(module.graph.output_node(), 0))
