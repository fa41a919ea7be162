"""Handing Inductor the tensors inside a subclass, once the graph needs nothing else of it.

AOTAutograd would take each torchao weight apart in Python on every call, several times over. That
can cost the host more than a decode step costs the GPU.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph.nodes import value


class Opened:
    """Gives the module a graph that takes the inner tensors in place of their holders.

    The graph that it had stays as it is, since Dynamo goes on to read its inputs.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        holders = set(filter(_is_only_opened, placeholders))
        self._sources: list[tuple[int, str | None]] = []  # an argument, and its attribute if any
        if not holders:
            return
        graph, copies = fx.Graph(), {}
        for position, node in enumerate(placeholders):
            reads: dict[str | None, list[Node]] = defaultdict(list)
            for read in node.users if node in holders else [node]:
                reads[None if read is node else str(read.args[1])].append(read)
            for name, same in reads.items():
                copies.update(dict.fromkeys(same, torch_private.copy_input(graph, node, name)))
                self._sources.append((position, name))
        for node in module.graph.nodes:
            if node not in copies and node not in holders:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        module.graph = graph

    def arguments(self, args: Sequence[Any]) -> Sequence[Any]:
        """The new graph's arguments, from the old one's."""
        return [getattr(args[i], name) if name else args[i] for i, name in self._sources] or args

    def taking_holders(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        return (lambda *args: compiled(*self.arguments(args))) if self._sources else compiled


def _is_only_opened(node: Node) -> bool:
    names = torch_private.inner_names(value(node))
    return bool(node.users) and all(
        read.target is getattr
        and read.args[1] in names
        and torch_private.is_plain(value(read))
        and not torch_private.symbols(value(read))
        for read in node.users
    )
