"""The proof that a slice is a block of experts. experts.py has the equations."""

import math
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from fp4pass.graph.nodes import (
    FLOATS,
    Unproved,
    argument,
    arguments,
    dtype_of,
    numel,
    op_name,
    shape_of,
)
from fp4pass.kernels import reference
from fp4pass.recognise import reader, terms
from fp4pass.recognise.indices import Index, box, cases, ravel, unravel
from fp4pass.recognise.terms import Apply, Load, Position, Term

T = TypeVar("T")


@dataclass(frozen=True)
class Site:
    """A matmul. Its result is a leaf of the slice, and its input an output."""

    leaf: int
    n: int
    k: int
    block_n: int  # rows that share a scale, and so cannot be parted
    rows: tuple[int, ...]
    x_rows: tuple[int, ...]  # the same, with 1 where the input is broadcast


@dataclass(frozen=True)
class Layout:
    """The slice's outputs are the sites' inputs, the addends and, if sorted, the offsets."""

    tokens: int
    top_k: int
    experts: int
    hidden: int
    ids: int | None
    sites: tuple[Site, ...]
    addends: tuple[str, ...]  # the axes of each factor of the sum
    sorted: bool


@dataclass(frozen=True)
class Projection:
    """Rows `start + step * range(count)` of a site's weight, times factors, plus a bias."""

    site: int
    start: int
    step: int
    count: int
    factors: tuple[tuple[int, int, bool], ...]  # leaf, power, per row
    bias: int | None

    @property
    def leaves(self) -> list[int]:
        return [factor[0] for factor in self.factors] + ([] if self.bias is None else [self.bias])


@dataclass(frozen=True)
class Block:
    gate: Projection | None
    up: Projection
    down: Projection
    activation: str
    routing_weights: int


def prove(module: fx.GraphModule, layout: Layout) -> Block:
    *ups, down = layout.sites
    slots = layout.tokens * layout.top_k

    def everywhere(columns: int) -> tuple[Index, ...]:
        return box(layout.tokens, layout.top_k, columns, layout.experts, slots)

    if layout.sorted:
        _Case(module, layout, *box(1, 1, 1, 1, 1)).check_offsets()
    for index, site in enumerate(ups):
        cases(everywhere(site.k), lambda *at, i=index: _Case(module, layout, *at).check_input(i))
    middles = set(cases(everywhere(down.k), lambda *at: _Case(module, layout, *at).middle()))
    sums = set(cases(everywhere(down.n), lambda *at: _Case(module, layout, *at).addend()))
    if len(middles) > 1 or len(sums) > 1:
        raise Unproved("its columns are not all treated alike")
    ((gate, up, activation),), ((projection, routing_weights),) = middles, sums
    return Block(gate, up, projection, activation, routing_weights)


