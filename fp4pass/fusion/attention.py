"""Attention for one new token, without a copy of the cache for each query head.

Our own kernel takes the common case. In the others, the G query heads that share a key and value
head become G positions of one head:

    attend([B, H * G, 1, D], repeat(kv, G))  =  attend([B, H, G, D], kv)

That needs no support for groups, which torch's kernels lack when there is a mask.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fp4pass import torch_private
from fp4pass.fusion import matching
from fp4pass.fusion.matching import Context, Match
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder, aten
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import argument, dtype_of, op_name, value
from fp4pass.graph.rewrite import Rewrite
from fp4pass.lowering.choice import first_offer
from fp4pass.lowering.problem import Refusal
from fp4pass.ops import attention


class _Repeated(NamedTuple):
    source: Node  # [B, H, L, D] or [B, H, 1, L, D]
    groups: int
    steps: tuple[Node, ...]

    def unrepeated(self, build: Builder) -> Node:
        has_axis = value(self.source).dim() == 5
        return build(aten.squeeze.dim, self.source, 2) if has_axis else self.source


def match(context: Context) -> Iterator[Match | Refusal]:
    for node in context.graph.nodes:
        if op_name(node) == "scaled_dot_product_attention" and (
            found := _read_as_op(context, node)
        ):
            yield found


def _read_as_op(context: Context, node: Node) -> Match | Refusal | None:
    flow = context.flow
    query, mask = argument(node, 0), argument(node, "attn_mask")
    given = argument(node, "key"), argument(node, "value")
    tensors = [value(t) for t in (query, *given)]
    if not _is_plain_attention(node) or flow.may_need_gradient(node) or _is_restrided(flow, node):
        return None
    if not all(
        torch_private.is_plain(t) and (t.dim(), t.dtype) == (4, dtype_of(node)) for t in tensors
    ):
        return None
    if mask is not None and not (
        torch_private.is_plain(value(mask)) and dtype_of(mask) == torch.bool
    ):
        return None
    keys, values = (_repeated(flow, t, query, node) or _Repeated(t, 1, ()) for t in given)
    batch, query_heads, positions, width = tensors[0].shape
    heads, length = value(keys.source).shape[1], tensors[1].shape[2]
    shapes = (value(t.source).shape for t in (keys, values))
    if not all(_are([*s[:2], *s[-2:]], [batch, heads, length, width]) for s in shapes):
        return None
    if not all(isinstance(size, int) for size in (query_heads, heads, width)):
        return None
    if not (_are([positions], [1]) and min(nodes.shape_of(given[0])) > 0):
        return None
    if query_heads % heads:
        return None
    scale = argument(node, "scale")
    if not isinstance(scale, int | float | None):
        return None
    factor = float(width**-0.5 if scale is None else scale)
    target = context.target(value(node).device)
    problem = attention.problem(dtype_of(node), query_heads // heads, width)
    chosen = first_offer(problem, target, context.allowed_backends)
    if isinstance(chosen, Refusal):
        return f"attention is not on our kernel ({chosen})"
    backend, offer = chosen

    def emit(build: Builder) -> Node:
        operands = query, keys.unrepeated(build), values.unrepeated(build), mask, factor
        return build(attention.OP.emitted, *operands, target.arch.name, backend)

    rewrite = Rewrite.of_one(node, node, emit, (*keys.steps, *values.steps))
    return Match([rewrite], [matching.entry([node], ["attention"], offer.evidence)])


def _is_plain_attention(node: Node) -> bool:
    """Whether it has no dropout, no causal mask, and no mask that differs between heads."""
    mask = argument(node, "attn_mask")
    by_head = mask is not None and value(mask).dim() > 2 and not _are([value(mask).shape[-3]], [1])
    return not (by_head or argument(node, "dropout_p") or argument(node, "is_causal"))


def match_kv_heads(context: Context) -> Iterator[Match]:
    readers = {"scaled_dot_product_attention": _read_attention, "matmul": _read_matmul}
    for node in context.graph.nodes:
        if (read := readers.get(op_name(node))) and (rewrite := read(context.flow, node)):
            yield Match([rewrite], [matching.entry([node], ["kv_heads"], None)])


def _read_attention(flow: Flow, node: Node) -> Rewrite | None:
    query, mask = argument(node, 0), argument(node, "attn_mask")
    keys = _repeated(flow, argument(node, "key"), query, node)
    values = _repeated(flow, argument(node, "value"), query, node)
    if not keys or not values or keys.groups != values.groups or not _is_plain_attention(node):
        return None

    def emit(build: Builder) -> Node:
        operands = _folded(build, query, keys), keys.unrepeated(build), values.unrepeated(build)
        attend = aten.scaled_dot_product_attention.default
        return _unfolded(build, build(attend, *operands, mask, scale=argument(node, "scale")))

    return Rewrite.of_one(node, node, emit, (*keys.steps, *values.steps))


def _read_matmul(flow: Flow, node: Node) -> Rewrite | None:
    """Rewrite a matmul of written-out attention: with the transposed keys, or with the values."""
    left, right = argument(node, 0), argument(node, 1)
    transposed = nodes.swaps_last_axes(right)
    repeated = _repeated(flow, argument(right, 0) if transposed else right, left, node)
    if repeated is None or argument(node, "out") is not None:
        return None

    def emit(build: Builder) -> Node:
        heads = build.permute(repeated.unrepeated(build), [0, 1, 3, 2] if transposed else range(4))
        return _unfolded(build, build(aten.matmul.default, _folded(build, left, repeated), heads))

    return Rewrite.of_one(node, node, emit, (*repeated.steps, right))


def _folded(build: Builder, query: Node, repeated: _Repeated) -> Node:
    grouped = build(aten.unflatten.int, query, 1, [-1, repeated.groups])
    return build(aten.squeeze.dim, grouped, 3)


def _unfolded(build: Builder, out: Node) -> Node:
    return build(aten.unsqueeze.default, build(aten.flatten.using_ints, out, 1, 2), 2)


def _repeated(flow: Flow, copy: Node, query: Node, use: Node) -> _Repeated | None:
    """Read `copy` as a tensor with each KV head repeated, for a `query` of one position."""
    traced: list[torch.Tensor] = [value(node) for node in (copy, query, use)]
    if not all(
        torch_private.is_plain(t) and (t.dim(), t.dtype) == (4, traced[0].dtype) for t in traced
    ):
        return None
    batch, heads, *rest = traced[0].shape
    if not _are(traced[1].shape[:3], [batch, heads, 1]) or _is_restrided(flow, use):
        return None
    if op_name(copy) == "repeat_interleave":
        source, groups, steps = argument(copy, 0), argument(copy, "repeats"), [copy]
        fits = nodes.axes(copy, "dim") == [1] and isinstance(groups, int)
    elif nodes.is_reshape(copy) and op_name(expanded := argument(copy, 0)) == "expand":
        source, shape, steps = argument(expanded, 0), value(expanded).shape, [expanded, copy]
        if len(shape) != 5 or not isinstance(groups := shape[2], int):
            return None
        fits = _are(value(source).shape, [batch, shape[1], 1, *rest])
        fits &= _are(shape, [batch, shape[1], groups, *rest])
    else:
        return None
    unchanged = all(flow.is_unchanged(node, steps[0], use) for node in (source, copy))
    return _Repeated(source, groups, tuple(steps)) if fits and unchanged else None


def _is_restrided(flow: Flow, call: Node) -> bool:
    return any(map(flow.is_restrided, (call, *call.all_input_nodes)))


def _are(sizes: Any, expected: list[Any]) -> bool:
    """Whether the sizes are equal for all values of their symbols. It adds no guard."""
    pairs = zip(sizes, expected, strict=False)
    return len(sizes) == len(expected) and all(statically_known_true(a == b) for a, b in pairs)
