"""Two or three matmuls on experts, with the code around them, as one experts op.

Heuristics find the block's bounds. Then one slice, with the matmuls as leaves, must read as

    input of gate and up [row, c] = hidden[t, c]
    input of down [row, c]        = activation(gate[row, c'] + bias, up[row, c''] + bias)
    summed over j [t, j, c]       = weights[t, j] * (down[row, c] + bias)

for every token t, slot j and column c. The row is t * top_k + j, or where a sort has put that.
A block that reads otherwise keeps its code, and only its matmuls are replaced.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import MATMULS, Flow, is_stored
from fp4pass.graph.inputs import Inputs, guard
from fp4pass.graph.nodes import Unproved, argument, dtype_of, numel, op_name, shape_of, show
from fp4pass.graph.rewrite import Rewrite
from fp4pass.kernels.operands import FP8_BLOCK
from fp4pass.ops.experts import OP as EXPERTS
from fp4pass.recognise import answers, blocks, linears, slices, tokens, weights
from fp4pass.recognise.matmuls import Matmul, read_matmul
from fp4pass.recognise.weights import Factor, Operands, Parts, Weight

_REACH = 48  # nodes to search around a matmul
_INDEXING = {"getitem", "index", "index_select", "embedding"}
_MOVES = nodes.RESHAPES | nodes.CASTS | _INDEXING
_MOVES |= {"repeat_interleave", "repeat", "expand", "masked_fill", "masked_fill_"}


@dataclass(frozen=True)
class Routed:
    matmul: Matmul
    weight: Weight

    def routing(self, flow: Flow) -> Node:
        """The offsets or expert ids, as one node for all the matmuls of a block."""
        node = self.matmul.offsets or self.weight.ids
        assert node is not None
        return linears.before_copies(flow, node)


@dataclass(frozen=True)
class _Bounds:
    hidden: Node
    ids: Node
    total: Node  # the sum over slots
    addends: list[tuple[Node, str]]  # the factors of what it sums, with their axes
    sort: Node | None
    piece: slices.Slice

    @property
    def top_k(self) -> Any:
        return nodes.value(self.addends[0][0]).shape[1]


def fuse(flow: Flow, inputs: Inputs, layers: Sequence[Routed]) -> Rewrite:
    """Rewrite a block as one op. `layers` have the same routing, and are in the graph's order."""
    *ups, down = layers
    kinds = {
        (s.weight.format, s.weight.scheme, s.weight.experts, dtype_of(s.matmul.node))
        for s in layers
    }
    swapped = any(layer.weight.high_nibble_first for layer in layers)
    if len(ups) not in (1, 2) or len(kinds) > 1 or swapped or ups[0].weight.k != ups[-1].weight.k:
        raise Unproved("they are not two or three projections that are quantized alike")
    bounds = _find_bounds(flow, layers)
    end, within = _check_closed(flow, bounds, layers)
    _check_precision(flow, within, bounds.total, dtype_of(down.matmul.node))
    leaves, top_k = bounds.piece.leaves, torch_private.hint(bounds.top_k)
    layout = blocks.Layout(
        numel(bounds.hidden) // ups[0].weight.k,
        top_k,
        down.weight.experts,
        leaves.index(bounds.hidden),
        leaves.index(bounds.ids) if bounds.ids in leaves else None,
        tuple(_site(layer, bounds.piece) for layer in layers),
        tuple(axes for _, axes in bounds.addends),
        bounds.sort is not None,
    )
    key = ("block", bounds.piece.key, layout)
    block = answers.get(key, lambda: blocks.prove(bounds.piece.traced(), layout))
    _check_any_size(flow, inputs, bounds, layers, leaves[block.routing_weights])
    projections = [p for p in (block.gate, block.up, block.down) if p is not None]
    if any(flow.needs_gradient(leaves[i], end) for p in projections for i in p.leaves):
        raise Unproved("a bias or a scale of the experts needs a gradient")
    if dtype_of(leaves[block.routing_weights]) not in linears.DTYPES:
        raise Unproved("their routing weights are float64")

    def emit(build: Builder) -> Node:
        guard([bounds.top_k])
        parts = [layer.weight.parts(build) for layer in layers]
        per_row = any(factor.per_row for part in parts for factor in part.factors)
        per_row |= any(factor[2] for p in projections for factor in p.factors)
        found = [
            _operands(build, p, layers[p.site].weight, parts[p.site], leaves, per_row)
            for p in projections
        ]
        x = build.cast(bounds.hidden, dtype_of(down.matmul.node))
        ids = (
            bounds.ids
            if bounds.sort
            else linears.wrapped_ids(build, flow, bounds.ids, layout.experts)
        )
        out = build(
            EXPERTS.canonical,
            build.reshape(x, -1, ups[0].weight.k),
            *(build.reshape(node, -1, top_k) for node in (ids, leaves[block.routing_weights])),
            *(linears.ABSENT if block.gate is None else ()),
            *(operand for _, operands in found for operand in operands),
            *(block.activation, found[0][0], down.weight.scheme, ""),
        )
        return out if len(shape_of(end)) == 2 else build.reshape(out, -1, 1, down.weight.n)

    covered = (*within, *(node for layer in layers for node in layer.weight.covered))
    return Rewrite.of_one(down.matmul.node, end, emit, covered)


