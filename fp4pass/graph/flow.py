"""Facts about a whole graph, found in one pass: order, aliases, writes and where values come from.

A write is not an edge. After `w[:, 0::2] = low`, the node `w` still has no inputs.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import nodes
from fp4pass.graph.inputs import Inputs
from fp4pass.graph.nodes import Unproved, op_name, value

MATMULS = {"linear", "matmul", "mm", "addmm", "bmm", "einsum", "_scaled_mm", "_scaled_mm_v2"}
MATMULS |= {"mv", "addmv", "baddbmm", "tensordot", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"}
GROUPED = {"_grouped_mm", "grouped_mm", "transformers::grouped_mm_fallback"}
_MIXING = MATMULS | GROUPED | {"scaled_dot_product_attention", "conv1d", "conv2d", "conv3d"}
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_IN_PLACE = {"setitem", *(f"i{name}" for name in _OPERATORS)}
_IN_PLACE |= {f"__{name}__" for name in _IN_PLACE}
_SHIFTS = {"rshift", "__rshift__", "bitwise_right_shift"}
# After one of these, the shape recorded for a node is no longer the one that its earlier users saw.
_RESTRIDING = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "resize_"}
_RESTRIDING |= {"resize_as_", "as_strided_", "set_"}


class Flow:
    def __init__(self, module: fx.GraphModule, inputs: Inputs | None = None) -> None:
        self._inputs = inputs or Inputs()
        self.order = {node: position for position, node in enumerate(module.graph.nodes)}
        self._owner: dict[Node, Node] = {}  # the first node to hold the memory
        self._writers: dict[Node, list[Node]] = defaultdict(list)
        self._users: dict[Node, list[Node]] = defaultdict(list)
        self._packed: set[Node] = set()
        self._variable: set[Node] = set()
        self._mixed: set[Node] = set()
        self._trainable: set[Node] = set()
        self._enables_gradients = any(map(_enables_gradients, self.order))
        storages: dict[Any, Node] = {}
        for node in self.order:
            self._owner[node] = self._find_owner(node, storages)
            if (storage := _storage(node)) is not None:
                storages.setdefault(storage, self._owner[node])
            written = [self._owner[target] for target in _written(node, module)]
            for owner in written:
                self._writers[owner].append(node)
            for owner in dict.fromkeys(map(self._owner.__getitem__, node.all_input_nodes)):
                self._users[owner].append(node)
            self._classify(node, written)
            if op_name(node).startswith("higher_order::"):
                self._hand_down(node, module)

    def writers(self, node: Node) -> list[Node]:
        """Every node that writes to this one's memory, at any time."""
        return self._writers.get(self._owner[node], [])

    def users(self, node: Node) -> list[Node]:
        """Every node that is given this one's memory, through any alias, in order."""
        return self._users.get(self._owner[node], [])

    def any_among(self, found: Iterable[Node], span: Iterable[Node]) -> bool:
        """Whether any of `found` runs from the first node of `span` to its last."""
        places = [self.order[node] for node in span]
        return any(min(places) <= self.order[node] <= max(places) for node in found)

    def is_last_use(self, node: Node) -> bool:
        """Whether no later node, nor the graph's result, touches this one's memory."""
        return (self.users(node) or [node])[-1] is node

    def is_packed(self, node: Node) -> bool:
        """Whether it is computed from stored bytes, with no matmul in between."""
        return self._has(self._packed, node)

    def is_constant(self, node: Node) -> bool:
        """Whether it is computed from literals and sizes alone."""
        return not self._has(self._variable, node)

    def follows_matmul(self, node: Node) -> bool:
        return self._has(self._mixed, node)

    def needs_gradient(self, node: Node, result: Node) -> bool:
        """Dynamo has recorded it. An exported graph may be run in either mode, so ours counts."""
        if "val" not in result.meta:
            return bool(value(node).requires_grad and value(result).requires_grad)
        if node in self._inputs.arguments:
            return torch.is_grad_enabled() and bool(value(node).requires_grad)
        return torch.is_grad_enabled() and self._has(self._trainable, node)

    def may_need_gradient(self, node: Node) -> bool:
        """Also for a node that tracing did not see. It errs towards yes."""
        enabled = torch.is_grad_enabled() or self._enables_gradients
        return enabled and self._has(self._trainable, node)

    def is_unchanged(self, node: Node, since: Node, until: Node) -> bool:
        first, last = self.order[since], self.order[until]
        return not any(first <= self.order[writer] <= last for writer in self.writers(node))

    def check_ordinary(self, tensors: Iterable[Node]) -> None:
        for node in tensors:
            if not torch_private.is_plain(value(node)):
                raise Unproved(f"it involves a {type(value(node)).__name__}, a tensor subclass")
            if any(op_name(writer) in _RESTRIDING for writer in self.writers(node)):
                raise Unproved("one of its tensors is reshaped in place")
            if min(nodes.shape_of(node), default=1) < 1:
                raise Unproved("one of its tensors is empty, or has a shape that depends on data")

    def _has(self, group: set[Node], node: Node) -> bool:
        return node in group or (bool(self.writers(node)) and self._owner[node] in group)

    def _find_owner(self, node: Node, storages: dict[Any, Node]) -> Node:
        """Traced values share storage as real ones would, but not in a program read from disk."""
        source = nodes.argument(node, 0)
        if torch_private.may_return_alias(node.target) and isinstance(source, Node):
            aliased = node.kwargs.get("out", source)
            if op_name(node) != "to" or nodes.dtype_of(node) == nodes.dtype_of(source):
                return self._owner[aliased if isinstance(aliased, Node) else source]
        elif op_name(node) == "getitem" and torch_private.may_return_alias(
            getattr(source, "target", None)
        ):
            return self._owner[source]
        return storages.get(_storage(node), node)

    def _hand_down(self, node: Node, module: fx.GraphModule) -> None:
        """Which inputs of a subgraph are trainable: known for export's regions, else all."""
        for body in _bodies(node, module):
            receivers = body.graph.find_nodes(op="placeholder")
            if "::wrap_with_" in op_name(node):
                given = zip(reversed(receivers), reversed(node.args), strict=False)
                receivers = [
                    receiver
                    for receiver, operand in given
                    if isinstance(operand, Node) and self._has(self._trainable, operand)
                ]
            self._inputs.trainable.update(receivers)

    def _classify(self, node: Node, written: list[Node]) -> None:
        name, inputs, traced = op_name(node), nodes.operands(node), value(node)
        stored = is_stored(node) and node not in self._inputs.literals
        mixes = name in _MIXING or name.startswith("fp4pass::")
        if stored or any(not self.is_constant(other) for other in inputs):
            self._variable.update((node, *written))
        if mixes or any(map(self.follows_matmul, inputs)):
            self._mixed.update((node, *written))
        continuous = not isinstance(traced, Tensor) or traced.dtype in nodes.FLOATS
        handed = node in self._inputs.arguments or node in self._inputs.trainable
        origin = stored and (traced.requires_grad or (continuous and handed))
        passed = (
            continuous and name != "detach" and any(self._has(self._trainable, n) for n in inputs)
        )
        if origin or passed:
            self._trainable.update((node, *written))
        holds_bytes = stored and (
            is_torchao(node) or (traced.itemsize == 1 and traced.dtype != torch.bool)
        )
        if stored:  # a subclass's inner tensors are judged on their own
            inputs = []
        unpacks = name in _SHIFTS and not (self.follows_matmul(node) or self.is_constant(node))
        if holds_bytes or unpacks or (not mixes and any(map(self.is_packed, inputs))):
            self._packed.update((node, *written))


