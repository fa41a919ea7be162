"""Putting rewrites into a graph, and taking out what they leave unused."""

from collections.abc import Iterable

from torch import fx
from torch.fx import Node

from fp4pass.recognise.build import Builder, Rewrite
from fp4pass.recognise.flow import Flow
from fp4pass.recognise.nodes import is_metadata_check


def apply(graph: fx.Graph, flow: Flow, rewrites: list[Rewrite]) -> None:
    results = []
    for rewrite in rewrites:
        build = Builder(rewrite.end, rewrite.origin)
        results.append(build.like_anchor(rewrite.emit(build)))
    for rewrite, result in zip(rewrites, results, strict=True):
        rewrite.end.replace_all_uses_with(result)
    remove_dead(graph, flow, {node for r in rewrites for node in (r.end, *r.covered)})


def remove_dead(graph: fx.Graph, flow: Flow, candidates: Iterable[Node]) -> None:
    """FX's own elimination would keep every write, or drop those that it does not know as such."""
    dead = {node for node in candidates if node.op in ("call_function", "call_method")}
    checks = set(filter(is_metadata_check, graph.nodes))
    pending = [node for node in graph.nodes if node not in dead and node not in checks]
    while pending:
        node = pending.pop()
        for needed in (*node.all_input_nodes, *(flow.writers(node) if node in flow.order else ())):
            if needed in dead:
                dead.remove(needed)
                pending.append(needed)
    dead.update(check for check in checks if check.args[0] in dead or check.next in dead)
    for node in reversed(graph.nodes):
        if node in dead:
            graph.erase_node(node)
