"""Takes the quantization of FP8 activations out of linears, and writes it into the graph.

    lowered_linear(x, ...)   becomes   fp8_linear(*quantize_fp8(x), ...)

There it is plain ATen, done once for the linears that share it, and Inductor fuses it with whatever
computes x. The ops are traced from `codec.quantize_fp8`, so there is one definition.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from fp4pass import internals, ops
from fp4pass.fusion.launches import Lowered
from fp4pass.kernels import codec
from fp4pass.lowering import emulation, folding
from fp4pass.lowering.choice import Step
from fp4pass.lowering.problem import Refusal
from fp4pass.recognise import nodes, private
from fp4pass.recognise.build import Builder, aten
from fp4pass.recognise.flow import Flow
from fp4pass.report import Fusion


class _Input(NamedTuple):
    """The same for linears that can share one quantization, on one stream."""

    x: Node
    scheme: str
    static: Node | None
    marks: Hashable

    @staticmethod
    def of(linear: Lowered) -> "_Input":
        scheme = emulation.scheme_of(_steps(linear)[0].scheme)
        static = nodes.argument(linear.node, 4) if scheme == "fp8_tensor" else None
        return _Input(linear.x, scheme, static, repr(linear.node.meta.get("custom")))

    @property
    def tensors(self) -> list[Node]:
        return [self.x] if self.static is None else [self.x, self.static]


def fuse(flow: Flow, linears: list[Lowered]) -> tuple[list[Fusion], list[Refusal]]:
    refusals: list[Refusal] = []
    groups: list[list[Lowered]] = []
    newest: dict[_Input, list[Lowered]] = {}
    for linear in linears:
        if not any(folding.takes_fp8(step, linear.arch) for step in _steps(linear)):
            continue
        if refusal := _refuse(flow, linear):
            refusals.append(refusal)
            continue
        source = _Input.of(linear)
        group = newest.get(source)
        if group and all(flow.is_unchanged(t, group[0].node, linear.node) for t in source.tensors):
            group.append(linear)
        else:
            newest[source] = [linear]
            groups.append(newest[source])
    return [fusion for group in groups for fusion in _apply(group)], refusals


def _steps(linear: Lowered) -> tuple[Step, ...]:
    """Those of its choice that the graph may reach."""
    if private.symbols(nodes.value(linear.x)):
        return linear.choice.steps
    return (linear.choice.at(max(linear.tokens, 1)),)


def _refuse(flow: Flow, linear: Lowered) -> Refusal | None:
    step, *others = _steps(linear)
    if others:
        return "the number of tokens is dynamic"
    if flow.may_need_gradient(linear.node):
        return "gradients are enabled; use torch.no_grad()"
    try:
        flow.check_ordinary(_Input.of(linear).tensors)
    except nodes.Unproved as reason:
        return str(reason)
    return folding.refuse(linear.problem, step)


def _apply(group: list[Lowered]) -> list[Fusion]:
    """Gives one entry of the report for each backend, since each has its own evidence."""
    first, source = group[0], _Input.of(group[0])
    build = Builder(first.node, first.node)
    data, scale = _quantize(build, source)
    by_backend: dict[str, list[Node]] = {}
    for linear in group:
        by_backend.setdefault(_steps(linear)[0].backend, []).append(linear.node)
    done = []
    for backend, calls in by_backend.items():
        by_columns = codec.FP8_SCHEMES[source.scheme] and folding.KERNELS[backend].by_columns
        x = data, _by_columns(build, scale) if by_columns else scale
        how = source.scheme, first.problem.dtype, first.arch.name, backend
        for node in calls:  # changed in place, so that its traced value keeps its aliases
            _, *weight, _, bias, format = node.args[:-2]
            node.target, node.args = ops.FP8_LINEAR, (*x, *weight, bias, format, *how)
        names = tuple(map(internals.module_path, calls))
        done.append(Fusion(names, ("quantization",), folding.evidence(backend, first.arch)))
    return done


def _quantize(build: Builder, source: _Input) -> tuple[Node, Node]:
    """The data and the scales, shaped as `Fp8Call` says.

    Groups are not flattened again, since Inductor may give such a view a kernel of its own.
    """
    x = build.contiguous(build.cast(source.x, torch.float32))
    static = source.static and build.reshape(source.static)
    width = codec.FP8_SCHEMES[source.scheme]
    if width is None:
        return _inline(build, _definition(source.scheme), x, static)
    groups = build(aten.unflatten.int, x, -1, [nodes.shape_of(x)[-1] // width, width])
    data, scale = _inline(build, _definition(source.scheme), groups, static)
    return data, build(aten.squeeze.dim, scale, -1)


def _by_columns(build: Builder, scale: Node) -> Node:
    """The same values, with the tokens next to each other in memory."""
    *tokens, blocks = range(len(nodes.shape_of(scale)))
    columns = build.contiguous(build.permute(scale, [blocks, *tokens]))
    return build.permute(columns, [*(axis + 1 for axis in tokens), 0])


@functools.cache
def _definition(scheme: str) -> fx.Graph:
    layouts = [((2, 2), (2, 1), torch.float32), ((), (), torch.float32)]
    with private.outside_tracing():
        traced = private.trace_to_aten(lambda x, s: codec.quantize_fp8(x, scheme, s), layouts)
    return traced.graph


def _inline(build: Builder, graph: fx.Graph, *inputs: Node | None) -> tuple[Node, Node]:
    made: dict[Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "call_function":
            made[node] = build(node.target, *fx.map_arg(node.args, made.__getitem__), **node.kwargs)
    data, scale = graph.output_node().all_input_nodes
    return made[data], made[scale]
