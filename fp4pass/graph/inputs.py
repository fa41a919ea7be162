"""The real tensors behind a graph's inputs, and the guards that a rewrite may put on them.

Values are needed for a look-up table in a buffer, and for a weight that has yet to be packed.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fp4pass import torch_private
from fp4pass.graph.build import Builder
from fp4pass.graph.nodes import argument, op_name, value

aten = torch.ops.aten
TABLE_CHANGED = "fp4pass: a look-up table no longer holds the values that it was compiled for"


class Inputs:
    """A graph's inputs. This base class knows no values, and cannot guard."""

    def __init__(self, values: Mapping[Node, Any] | None = None) -> None:
        self.values = dict(values or {})
        self.literals: set[Node] = set()  # `torch.tensor(...)` calls that export made inputs of
        self.arguments: set[Node] = set()  # of a program: its caller may ask for their gradients
        self.trainable: set[Node] = set()  # of a program's subgraphs, as found in their parents

    def small_value(self, node: Node) -> Tensor | None:
        tensor = self.values.get(node)
        if not isinstance(tensor, Tensor) or tensor.is_meta or torch_private.is_plain(tensor):
            return None
        return tensor.detach().cpu()

    def is_argument(self, node: Node) -> bool:
        """Whether a caller brings this tensor, which is then no part of the model."""
        return node in self.arguments

    def require_same(self, node: Node, build: Builder) -> None:
        """Guard that this input keeps the value that `small_value` gave."""
        raise NotImplementedError

    def guardable(self, sizes: Iterable[Any]) -> set[Any]:
        """The symbols that `guard(sizes)` would fix. An exported program has no such guards."""
        return set()

    def at_most(self, size: Any, most: int) -> bool:
        """Whether a size, which may be dynamic, is never above `most`. It may add a guard."""
        return statically_known_true(size <= most)


def guard(sizes: Iterable[Any]) -> None:
    """Have Dynamo compile again if any of these sizes changes."""
    for size in sizes:
        int(size)


class CallInputs(Inputs):
    """The arguments of one call under `torch.compile`. The next call may bring other tensors."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        super().__init__(dict(zip(placeholders, arguments, strict=True)))
        self._positions = {node: position for position, node in enumerate(placeholders)}
        self.tables: dict[int, Tensor] = {}  # by argument
        self.original: fx.Graph | None = None  # for calls with other tables
        self._marked = self._symbols_of(torch_private.marked_dynamic)
        self._ranged = self._symbols_of(torch_private.marked_with_range)

    def _symbols_of(self, axes: Callable[[Any], set[int]]) -> set[Any]:
        return {
            symbol
            for node, tensor in self.values.items()
            for axis in axes(tensor)
            for symbol in torch_private.symbols(value(node).shape[axis])
        }

    def is_argument(self, node: Node) -> bool:
        return node in self._positions and not torch_private.is_module_state(node)

    def at_most(self, size: Any, most: int) -> bool:
        if super().at_most(size, most):
            return True
        if not 0 <= torch_private.hint(size) <= most or not torch_private.can_guard(size):
            return False
        # A marked size must keep the range that it was given, and in any case a second value.
        roomy = torch_private.with_symbols_at(size, 3) <= most
        kept = self._ranged if roomy else self._marked
        return not torch_private.symbols(size) & kept and bool(size <= most)

    def guardable(self, sizes: Iterable[Any]) -> set[Any]:
        dynamic = [size for size in sizes if torch_private.symbols(size)]
        return torch_private.symbols(list(filter(torch_private.can_guard, dynamic))) - self._marked

    def small_value(self, node: Node) -> Tensor | None:
        if self.original is None:  # all reading comes before any rewriting
            self.original = copy.deepcopy(node.graph)
        return super().small_value(node)

    def require_same(self, node: Node, build: Builder) -> None:
        self.tables[self._positions[node]] = self.values[node].detach().clone()


class ProgramInputs(Inputs):
    """The state of an exported program, which can also be added to."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self._specs = dict(
            zip(self._placeholders(), program.graph_signature.input_specs, strict=True)
        )
        state = {**program.constants, **program.state_dict}
        super().__init__({node: state.get(spec.target or "") for node, spec in self._specs.items()})
        self.literals = {
            node
            for node, spec in self._specs.items()
            if spec.kind == InputKind.CONSTANT_TENSOR and "lifted_tensor_" in (spec.target or "")
        }
        self.arguments = {n for n, spec in self._specs.items() if spec.kind == InputKind.USER_INPUT}
        self._checked: set[Node] = set()
        self._added: dict[str, Node] = {}
        self._replaced: set[Node] = set()
        self._first_argument = next(
            node
            for node in program.graph.nodes
            if node.op != "placeholder" or node in self.arguments
        )

    def require_same(self, node: Node, build: Builder) -> None:
        # Export lifts a global tensor as it does a literal, but only a literal is always copied.
        is_private = all(op_name(user) == "lift_fresh_copy" for user in node.users)
        if node in self._checked or (node in self.literals and is_private):
            return
        self._checked.add(node)
        table = self.values[node].detach().clone()
        same = build(
            aten.eq.Tensor, node, expected := self.add_buffer(node, "expected", table, False)
        )
        if bool((table != table).any()):  # NaN, as in a table of E4M3's values
            both = (build(aten.ne.Tensor, each, each) for each in (node, expected))
            same = build(aten.logical_or.default, same, build(aten.logical_and.default, *both))
        build(torch_private.ASSERT_OP, build(aten.all.default, same), TABLE_CHANGED)

    def add_buffer(self, beside: Node, suffix: str, tensor: Tensor, saved: bool = True) -> Node:
        """A new buffer, named after the input that it was made from."""
        target = f"{self._specs[beside].target}_{suffix}"
        while earlier := self._added.get(target):  # a layer that is called again
            if not tensor.is_meta and _same_bytes(self.values[earlier], tensor):
                return earlier
            target += "_"
        with self.program.graph.inserting_before(self._first_argument):
            node: Node = self.program.graph.placeholder("b_" + target.replace(".", "_").lower())
        node.target, self._added[target], self.values[node] = node.name, node, tensor
        node.meta["val"] = torch_private.mode_of(value(beside)).from_tensor(
            tensor, static_shapes=True
        )
        self._specs[node] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), target, saved)
        (self.program.state_dict if saved else self.program.constants)[target] = tensor
        return node

    def retire(self, node: Node) -> None:
        """Drop this input in the end, unless something still uses it."""
        self._replaced.add(node)

    def finish(self) -> None:
        """Bring the program's signature in line with its graph."""
        program, signature = self.program, self.program.graph_signature
        for node in self._replaced:
            if not node.users:
                target = self._specs[node].target or ""
                program.state_dict.pop(target, None)
                program.constants.pop(target, None)
                program.graph.erase_node(node)
        placeholders = self._placeholders()
        signature.input_specs[:] = [self._specs[node] for node in placeholders]
        ends = (*placeholders, *argument(program.graph.output_node(), 0))
        specs: list[Any] = [*signature.input_specs, *signature.output_specs]
        for spec, node in zip(specs, ends, strict=True):
            if isinstance(node, Node):
                spec.arg = dataclasses.replace(spec.arg, name=node.name)
        if self._replaced:
            program.graph_module.recompile()

    def _placeholders(self) -> list[Node]:
        return [node for node in self.program.graph.nodes if node.op == "placeholder"]


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))
