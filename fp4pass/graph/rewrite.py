"""The one way in which a graph is edited.

A matcher reads the graph and describes a `Rewrite`. None is applied until all have been found, so
matchers see one graph, and one `Flow` of it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import fx
from torch.fx import Node

from fp4pass.graph.build import Builder
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import argument, is_metadata_check, value, value_key


@dataclass(frozen=True)
class Rewrite:
    """New nodes that give the values of `results`, and have the effects of `writes`."""

    origin: Node  # whose module and stream the new nodes belong to
    results: tuple[Node, ...]  # the first must come first in the graph
    emit: Callable[[Builder], Sequence[Node]]  # returns a node for each result
    covered: tuple[Node, ...] = ()  # removed too, unless something else needs them
    writes: tuple[Node, ...] = ()  # in-place ops on their first argument, which are always removed
    hoisted: tuple[Node, ...] = ()  # what the new nodes need from further down, to be moved up

    @staticmethod
    def of_one(
        origin: Node, result: Node, emit: Callable[[Builder], Node], covered: tuple[Node, ...] = ()
    ) -> "Rewrite":
        return Rewrite(origin, (result,), lambda build: [emit(build)], covered)

    @property
    def anchor(self) -> Node:
        """The new nodes go just before this: the first result, or else the last write."""
        return self.results[0] if self.results else self.writes[-1]


def keeps_order(flow: Flow, rewrite: Rewrite) -> bool:
    """Whether doing all of a rewrite's work at its anchor leaves each read with the same value.

    Nothing else may write to what it touches while it runs. Nor may anything else touch what it
    writes, between the place of that write and the anchor.
    """
    steps = {*rewrite.results, *rewrite.covered, *rewrite.writes, *rewrite.hoisted}
    touched = {node for step in steps for node in (step, *step.all_input_nodes)}
    writers = {writer for node in touched for writer in flow.writers(node)}
    if any(map(flow.is_restrided, touched)) or flow.any_among(writers - {*rewrite.writes}, steps):
        return False
    return not any(
        flow.any_among(
            set(flow.users(write)).difference(_absorbed(rewrite)), (write, rewrite.anchor)
        )
        for write in rewrite.writes
    )


def _absorbed(rewrite: Rewrite) -> set[Node]:
    """The nodes that are sure to go: a covered one stays if anything outside uses it."""
    gone = {*rewrite.results, *rewrite.writes}
    for node in sorted(rewrite.covered, reverse=True):
        if gone.issuperset(user for user in node.users if not is_metadata_check(user)):
            gone.add(node)
    return gone


def apply(graph: fx.Graph, flow: Flow, rewrites: Iterable[Rewrite]) -> None:
    """Emit each rewrite, redirect the uses of its results, and remove what is then dead."""
    in_order = sorted(rewrites, key=lambda rewrite: flow.order[rewrite.anchor])
    moved: set[Node] = set()
    replacements: list[tuple[Node, Node]] = []
    for rewrite in in_order:
        for node in sorted(set(rewrite.hoisted) - moved, key=flow.order.__getitem__):
            rewrite.anchor.prepend(node)
            moved.add(node)
        build = Builder(rewrite.anchor, rewrite.origin)
        for old, new in zip(rewrite.results, rewrite.emit(build), strict=True):
            replacements.append((old, build.like(new, old)))
    for old, new in replacements:
        new.meta[value_key(old)] = value(old)  # with the tracer's own symbols and gradient flag
        old.replace_all_uses_with(new)
    writes = {write for rewrite in in_order for write in rewrite.writes}
    for write in writes:
        write.replace_all_uses_with(argument(write, 0))
    unused = {node for rewrite in in_order for node in (*rewrite.results, *rewrite.covered)}
    _remove_dead(graph, flow, unused, writes)


def _remove_dead(graph: fx.Graph, flow: Flow, candidates: set[Node], writes: set[Node]) -> None:
    """Erase `writes`, and the candidates that nothing reads and that write to nothing live.

    FX's own elimination would keep every write, or drop those that it does not know as such.
    """
    dead = {node for node in candidates - writes if node.op in ("call_function", "call_method")}
    checks = set(filter(is_metadata_check, graph.nodes))
    pending = [
        node
        for node in graph.nodes
        if node not in dead and node not in checks and node not in writes
    ]
    while pending:
        node = pending.pop()
        for needed in (*node.all_input_nodes, *(flow.writers(node) if node in flow.order else ())):
            if needed in dead:
                dead.remove(needed)
                pending.append(needed)
    dead |= writes
    dead.update(check for check in checks if argument(check, 0) in dead or check.next in dead)
    for node in reversed(graph.nodes):
        if node in dead:
            graph.erase_node(node)