class _Case(reader.Reader):
    """Slot j of token t, at column c. Its expert is `e`, and a sort puts it in row `r`.

    Both are free variables, so whatever is shown holds for any routing.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        layout: Layout,
        t: Index,
        j: Index,
        c: Index,
        e: Index,
        r: Index,
    ) -> None:
        super().__init__(module, self._route)
        self.layout, self.outputs = layout, reader.outputs(module)
        self.t, self.j, self.c, self.e = t, j, c, e
        self.slot = t * layout.top_k + j
        self.row = r if layout.sorted else self.slot
        self.slots = layout.tokens * layout.top_k
        self.sizes = [numel(leaf) for leaf in self.leaves]

    def check_input(self, index: int) -> None:
        term, k = terms.uncast(self._input(index)), self.layout.sites[index].k
        if term != Load(self.layout.hidden, self.t * k + self.c, term.dtype):
            raise Unproved("the input of its experts is not their token's row")

    def middle(self) -> tuple[Projection | None, Projection, str]:
        term, found = self._input(-1), {}
        pending = [term]
        while pending:
            part = pending.pop()
            if projection := self._projection(list(terms.factors(part)), self.layout.sites[-1].k):
                found[part] = projection
            elif isinstance(part, Apply):
                pending += [arg for arg in part.args if isinstance(arg, Term)]
        projections = list(dict.fromkeys(found.values()))
        if {p.site for p in projections} != set(range(len(self.layout.sites) - 1)):
            raise Unproved("its activation does not take one column of each projection")
        roles: list[tuple[Projection | None, Projection]] = [*_orders(projections)]
        for gate, up in [(None, projections[0])] if len(projections) == 1 else roles:
            given = {
                part: _GRID[:, None] if p == gate else _GRID[None] for part, p in found.items()
            }
            actual = terms.evaluate(term, given, rounded=False)
            for name in reference.ACTIVATIONS:
                if (gate or name != "swiglu_oss") and _is_activation(
                    actual, name, gate is not None
                ):
                    return gate, up, name
        raise Unproved("its activation is none of " + ", ".join(reference.ACTIVATIONS))

    def addend(self) -> tuple[Projection, int]:
        layout, at = self.layout, {"t": self.t, "j": self.j, "c": self.c, "1": Index()}
        sizes = {"t": layout.tokens, "j": layout.top_k, "c": layout.sites[-1].n, "1": 1}
        factors: list[tuple[Term, int]] = []
        for node, axes in zip(self.outputs[len(layout.sites) :], layout.addends, strict=False):
            if shape_of(node) != tuple(sizes[axis] for axis in axes):
                raise Unproved("its sum is not over [tokens, top_k, hidden]")
            factors += terms.factors(self._in(node, [at[axis] for axis in axes]))
        for i, (factor, power) in enumerate(factors):
            if power == 1 and self._is_at(factor, self.slot, self.slots):
                assert isinstance(factor, Load)
                down = self._projection(factors[:i] + factors[i + 1 :], sizes["c"])
                if down and down.site == len(layout.sites) - 1:
                    return down, factor.leaf
        raise Unproved("its result is not the experts' outputs times their routing weights")

    def check_offsets(self) -> None:
        """Require offsets of cumsum(histc(ids, E, 0, E - 1)), with the ids in any order."""
        count, total = self.layout.experts, _before_exact_casts(self.outputs[-1])
        counts = _before_exact_casts(argument(total, 0)) if op_name(total) == "cumsum" else total
        if op_name(counts) == "histc" and counts is not total:
            ids = _before_exact_casts(argument(counts, 0))
            if (
                op_name(ids) == "getitem"
                and op_name(argument(ids, 0)) == "sort"
                and argument(ids, 1) == 0
            ):
                ids = _before_exact_casts(argument(argument(ids, 0), 0))
            if (
                tuple(argument(counts, key) for key in ("bins", "min", "max"))
                == (count, 0, count - 1)
                and self.leaves.get(ids, -1) == self.layout.ids
            ):
                return
        raise Unproved("its offsets are not the running count of each expert's rows")

    def _input(self, index: int) -> Term:
        site = self.layout.sites[index]
        row = unravel(self.row, site.rows)
        own = [c if size > 1 else Index() for c, size in zip(row, site.x_rows, strict=True)]
        node = self.outputs[index % len(self.layout.sites)]
        return self.at(node, ravel([*own, self.c], (*site.x_rows, site.k)))

    def _projection(self, factors: list[tuple[Term, int]], count: int) -> Projection | None:
        """Column `start + step * c` of a matmul's result, times scales, plus a bias."""
        options: list[tuple[list[tuple[Term, int]], Term | None]] = [(factors, None)]
        term, power = factors[0]
        adds = isinstance(term, Apply) and term.name == "add" and term.kwargs.get("alpha", 1) == 1
        if isinstance(term, Apply) and adds and (len(factors), power) == (1, 1):
            pairs = _orders([terms.uncast(arg) for arg in term.args])
            options = [(list(terms.factors(product)), bias) for product, bias in pairs]
        for product, bias in options:
            for index, site in enumerate(self.layout.sites):
                found = [f for f in product if isinstance(f[0], Load) and f[0].leaf == site.leaf]
                if len(found) == 1 and found[0][1] == 1:
                    scales = [factor for factor in product if factor is not found[0]]
                    return self._rows(index, found[0][0], count, scales, bias)
        return None

    def _rows(
        self,
        index: int,
        result: Term,
        count: int,
        scales: list[tuple[Term, int]],
        bias: Term | None,
    ) -> Projection | None:
        assert isinstance(result, Load)
        site, experts = self.layout.sites[index], self.layout.experts
        column = result.position + self.row * -site.n
        step = next((s for s in (1, 2) if not (column + self.c * -s).steps), 0)
        start = (column + self.c * -step).base
        if not step or start < 0 or start + step * (count - 1) >= site.n:
            return None
        if site.block_n > 1 and (step > 1 or start % site.block_n):
            return None
        per_row = (self.e * site.n + column, experts * site.n)
        factors = []
        for term, power in scales:
            shared = self._is_at(term, Index(), 1) or self._is_at(term, self.e, experts)
            if not (shared or self._is_at(term, *per_row)):
                return None
            assert isinstance(term, Load)
            factors.append((term.leaf, power, not shared))
        if bias is not None and not self._is_at(bias, *per_row):
            return None
        leaf = bias.leaf if isinstance(bias, Load) else None
        return Projection(index, start, step, count, tuple(factors), leaf)

    def _is_at(self, term: Term | None, position: Index, size: int) -> bool:
        if not isinstance(term, Load) or term.leaf in (site.leaf for site in self.layout.sites):
            return False
        return term.dtype in FLOATS and (term.position, self.sizes[term.leaf]) == (position, size)

    def _is_id(self, term: object) -> bool:
        """Whether it is this slot's expert id, possibly clamped to the range that it is in."""
        term = terms.uncast(term)
        if isinstance(term, Apply) and term.name == "clamp" and self.layout.sorted:
            low, high = (*term.args[1:], None)[:2]
            loose = low in (None, 0) and high in (None, self.layout.experts - 1)
            return loose and self._is_id(term.args[0])
        return isinstance(term, Load) and (term.leaf, term.position) == (self.layout.ids, self.slot)

    def _route(self, term: Term, count: int) -> Index:
        if not self._is_id(term) or count != self.layout.experts:
            raise Unproved("it indexes a tensor by something other than the slot's expert id")
        return self.e

    def read(self, node: Node, position: Index) -> Term:
        name, source = op_name(node), argument(node, 0)
        if self.layout.sorted and name == "getitem" and op_name(source) == "sort":
            return self._sorted(source, argument(node, 1) == 1, position)
        if self.layout.sorted and name in ("index_put", "index_copy"):
            return self._unsorted(node, position)
        term = super().read(node, position)
        if isinstance(term, Apply) and term.name == "masked_fill" and term.args[2] == 0:
            kept: Term = term.args[0]
            return kept if self._is_beyond(term.args[1]) else term
        return term

    def _is_beyond(self, mask: object) -> bool:
        """Whether a mask is `id >= E`. A sorted block zeroes such a slot, as the op does."""
        if not (isinstance(mask, Apply) and mask.name == "ge" and self.layout.sorted):
            return False
        return self._is_id(mask.args[0]) and mask.args[1] == self.layout.experts

    def _sorted(self, sort: Node, indices: bool, position: Index) -> Term:
        source = argument(sort, 0)
        if shape_of(source) == (self.slots,) and not argument(sort, "descending"):
            if self.leaves.get(_before_exact_casts(source), -1) == self.layout.ids:
                if position == self.row:
                    order = Position(self.slot, torch.int64)
                    return order if indices else self.at(source, self.slot)
            elif indices and position == self.slot and self._is_order(source):
                return Position(self.row, torch.int64)
        raise Unproved("it sorts something other than the expert ids, or reads another slot's row")

    def _unsorted(self, node: Node, position: Index) -> Term:
        """`out[order] = rows`, which fills all of `out`."""
        if op_name(node) == "index_copy":
            _, axis, order, rows = arguments(node)
            plain = axis == 0
        else:
            (order, *more), rows = argument(node, 1), argument(node, 2)
            plain = not more and not argument(node, "accumulate")
        assert isinstance(rows, Node)
        if plain and numel(rows) == numel(node) and self._is_order(order):
            width = numel(node) // self.slots
            slot, column = divmod(position, width)
            if slot == self.slot and shape_of(node)[0] == self.slots:
                return self.at(rows, self.row * width + column)
        raise Unproved("it writes rows to places other than those that the sort took them from")

    def _is_order(self, node: object) -> bool:
        if not isinstance(node, Node) or shape_of(node) != (self.slots,):
            return False
        term = self.at(node, self.row)
        return isinstance(term, Position) and term.index == self.slot


