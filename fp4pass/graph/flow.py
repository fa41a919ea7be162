"""Facts about a whole graph, found in one pass: order, aliases, writes and where values come from.

A write is not an edge. After `w[:, 0::2] = low`, the node `w` still has no inputs. So each node has
a set of allocations that its memory may lie in, named by the nodes that made them, and writes and
uses are recorded against those. As in torch's own compiler, two inputs of a graph share memory only
if they did when it was traced.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import effects, nodes
from fp4pass.graph.effects import Effects
from fp4pass.graph.inputs import Inputs
from fp4pass.graph.nodes import Unproved, argument, op_name, value

MATMULS = {"linear", "matmul", "mm", "addmm", "bmm", "einsum", "_scaled_mm", "_scaled_mm_v2"}
MATMULS |= {"mv", "addmv", "baddbmm", "tensordot", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"}
GROUPED = {"_grouped_mm", "grouped_mm", "transformers::grouped_mm_fallback"}
_MIXING = MATMULS | GROUPED | {"scaled_dot_product_attention", "conv1d", "conv2d", "conv3d"}
_SHIFTS = {"rshift", "__rshift__", "bitwise_right_shift"}
# After one of these, the shape recorded for a node is no longer the one that its earlier users saw.
_RESTRIDING = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "resize_"}
_RESTRIDING |= {"resize_as_", "as_strided_", "set_"}


class Flow:
    def __init__(self, module: fx.GraphModule, inputs: Inputs | None = None) -> None:
        self._inputs = inputs or Inputs()
        self.order = {node: position for position, node in enumerate(module.graph.nodes)}
        self._memory: dict[Node, frozenset[Node]] = {}
        self._writers: dict[Node, list[Node]] = defaultdict(list)
        self._users: dict[Node, list[Node]] = defaultdict(list)
        self._packed: set[Node] = set()
        self._variable: set[Node] = set()
        self._mixed: set[Node] = set()
        self._trainable: set[Node] = set()
        self._enables_gradients = any(map(_enables_gradients, self.order))
        storages: dict[Any, frozenset[Node]] = {}
        for node in self.order:
            found = effects.known(node) or _presumed_effects(node, module)
            self._memory[node] = self._find_memory(node, found.aliased, storages)
            written = self._memory_of(found.written)
            for owner in written:
                self._writers[owner].append(node)
            for owner in self._memory_of(node.all_input_nodes):
                self._users[owner].append(node)
            self._classify(node, written)
            if op_name(node).startswith("higher_order::"):
                self._hand_down(node, module)

    def writers(self, node: Node) -> list[Node]:
        """Every node that may write to this one's memory, at any time, in order."""
        return self._recorded(self._writers, node)

    def users(self, node: Node) -> list[Node]:
        """Every node that may be given this one's memory, through any alias, in order."""
        return self._recorded(self._users, node)

    def may_alias(self, node: Node, others: Iterable[Node]) -> bool:
        return not self._memory[node].isdisjoint(self._memory_of(others))

    def is_restrided(self, node: Node) -> bool:
        """Whether its shape is changed in place, so that the traced one cannot be trusted."""
        return any(op_name(writer) in _RESTRIDING for writer in self.writers(node))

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
        """Whether a gradient must flow from `result` back to `node`.

        Dynamo records that. An exported graph can run in either mode, so the caller's mode decides.
        """
        if "val" not in result.meta:
            return bool(value(node).requires_grad and value(result).requires_grad)
        if node in self._inputs.arguments:
            return torch.is_grad_enabled() and bool(value(node).requires_grad)
        return torch.is_grad_enabled() and self._has(self._trainable, node)

    def may_need_gradient(self, node: Node) -> bool:
        """Whether a gradient may flow through a node, which may be one that the pass added."""
        enabled = torch.is_grad_enabled() or self._enables_gradients
        return enabled and self._has(self._trainable, node)

    def is_unchanged(self, node: Node, since: Node, until: Node) -> bool:
        """Whether nothing writes to a node from `since` to `until`, both included."""
        first, last = self.order[since], self.order[until]
        written = any(first <= self.order[writer] <= last for writer in self.writers(node))
        return not (written or self.is_restrided(node))

    def check_ordinary(self, tensors: Iterable[Node]) -> None:
        """Raise `Unproved` unless these are plain, non-empty tensors with known shapes."""
        for node in tensors:
            if not torch_private.is_plain(value(node)):
                raise Unproved(f"it involves a {type(value(node)).__name__}, a tensor subclass")
            if self.is_restrided(node):
                raise Unproved("one of its tensors is reshaped in place")
            if min(nodes.shape_of(node), default=1) < 1:
                raise Unproved("one of its tensors is empty, or has a shape that depends on data")

    def _has(self, group: set[Node], node: Node) -> bool:
        written = (owner for owner in self._memory[node] if owner in self._writers)
        return node in group or not group.isdisjoint(written)

    def _recorded(self, record: dict[Node, list[Node]], node: Node) -> list[Node]:
        found = {other for owner in self._memory[node] for other in record.get(owner, ())}
        return sorted(found, key=self.order.__getitem__)

    def _memory_of(self, found: Iterable[Node]) -> frozenset[Node]:
        return frozenset().union(*map(self._memory.__getitem__, found))

    def _find_memory(
        self, node: Node, aliased: Iterable[Node], storages: dict[Any, frozenset[Node]]
    ) -> frozenset[Node]:
        """A node's allocations: those of what it may alias, and of tensors with its storage."""
        if nodes.is_number(node):
            return frozenset()
        maker = argument(node, 0) if op_name(node) == "getitem" else None
        if maker and not nodes.is_tensor(maker) and (made := effects.known(maker)):
            aliased = made.aliased  # the results of `sort` do not share memory with each other
        keys = [key for key in map(_storage, (value(node), self._inputs.values.get(node))) if key]
        memory = self._memory_of(aliased).union(*(storages.get(key, ()) for key in keys)) or {node}
        storages.update(dict.fromkeys(keys, frozenset(memory)))
        return frozenset(memory)

    def _hand_down(self, node: Node, module: fx.GraphModule) -> None:
        """Mark the trainable inputs of a subgraph: exactly for export's regions, else all."""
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

    def _classify(self, node: Node, written: Iterable[Node]) -> None:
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
            is_quantized_subclass(node) or (traced.itemsize == 1 and traced.dtype != torch.bool)
        )
        if stored:  # a subclass's inner tensors are judged on their own
            inputs = []
        unpacks = name in _SHIFTS and not (self.follows_matmul(node) or self.is_constant(node))
        if holds_bytes or unpacks or (not mixes and any(map(self.is_packed, inputs))):
            self._packed.update((node, *written))


