"""Merges the `count.add_(1)` that a static KV cache does in every layer into one launch."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion import matching
from fp4pass.fusion.matching import Context, Match
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.nodes import argument, arguments, op_name, value
from fp4pass.graph.rewrite import Rewrite, keeps_order


def match(context: Context) -> Iterator[Match]:
    """Delay the increments that nothing later in the graph reads, until the last of them."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in context.graph.nodes:
        if _is_increment(node) and context.flow.is_last_use(node):
            groups[value(node).device, value(node).dtype, argument(node, 1)].append(node)
    for increments in groups.values():
        if len(increments) > 1 and keeps_order(context.flow, rewrite := _together(increments)):
            yield Match([rewrite], [matching.entry([n], ["counters"], None) for n in increments])


def _together(increments: list[Node]) -> Rewrite:
    def emit(build: Builder) -> list[Node]:
        counters = [argument(node, 0) for node in increments]
        build(torch_private.ADD_TO_EACH, counters, argument(increments[0], 1))
        return []

    return Rewrite(increments[-1], (), emit, writes=tuple(increments))


def _is_increment(node: Node) -> bool:
    if op_name(node) != "add_" or len(arguments(node)) != 2 or node.meta.get("custom"):
        return False
    counter = value(argument(node, 0))
    is_count = torch_private.is_plain(counter) and counter.dtype in (torch.int32, torch.int64)
    return is_count and nodes.is_scalar(node) and type(argument(node, 1)) is int
