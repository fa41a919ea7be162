"""Experts and the sums that follow them, as `fp4pass::moe_block`.

    experts(x) + sigmoid(logit) * shared(x) + residual

Reshapes that keep the last axis may come between any two steps. The op runs where the last sum was.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch.fx import Node

from fp4pass.fusion import epilogues, matching
from fp4pass.fusion.epilogues import uses
from fp4pass.fusion.matching import Context, Lowered, Match
from fp4pass.fusion.steps import are_undisturbed
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder, find_size
from fp4pass.graph.nodes import argument, arguments, dtype_of, has_shape, op_name, value
from fp4pass.graph.rewrite import Rewrite
from fp4pass.kernels.operands import Experts
from fp4pass.lowering.problem import Offer, Refusal
from fp4pass.ops import moe_block
from fp4pass.ops.experts import ExpertsCall
from fp4pass.ops.linear import LinearCall


class _Sum(NamedTuple):
    addend: Node
    steps: tuple[Node, ...]  # from the experts to this sum, which is the last


class _Shared(NamedTuple):
    """A shared expert, as its linears or as its output."""

    linears: Sequence[Lowered | None] = (None, None, None)  # gate, up and down
    output: Node | None = None
    logit: Node | None = None
    steps: tuple[Node, ...] = ()


class _Block(NamedTuple):
    experts: Lowered
    shared: _Shared
    residual: Node | None
    sums: Sequence[_Sum]

    @property
    def result(self) -> Node:
        return self.sums[-1].steps[-1]

    @property
    def steps(self) -> tuple[Node, ...]:
        return (*self.shared.steps, *self.sums[-1].steps)

    @property
    def sized(self) -> list[Node]:
        """Tensors that outlive the rewrite, and so can be asked for the result's dynamic sizes."""
        shared = self.shared
        inputs = (linear.x for linear in shared.linears[:2] if linear)
        found = self.residual, shared.output, shared.logit, self.experts.x, *inputs
        return [node for node in found if node]

    def emit(self, build: Builder) -> Node:
        layer, shared = self.experts, self.shared
        weights = [t for x in shared.linears for t in (x.node.args[1:6] if x else [None] * 5)]
        addends = shared.output, shared.logit, self.residual
        where = layer.target.arch.name, layer.choice.steps[0].backend
        out = build(moe_block.OP.emitted, *layer.node.args[:-2], *weights, *addends, *where)
        if has_shape(out, value(self.result).shape):
            return out
        return build.reshape(out, *build.shape_of(self.result, self.sized))


def match(context: Context) -> Iterator[Match | Refusal]:
    linears = {linear.node: linear for linear in context.linears}
    taken: set[Node] = set()  # two blocks may meet in one sum
    for layer in context.layers:
        if layer.problem.op != "experts" or not layer.problem.activation:
            continue
        readings = _readings(layer, _sums_after(layer.node, taken), linears)
        block = next((each for each in readings if _can_replace(context, each)), None)
        if block is None:
            continue
        offer = _offer(context, block)
        if isinstance(offer, Refusal):
            yield f"experts are not fused with the sums after them: {offer}"
            continue
        taken.update(block.sums[-1].steps)
        where = [layer.node, *(linear.node for linear in block.shared.linears if linear)]
        rewrite = Rewrite.of_one(layer.node, block.result, block.emit, block.steps)
        yield Match([rewrite], [matching.entry(where, ["moe_block"], offer.evidence)])


def _can_replace(context: Context, block: _Block) -> bool:
    sizes = (find_size(size, block.sized) for size in value(block.result).shape)
    return None not in sizes and are_undisturbed(context.flow, block.steps)


def _offer(context: Context, block: _Block) -> Offer | Refusal:
    """The fused kernel of the backend that the experts have for few tokens, or why not."""
    layer = block.experts
    first, *later = layer.choice.steps
    offer = matching.fused_offer(moe_block.problem(layer.problem), first, layer.target)
    if isinstance(offer, Refusal):
        return offer
    if any(map(context.flow.may_need_gradient, block.steps)):
        return matching.GRADIENTS
    changes = [*(step.min_tokens for step in later), *(start for start, _ in first.kernels[1:])]
    most = min([matching.MOST_TOKENS + 1, *changes]) - 1
    if context.token_range(layer.x, most) is None:  # last, since it may add a guard
        return f"the fused kernel takes 1 to {most} tokens"
    return offer


def _sums_after(experts: Node, taken: set[Node]) -> list[_Sum]:
    """Up to two sums, each the only use of what it follows."""
    sums: list[_Sum] = []
    steps = [experts]
    while len(sums) < 2:
        users, found = uses(steps[-1]), epilogues.addend_of(steps[-1])
        if len(users) == 1 and _reshaped(users[0]) is steps[-1]:
            steps.append(users[0])
        elif found and found.result not in taken and _are_alike(found.other, found.result):
            steps.append(found.result)
            sums.append(_Sum(found.other, tuple(steps)))
        else:
            break
    return sums