def with_stale_shapes(module: fx.GraphModule) -> set[Node]:
    """The calls that take or return a tensor whose shape is changed in place, as by `x.t_()`.

    Only Dynamo's graphs have any: export records each shape as it was at the time.
    """
    if not any(op_name(n) in _RESTRIDING and "val" not in n.meta for n in module.graph.nodes):
        return set()
    return {
        n
        for node in filter(Flow(module).is_restrided, module.graph.nodes)
        for n in (node, *node.users)
    }


def _storage(tensor: Any) -> Any:
    """A key for the storage of a real or traced tensor, if it has one."""
    is_plain = torch_private.is_plain(tensor) or type(tensor) in (Tensor, torch.nn.Parameter)
    return (tensor.untyped_storage(),) if is_plain and tensor.layout == torch.strided else None


def is_torchao(node: Node) -> bool:
    return type(value(node)).__module__.startswith("torchao.")


def is_kitchen(node: Node) -> bool:
    return type(value(node)).__module__.startswith("comfy_kitchen.")


def is_quantized_subclass(node: Node) -> bool:
    return is_torchao(node) or is_kitchen(node)


def is_stored(node: Node) -> bool:
    """Whether a node is a tensor that the graph is given, or one inside a given subclass."""
    if not isinstance(value(node), Tensor):
        return False
    if op_name(node) in ("getattr", "export::access_subclass_inner_tensor"):
        holder, name = nodes.arguments(node)[:2]
        return is_stored(holder) and name in torch_private.inner_names(value(holder))
    return node.op in ("placeholder", "get_attr")


def _enables_gradients(node: Node) -> bool:
    return op_name(node) == "_set_grad_enabled" and argument(node, 0) is True


def _presumed_effects(node: Node, module: fx.GraphModule) -> Effects:
    """Those of a call without a schema: all that is possible, unless its subgraphs show less."""
    everything = node.all_input_nodes
    bodies = _bodies(node, module) if op_name(node).startswith("higher_order::") else []
    writes = aliases = not bodies
    for body in bodies:
        flow, given = Flow(body), body.graph.find_nodes(op="placeholder")
        writes |= any(map(flow.writers, given))
        aliases |= any(flow.may_alias(n, given) for n in body.graph.output_node().all_input_nodes)
    return Effects(everything if writes else (), everything if aliases else ())


def _bodies(node: Node, module: fx.GraphModule) -> list[fx.GraphModule]:
    found = [getattr(module, str(n.target)) for n in node.all_input_nodes if n.op == "get_attr"]
    return [body for body in found if isinstance(body, fx.GraphModule)]
