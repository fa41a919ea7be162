"""An MoE router, from its logits to the weights and ids that experts read, as `fp4pass::routing`.

    weights, ids = topk(softmax(logits) or sigmoid(logits))
    values, ids = topk(logits);   weights = softmax(values)
    scores = sigmoid(logits);   ids = topk(best groups of (scores + bias));   weights = scores[ids]

Each may go on to divide the weights by their sum, to scale them and to cast them.

`topk` leaves open which of equal values it picks, and with `sorted=False` their order. The op
settles both, perhaps otherwise than torch would. So nothing else may read what lies between a
top-k and the results: it would see other picks than the experts. The scores may have other readers.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion import matching
from fp4pass.fusion.epilogues import uses
from fp4pass.fusion.expert_groups import read_groups
from fp4pass.fusion.matching import Context, Match
from fp4pass.fusion.picks import is_along_last_axis, read_top_k
from fp4pass.fusion.steps import are_undisturbed
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.nodes import argument, arguments, dtype_of, op_name, value
from fp4pass.graph.rewrite import Rewrite
from fp4pass.kernels.moe import Router
from fp4pass.lowering.choice import first_offer
from fp4pass.lowering.problem import Refusal
from fp4pass.ops import routing
from fp4pass.ops.operands import DTYPES

_DIVISIONS = {"truediv", "div", "divide", "true_divide", "itruediv", "div_"}
_PRODUCTS = {"mul", "multiply", "imul", "mul_"}
_WRITES = {"itruediv", "div_", "imul", "mul_", "scatter_"}
_NEAR = 16  # nodes that follow the ids, among which the experts are looked for


@dataclass
class _Reading:
    """A router as far as it has been read."""

    logits: Node
    router: Router
    weights: Node
    scoring: list[Node]  # steps before any top-k, which stay if something else reads them
    picking: list[Node] = field(default_factory=list)  # the other steps
    bias: Node | None = None

    def grow(self, *steps: Node, **settings: Any) -> None:
        """The last of `steps` is now the weights."""
        self.picking += steps
        self.weights = steps[-1]
        self.router = self.router._replace(dtype=dtype_of(self.weights), **settings)


def match(context: Context) -> Iterator[Match | Refusal]:
    experts = {layer.node for layer in context.layers if layer.problem.op == "experts"}
    for node in context.graph.nodes:
        top = read_top_k(node)
        if top and top.ids and not experts.isdisjoint(nodes.nearby(top.ids, _NEAR, forwards=True)):
            if top.values:
                found = _read_values(top.source, top.k, top.values)
            else:
                found = _read_gathered(top.source, top.k, top.ids)
            if found:
                found.picking += top.steps
                _read_rest(found)
                yield from _offer(context, found, top.ids)


def _offer(context: Context, found: _Reading, ids: Node) -> Iterator[Match | Refusal]:
    flow, logits, router = context.flow, found.logits, found.router
    steps = tuple(dict.fromkeys((*found.scoring, *found.picking)))
    writes = tuple(step for step in steps if op_name(step) in _WRITES)
    inner = set(found.picking) - {found.weights, ids}
    if any(user not in steps for node in inner for user in uses(node)):
        return
    if torch_private.symbols(value(logits).shape[1:]) or value(logits).dim() != 2:
        return
    if not are_undisturbed(flow, steps, writes):
        return
    target = context.target(value(logits).device)
    problem = routing.problem(dtype_of(logits), nodes.shape_of(logits)[1], router)
    chosen = first_offer(problem, target, context.allowed_backends)
    if any(map(flow.may_need_gradient, steps)):
        chosen = matching.GRADIENTS
    if isinstance(chosen, Refusal):
        yield f"a router is not fused ({chosen})"
        return
    backend, offer = chosen
    results = tuple(sorted((found.weights, ids), key=flow.order.__getitem__))

    def emit(build: Builder) -> list[Node]:
        both = build(routing.OP.emitted, logits, found.bias, *router, target.arch.name, backend)
        return [build(operator.getitem, both, int(result is ids)) for result in results]

    rewrite = Rewrite(ids, results, emit, covered=steps, writes=writes)
    yield Match([rewrite], [matching.entry([ids], ["routing"], offer.evidence)])


def _read_values(source: Node, count: int, values: Node) -> _Reading | None:
    """The weights come from the top-k's own values: scores, or logits that a softmax follows."""
    if found := _read_scores(source, count):
        found.grow(values)
        return found
    after = [values]
    while (user := _only_use(after[-1])) and _widened_by(user) is after[-1]:
        after.append(user)
    if user is None or _scoring_of(user) != "softmax":
        return None
    logits, *casts = _unwidened(source)
    found = _Reading(logits, Router(count, "softmax", dtype_of(user)), user, casts)
    found.grow(*after, user, normalize=True)
    return found


