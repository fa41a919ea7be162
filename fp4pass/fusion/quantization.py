"""Takes the quantization of FP8 activations out of linears, and writes it into the graph.

    lowered_linear(x, ...)   becomes   fp8_linear(*quantize_fp8(x), ...)

There it is plain ATen, done once for the linears that share it, and Inductor fuses it with whatever
computes x. The ops are traced from `codec.quantize_fp8`, so there is one definition.
"""

import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion import matching
from fp4pass.fusion.matching import Context, Lowered, Match
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder, aten
from fp4pass.graph.flow import Flow
from fp4pass.graph.rewrite import Rewrite
from fp4pass.kernels import codec
from fp4pass.lowering import emulation, layouts
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import Step
from fp4pass.lowering.problem import Offer, Refusal
from fp4pass.lowering.targets import CPU
from fp4pass.ops import fp8_linear


class _Input(NamedTuple):
    """A key that is equal for linears that can share one quantization, on one stream."""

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


def match(context: Context) -> Iterator[Match | Refusal]:
    flow = context.flow
    offers: dict[Node, Offer] = {}
    groups: list[list[Lowered]] = []
    newest: dict[_Input, list[Lowered]] = {}
    for linear in context.linears:
        if not any(_takes_fp8(linear, step) for step in _steps(linear)):
            continue
        if isinstance(offer := _offer(flow, linear), Refusal):
            yield matching.unfused_linears(offer)
            continue
        offers[linear.node] = offer
        source = _Input.of(linear)
        group = newest.get(source)
        if group and all(flow.is_unchanged(t, group[0].node, linear.node) for t in source.tensors):
            group.append(linear)
        else:
            newest[source] = [linear]
            groups.append(newest[source])
    yield from (_sharing_one_input(group, offers) for group in groups)


def _steps(linear: Lowered) -> tuple[Step, ...]:
    """The steps of a linear's choice that the graph's number of tokens can reach."""
    if torch_private.symbols(nodes.value(linear.x)):
        return linear.choice.steps
    return (linear.choice.at(max(linear.tokens, 1)),)


def _takes_fp8(linear: Lowered, step: Step) -> bool:
    """Whether a step's kernel takes FP8 input. Of the emulated schemes only the CPU's can."""
    scheme = emulation.scheme_of(step.scheme) if linear.target.arch == CPU else step.scheme
    return scheme in codec.FP8_SCHEMES


def _offer(flow: Flow, linear: Lowered) -> Offer | Refusal:
    (step, *others), problem = _steps(linear), linear.problem
    scheme = emulation.scheme_of(step.scheme)
    if others:
        return matching.DYNAMIC_TOKENS
    if flow.may_need_gradient(linear.node):
        return matching.GRADIENTS
    try:
        flow.check_ordinary(_Input.of(linear).tensors)
    except nodes.Unproved as reason:
        return str(reason)
    if step.batch:
        return matching.BATCH_INVARIANT
    if problem.layout not in layouts.SHARED:
        return f"the weights are in the {problem.layout} layout"
    if problem.scales_by_batch(scheme):
        return f"{scheme} activations have no static scale"
    if problem.k % (width := codec.FP8_SCHEMES[scheme] or 1):
        return f"K={problem.k} is not a multiple of the activations' block of {width}"
    offers = BACKENDS[step.backend].offers(fp8_linear.problem(problem, scheme), linear.target)
    return f"{step.backend} {offers}" if isinstance(offers, Refusal) else offers[0]