def _before_exact_casts(node: Node) -> Node:
    while op_name(node) in ("clone", "_to_copy", "alias") and dtype_of(node).itemsize >= 4:
        node = argument(node, 0)
    return node


def _orders(pair: list[T]) -> list[tuple[T, T]]:
    return [(pair[0], pair[1]), (pair[1], pair[0])] if len(pair) == 2 else []


def _grid() -> Tensor:
    """Test points: dense where activations bend, out to the largest float32, infinity and NaN."""
    near = torch.linspace(0, 12, 97, dtype=torch.float64, device="cpu")
    far = torch.logspace(-20, 127, 99, base=2, dtype=torch.float64, device="cpu")
    odd = torch.tensor([math.inf, -math.inf, math.nan], dtype=torch.float64, device="cpu")
    return torch.cat([near, far, -near, -far, odd])


_GRID = _grid()


def _is_activation(actual: Tensor, name: str, gated: bool) -> bool:
    gate, up = _GRID[:, None] if gated else None, _GRID[None]
    expected = reference.activate(name, gate, up)
    slack = 1e-9 * up.abs().nan_to_num(1, 1) if gated else 1e-9
    close = (actual - expected).abs() <= 1e-6 * expected.abs() + slack
    return bool(torch.where(expected.isfinite(), close, ~actual.isfinite()).all())
