"""Gathers linears and their neighbours into `fp4pass::fused_linear` ops.

Each linear starts as a launch of its own, and each fusion grows the launches where that is safe.
The graph is changed only at the end.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from fp4pass.fusion import epilogues, linears, matching, norms
from fp4pass.fusion.linears import Linear
from fp4pass.fusion.matching import Context, Match
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import Flow
from fp4pass.graph.rewrite import Rewrite, keeps_order
from fp4pass.kernels.launchers.stream import takes_norm
from fp4pass.kernels.operands import PLAIN
from fp4pass.lowering.problem import Refusal
from fp4pass.ops import extended_linear, fused_linear

_MOST_LINEARS = 8  # in one launch, whose arguments must fit 4 KiB
_CUBLAS_WINS_ABOVE = 32  # tokens, for a 16-bit linear that shares its launch with no other
# Besides casts and reshapes, what recognition puts between a stored tensor and a linear.
_MOVABLE = {"fx::get_attr", "getattr", "export::access_subclass_inner_tensor", "view", "permute"}
_MOVABLE |= {"slice", "expand", "full", "mul", "div", "reciprocal", "nan_to_num"}


@dataclass(frozen=True)
class Launch:
    linears: tuple[Linear, ...]
    results: tuple[Node, ...]  # the nodes that its outputs replace; it runs just before the first
    steps: tuple[Node, ...]  # every other node whose work it does
    fusions: tuple[str, ...] = ()
    norm: norms.RmsNorm | None = None
    keeps_input: bool = False  # the first result is the norm's
    activation: str = ""
    residual: Node | None = None
    hoisted: tuple[Node, ...] = ()  # what it needs from further down, moved up for it

    @property
    def operands(self) -> list[Node]:
        """All that it reads but for the input and the norm."""
        return nodes.nodes_in([[linear.weight for linear in self.linears], self.residual])

    def rewrite(self) -> Rewrite:
        own = (node for linear in self.linears for node in (linear.node, *linear.views))
        steps = (*self.steps, *own)
        return Rewrite(self.linears[0].node, self.results, self._emit, steps, hoisted=self.hoisted)

    def _emit(self, build: Builder) -> list[Node]:
        first, norm = self.linears[0], self.norm
        data, scales, *rest = map(list, zip(*(each.weight for each in self.linears), strict=True))
        extended = (self.keeps_input, first.wide) if self.keeps_input or first.wide else ()
        outputs = build(
            (extended_linear if extended else fused_linear).OP.emitted,
            *(norm.x if norm else first.x, data, nodes.nodes_in(scales), *rest),
            first.problem.format.name,
            *((norm.weight, norm.eps, norm.offset) if norm else (None, 0.0, 0.0)),
            *(self.activation, self.residual, *extended, first.arch, first.kernel[0]),
        )
        found = [build(operator.getitem, outputs, i) for i in range(len(self.results))]
        return list(map(build.reshape_like, found, self.results))


def match(context: Context) -> Iterator[Match | Refusal]:
    found = list(linears.find(context))
    yield from (matching.unfused_linears(each) for each in found if isinstance(each, Refusal))
    launches = _Launches(context.flow, [each for each in found if isinstance(each, Linear)])
    # Saving a whole linear's launch goes before saving a pointwise one.
    for name, grow in (
        ("activation", launches.gate),
        ("shared_input", launches.share),
        ("activation", launches.activate),
        ("residual", launches.add),
        ("norm", launches.normalize),
        ("plain_linears", launches.take_plain),
    ):
        if name in context.fusions:
            grow()
    for launch in (launch for launch in launches.all() if launch.fusions):
        first, most = launch.linears[0], min(linear.most_tokens for linear in launch.linears)
        is_lone_plain = len(launch.linears) == 1 and first.problem.format == PLAIN
        most = min(most, _CUBLAS_WINS_ABOVE) if is_lone_plain else most
        if context.token_range(first.x, most):  # last, as it may add a guard
            where, evidence = [linear.node for linear in launch.linears], first.kernel[1].evidence
            yield Match([launch.rewrite()], [matching.entry(where, launch.fusions, evidence)])
        elif is_lone_plain:
            yield matching.unfused_linears(f"a lone 16-bit one stays on cuBLAS above {most} tokens")
        else:
            yield matching.unfused_linears(f"the number of tokens is dynamic, and may pass {most}")


class _Launches:
    def __init__(self, flow: Flow, found: list[Linear]) -> None:
        self._flow = flow
        self._of = {each.node: Launch((each,), (each.node,), ()) for each in found}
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
            alike &= nodes.has_shape(product.other, nodes.value(gate.results[0]).shape)
            if alike and not up.linears[0].wide and epilogues.product_with(product.other):
                steps = (*activation.nodes, product.result)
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
                results = (*group.results, linear.node)
                self._try_earlier("shared_input", Launch((*group.linears, linear), results, ()))
            newest[linear.kind] = self._of[linear.node]

    def activate(self) -> None:
        for launch in self.all():
            is_alone = not launch.fusions and not launch.linears[0].wide
            if is_alone and (found := epilogues.activation_of(launch.results[0])):
                grown = Launch(launch.linears, (found.nodes[-1],), tuple(found.nodes))
                self._try("activation", replace(grown, activation=found.name))

    def add(self) -> None:
        for launch in self.all():
            found = len(launch.results) == 1 and epilogues.addend_of(launch.results[0])
            if found and found.result not in self._taken and not launch.linears[0].wide:
                grown = replace(launch, results=(found.result,), residual=found.other)
                self._try("residual", replace(grown, steps=(*launch.steps, found.result)))

    def normalize(self) -> None:
        """Fuse each RMSNorm, so that its own launch goes.

        Each launch repeats one that is small and has no other readers. Else the first keeps it.
        """
        by_input: dict[Node, list[Launch]] = defaultdict(list)
        for launch in self.all():
            by_input[launch.linears[0].x].append(launch)
        for x, launches in by_input.items():
            if x in self._taken or not (norm := norms.read(x)):
                continue
            grown = [
                replace(each, norm=norm, steps=(*each.steps, *norm.nodes)) for each in launches
            ]
            readers = [linear for launch in launches for linear in launch.linears]
            inside = {node for linear in readers for node in (linear.node, *linear.views)}
            between = (x, *(view for linear in readers for view in linear.views))
            is_private = all(inside.issuperset(epilogues.uses(node)) for node in between)
            is_small = takes_norm(readers[0].most_tokens, readers[0].problem.k)
            if is_private and (is_small or len(launches) == 1):
                for launch in grown:
                    self._try("norm", launch)
            else:
                first = min(grown, key=lambda launch: self._flow.order[launch.results[0]])
                results = (x, *first.results)
                self._try_earlier("norm", replace(first, results=results, keeps_input=True))

    def take_plain(self) -> None:
        for launch in self.all():
            if launch.linears[0].problem.format == PLAIN:
                self._try("plain_linears", launch)

    def _try_earlier(self, name: str, launch: Launch) -> None:
        """For a launch that runs before some of its linears did, and takes their operands along."""
        late = _made_after(self._flow, launch.results[0], launch.operands)
        if launch.results[0] not in late and all(map(self._is_movable, late)):
            self._try(name, replace(launch, hoisted=tuple(late)))

    def _is_movable(self, node: Node) -> bool:
        known = nodes.op_name(node) in _MOVABLE or nodes.is_cast(node) or nodes.is_reshape(node)
        return known and not self._flow.writers(node) and node not in self._taken

    def _try(self, name: str, launch: Launch) -> None:
        """Adopt the launch, unless it needs a gradient or would be moved across a write."""
        flow, rewrite = self._flow, launch.rewrite()
        trainable = any(map(flow.may_need_gradient, (*rewrite.covered, *launch.hoisted)))
        if keeps_order(flow, rewrite) and not trainable:
            launch = replace(launch, fusions=(*launch.fusions, name))
            self._of.update((linear.node, launch) for linear in launch.linears)
            self._taken.update(launch.results)


def _made_after(flow: Flow, anchor: Node, needed: list[Node]) -> list[Node]:
    """Those of `needed`, and what they depend on, that are not yet there just before `anchor`."""
    found: list[Node] = []
    pending = list(needed)
    while pending:
        node = pending.pop()
        if flow.order[node] >= flow.order[anchor] and node not in found:
            found.append(node)
            pending += node.all_input_nodes
    return sorted(found, key=flow.order.__getitem__)
