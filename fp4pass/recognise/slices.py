"""Slices: the part of a graph that computes some values, traced on its own to ATen ops.

Tracing removes the differences between Python spellings and turns writes into values. It is slow,
so a slice has a key that is the same wherever the same code ran on the same shapes, and each
question about it is answered once. Dynamic sizes take their traced values; see `tokens`.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import effects, nodes
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import Unproved, argument, is_number, op_name, value
from fp4pass.recognise import answers

MAX_NODES = 256

# The ops in which a dynamic size can only be a size.
_SIZED = nodes.RESHAPES | {"expand", "broadcast_to", "empty", "zeros", "ones"}
_SIZED |= {"new_empty", "new_zeros", "new_ones"}


@dataclass(frozen=True)
class Slice:
    leaves: tuple[Node, ...]
    body: tuple[Node, ...]  # in the graph's order
    outputs: tuple[tuple[Node, Node], ...]  # each value, and the node that reads it
    steps: tuple["_Step", ...]
    numbers: frozenset[Any]  # dynamic values that the body uses other than as sizes

    @property
    def layouts(self) -> tuple[torch_private.Layout, ...]:
        return tuple(map(_layout, self.leaves))

    @property
    def key(self) -> Hashable:
        """All that its trace depends on. `repr` tells 1 from 1.0, and 0.0 from -0.0."""
        return self.layouts, tuple(step.target for step in self.steps), repr(self.steps)

    def traced(self) -> fx.GraphModule:
        return answers.get(("trace", self.key), self.trace)

    def trace(self) -> fx.GraphModule:
        def run(*leaves: Tensor) -> list[Tensor]:
            values, outputs = list(leaves), {}
            for step in self.steps:
                if step.op == "output":
                    outputs[step.target] = values[step.args[0].index].clone()
                else:
                    values.append(step.run(values))
            return [outputs[index] for index in sorted(outputs)]

        try:
            return torch_private.trace_to_aten(run, self.layouts)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise Unproved(f"it could not be traced on its own: {reason}") from error


@dataclass(frozen=True)
class _Slot:
    index: int  # among the leaves, then the results of the steps


@dataclass(frozen=True)
class _Template:
    """A tensor of which only the shape and dtype are used."""

    layout: torch_private.Layout


@dataclass(frozen=True)
class _Step:
    op: str
    target: Any
    args: Any
    kwargs: Any

    def run(self, values: list[Any]) -> Any:
        def fill(arg: Any) -> Any:
            if isinstance(arg, _Template):
                return values[0].new_empty(arg.layout[0], dtype=arg.layout[2])
            return values[arg.index] if isinstance(arg, _Slot) else arg

        args, kwargs = fx.node.map_aggregate((self.args, self.kwargs), fill)
        if "histc" in str(self.target) and not args[0].is_floating_point():
            # A slice is traced for the CPU, which counts only floats.
            return self._call(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        return self._call(*args, **kwargs)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.op == "call_method":
            return getattr(args[0], self.target)(*args[1:], **kwargs)
        return self.target(*args, **kwargs)


def cut(
    flow: Flow,
    outputs: Sequence[tuple[Node, Node]],
    is_leaf: Callable[[Node], bool],
    owned: Collection[Node] = (),
) -> Slice:
    """Cut out everything between the leaves and `outputs`, with the writes to it.

    Writes to `owned` leaves are part of the slice. Other leaves must not change while it runs.
    """
    last = max((reader for _, reader in outputs), key=flow.order.__getitem__)
    found: dict[Node, bool] = {}  # whether it is a leaf
    pending = [(node, False) for node, _ in outputs]
    while pending:
        node, writes = pending.pop()
        if node in found or is_number(node):
            continue
        found[node] = not writes and is_leaf(node)
        if len(found) > MAX_NODES:
            raise Unproved(f"it is computed by more than {MAX_NODES} ops")
        if not found[node]:
            pending += [(operand, False) for operand in nodes.operands(node)]
        if not found[node] or node in owned:
            pending += [(w, True) for w in flow.writers(node) if flow.order[w] < flow.order[last]]
    ordered = sorted(found, key=flow.order.__getitem__)
    body = [node for node in ordered if not found[node]]
    if not all(nodes.is_tensor(node) for node in ordered if found[node]):
        raise Unproved("it is computed from something that is not a tensor")
    used = [operand for node in body for operand in nodes.operands(node)]
    leaves = [n for n in dict.fromkeys((*used, *(n for n, _ in outputs))) if found.get(n)]
    flow.check_ordinary(leaves)
    first = body[0] if body else last
    if not all(leaf in owned or flow.is_unchanged(leaf, first, last) for leaf in leaves):
        raise Unproved("one of its inputs is written to while it is computed")
    return _number(flow, leaves, body, outputs)


def _number(
    flow: Flow, leaves: list[Node], body: list[Node], outputs: Sequence[tuple[Node, Node]]
) -> Slice:
    """Replace nodes by their positions, sizes by their traced values and devices by the CPU."""
    slots = {node: _Slot(index) for index, node in enumerate((*leaves, *body))}
    numbers: set[Any] = set()

    def step(node: Node) -> _Step:
        def convert(arg: Any) -> Any:
            if isinstance(arg, torch.device) or (isinstance(arg, str) and arg.startswith("cuda")):
                return torch.device("cpu")
            if not isinstance(arg, Node):
                return arg
            if not is_number(arg):
                return slots.get(arg) or _Template(_layout(arg))
            if not _takes_only_sizes(node):
                numbers.update(torch_private.symbols(value(arg)))
            return fx.node.map_aggregate(value(arg), _concrete)

        # A trace would miss the writes that such a call makes, or that are made through it.
        hides_writes = op_name(node) in effects.UNDECLARED_VIEWS and flow.writers(node)
        if "::" in op_name(node) or hides_writes or effects.known(node) is None:
            raise Unproved(f"it is computed by {op_name(node)}, which cannot be looked into")
        return _Step(
            node.op, node.target, *fx.node.map_aggregate((node.args, node.kwargs), convert)
        )

    timed = [(flow.order[node], 1, step(node)) for node in body]
    for index, (node, reader) in enumerate(outputs):
        timed.append((flow.order[reader], 0, _Step("output", index, (slots[node],), {})))
    steps = tuple(step for *_, step in sorted(timed, key=lambda entry: entry[:2]))
    return Slice(tuple(leaves), tuple(body), tuple(outputs), steps, frozenset(numbers))


def _takes_only_sizes(node: Node) -> bool:
    """Whether any dynamic number that a node is given shows in the shape of its result."""
    if op_name(node) != "arange":
        return op_name(node) in _SIZED
    return argument(node, "start") in (None, 0) and argument(node, "step") in (None, 1)


def _concrete(number: Any) -> Any:
    if isinstance(number, torch.SymFloat) or (
        isinstance(number, torch.SymInt) and torch_private.hint(number) < 0
    ):
        raise Unproved("it uses a number that can change from call to call")
    return torch_private.hint(number) if isinstance(number, torch.SymInt) else number


def _layout(node: Node) -> torch_private.Layout:
    return (
        nodes.shape_of(node),
        tuple(map(torch_private.hint, value(node).stride())),
        value(node).dtype,
    )