def _readings(
    layer: Lowered, sums: list[_Sum], linears: Mapping[Node, Lowered]
) -> Iterator[_Block]:
    """The ways of taking in the sums, from the one that saves most."""
    for count in range(len(sums), 0, -1):
        first, second, *_ = (*(each.addend for each in sums[:count]), None)
        assert first is not None
        gated = _read_gate(first)
        whole = _Shared(output=first)
        if path := _read_path(gated or whole, layer, linears):
            yield _Block(layer, path, second, sums[:count])
        if gated:
            yield _Block(layer, gated, second, sums[:count])
        yield _Block(layer, whole if second else _Shared(), second or first, sums[:count])


def _read_gate(addend: Node) -> _Shared | None:
    """Read `sigmoid(logit) * output`, with one logit for each token."""
    *reshapes, product = steps = _behind_reshapes(addend)
    if op_name(product) != "mul" or len(arguments(product)) != 2 or not _have_one_use(steps):
        return None
    for gate, output in (arguments(product), arguments(product)[::-1]):
        if op_name(gate) == "sigmoid" and _are_alike(output, product):
            logit, column = argument(gate, 0), (*value(product).shape[:-1], 1)
            if has_shape(logit, column) and dtype_of(logit) == dtype_of(product):
                return _Shared(output=output, logit=logit, steps=(gate, product, *reshapes))
    return None


def _read_path(shared: _Shared, layer: Lowered, linears: Mapping[Node, Lowered]) -> _Shared | None:
    """Read a shared expert's output as linears on the experts' input, which can run among them."""
    assert shared.output is not None
    outputs = _behind_reshapes(shared.output)
    down = linears.get(outputs[-1])
    found = down and _read_hidden(down.x, linears)
    if not down or not found:
        return None
    gate, up, activation, hidden = found
    parts = [linear for linear in (gate, up, down) if linear]
    inputs = [_behind_reshapes(each.x) for each in (layer, *parts[:-1])]
    if len({each[-1] for each in inputs}) > 1 or not _have_one_use([*outputs, *hidden]):
        return None
    # At more tokens the linears may have been given another kernel, but they need not have one.
    wanted = layer.choice.steps[0].backend, "16bit", None
    if any((s.backend, s.scheme, s.batch) != wanted for s in (x.choice.steps[0] for x in parts)):
        return None
    weights = [LinearCall.parse(_traced(linear)).weight for linear in reversed(parts)]
    dense = Experts(None, None, weights[0], activation).of(weights)
    if not moe_block.fits(dense, ExpertsCall.parse(_traced(layer)).block):
        return None
    steps = (*shared.steps, *outputs, *hidden, *(node for each in inputs for node in each[:-1]))
    return _Shared((gate, up, down), None, shared.logit, steps)


def _read_hidden(
    hidden: Node, linears: Mapping[Node, Lowered]
) -> tuple[Lowered | None, Lowered, str, list[Node]] | None:
    """Read `activation(gate(x)) * up(x)` or `activation(up(x))`: gate, up, name and steps."""
    for node in nodes.nearby(hidden, 8):
        activation = epilogues.activation_of(node) if node in linears else None
        if activation is None:
            continue
        steps = [node, *activation.nodes]
        if steps[-1] is hidden:
            return None, linears[node], activation.name, steps
        product = epilogues.product_with(steps[-1])
        if product and product.result is hidden and (up := linears.get(product.other)):
            return linears[node], up, activation.name, [*steps, up.node, hidden]
    return None


def _traced(layer: Lowered) -> Any:
    return fx.map_arg(layer.node.args[:-2], value)


def _reshaped(node: Node) -> Node | None:
    """The input of a reshape that keeps the last axis, and so keeps each token's row."""
    if not nodes.is_reshape(node):
        return None
    source: Node = argument(node, 0)
    shapes = value(node).shape, value(source).shape
    return source if all(shapes) and has_shape(node, (*shapes[0][:-1], shapes[1][-1])) else None


def _behind_reshapes(node: Node) -> list[Node]:
    """The node, and what it comes from by such reshapes, back to the first tensor."""
    source = _reshaped(node)
    return [node, *_behind_reshapes(source)] if source else [node]


def _are_alike(node: Any, other: Node) -> bool:
    return has_shape(node, value(other).shape) and dtype_of(node) == dtype_of(other)


def _have_one_use(steps: Sequence[Node]) -> bool:
    return all(len(uses(step)) == 1 for step in steps)
