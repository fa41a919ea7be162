"""A gated delta net between its projections, as the op `delta_layer`.

The op stands where the layer's result was, so the writes to both states are delayed until there.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion import delta_formulas, key_heads, matching, norms
from fp4pass.fusion.delta_formulas import Formulas, GatedNorm, Gates
from fp4pass.fusion.epilogues import uses
from fp4pass.fusion.matching import Context, Match
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import argument, dtype_of, op_name, value
from fp4pass.graph.rewrite import Rewrite, keeps_order
from fp4pass.lowering.choice import first_offer
from fp4pass.lowering.problem import Refusal
from fp4pass.ops import causal_conv, delta_layer, delta_rule

MOST_TOKENS = 8  # of a sequence. The kernel takes them one by one, and `delta_rule`'s in chunks.
_NORM_NODES = 48  # how many of a rule's descendants may come before the layer's result
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class _State(NamedTuple):
    held: Node
    copied_back: tuple[Node, ...] = ()  # the write to it, if the rule was given a copy


class _Layer(NamedTuple):
    conv: Node
    rule: Node
    result: Node
    gates: Gates
    norm: GatedNorm
    state: _State

    def operands(self, z: Node) -> tuple[Node | float | None, ...]:
        conv = (argument(self.conv, name) for name in ("x", "weight", "bias", "state"))
        norm = z, self.norm.weight, self.norm.eps
        return *conv, *self.gates, self.state.held, *norm, *_sequences(self.rule)

    @property
    def inputs(self) -> list[Node]:
        return nodes.nodes_in(self.operands(self.norm.z))


def match(context: Context) -> Iterator[Match | Refusal]:
    for node in context.graph.nodes:
        if node.target is delta_rule.OP.emitted:
            found = _fuse(context, node)
            yield f"the delta rule is not fused: {found}" if isinstance(found, Refusal) else found


def _fuse(context: Context, rule: Node) -> Match | Refusal:
    flow, traced = context.flow, value(rule)
    if torch_private.symbols(traced.shape[1]):
        return matching.DYNAMIC_TOKENS
    if not 1 <= (length := nodes.shape_of(rule)[1]) <= MOST_TOKENS:
        return f"the fused kernel takes 1 to {MOST_TOKENS} tokens a sequence, not {length}"
    layer = _read(flow, rule)
    if layer is None:
        return "the convolution, the gates or the norm around it are not a gated delta net's"
    if flow.may_need_gradient(layer.result):
        return matching.GRADIENTS
    *_, key_width, width = nodes.shape_of(layer.state.held)
    taps = nodes.shape_of(argument(layer.conv, "state"))[2]
    problem = delta_layer.problem(traced.dtype, taps, key_width, width)
    target = context.target(traced.device)
    chosen = first_offer(problem, target, context.allowed_backends)
    if isinstance(chosen, Refusal):
        return chosen
    backend, offer = chosen
    rewrite = _rewrite(layer, target.arch.name, backend)
    if rewrite is None or not keeps_order(flow, rewrite) or not _has_own_states(flow, layer):
        return "something else reads or writes the layer's tensors meanwhile"
    return Match([rewrite], [matching.entry([rule], ["delta_layer"], offer.evidence)])


def _read(flow: Flow, rule: Node) -> _Layer | None:
    conv = delta_formulas.split_from(*key_heads.unrepeated(flow, rule), argument(rule, "value"))
    if conv is None or not _are_one_layer(conv, rule):
        return None
    for result in nodes.nearby(rule, _NORM_NODES, forwards=True):
        if not torch_private.is_plain(value(result)) or dtype_of(result) != dtype_of(rule):
            continue
        formulas = Formulas(result)
        if norm := formulas.gated_norm(result, rule):
            gates = formulas.gates(argument(rule, "g"), argument(rule, "beta"))
            is_alike = len({repr(node.meta.get("custom")) for node in (conv, rule, result)}) == 1
            if gates and is_alike and len(_dynamic_axes(result)) <= 1:
                return _Layer(conv, rule, result, gates, norm, _state_of(flow, rule, result))
    return None


def _are_one_layer(conv: Node, rule: Node) -> bool:
    """Whether the two ops have the options, the dtypes and the static sizes of `delta_layer`."""
    if conv.target is not causal_conv.OP.emitted or _sequences(conv) != _sequences(rule):
        return False
    states = argument(conv, "state"), argument(rule, "state")
    return (
        (argument(conv, "activation"), argument(rule, "normalize")) == ("silu", True)
        and dtype_of(conv) in _DTYPES
        and dtype_of(conv) == dtype_of(states[0])
        and all(_dynamic_axes(node) <= {0} for node in (conv, rule, *states))
    )


def _sequences(op: Node) -> tuple[Node | None, Node | None]:
    return argument(op, "rows"), argument(op, "counts")


def _dynamic_axes(node: Node) -> set[int]:
    return {axis for axis, size in enumerate(value(node).shape) if torch_private.symbols(size)}


def _state_of(flow: Flow, rule: Node, result: Node) -> _State:
    """A rule's state. With transformers' caches that is a copy, which is then copied back."""
    copy = argument(rule, "state")
    others = [user for user in uses(copy) if user is not rule]
    if (nodes.is_cast(copy) or op_name(copy) == "clone") and len(others) == 1:
        held, (back,) = argument(copy, 0), others
        is_back = op_name(back) == "copy_" and nodes.arguments(back) == (held, copy)
        if is_back and rule < back < result and dtype_of(held) == dtype_of(copy):
            users = {user for user in flow.users(held) if not nodes.is_metadata_check(user)}
            if not flow.any_among(users - {copy, rule, back}, (copy, back)):
                return _State(held, (back,))
    return _State(copy)


def _rewrite(layer: _Layer, target: str, backend: str) -> Rewrite | None:
    """None if something else needs a value that the op does not give."""
    between = norms.between(set(layer.inputs), layer.result)
    steps = {*(node for node in between if not nodes.is_number(node)), *layer.state.copied_back}
    inner = _descendants(layer.conv, layer.result)
    if inner.intersection(layer.inputs) or not all(map(_is_idle, inner - steps)):
        return None
    parts = {user for step in steps for user in step.users if op_name(user) == "getitem"}
    unused = {part for part in parts if not part.users}

    def emit(build: Builder) -> list[Node]:
        z = build.reshape(layer.norm.z, *_free_shape(layer.rule))
        out = build(delta_layer.OP.emitted, *layer.operands(z), target, backend)
        return [build.reshape(out, *_free_shape(layer.result))]

    writes = layer.conv, layer.rule, *layer.state.copied_back
    return Rewrite(layer.rule, (layer.result,), emit, tuple(steps | inner | unused), writes)


def _descendants(first: Node, last: Node) -> set[Node]:
    """All that depends on `first`, other than through `last`."""
    found, pending = {first, last}, [first]
    while pending:
        new = pending.pop().users.keys() - found
        found |= new
        pending += new
    return found - {last}


def _is_idle(node: Node) -> bool:
    """Whether a node may go once nothing uses it."""
    is_size = op_name(node) in ("size", "sym_size")
    return is_size or op_name(node) in delta_formulas.VIEWS or nodes.is_metadata_check(node)


def _free_shape(node: Node) -> list[int]:
    """With -1 for its one dynamic size."""
    dynamic = _dynamic_axes(node)
    return [-1 if axis in dynamic else size for axis, size in enumerate(nodes.shape_of(node))]


def _has_own_states(flow: Flow, layer: _Layer) -> bool:
    """Whether no other operand shares a state's memory."""
    for state in (argument(layer.conv, "state"), layer.state.held):
        others = layer.inputs
        others.remove(state)
        if flow.may_alias(state, others):
            return False
    return True