def _sharing_one_input(group: list[Lowered], offers: dict[Node, Offer]) -> Match:
    """Rewrite linears so that the first one quantizes their input, and the others reuse that."""
    source = _Input.of(group[0])
    quantized: dict[bool, tuple[Node, Node]] = {}  # by whether the scales are column-major

    def rewrite(linear: Lowered) -> Rewrite:
        by_columns = bool(codec.FP8_SCHEMES[source.scheme]) and offers[linear.node].by_columns
        how = (
            source.scheme,
            linear.problem.dtype,
            linear.target.arch.name,
            _steps(linear)[0].backend,
        )

        def emit(build: Builder) -> Node:
            if not quantized:
                data, scale = _quantize(build, source)
                # Inductor would otherwise write a copy of the data for each linear.
                quantized[False] = _stored(build, data) if len(group) > 1 else data, scale
            if by_columns not in quantized:
                data, scale = quantized[False]
                quantized[True] = data, _by_columns(build, scale)
            _, *weight, _, bias, format = linear.node.args[:-2]
            return build(fp8_linear.OP.emitted, *quantized[by_columns], *weight, bias, format, *how)

        return Rewrite.of_one(linear.node, linear.node, emit)

    by_backend: dict[str, list[Node]] = {}  # each has its own evidence
    for linear in group:
        by_backend.setdefault(_steps(linear)[0].backend, []).append(linear.node)
    report = [
        matching.entry(n, ["quantization"], offers[n[0]].evidence) for n in by_backend.values()
    ]
    return Match(list(map(rewrite, group)), report)


def _quantize(build: Builder, source: _Input) -> tuple[Node, Node]:
    """Emit the quantization. Returns data and scales, shaped as `fp8_linear` takes them.

    Groups are not flattened again, since Inductor may give such a view a kernel of its own.
    """
    x = source.x
    if source.scheme == "fp8_token" and nodes.op_name(x) == "cat":
        # Inductor would compute the parts twice, and split the search for a row's largest value
        # over two more kernels. Stored, they are computed once, in the kernel that quantizes them.
        x = _stored(build, x)
    x = build.contiguous(build.cast(x, torch.float32))
    static = source.static and build.reshape(source.static)
    width = codec.FP8_SCHEMES[source.scheme]
    if width is None:
        return _inline(build, _definition(source.scheme), x, static)
    groups = build(aten.unflatten.int, x, -1, [nodes.shape_of(x)[-1] // width, width])
    data, scale = _inline(build, _definition(source.scheme), groups, static)
    return data, build(aten.squeeze.dim, scale, -1)


def _stored(build: Builder, x: Node) -> Node:
    """`x` again, in a form that Inductor must write to memory, once. A dynamic size stays as it is.

    Inductor drops the clone. It keeps `as_strided` right where strides differ from those traced.
    """
    if torch_private.symbols(nodes.value(x)):
        return x
    dense = build(aten.clone.default, x, memory_format=torch.contiguous_format)
    traced = nodes.value(dense)
    return build(aten.as_strided.default, dense, list(traced.shape), list(traced.stride()))


def _by_columns(build: Builder, scale: Node) -> Node:
    """Copy the scales to column-major order, with the tokens next to each other in memory."""
    *tokens, blocks = range(len(nodes.shape_of(scale)))
    columns = build.contiguous(build.permute(scale, [blocks, *tokens]))
    return build.permute(columns, [*(axis + 1 for axis in tokens), 0])


@functools.cache
def _definition(scheme: str) -> fx.Graph:
    layouts = [((2, 2), (2, 1), torch.float32), ((), (), torch.float32)]
    with torch_private.outside_tracing():
        traced = torch_private.trace_to_aten(lambda x, s: codec.quantize_fp8(x, scheme, s), layouts)
    return traced.graph


def _inline(build: Builder, graph: fx.Graph, *inputs: Node | None) -> tuple[Node, Node]:
    made: dict[Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if nodes.op_name(node) in ("alias", "detach"):  # which tracing puts after a bit cast
            made[node] = made[node.all_input_nodes[0]]
        elif node.op == "call_function":
            made[node] = build(node.target, *fx.map_arg(node.args, made.__getitem__), **node.kwargs)
    data, scale = graph.output_node().all_input_nodes
    return made[data], made[scale]