def _read_gathered(source: Node, count: int, ids: Node) -> _Reading | None:
    """The weights are gathered from scores, which a bias or groups change for the top-k alone."""
    for gather in ids.users:
        scores = argument(gather, 0)
        is_gather = op_name(gather) == "gather" and arguments(gather)[2:] == (ids,)
        if not (
            is_gather and is_along_last_axis(gather) and (found := _read_scores(scores, count))
        ):
            continue
        found.grow(gather)
        if source is scores:
            return found
        # Rounded scores would be ranked otherwise, once a bias or another score is added to them.
        if op_name(scores) != "sigmoid" or dtype_of(scores) != torch.float32:
            continue
        if groups := read_groups(source):
            found.picking += groups.steps
            source = groups.source
            if groups.kept < groups.total:
                found.grow(
                    gather, groups=groups.total, top_groups=groups.kept, masked=groups.masked
                )
        if source is not scores:
            bias = _other_operand(source, {"add"}, scores)
            if not (_is_float(bias) and nodes.has_shape(bias, value(scores).shape[-1:])):
                return None
            found.bias, *casts = _unwidened(bias)
            found.scoring += (*casts, source)
        return found
    return None


def _read_scores(node: Node, count: int) -> _Reading | None:
    """Read a softmax or a sigmoid backwards. Casts after it keep the order of its values."""
    steps = [node]
    while nodes.is_cast(steps[-1]) and _is_float(steps[-1]):
        steps.append(argument(steps[-1], 0))
    if not (scoring := _scoring_of(steps[-1])):
        return None
    logits, *casts = _unwidened(argument(steps[-1], 0))
    return _Reading(logits, Router(count, scoring, dtype_of(node)), node, steps + casts)


def _read_rest(found: _Reading) -> None:
    """Take in a division by the sum and then a factor, with any casts, while nothing else reads."""
    may_divide, may_scale = not found.router.normalize, True
    while True:
        weights, user = found.weights, _only_use(found.weights)
        if may_divide and (division := _read_division(weights)):
            found.grow(*division[0], normalize=True, eps=division[1])
            may_divide = False
        elif may_scale and user and _is_number(scale := _other_operand(user, _PRODUCTS, weights)):
            found.grow(user, scale=float(scale))
            may_divide = may_scale = False
        elif user and nodes.is_cast(user) and argument(user, 0) is weights and _is_float(user):
            found.grow(user)
        else:
            return


def _read_division(weights: Node) -> tuple[list[Node], float] | None:
    """The steps and the eps of `weights / (weights.sum(-1, keepdim=True) + eps)`."""
    if len(users := sorted(uses(weights))) != 2:
        return None
    total, quotient = users
    if op_name(total) != "sum" or not is_along_last_axis(total) or not argument(total, "keepdim"):
        return None
    steps, eps = [total], 0.0
    if (user := _only_use(total)) and _is_number(term := _other_operand(user, {"add"}, total)):
        steps, eps = [total, user], float(term)
    divides = op_name(quotient) in _DIVISIONS and arguments(quotient) == (weights, steps[-1])
    is_private = _only_use(steps[-1]) is quotient
    return ([*steps, quotient], eps) if divides and is_private and _is_float(total) else None


def _scoring_of(node: Node) -> str | None:
    """Which of the two a node is, if it does not round its input first."""
    name = op_name(node)
    if name != "sigmoid" and not (name == "softmax" and is_along_last_axis(node)):
        return None
    source = argument(node, 0)
    return (
        name if _is_float(source) and dtype_of(node) in (dtype_of(source), torch.float32) else None
    )


def _widened_by(node: Node) -> Node | None:
    """The input of a cast that changes no value."""
    source = argument(node, 0) if nodes.is_cast(node) else None
    is_exact = _is_float(source) and dtype_of(node) in (dtype_of(source), torch.float32)
    return source if is_exact else None


def _unwidened(node: Node) -> list[Node]:
    """The tensor before any such casts, and then those."""
    source = _widened_by(node)
    return [*_unwidened(source), node] if source else [node]


def _other_operand(node: Node, names: set[str], known: Node) -> Any:
    """What `known` is paired with in a commutative op."""
    pair = arguments(node) if op_name(node) in names else ()
    if len(pair) == 2 and pair[0] is known:
        return pair[1]
    return pair[0] if len(pair) == 2 and pair[1] is known and op_name(node) not in _WRITES else None


def _only_use(node: Node) -> Node | None:
    found = uses(node)
    return found[0] if len(found) == 1 else None


def _is_float(node: Any) -> bool:
    return torch_private.is_plain(value(node)) and dtype_of(node) in DTYPES


def _is_number(operand: Any) -> bool:
    """Whether it is a literal that float32 holds."""
    return type(operand) in (int, float) and math.fabs(operand) <= torch.finfo(torch.float32).max
