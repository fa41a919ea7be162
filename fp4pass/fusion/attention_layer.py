"""Takes the norms and the RoPE before `cached_attention`, and the gate after it, into its launch.

With one token a sequence, [B, 1, H, D] and [B, H, 1, D] hold their values in the same order. So the
reshapes and transposes between the steps are looked through, and the op gets views of what the
first steps read.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion import epilogues, matching, norms, rope
from fp4pass.fusion.matching import Context, Match
from fp4pass.fusion.rope import Columns
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import argument, arguments, dtype_of, has_shape, op_name, value
from fp4pass.graph.rewrite import Rewrite, keeps_order
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.problem import Refusal
from fp4pass.ops import attention_layer, cached_attention


class _Heads(NamedTuple):
    """The query or the key, as far back as it has been read."""

    x: Columns
    norm: norms.RmsNorm | None = None
    steps: tuple[Node, ...] = ()


class _Rope(NamedTuple):
    cos: Columns
    sin: Columns
    width: int
    interleaved: bool


class _Gate(NamedTuple):
    x: Node
    result: Node
    steps: tuple[Node, ...]  # from x to its sigmoid
    attended: tuple[Node, ...]  # the views of attention's result, up to the product


class _Layer(NamedTuple):
    attention: Node
    query: _Heads
    key: _Heads
    rope: _Rope | None = None
    gate: _Gate | None = None

    def rewrite(self) -> Rewrite:
        node, gate = self.attention, self.gate
        result = gate.result if gate else node
        gating = (*gate.steps, *gate.attended) if gate else ()
        steps = (*self.query.steps, *self.key.steps, *gating)
        return Rewrite(node, (result,), self._emit, steps, writes=(node,))

    def _emit(self, build: Builder) -> list[Node]:
        node, gate = self.attention, self.gate
        query, key, *rest, target, backend = arguments(node)
        steps: list[Any] = []
        for norm in (self.query.norm, self.key.norm):
            steps += (norm.weight, norm.eps, norm.offset) if norm else attention_layer.NO_NORM
        if self.rope:
            tables = self.rope.cos, self.rope.sin
            steps += [build.reshape(_cut(build, table), -1, table.size) for table in tables]
        steps += self.rope[2:] if self.rope else attention_layer.NO_ROPE
        out = build(
            attention_layer.OP.emitted,
            _shaped_like(build, _cut(build, self.query.x), query),
            _shaped_like(build, _cut(build, self.key.x), key),
            *(*rest, *steps, gate and _shaped_like(build, gate.x, node), target, backend),
        )
        return [_shaped_like(build, out, gate.result) if gate else out]


def _cut(build: Builder, columns: Columns) -> Node:
    return build.rows(columns.node, -1, columns.first, columns.size, 1)


def _shaped_like(build: Builder, x: Node, other: Node) -> Node:
    return build.reshape(x, -1, *nodes.shape_of(other)[1:])


def match(context: Context) -> Iterator[Match | Refusal]:
    replaced: set[Node] = set()
    for node in context.graph.nodes:
        if node.target is not cached_attention.OP.emitted or not _is_one_token(node):
            continue
        if not (layer := _read(context.flow, node, replaced)):
            continue
        *operands, _, backend = arguments(node)
        problem = attention_layer.problem(*map(value, operands[:3]))
        offers = BACKENDS[backend].offers(problem, context.target(value(node).device))
        if isinstance(offers, Refusal):
            yield f"the steps around attention are not fused ({backend}: {offers})"
            continue
        rewrite = layer.rewrite()
        replaced.update(rewrite.results)
        yield Match([rewrite], [matching.entry([node], ["attention_layer"], offers[0].evidence)])


def _is_one_token(node: Node) -> bool:
    """And whether the batch is the only size that may be dynamic."""
    return all(
        _has_fixed_rows(x) and nodes.shape_of(x)[1] == 1 for x in (node, *arguments(node)[:2])
    )


def _has_fixed_rows(node: Node) -> bool:
    traced = value(node)
    is_fixed = torch_private.is_plain(traced) and not torch_private.symbols(traced.shape[1:])
    return is_fixed and 0 not in nodes.shape_of(node)


def _read(flow: Flow, node: Node, replaced: set[Node]) -> _Layer | None:
    """Adds each step that is found and safe. None if there is no such step."""
    query, key = (_Heads(_whole(x)) for x in arguments(node)[:2])
    layer = bare = _Layer(node, query, key)
    for grow in (_with_rope, _with_query_norm, _with_key_norm, _with_gate):
        grown = grow(layer)
        if grown and _is_safe(flow, grown) and replaced.isdisjoint(grown.rewrite().covered):
            layer = grown
    return None if layer is bare else layer


def _is_safe(flow: Flow, layer: _Layer) -> bool:
    """The op writes the cache at the place of its result, while it reads the steps' operands."""
    node, rewrite = layer.attention, layer.rewrite()
    cache, steps = arguments(node)[3:5], {*rewrite.covered, *rewrite.results} - {node}
    attended = {node, *(layer.gate.attended if layer.gate else ())}
    read = {x for step in steps for x in step.all_input_nodes} - attended
    others = {user for x in cache for user in flow.users(x)} - {*attended, *rewrite.results}
    if any(flow.may_alias(x, cache) for x in read) or flow.any_among(
        others, (node, rewrite.anchor)
    ):
        return False
    return keeps_order(flow, rewrite) and not any(map(flow.may_need_gradient, steps))


