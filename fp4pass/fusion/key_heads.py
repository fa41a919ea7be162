"""The delta rule without a copy of the query and the key for each value head.

transformers repeats both before it calls the rule, and the op can share them itself.
"""

from collections.abc import Iterator

from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion import matching
from fp4pass.fusion.matching import Context, Match
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import argument, op_name, value
from fp4pass.graph.rewrite import Rewrite
from fp4pass.ops import delta_rule


def match(context: Context) -> Iterator[Match]:
    for node in context.graph.nodes:
        if node.target is delta_rule.OP.emitted and (rewrite := _read(context.flow, node)):
            yield Match([rewrite], [matching.entry([node], ["kv_heads"], None)])


def unrepeated(flow: Flow, rule: Node) -> tuple[Node, Node]:
    """A rule's query and key: from before their heads were repeated, if both were, and alike."""
    query, key = argument(rule, 0), argument(rule, 1)
    repeats = _repeats(flow, query, rule)
    if repeats is None or repeats != _repeats(flow, key, rule):
        return query, key
    return argument(query, 0), argument(key, 0)


def _read(flow: Flow, node: Node) -> Rewrite | None:
    copies = argument(node, 0), argument(node, 1)
    sources = unrepeated(flow, node)
    if sources == copies:
        return None

    def emit(build: Builder) -> list[Node]:
        return [build(node.target, *sources, *node.args[2:])]

    return Rewrite(node, (node,), emit, covered=copies, writes=(node,))


def _repeats(flow: Flow, copy: Node, use: Node) -> int | None:
    """How often `copy` repeats each head of a tensor that still holds the same values at `use`."""
    if op_name(copy) != "repeat_interleave" or argument(copy, "dim") not in (2, -2):
        return None
    source, repeats = argument(copy, 0), argument(copy, "repeats")
    if not isinstance(repeats, int) or not torch_private.is_plain(value(source)):
        return None
    return repeats if all(flow.is_unchanged(x, copy, use) for x in (source, copy)) else None
