"""Reading a `topk` of the largest values along the last axis."""

from typing import Any, NamedTuple

from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion.epilogues import uses
from fp4pass.graph.nodes import argument, axes, dtype_of, op_name, value
from fp4pass.ops.operands import DTYPES


class TopK(NamedTuple):
    source: Node
    k: int
    values: Node | None  # None if nothing reads them
    ids: Node | None
    steps: list[Node]  # the call, and all that takes its result apart


def read_top_k(node: Any) -> TopK | None:
    if op_name(node) != "topk" or not is_along_last_axis(node):
        return None
    source, count = argument(node, 0), argument(node, "k")
    if not torch_private.is_plain(value(source)) or dtype_of(source) not in DTYPES:
        return None
    if type(count) is not int or count < 1 or argument(node, "largest") is not True:
        return None
    items = list(node.users)
    if any(op_name(item) != "getitem" or type(argument(item, 1)) is not int for item in items):
        return None
    values, ids = ([x for x in items if argument(x, 1) % 2 == i and uses(x)] for i in (0, 1))
    if len(values) > 1 or len(ids) > 1:
        return None
    return TopK(source, count, next(iter(values), None), next(iter(ids), None), [node, *items])


def is_along_last_axis(node: Node) -> bool:
    found = axes(node, "dim")
    return found is not None and found == [value(argument(node, 0)).dim() - 1]
