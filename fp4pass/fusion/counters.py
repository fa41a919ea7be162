"""A static cache counts its tokens in every layer, and each `count.add_(1)` would be a launch."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion import matching
from fp4pass.fusion.matching import Context, Match
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.nodes import op_name, value
from fp4pass.graph.rewrite import Rewrite, keeps_order


def match(context: Context) -> Iterator[Match]:
    """Increments that nothing later in the graph sees are put off until the last of them."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in context.graph.nodes:
        if _is_increment(node) and context.flow.is_last_use(node):
            groups[value(node).device, value(node).dtype, node.args[1]].append(node)
    for increments in groups.values():
        if len(increments) > 1 and keeps_order(context.flow, rewrite := _together(increments)):
            yield Match([rewrite], [matching.entry([n], ["counters"], None) for n in increments])


def _together(increments: list[Node]) -> Rewrite:
    def emit(build: Builder) -> list[Node]:
        counters = [node.args[0] for node in increments]
        build(torch_private.ADD_TO_EACH, counters, increments[0].args[1])
        return []

    return Rewrite(increments[-1], (), emit, writes=tuple(increments))


def _is_increment(node: Node) -> bool:
    if op_name(node) != "add_" or len(node.args) != 2 or node.kwargs or node.meta.get("custom"):
        return False
    counter = value(node.args[0])
    is_count = torch_private.is_plain(counter) and counter.dtype in (torch.int32, torch.int64)
    return is_count and nodes.is_scalar(node) and type(node.args[1]) is int
