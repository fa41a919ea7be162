"""A recognised weight, whatever it was recognised from, and its operands for the canonical ops."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import Unproved, numel, shape_of, value
from fp4pass.kernels.operands import FP8_CHANNEL, FP8_TENSOR, Format
from fp4pass.recognise.matmuls import Matmul

aten = torch.ops.aten
_DIVISIONS = {"div", "truediv", "__rtruediv__", "__rdiv__", "reciprocal"}


class Factor(NamedTuple):
    """Part of the global scale: `node ** power`, with one value per expert, per row or in all."""

    node: Node
    power: int = 1
    per_row: bool = False
    is_late: bool = False  # the source applies it after the matmul
    is_given: bool = False  # it comes from the call's arguments, which need not be finite

    @property
    def may_be_infinite(self) -> bool:
        """Stored scales are finite, but a division, its own or an earlier one, may be by zero."""
        makers = map(nodes.op_name, nodes.nearby(self.node, 16))
        return self.is_given or self.power < 0 or not _DIVISIONS.isdisjoint(makers)


@dataclass(frozen=True)
class Parts:
    """The tensors of a weight, as nodes shaped for the ops."""

    data: Node
    scale: Node | None  # of the blocks; FP8 with a scale for each row or in all has only factors
    factors: tuple[Factor, ...] = ()
    gain: float = 1.0  # a literal factor
    input_scale: Node | None = None

    def times(self, *factors: Factor) -> "Parts":
        return dataclasses.replace(self, factors=self.factors + factors)


@dataclass(frozen=True)
class Weight:
    format: Format  # fp8_tensor becomes fp8_channel if a factor turns out to be per row
    n: int
    k: int
    parts: Callable[[Builder], Parts]
    stored: tuple[Node, ...]  # what `parts` reads
    covered: tuple[Node, ...]  # what the source computed the weight with
    experts: int = 0
    ids: Node | None = None  # the source gathered these experts, one for each row of its input
    scheme: str = "16bit"
    has_global_scale: bool = False
    high_nibble_first: bool = False


class Operands(NamedTuple):
    data: Node
    scale: Node
    global_scale: Node | None
    input_scale: Node | None
    bias: Node | None


def operands(
    build: Builder, weight: Weight, parts: Parts, bias: Node | None = None, per_row: bool = False
) -> tuple[Format, Operands]:
    """Build a projection's operands. `per_row` asks for fp8_channel where fp8_tensor would do."""
    stack = (weight.experts,) if weight.experts else ()
    per_row = (per_row and parts.scale is None) or any(f.per_row for f in parts.factors)
    product = _product(build, parts, (*stack, weight.n) if per_row else stack)
    input_scale = parts.input_scale
    if input_scale is not None:
        input_scale = _spread(build, build.cast(input_scale, torch.float32), stack)
    if parts.scale is not None:
        return weight.format, Operands(parts.data, parts.scale, product, input_scale, bias)
    assert product is not None
    format = FP8_CHANNEL if per_row else FP8_TENSOR
    return format, Operands(parts.data, product, None, input_scale, bias)


def _product(build: Builder, parts: Parts, shape: tuple[int, ...]) -> Node | None:
    """Multiply the factors into a float32 scale of `shape`. A lone float32 one is only viewed.

    The kernels scale the finished sum, so an infinite scale gives an infinity. Where the source
    scaled the weights by it, it summed infinities of both signs, so that scale becomes NaN.
    """
    is_wide = any(nodes.dtype_of(factor.node) == torch.float64 for factor in parts.factors)

    def times(product: Node | None, factors: list[Factor]) -> Node | None:
        for factor in sorted(factors, key=lambda factor: -factor.power):
            node = build.cast(factor.node, torch.float64 if is_wide else torch.float32)
            node, multiplies = _spread(build, node, shape), factor.power > 0
            for _ in range(abs(factor.power)):
                if product is None:
                    product = node if multiplies else build(aten.reciprocal.default, node)
                else:
                    product = build(
                        aten.mul.Tensor if multiplies else aten.div.Tensor, product, node
                    )
        return product

    early = [factor for factor in parts.factors if not factor.is_late]
    product = times(None, early)
    if any(factor.may_be_infinite for factor in early):
        product = build(aten.nan_to_num.default, product, math.nan, math.nan, math.nan)
    product = times(product, [factor for factor in parts.factors if factor.is_late])
    if product is None:
        return build.full(shape, parts.gain) if parts.scale is None or parts.gain != 1 else None
    product = product if parts.gain == 1 else build(aten.mul.Tensor, product, parts.gain)
    return build.cast(product, torch.float32)


def _spread(build: Builder, node: Node, shape: tuple[int, ...]) -> Node:
    """Broadcast one value, or one for each expert, to a dense tensor of `shape`."""
    if numel(node) == torch.Size(shape).numel():
        node = build.reshape(node, *shape)
        dense = shape_of(node)[-1:] in ((), (1,)) or torch_private.hint(value(node).stride(-1)) == 1
        return node if dense else build.contiguous(node)
    column = build.reshape(node, numel(node), *(1,) * (len(shape) - 1))
    return build.contiguous(build(aten.expand.default, column, list(shape)))


def check_frozen(flow: Flow, tensors: tuple[Node, ...], result: Node) -> None:
    """Refuse weights that are written to or trained: the ops read them late, with no gradient."""
    if any(flow.writers(node) for node in tensors):
        raise Unproved("a tensor that its weight is stored in is written to")
    if any(flow.needs_gradient(node, result) for node in tensors):
        raise Unproved("a tensor that its weight is stored in needs a gradient")


def check_private(flow: Flow, body: Sequence[Node], matmul: Matmul) -> None:
    """Refuse a dequantized weight that has other uses, since it would be expanded anyway."""
    inside = {*body, matmul.node}
    for node in body:
        if not (nodes.is_float(node) and flow.is_packed(node)):
            continue
        if not inside.issuperset(flow.writers(node)):
            raise Unproved("its dequantized weight is written to")
        if not inside.issuperset(nodes.readers(node)) or node is matmul.x:
            raise Unproved("its dequantized weight is used again elsewhere")
