"""Fusion in vLLM's compiled graphs, for the few tokens of a decode step.

    fused_add_rms_norm(linear(x), residual)     ->  rms_norm(linear(x) + residual)
    linear(rms_norm(x)) + residual              ->  fused_linear
    f(y[:, :n]) * y[:, n:], y = linear(...)     ->  fused_linear on the two halves of the weight

vLLM calls it on Inductor's post-grad graphs, in which nothing is written in place. It compiles once
for each range of tokens and checks no guards, so a fusion must hold for a whole range.
"""

import functools
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch
from torch import fx
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion import epilogues
from fp4pass.fusion.matching import MOST_TOKENS, fused_offer
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import argument, dtype_of, op_name, value
from fp4pass.graph.rewrite import Rewrite, apply
from fp4pass.kernels import reference
from fp4pass.lowering.choice import Choice
from fp4pass.lowering.problem import Problem, Refusal
from fp4pass.lowering.targets import Target, arch_of
from fp4pass.ops import fused_linear, linear
from fp4pass.preferences import Preferences

FUSIONS = ("norm", "activation", "residual")
_GATES = ("silu", "gelu", "gelu_tanh")
_TILED_ROWS = 128  # that share a tile of scales


def fused_tokens(problem: Problem, choice: Choice, target: Target) -> int:
    """Up to how many tokens a linear is fused, on the backend of its first step; 0 if never.

    The kernel must take any number, as vLLM's count of tokens does not bound every layer's rows.
    """
    first, *later = choice.steps
    offer = fused_offer(fused_linear.problem(problem), first, target)
    if isinstance(offer, Refusal) or offer.max_tokens:
        return 0
    return min([MOST_TOKENS, *(step.min_tokens - 1 for step in later)])


@dataclass(frozen=True)
class _Launch:
    linear: Node
    kernel: tuple[str, str]  # the architecture and the backend
    result: Node
    steps: tuple[Node, ...] = ()  # the other nodes whose work it does
    norm: Node | None = None
    activation: str = ""
    residual: Node | None = None

    def rewrite(self) -> Rewrite:
        return Rewrite.of_one(self.linear, self.result, self._emit, (self.linear, *self.steps))

    def _emit(self, build: Builder) -> Node:
        x, *stored = (
            argument(self.linear, key) for key in ("x", "data", "scale", "global_scale", "bias")
        )
        weights = [_up_and_gate(build, each) if self.activation else [each] for each in stored]
        x, weight, eps = nodes.arguments(self.norm) if self.norm else (x, None, 0.0)
        outputs = build(
            fused_linear.OP.emitted,
            *(x, *weights, argument(self.linear, "format"), weight, eps, 0.0),
            *(self.activation, self.residual, *self.kernel),
        )
        return build(operator.getitem, outputs, 0)


def fuse(module: fx.GraphModule, most_tokens: int, fusions: Collection[str]) -> int:
    """Rewrite a graph that gets up to `most_tokens`. Returns the number of fused launches."""
    graph = module.graph
    found = graph.find_nodes(op="call_function", target=linear.OP.canonical)
    kernels = {node: kernel for node in found if (kernel := _kernel(node, most_tokens))}
    if {"norm", "residual"} <= set(fusions):
        apply(graph, Flow(module), list(_additions_apart(kernels)))
    launches = [_grown(_Launch(node, kernel, node), fusions) for node, kernel in kernels.items()]
    # Where two linears are added, one of them takes the addition.
    by_result = {launch.result: launch for launch in launches if launch.steps}
    apply(graph, Flow(module), [launch.rewrite() for launch in by_result.values()])
    return len(by_result)


def _call(node: Node) -> linear.LinearCall:
    *operands, _, _ = fx.map_arg(nodes.arguments(node), value)
    return linear.LinearCall.parse(operands)


