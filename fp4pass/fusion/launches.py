"""Gathers lowered linears and their neighbours into `fp4pass::fused_linear` ops.

Each linear starts as a launch of its own, and each fusion grows the launches where that is safe.
The graph is changed only at the end.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import fx
from torch.fx import Node

from fp4pass import internals, ops
from fp4pass.fusion import epilogues, norms
from fp4pass.lowering import fusion
from fp4pass.lowering.choice import Choice
from fp4pass.lowering.problem import Problem, Refusal
from fp4pass.lowering.targets import Arch
from fp4pass.recognise import nodes, private
from fp4pass.recognise.apply import remove_dead
from fp4pass.recognise.build import Builder
from fp4pass.recognise.flow import Flow
from fp4pass.report import Fusion

# Besides casts and reshapes, what recognition puts between a stored tensor and a linear.
_MOVABLE = {"fx::get_attr", "getattr", "export::access_subclass_inner_tensor", "view", "permute"}
_MOVABLE |= {"slice", "expand", "full", "mul", "div", "reciprocal"}


class Lowered(NamedTuple):
    """A linear whose kernels have been chosen."""

    node: Node
    problem: Problem
    choice: Choice
    arch: Arch

    @property
    def x(self) -> Node:
        return self.node.all_input_nodes[0]

    @property
    def tokens(self) -> int:
        return nodes.numel(self.x) // self.problem.k

    @property
    def backend(self) -> str:
        return self.choice.at(self.tokens).backend

    @property
    def kind(self) -> Hashable:
        """The same for linears that one kernel can take together, on one stream."""
        marks = repr(self.node.meta.get("custom"))
        return self.x, self.problem.format, self.problem.layout, self.backend, marks


@dataclass(frozen=True)
class Launch:
    linears: tuple[Lowered, ...]
    results: tuple[Node, ...]  # the nodes that its outputs replace; it runs just before the first
    steps: tuple[Node, ...]  # every node whose work it does, or that is moved up for it
    fusions: tuple[str, ...] = ()
    norm: norms.RmsNorm | None = None
    activation: str = ""
    residual: Node | None = None


def fuse(
    graph: fx.Graph, flow: Flow, linears: list[Lowered], fusions: Collection[str]
) -> tuple[list[Fusion], list[Refusal]]:
    refusals = {linear.node: _refuse(flow, linear) for linear in linears}
    launches = _Launches(flow, [linear for linear in linears if not refusals[linear.node]])
    # Saving a whole linear's launch goes before saving a pointwise one.
    for name, grow in (
        ("activation", launches.gate),
        ("shared_input", launches.share),
        ("activation", launches.activate),
        ("residual", launches.add),
        ("norm", launches.normalize),
    ):
        if name in fusions:
            grow()
    fused = [launch for launch in launches.all() if launch.fusions]
    described = list(map(_describe, fused))
    _apply(graph, flow, fused)
    return described, [reason for reason in refusals.values() if reason]


def _refuse(flow: Flow, linear: Lowered) -> Refusal | None:
    if private.symbols(nodes.value(linear.node)) or private.symbols(nodes.value(linear.x)):
        return "the number of tokens is dynamic"
    if flow.may_need_gradient(linear.node):
        return "gradients are enabled; use torch.no_grad()"
    return fusion.refuse(linear.problem, linear.choice, linear.tokens)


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
            if group and len(group.linears) < fusion.MOST_LINEARS:
                late = _made_after(self._flow, group.results[0], linear.node)
                if all(map(self._is_movable, late)):
                    steps = (*group.steps, *late, linear.node)
                    joined = Launch((*group.linears, linear), (*group.results, linear.node), steps)
                    self._try("shared_input", joined)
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
        """Only where nothing else needs the norm's result, so that its own launch goes."""
        by_input: dict[Node, list[Launch]] = defaultdict(list)
        for launch in self.all():
            by_input[launch.linears[0].x].append(launch)
        for x, launches in by_input.items():
            linear = launches[0].linears[0]
            fits = fusion.takes_norm(linear.tokens, linear.problem.k)
            if fits and all(map(self._of.get, epilogues.uses(x))) and (norm := norms.read(x)):
                for launch in launches:
                    steps = (*launch.steps, *norm.nodes)
                    self._try("norm", replace(launch, norm=norm, steps=steps))

    def _is_movable(self, node: Node) -> bool:
        known = nodes.op_name(node) in _MOVABLE or nodes.is_cast(node) or nodes.is_reshape(node)
        return known and not self._flow.writers(node) and node not in self._taken

    def _try(self, name: str, launch: Launch) -> None:
        """Adopts the launch unless something that it touches is written while its steps run."""
        flow = self._flow
        first, *_, last = sorted(launch.steps, key=flow.order.__getitem__)
        touched = {node for step in launch.steps for node in (step, *step.all_input_nodes)}
        unchanged = all(flow.is_unchanged(node, first, last) for node in touched)
        if unchanged and not any(map(flow.may_need_gradient, launch.steps)):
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


def _apply(graph: fx.Graph, flow: Flow, launches: list[Launch]) -> None:
    moved: set[Node] = set()
    replacements: list[tuple[Node, Node]] = []
    for launch in sorted(launches, key=lambda launch: flow.order[launch.results[0]]):
        anchor = launch.results[0]
        for linear in launch.linears:
            for node in _made_after(flow, anchor, linear.node):
                if node not in moved:  # else it is further up already
                    anchor.prepend(node)
                    moved.add(node)
        replacements += zip(launch.results, _emit(launch), strict=True)
    for old, new in replacements:
        old.replace_all_uses_with(new)
    remove_dead(graph, flow, (node for launch in launches for node in launch.steps))


def _emit(launch: Launch) -> list[Node]:
    first, norm = launch.linears[0], launch.norm
    build = Builder(launch.results[0], first.node)
    operands = zip(*(linear.node.args[1:6] for linear in launch.linears), strict=True)
    data, scales, global_scales, _, biases = map(list, operands)
    outputs = build(
        ops.FUSED_LINEAR,
        *(norm.x if norm else first.x, data, scales, global_scales, biases),
        first.problem.format.name,
        *((norm.weight, norm.eps, norm.offset) if norm else (None, 0.0, 0.0)),
        *(launch.activation, launch.residual, first.arch.name, first.backend),
    )
    return [build(operator.getitem, outputs, i) for i in range(len(launch.results))]


def _describe(launch: Launch) -> Fusion:
    names = tuple(internals.module_path(linear.node) for linear in launch.linears)
    first = launch.linears[0]
    return Fusion(names, launch.fusions, fusion.evidence(first.backend, first.arch))