def _with_rope(layer: _Layer) -> _Layer | None:
    query, key = _read_rope(layer.query), _read_rope(layer.key)
    if not query or not key or query[1] != key[1]:
        return None
    return layer._replace(query=query[0], key=key[0], rope=query[1])


def _read_rope(heads: _Heads) -> tuple[_Heads, _Rope] | None:
    *views, result = _views(heads.x.node, by_head=True)
    found = rope.read(result)
    if not found or not has_shape(result, (value(heads.x.node).shape[0], *value(result).shape[1:])):
        return None
    steps, tables = [*views, *found.nodes], []
    for table in (found.cos, found.sin):
        if not _varies_by_sequence_at_most(table.node, result):
            return None
        *views, source = _views(table.node, by_head=True)
        steps += views
        tables.append(table._replace(node=source))
    turned = _Rope(tables[0], tables[1], found.width, found.interleaved)
    return _Heads(found.x, steps=tuple(steps)), turned


def _varies_by_sequence_at_most(table: Node, heads: Node) -> bool:
    *outer, width = value(table).shape
    by_sequence = value(heads).shape[0], *[1] * (value(heads).dim() - 2), width
    return has_shape(table, by_sequence) or has_shape(table, (*[1] * len(outer), width))


def _with_query_norm(layer: _Layer) -> _Layer | None:
    heads = _read_norm(layer.query)
    return layer._replace(query=heads) if heads else None


def _with_key_norm(layer: _Layer) -> _Layer | None:
    heads = _read_norm(layer.key)
    return layer._replace(key=heads) if heads else None


def _read_norm(heads: _Heads) -> _Heads | None:
    *views, result = _views(heads.x.node, by_head=True)
    norm = norms.read(result) if heads.x == _whole(heads.x.node) else None
    return _Heads(_whole(norm.x), norm, (*heads.steps, *views, *norm.nodes)) if norm else None


def _with_gate(layer: _Layer) -> _Layer | None:
    """Only the product may use attention's result, which will no longer exist."""
    steps = [layer.attention]
    while len(users := epilogues.uses(steps[-1])) == 1 and _viewed(users[0]) is steps[-1]:
        steps += users
    product = epilogues.product_with(steps[-1])
    if not product or op_name(product.other) != "sigmoid" or len(arguments(product.other)) != 1:
        return None
    x, shape = argument(product.other, 0), value(steps[-1]).shape
    if not (has_shape(x, shape) and dtype_of(x) == dtype_of(layer.attention)):
        return None
    if not (shape and _has_fixed_rows(product.result)):
        return None
    *views, source = _views(x, by_head=False)
    gate = _Gate(source, product.result, (*views, product.other), tuple(steps[1:]))
    return layer._replace(gate=gate)


def _whole(node: Node) -> Columns:
    return Columns(node, 0, nodes.shape_of(node)[-1])


def _views(node: Node, by_head: bool) -> list[Node]:
    """A node, and back from it those with the same values in the same order.

    With `by_head`, they also have the same last axis.
    """
    found = [node]
    while source := _viewed(found[-1]):
        if by_head and not has_shape(source, (*value(source).shape[:-1], value(node).shape[-1])):
            break
        found.append(source)
    return found


def _viewed(node: Node) -> Node | None:
    """The source of a reshape, or of a transpose that leaves the values in their order."""
    if not nodes.is_tensor(node) or not torch_private.is_plain(value(source := argument(node, 0))):
        return None
    assert isinstance(source, Node)
    if op_name(node) == "transpose" and (axes := nodes.axes(node, 1, 2)):
        order = list(range(value(node).dim()))
        order[axes[0]], order[axes[1]] = axes[1], axes[0]
    elif op_name(node) == "permute" and (axes := nodes.axes(node, 1)):
        order = axes
    else:
        return source if nodes.is_reshape(node) else None
    sizes = value(source).shape
    long = [axis for axis in order if torch_private.symbols(sizes[axis]) or sizes[axis] != 1]
    return source if all(a < b for a, b in itertools.pairwise(long)) else None
