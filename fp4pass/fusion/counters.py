"""A static cache counts its tokens in every layer, and each `count.add_(1)` would be a launch."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import fx
from torch.fx import Node

from fp4pass import internals
from fp4pass.recognise import nodes, private
from fp4pass.recognise.flow import Flow
from fp4pass.recognise.nodes import op_name, value
from fp4pass.report import Fusion


def fuse(graph: fx.Graph, flow: Flow) -> list[Fusion]:
    """Increments that nothing later in the graph sees are put off until the last of them."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if _is_increment(node) and flow.is_last_use(node):
            groups[value(node).device, value(node).dtype, node.args[1]].append(node)
    done = []
    for *earlier, last in groups.values():
        if not earlier:
            continue
        counters = [node.args[0] for node in (*earlier, last)]
        with graph.inserting_before(last):
            together = graph.call_function(internals.ADD_TO_EACH, (counters, last.args[1]))
        together.meta["val" if "val" in last.meta else "example_value"] = None
        for node in (*earlier, last):
            done.append(Fusion((internals.module_path(node),), ("counters",), None))
            graph.erase_node(node)
    return done


def _is_increment(node: Node) -> bool:
    if op_name(node) != "add_" or len(node.args) != 2 or node.kwargs or node.meta.get("custom"):
        return False
    counter = value(node.args[0])
    is_count = private.is_plain(counter) and counter.dtype in (torch.int32, torch.int64)
    return is_count and nodes.is_scalar(node) and type(node.args[1]) is int