def _find_bounds(flow: Flow, layers: Sequence[Routed]) -> _Bounds:
    *ups, down = layers
    if flow.writers(down.routing(flow)):
        raise Unproved("their routing is written to")
    total, addends, top_k = _find_sum(down.matmul.node)
    count = numel(down.matmul.node) // (down.weight.n * top_k)
    sort = None if down.matmul.offsets is None else _find_sort(ups[0])
    ids = down.routing(flow) if sort is None else argument(sort, 0)
    if dtype_of(ids) not in nodes.INDICES:
        raise Unproved(f"their ids are {show(dtype_of(ids))}")
    results = [layer.matmul.node for layer in layers]
    paths = [_find_hidden(up, count, sort) for up in ups]
    hidden, moves = paths[0][-1], {node for path in paths for node in path}

    def is_leaf(node: Node) -> bool:
        """Whether it is handed to the block, rather than part of the block's own code."""
        if is_stored(node) or node in (hidden, ids, *results):
            return True
        own = node in moves or flow.is_constant(node) or _is_looked_up(node, ids)
        return not (own or _follows(flow, node, [*results, *filter(None, [sort])]))

    outputs = [(layer.matmul.x, layer.matmul.node) for layer in layers]
    outputs += [(node, total) for node, _ in addends]
    outputs += [(down.matmul.offsets, results[0])] if down.matmul.offsets else []
    piece = slices.cut(flow, outputs, is_leaf, owned=results)
    if not {hidden, *results} <= set(piece.leaves):
        raise Unproved("they do not feed one another")
    return _Bounds(hidden, ids, total, addends, sort, piece)


def _check_any_size(
    flow: Flow, inputs: Inputs, bounds: _Bounds, layers: Sequence[Routed], routing_weights: Node
) -> None:
    """Refuse a block whose proof may hold only at the traced sizes."""
    sizes = [s for layer in layers for n in layer.weight.stored for s in nodes.value(n).shape]
    fixed = inputs.guardable([bounds.top_k, *sizes])
    if torch_private.symbols(bounds.top_k) - fixed:
        raise Unproved("its top_k is dynamic")
    # The op requires that these have one number of tokens, which a source's gathers may not.
    tokens.check_any_count(flow, bounds.piece, fixed, (bounds.hidden, bounds.ids, routing_weights))


def _check_precision(flow: Flow, within: set[Node], total: Node, dtype: torch.dtype) -> None:
    """Refuse a block that is more precise than the op, which rounds a float32 sum to `dtype`."""
    if any(nodes.is_tensor(node) and dtype_of(node) == torch.float64 for node in within):
        raise Unproved("it computes in float64")
    if dtype_of(total) not in linears.DTYPES:
        raise Unproved(f"its sum is in {show(dtype_of(total))}")
    node = total
    while dtype not in (dtype_of(node), torch.float32):
        after = nodes.readers(node)
        moved = len(after) == 1 and (nodes.is_cast(after[0]) or _only_selects(after[0]))
        if not moved or flow.writers(node):
            kept = show(dtype_of(total))
            raise Unproved(f"its sum stays in {kept}, and the op would round it to {show(dtype)}")
        (node,) = after


def _only_selects(node: Node) -> bool:
    return nodes.is_reshape(node) or op_name(node) in ("getitem", "select", "slice")


def _check_closed(flow: Flow, bounds: _Bounds, layers: Sequence[Routed]) -> tuple[Node, set[Node]]:
    """Refuse a block whose inner values escape, or whose inputs change while it runs.

    Returns the node to replace, which takes in a final cast, and the nodes that go with it.
    """
    end, results = bounds.total, [layer.matmul.node for layer in layers]
    if len(after := nodes.readers(end)) == 1 and nodes.is_cast(after[0]) and not flow.writers(end):
        end = after[0]
    flow.check_ordinary([end])
    within = {*bounds.piece.body, *results, bounds.total}
    for node in within - {bounds.total}:
        if not within.issuperset(nodes.readers(node)) and _follows(flow, node, results):
            raise Unproved("a value inside the block is used outside it")
    first = min(within, key=flow.order.__getitem__)
    given = {bounds.ids, *bounds.piece.leaves}.difference(results)
    if not all(flow.is_unchanged(node, first, end) for node in given):
        raise Unproved("an input of the block is written to")
    return end, within


