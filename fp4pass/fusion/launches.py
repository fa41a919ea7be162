"""Gathers lowered linears and their neighbours into `fp4pass::fused_linear` ops.

Each linear starts as a launch of its own, and each fusion grows the launches where that is safe.
The graph is changed only at the end.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion import epilogues, matching, norms
from fp4pass.fusion.matching import Context, Lowered, Match
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import Flow
from fp4pass.graph.rewrite import Rewrite, keeps_order
from fp4pass.kernels.launchers.stream import MOST_TOKENS, takes_norm
from fp4pass.lowering import layouts
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.problem import Offer, Refusal
from fp4pass.ops import fused_linear

_MOST_LINEARS = 8  # in one launch, whose arguments must fit 4 KiB
# Besides casts and reshapes, what recognition puts between a stored tensor and a linear.
_MOVABLE = {"fx::get_attr", "getattr", "export::access_subclass_inner_tensor", "view", "permute"}
_MOVABLE |= {"slice", "expand", "full", "mul", "div", "reciprocal"}


@dataclass(frozen=True)
class Launch:
    linears: tuple[Lowered, ...]
    results: tuple[Node, ...]  # the nodes that its outputs replace; it runs just before the first
    steps: tuple[Node, ...]  # every node whose work it does
    fusions: tuple[str, ...] = ()
    norm: norms.RmsNorm | None = None
    activation: str = ""
    residual: Node | None = None
    hoisted: tuple[Node, ...] = ()  # what later linears need, moved up for it

    def rewrite(self) -> Rewrite:
        first, norm = self.linears[0], self.norm

        def emit(build: Builder) -> list[Node]:
            operands = zip(*(linear.node.args[1:6] for linear in self.linears), strict=True)
            data, scales, global_scales, _, biases = map(list, operands)
            outputs = build(
                fused_linear.OP.emitted,
                *(norm.x if norm else first.x, data, scales, global_scales, biases),
                first.problem.format.name,
                *((norm.weight, norm.eps, norm.offset) if norm else (None, 0.0, 0.0)),
                *(self.activation, self.residual, first.target.arch.name, first.backend),
            )
            return [build(operator.getitem, outputs, i) for i in range(len(self.results))]

        return Rewrite(first.node, self.results, emit, self.steps, hoisted=self.hoisted)


def match(context: Context) -> Iterator[Match | Refusal]:
    offers = {linear.node: _offer(context.flow, linear) for linear in context.linears}
    yield from (matching.unfused_linears(o) for o in offers.values() if isinstance(o, Refusal))
    evidence = {node: o.evidence for node, o in offers.items() if isinstance(o, Offer)}
    launches = _Launches(context.flow, [x for x in context.linears if x.node in evidence])
    # Saving a whole linear's launch goes before saving a pointwise one.
    for name, grow in (
        ("activation", launches.gate),
        ("shared_input", launches.share),
        ("activation", launches.activate),
        ("residual", launches.add),
        ("norm", launches.normalize),
    ):
        if name in context.fusions:
            grow()
    for launch in launches.all():
        if launch.fusions:
            where = [linear.node for linear in launch.linears]
            yield Match(
                [launch.rewrite()], [matching.entry(where, launch.fusions, evidence[where[0]])]
            )


def _offer(flow: Flow, linear: Lowered) -> Offer | Refusal:
    """The fused kernel of the backend that was chosen for this linear, or why it has none."""
    if any(torch_private.symbols(nodes.value(node)) for node in (linear.node, linear.x)):
        return matching.DYNAMIC_TOKENS
    if flow.may_need_gradient(linear.node):
        return matching.GRADIENTS
    if not 1 <= linear.tokens <= MOST_TOKENS:
        return f"the fused kernel takes 1 to {MOST_TOKENS} tokens, not {linear.tokens}"
    step = linear.choice.at(linear.tokens)
    offers = BACKENDS[step.backend].offers(fused_linear.problem(linear.problem), linear.target)
    if isinstance(offers, Refusal):
        return f"{step.backend} {offers}"
    if linear.problem.layout not in layouts.SHARED:
        return f"the weights are in the {linear.problem.layout} layout"
    if step.scheme != "16bit":
        return "the fused kernel does not quantize activations"
    return matching.BATCH_INVARIANT if step.batch else offers[0]


class _Launches:
    def __init__(self, flow: Flow, linears: list[Lowered]) -> None:
        self._flow = flow
        self._of = {each.node: Launch((each,), (each.node,), (each.node,)) for each in linears}
        self._taken: set[Node] = set(self._of)  # the results of launches, now or earlier

    def all(self) -> list[Launch]:
        return [launch for node, launch in self._of.items() if node is launch.linears[0].node]

    def gate(self) -> None:
        for gate in self.all():
            activation = epilogues.activation_of(gate.results[0])
            product = activation and epilogues.product_with(activation.nodes[-1])
            if not activation or not product or not (up := self._of.get(product.other)):
                continue
            alike = up.linears[0].kind == gate.linears[0].kind
            alike &= up.linears[0].problem.n == gate.linears[0].problem.n
            if alike and epilogues.product_with(product.other):
                steps = (*up.steps, *gate.steps, *activation.nodes, product.result)
                launch = Launch((*up.linears, *gate.linears), (product.result,), steps)
                self._try("activation", replace(launch, activation=activation.name))

    def share(self) -> None:
        newest: dict[Hashable, Launch] = {}
        for launch in self.all():
            if launch.fusions:
                continue
            (linear,) = launch.linears
            group = newest.get(linear.kind)
            if group and len(group.linears) < _MOST_LINEARS:
                late = _made_after(self._flow, group.results[0], linear.node)
                if all(map(self._is_movable, late)):
                    results = (*group.results, linear.node)
                    joined = Launch((*group.linears, linear), results, results)
                    self._try("shared_input", replace(joined, hoisted=(*group.hoisted, *late)))
            newest[linear.kind] = self._of[linear.node]

    def activate(self) -> None:
        for launch in self.all():
            if not launch.fusions and (found := epilogues.activation_of(launch.results[0])):
                grown = Launch(launch.linears, (found.nodes[-1],), (*launch.steps, *found.nodes))
                self._try("activation", replace(grown, activation=found.name))

    def add(self) -> None:
        for launch in self.all():
            found = len(launch.results) == 1 and epilogues.addend_of(launch.results[0])
            if found and found.result not in self._taken:
                grown = replace(launch, results=(found.result,), residual=found.other)
                self._try("residual", replace(grown, steps=(*launch.steps, found.result)))

    def normalize(self) -> None:
        """Fuse each RMSNorm that only these linears read, so that its own launch goes."""
        by_input: dict[Node, list[Launch]] = defaultdict(list)
        for launch in self.all():
            by_input[launch.linears[0].x].append(launch)
        for x, launches in by_input.items():
            linear = launches[0].linears[0]
            fits = takes_norm(linear.tokens, linear.problem.k)
            if fits and all(map(self._of.get, epilogues.uses(x))) and (norm := norms.read(x)):
                for launch in launches:
                    steps = (*launch.steps, *norm.nodes)
                    self._try("norm", replace(launch, norm=norm, steps=steps))

    def _is_movable(self, node: Node) -> bool:
        known = nodes.op_name(node) in _MOVABLE or nodes.is_cast(node) or nodes.is_reshape(node)
        return known and not self._flow.writers(node) and node not in self._taken

    def _try(self, name: str, launch: Launch) -> None:
        """Adopt the launch, unless it needs a gradient or would be moved across a write."""
        flow = self._flow
        trainable = any(map(flow.may_need_gradient, (*launch.steps, *launch.hoisted)))
        if keeps_order(flow, launch.rewrite()) and not trainable:
            launch = replace(launch, fusions=(*launch.fusions, name))
            self._of.update((linear.node, launch) for linear in launch.linears)
            self._taken.update(launch.results)


def _made_after(flow: Flow, anchor: Node, node: Node) -> list[Node]:
    """What `node` depends on that is not yet there just before `anchor`, in order."""
    found = [node]
    for user in found:
        late = (n for n in user.all_input_nodes if flow.order[n] >= flow.order[anchor])
        found += [n for n in late if n not in found]
    return sorted(found[1:], key=flow.order.__getitem__)
