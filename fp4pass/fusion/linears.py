"""The linears that a fused kernel can take: lowered ones, and ordinary ones on 16-bit weights."""

from collections.abc import Callable, Hashable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion import matching
from fp4pass.fusion.matching import MOST_TOKENS, Context, Lowered
from fp4pass.graph import nodes
from fp4pass.graph.build import is_row_major
from fp4pass.graph.flow import is_stored
from fp4pass.graph.nodes import argument, dtype_of, value
from fp4pass.kernels.operands import PLAIN
from fp4pass.lowering.choice import first_offer
from fp4pass.lowering.problem import Offer, Problem, Refusal
from fp4pass.ops import fused_linear

_Kernel = tuple[str, Offer]  # a backend, and its offer


class Linear(NamedTuple):
    node: Node
    x: Node  # before any views of its rows, and before a cast to float32
    views: tuple[Node, ...]  # those, and the cast of the weight
    weight: tuple[Any, ...]  # its data, scale, global scale and bias
    problem: Problem
    arch: str
    kernel: _Kernel
    most_tokens: int  # that a dynamic count may reach

    @property
    def wide(self) -> bool:
        return dtype_of(self.node) != dtype_of(self.x)

    @property
    def kind(self) -> Hashable:
        """A key that is equal for linears that one kernel can take together, on one stream."""
        marks, problem = repr(self.node.meta.get("custom")), self.problem
        return self.x, problem.format, problem.layout, self.kernel[0], self.wide, marks


def find(context: Context) -> Iterator[Linear | Refusal]:
    """In the order of the graph."""
    lowered = {layer.node: layer for layer in context.linears}
    for node in context.graph.nodes:
        if node in lowered:
            yield _read_lowered(context, lowered[node])
        elif "plain_linears" in context.fusions and (found := _read_plain(context, node)):
            yield found


def _read_lowered(context: Context, layer: Lowered) -> Linear | Refusal:
    problem = fused_linear.problem(layer.problem)

    def kernel_at(tokens: int) -> _Kernel | Refusal:
        step = layer.choice.at(tokens)
        offer = matching.fused_offer(problem, step, layer.target)
        return offer if isinstance(offer, Refusal) else (step.backend, offer)

    data, scale, global_scale, _, bias = layer.node.args[1:6]
    source = _Source(layer.node, layer.x, (), (data, scale, global_scale, bias), problem)
    return _with_kernel(context, source, layer.target.arch.name, kernel_at)


def _read_plain(context: Context, node: Node) -> Linear | Refusal | None:
    """`F.linear` on a stored weight, also as routers write it: on both operands cast to float32."""
    if nodes.op_name(node) != "linear" or not torch_private.is_plain(value(node)):
        return None
    x, weight, bias = (argument(node, index) for index in range(3))
    casts: tuple[Node, ...] = ()
    are_cast = all(map(nodes.is_cast, (x, weight)))
    if are_cast and bias is None and {dtype_of(n) for n in (node, x, weight)} == {torch.float32}:
        casts, x, weight = (x, weight), argument(x, 0), argument(weight, 0)
    given = [value(each) for each in (x, weight, bias) if each is not None]
    if not all(map(torch_private.is_plain, given)) or not nodes.is_float(x):
        return None
    dtypes = {tensor.dtype for tensor in (*given, *([] if casts else [value(node)]))}
    traced = value(weight)
    is_matrix = traced.dim() == 2 and not torch_private.symbols(traced) and traced.numel() > 0
    if dtypes - {dtype_of(x)} or dtype_of(x) == torch.float64 or not is_matrix:
        return None
    if not (is_stored(weight) and is_row_major(traced)):
        return None
    if bias is not None and not nodes.has_shape(bias, traced.shape[:1]):
        return None
    if any(layer.problem.batch_invariant for layer in context.layers):
        return matching.BATCH_INVARIANT
    n, k = nodes.shape_of(weight)
    problem = Problem(fused_linear.OP.name, PLAIN, n, k, dtype_of(x))
    target = context.target(traced.device)
    kernel = first_offer(problem, target, context.allowed_backends)
    source = _Source(node, x, casts, (weight, None, None, bias), problem)
    return _with_kernel(context, source, target.arch.name, lambda tokens: kernel)


class _Source(NamedTuple):
    node: Node
    x: Node
    casts: tuple[Node, ...]
    weight: tuple[Any, ...]
    problem: Problem


def _with_kernel(
    context: Context, source: _Source, arch: str, kernel_at: Callable[[int], _Kernel | Refusal]
) -> Linear | Refusal:
    node, x, views, weight, problem = source
    if context.flow.may_need_gradient(node):
        return matching.GRADIENTS
    if torch_private.symbols([value(each).shape[-1] for each in (node, x)]):
        return "the weight has a dynamic size"

    def serves(tokens: int) -> _Kernel | Refusal:
        if isinstance(kernel := kernel_at(max(tokens, 1)), Refusal):
            return kernel
        most = min(kernel[1].max_tokens or MOST_TOKENS, MOST_TOKENS)
        fits = 1 <= tokens <= most
        return kernel if fits else f"the fused kernel takes 1 to {most} tokens, not {tokens}"

    most = tokens = nodes.numel(x) // problem.k
    if isinstance(kernel := serves(tokens), Refusal):
        return kernel
    if torch_private.symbols(value(x)):
        most = len(list(takewhile(lambda n: serves(n) == kernel, range(1, MOST_TOKENS + 1))))
    while (
        _is_view_of_rows(x) and sum(map(bool, map(torch_private.symbols, value(node).shape))) <= 1
    ):
        x, views = argument(x, 0), (*views, x)
    return Linear(node, x, views, weight, problem, arch, kernel, most)


def _is_view_of_rows(node: Node) -> bool:
    if not nodes.is_reshape(node):
        return False
    source = value(argument(node, 0))
    is_dense = torch_private.is_plain(source) and source.dim() > 0 and is_row_major(source)
    return is_dense and nodes.has_shape(node, (*value(node).shape[:-1], source.shape[-1]))
