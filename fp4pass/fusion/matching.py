"""What a fusion's matcher is given, and what it gives back."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import nodes
from fp4pass.graph.flow import Flow
from fp4pass.graph.inputs import Inputs
from fp4pass.graph.rewrite import Rewrite
from fp4pass.lowering import layouts
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import Choice, Step
from fp4pass.lowering.problem import Evidence, Offer, Problem, Refusal
from fp4pass.lowering.targets import Target
from fp4pass.report import Fusion

MOST_TOKENS = 64  # beyond them a layer is bound by its arithmetic, and Inductor's fusions will do
GRADIENTS: Refusal = "gradients are enabled; use torch.no_grad()"
DYNAMIC_TOKENS: Refusal = "the number of tokens is dynamic"
BATCH_INVARIANT: Refusal = "batch_invariant needs the same kernel at every number of tokens"


class Lowered(NamedTuple):
    """A layer whose kernels have been chosen."""

    node: Node
    problem: Problem
    choice: Choice
    target: Target
    allowed_backends: tuple[str, ...] | None

    @property
    def x(self) -> Node:
        return self.node.all_input_nodes[0]

    @property
    def tokens(self) -> int:
        return nodes.numel(self.x) // self.problem.k

    @property
    def backend(self) -> str:
        return self.choice.at(self.tokens).backend


def fused_offer(problem: Problem, step: Step, target: Target) -> Offer | Refusal:
    """The kernel for a fused form of a layer in a step's backend, or why it has none."""
    offers = BACKENDS[step.backend].offers(problem, target)
    if isinstance(offers, Refusal):
        return f"{step.backend} {offers}"
    if problem.layout not in layouts.SHARED:
        return f"the weights are in the {problem.layout} layout"
    if step.scheme != "16bit":
        return "the fused kernel does not quantize activations"
    return BATCH_INVARIANT if step.batch else offers[0]


@dataclass(frozen=True)
class Context:
    graph: fx.Graph
    flow: Flow
    layers: Sequence[Lowered]  # that no earlier matcher has replaced
    fusions: Collection[str]  # that are switched on
    target: Callable[[torch.device], Target]
    allowed_backends: Sequence[str] | None  # for an op that is no layer's own
    inputs: Inputs

    @property
    def linears(self) -> list[Lowered]:
        return [layer for layer in self.layers if layer.problem.op == "linear"]

    def token_range(self, x: Node, most: int) -> range | None:
        """The counts of rows that [..., K] can have, unless one may be above `most`.

        Under `torch.compile`, a dynamic count that is small now gets a guard.
        """
        count = math.prod(nodes.value(x).shape[:-1])
        if not torch_private.symbols(count):
            count = torch_private.hint(count)
            return range(count, count + 1) if 1 <= count <= most else None
        return range(1, most + 1) if self.inputs.at_most(count, most) else None


class Match(NamedTuple):
    rewrites: Sequence[Rewrite]
    report: Sequence[Fusion]


def entry(where: Sequence[Node], fusions: Sequence[str], evidence: Evidence | None) -> Fusion:
    """A line of the report."""
    return Fusion(tuple(map(torch_private.module_path, where)), tuple(fusions), evidence)


def unfused_linears(reason: Refusal) -> Refusal:
    return f"some linears are not fused: {reason}"