def _site(layer: Routed, piece: slices.Slice) -> blocks.Site:
    matmul, weight = layer.matmul, layer.weight
    if matmul.offsets is not None:
        rows = x_rows = shape_of(matmul.x)[:1]
    else:
        sizes = dict(zip(matmul.x_axes, shape_of(matmul.x), strict=True))
        rows, x_rows = matmul.row_shape, tuple(sizes.get(axis, 1) for axis in matmul.rows)
    leaf, block_n = piece.leaves.index(matmul.node), 128 if weight.format == FP8_BLOCK else 1
    return blocks.Site(leaf, weight.n, weight.k, block_n, rows, x_rows)


def _operands(
    build: Builder,
    projection: blocks.Projection,
    weight: Weight,
    parts: Parts,
    leaves: Sequence[Node],
    per_row: bool,
) -> tuple[str, Operands]:
    """Build one projection's operands. Gate and up may be views of the rows of one weight."""
    start, step, count = projection.start, projection.step, projection.count
    scale = parts.scale
    block_n = weight.format.block_n or 1

    def rows(node: Node) -> Node:
        return build.rows(node, 1, start, count, step)

    def vector(node: Node) -> Node:
        node = rows(build.reshape(node, weight.experts, weight.n))
        return node if step == 1 else build.contiguous(node)

    if scale is not None:
        scale = build.rows(scale, 1, start // block_n, -(-count // block_n), step)
    parts = parts.times(*(Factor(leaves[i], power, each) for i, power, each in projection.factors))
    factors = tuple(f._replace(node=vector(f.node)) if f.per_row else f for f in parts.factors)
    parts = dataclasses.replace(parts, data=rows(parts.data), scale=scale, factors=factors)
    bias = None if projection.bias is None else vector(leaves[projection.bias])
    weight = dataclasses.replace(weight, n=count)
    format, operands = weights.operands(build, weight, parts, bias, per_row)
    return format.name, operands


def _find_sum(down: Node) -> tuple[Node, list[tuple[Node, str]], int]:
    """The sum over slots, what it multiplies, and top_k. Axes are token, slot, column or 1."""
    for node in nodes.nearby(down, _REACH, forwards=True):
        if op_name(node) == "sum" and (axes := nodes.axes(node, "dim")):
            source = argument(node, 0)
            if len(shape_of(source)) == 3 and axes == [1] and argument(node, "out") is None:
                return node, [(source, "tjc")], shape_of(source)[1]
            break
        if node is not down and op_name(node) in MATMULS and (product := read_matmul(node)):
            for m in (product, product.swapped()):
                if len(m.weight_axes) == 3 and m.weight_axes[1] == m.k and m.bias is None:
                    names = dict(zip(m.weight_axes, "tjc", strict=True))
                    x_axes, out = (
                        "".join(names.get(a, "1") for a in s) for s in (m.x_axes, m.out_axes)
                    )
                    if x_axes.replace("1", "") == "tj" and out in ("tc", "t1c"):
                        return node, [(m.weight, "tjc"), (m.x, x_axes)], shape_of(m.weight)[1]
            break
    raise Unproved("their results are not summed over [tokens, top_k, hidden]")


def _find_sort(up: Routed) -> Node:
    for node in nodes.nearby(up.matmul.x, _REACH):
        if op_name(node) in ("sort", "argsort"):
            return node
    raise Unproved("their rows are not put in order by a sort")


def _find_hidden(up: Routed, count: int, sort: Node | None) -> list[Node]:
    """The moves from the matmul back to the tensor with a row for each token, which comes last."""
    path = list(_moved_from(up.matmul.x))
    gathers = [i for i, node in enumerate(path) if op_name(node) in _INDEXING]
    for i, node in enumerate(path):
        sorted_yet = sort is not None and not (gathers and i > gathers[0])
        if numel(node) == count * up.weight.k and not sorted_yet:
            return path[: i + 1]
    raise Unproved("their input is not a copy of each token's row")


def _moved_from(node: Node) -> Iterator[Node]:
    yield node
    while op_name(node) in _MOVES and nodes.is_tensor(node := argument(node, 0)):
        yield node


def _follows(flow: Flow, node: Node, seeds: list[Node]) -> bool:
    first = min(map(flow.order.__getitem__, seeds))
    pending, seen = [node], {node}
    while pending and len(seen) < slices.MAX_NODES:
        if (node := pending.pop()) in seeds:
            return True
        later = {other for other in node.all_input_nodes if flow.order[other] >= first} - seen
        pending += later
        seen |= later
    return False


def _is_looked_up(node: Node, ids: Node, depth: int = 8) -> bool:
    """Whether a node only indexes by the ids or counts them, as `bias[ids]` does."""
    if node is ids:
        return True
    moves = depth > 0 and op_name(node) in _MOVES | {"histc", "cumsum"}
    return moves and any(_is_looked_up(other, ids, depth - 1) for other in nodes.operands(node))