def _storage(node: Node) -> Any:
    traced = value(node)
    is_dense = torch_private.is_plain(traced) and traced.layout == torch.strided
    return traced.untyped_storage() if is_dense else None


def is_torchao(node: Node) -> bool:
    return type(value(node)).__module__.startswith("torchao.")


def is_stored(node: Node) -> bool:
    """Whether a node is a tensor that the graph is given, or one inside a given subclass."""
    if not isinstance(value(node), Tensor):
        return False
    if op_name(node) in ("getattr", "export::access_subclass_inner_tensor"):
        holder = nodes.argument(node, 0)
        return is_stored(holder) and node.args[1] in torch_private.inner_names(value(holder))
    return node.op in ("placeholder", "get_attr")


def _enables_gradients(node: Node) -> bool:
    return op_name(node) == "_set_grad_enabled" and node.args[0] is True


def _written(node: Node, module: fx.GraphModule) -> list[Node]:
    """The inputs that a node may write to."""
    name, targets = op_name(node), [node.kwargs.get("out")]
    if name in ("detach_", "requires_grad_"):  # export follows every literal with a `detach_`
        return []
    if name.startswith("higher_order::"):
        bodies = _bodies(node, module)
        pure = bodies and not any(map(_writes_inputs, bodies))
        return [] if pure else node.all_input_nodes
    if name.startswith("python::") or node.op == "call_module":
        return node.all_input_nodes
    if (declared := torch_private.written_arguments(node.target)) is not None:
        targets += [nodes.argument(node, position, key) for position, key in declared]
    elif name in _IN_PLACE or _is_in_place_name(name) or _is_given_inplace(node):
        targets.append(nodes.argument(node, 0, "input"))
    found: list[Node] = []
    fx.map_arg(targets, found.append)
    return found


def _bodies(node: Node, module: fx.GraphModule) -> list[fx.GraphModule]:
    found = [getattr(module, str(n.target)) for n in node.all_input_nodes if n.op == "get_attr"]
    return [body for body in found if isinstance(body, fx.GraphModule)]


def _writes_inputs(module: fx.GraphModule) -> bool:
    flow = Flow(module)
    return any(flow.writers(node) for node in module.graph.find_nodes(op="placeholder"))


def _is_in_place_name(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_")


def _is_given_inplace(node: Node) -> bool:
    """As in `F.relu(x, True)`."""
    if not inspect.isfunction(node.target):
        return False
    code = node.target.__code__
    names = code.co_varnames[: code.co_argcount]
    return "inplace" in names and bool(nodes.argument(node, names.index("inplace"), "inplace"))
