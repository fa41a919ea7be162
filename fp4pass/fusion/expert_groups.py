"""Reading, backwards, how a router keeps to its best groups of experts.

group_scores = scores.view(T, G, S).topk(2).values.sum(-1)
mask = zeros_like(group_scores).scatter_(1, group_scores.topk(kept).indices, 1)
scores.masked_fill(~mask[..., None].expand(T, G, S).reshape(T, G * S).bool(), masked)
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion.picks import TopK, is_along_last_axis, read_top_k
from fp4pass.graph import nodes
from fp4pass.graph.nodes import argument, arguments, dtype_of, has_shape, op_name, value

_NEGATIONS = {"invert", "__invert__", "bitwise_not", "logical_not"}


class Groups(NamedTuple):
    source: Node  # the scores, [T, E]
    total: int
    kept: int
    masked: float
    steps: list[Node]


def read_groups(result: Node) -> Groups | None:
    if op_name(result) != "masked_fill" or len(arguments(result)) != 3:
        return None
    source, others, masked = arguments(result)
    if type(masked) not in (int, float) or masked not in (0, -math.inf):
        return None
    spread = _read_spread(others, value(source).shape)
    marks = spread and _read_marks(spread[-1])
    if not spread or not marks:
        return None
    best, marking = marks
    total, shape = best.source, value(spread[-2]).shape
    if op_name(total) != "sum" or not is_along_last_axis(total) or dtype_of(total) != torch.float32:
        return None
    two = _top_k_of(argument(total, 0))
    if not two or two.k != 2 or two.values is not argument(total, 0):
        return None
    if not _is_reshape_of(two.source, source) or not has_shape(two.source, shape):
        return None
    if not has_shape(total, shape[:2]) or torch_private.symbols(shape[1:]):
        return None
    steps = [result, *spread, *marking, *best.steps, total, *two.steps, two.source]
    return Groups(source, torch_private.hint(shape[1]), best.k, float(masked), steps)


def _read_spread(others: Node, shape: Sequence[Any]) -> list[Node] | None:
    """The steps from a mask [T, G] to its negation for each expert, last first.

    They end in the expansion to [T, G, S], and the reshape to [T, G, 1] before it.
    """
    if op_name(others) not in _NEGATIONS or not has_shape(others, shape) or len(shape) != 2:
        return None
    cast = argument(others, 0)
    if op_name(cast) not in ("bool", *nodes.CASTS) or dtype_of(cast) != torch.bool:
        return None
    flat = argument(cast, 0)
    expanded = argument(flat, 0) if nodes.is_reshape(flat) else None
    if expanded is None or op_name(expanded) != "expand" or value(expanded).dim() != 3:
        return None
    column, groups = argument(expanded, 0), value(expanded).shape[1]
    if not nodes.is_reshape(column) or not has_shape(column, (shape[0], groups, 1)):
        return None
    return [others, cast, flat, expanded, column]


def _read_marks(reader: Node) -> tuple[TopK, list[Node]] | None:
    """The top-k whose ids are ones among zeros in what `reader` reads, and the steps for that."""
    scatter = argument(reader, 0)
    if op_name(scatter) == "zeros_like":  # Dynamo names a tensor by its maker, also after a write
        earlier = [user for user in scatter.users if op_name(user) == "scatter_" and user < reader]
        if len(earlier) != 1 or argument(earlier[0], 0) is not scatter:
            return None
        scatter = earlier[0]
    if op_name(scatter) not in ("scatter", "scatter_") or len(arguments(scatter)) != 4:
        return None
    zeros, _, ids, mark = arguments(scatter)
    best = _top_k_of(ids)
    if not best or best.ids is not ids or not is_along_last_axis(scatter):
        return None
    is_blank = op_name(zeros) == "zeros_like" and argument(zeros, 0) is best.source
    return (
        (best, [scatter, zeros]) if is_blank and type(mark) in (int, float) and mark == 1 else None
    )


def _top_k_of(item: Any) -> TopK | None:
    return read_top_k(argument(item, 0)) if op_name(item) == "getitem" else None


def _is_reshape_of(node: Node, source: Node) -> bool:
    return nodes.is_reshape(node) and argument(node, 0) is source