def _kernel(node: Node, most_tokens: int) -> tuple[str, str] | None:
    call = _call(node)
    problem = call.problem(argument(node, "input_scheme"))
    target = Target.of(arch_of(call.x.device), device=call.x.device)
    choice = Preferences.decode(argument(node, "preferences")).choose(problem, target)
    fits = most_tokens <= fused_tokens(problem, choice, target)
    return (target.arch.name, choice.steps[0].backend) if fits else None


def _additions_apart(linears: Collection[Node]) -> Iterator[Rewrite]:
    """Split each add-and-norm between two linears, so that each linear can take its half.

    The norm then reads the rounded sum, as it does in vLLM's own CUDA kernel for the op.
    """
    for first in linears:
        if len(first.users) != 1:
            continue
        (both,) = first.users
        if op_name(both) != "vllm_ir::fused_add_rms_norm" or not _is_plain_norm(both):
            continue
        residual, results = argument(both, "x_residual"), tuple(sorted(both.users))
        readers = [user for each in results if each.args[1] == 0 for user in each.users]
        is_alike = dtype_of(residual) == dtype_of(first) and residual is not first
        if is_alike and len(readers) == 1 and readers[0] in linears:
            yield Rewrite(both, results, functools.partial(_add_then_norm, both, results), (both,))


def _add_then_norm(both: Node, results: tuple[Node, ...], build: Builder) -> list[Node]:
    x, residual, weight, eps = nodes.arguments(both)
    total = build(torch.ops.aten.add.Tensor, x, residual)
    normalized = build(torch.ops.vllm_ir.rms_norm.default, total, weight, eps)
    return [total if result.args[1] else normalized for result in results]


def _is_plain_norm(norm: Node) -> bool:
    """Whether it takes the variance of whole rows, and has a weight in their type."""
    x, weight = argument(norm, "x"), argument(norm, "weight")
    fits = nodes.has_shape(weight, value(x).shape[-1:]) and dtype_of(weight) == dtype_of(x)
    return fits and argument(norm, "variance_size") is None


def _grown(launch: _Launch, fusions: Collection[str]) -> _Launch:
    x = argument(launch.linear, "x")
    is_norm = op_name(x) == "vllm_ir::rms_norm" and _is_plain_norm(x)
    if "norm" in fusions and is_norm and len(x.users) == 1:
        launch = replace(launch, norm=x, steps=(x,))
    if "activation" in fusions and (gated := _gated(launch)):
        return gated
    if "residual" in fusions and (found := epilogues.addend_of(launch.linear)):
        steps = (*launch.steps, found.result)
        return replace(launch, result=found.result, residual=found.other, steps=steps)
    return launch


def _gated(launch: _Launch) -> _Launch | None:
    """vLLM merges gate and up into one weight, in that order, and slices their outputs."""
    weight = _call(launch.linear).weight
    half, block = weight.n // 2, _TILED_ROWS if weight.tiled else weight.format.block_n or 1
    by_columns = {_columns(user, weight.n): user for user in launch.linear.users}
    gate, up = by_columns.get(range(half)), by_columns.get(range(half, weight.n))
    if not gate or not up or weight.n % (2 * block) or len(launch.linear.users) != 2:
        return None
    product = next(iter(up.users))
    for name in _GATES:
        formula = functools.partial(reference.activate, name)
        steps = torch_private.steps_of(formula, (gate, up), product)
        if {*gate.users, *up.users} <= set(steps):
            steps = (*launch.steps, gate, up, *steps)
            return replace(launch, result=product, activation=name, steps=steps)
    return None


def _columns(node: Node, width: int) -> range | None:
    """Those that a slice of a matrix takes."""
    if op_name(node) != "slice" or nodes.axes(node, "dim") != [1] or len(node.all_input_nodes) > 1:
        return None
    return range(width)[slice(*(argument(node, key) for key in ("start", "end", "step")))]


def _up_and_gate(build: Builder, stored: Node | None) -> list[Node | None]:
    """The halves of one of a weight's tensors. A single scale serves both."""
    if stored is None or nodes.numel(stored) == 1:
        return [stored, stored]
    half = nodes.shape_of(stored)[0] // 2
    return [build.rows(stored, 0, start, half, 1) for start in (half, 0)]
