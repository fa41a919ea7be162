"""Reading an RMSNorm backwards from its result.

    x * rsqrt(mean(x^2) + eps) * weight,   or the same with (offset + weight)

Operands may come in either order, with casts to float32 and back anywhere.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.fusion.epilogues import squared
from fp4pass.graph.nodes import (
    argument,
    arguments,
    axes,
    dtype_of,
    has_shape,
    is_cast,
    is_tensor,
    op_name,
    operands,
    value,
)


class RmsNorm(NamedTuple):
    x: Node
    weight: Node
    eps: float
    offset: float
    nodes: list[Node]  # all between those two and the result, which is among them


def read(result: Node) -> RmsNorm | None:
    if torch_private.symbols(value(result).shape[-1:]):
        return None
    reader = Reader(result)
    for x, eps, scale in reader.factors(result):
        for weight, offset in reader.scales(scale):
            return RmsNorm(x, weight, eps, offset, between({x, weight}, result))
    return None


class Reader:
    """Each method yields every reading that fits."""

    def __init__(self, result: Node) -> None:
        self.traced = value(result)

    def factors(self, node: Node) -> Iterator[tuple[Node, float, Any]]:
        """Yield x, eps, and what the normalized x is multiplied by."""
        if call := self._op(node, "rms_norm"):
            x, eps = self._stored(argument(call, 0)), argument(call, "eps")
            is_last_axis = len(torch_private.leaves(argument(call, "normalized_shape"))) == 1
            is_last_axis &= not isinstance(argument(call, "normalized_shape"), Node)
            if x and is_last_axis and isinstance(eps, float):
                yield x, eps, argument(call, "weight")
        for normalized, scale in self._operands(node, "mul"):
            for factor, root in self._operands(normalized, "mul"):
                if x := self._stored(factor):
                    yield from ((x, eps, scale) for eps in self._epsilons(root, x))

    def scales(self, node: Any) -> Iterator[tuple[Node, float]]:
        """Yield the weight and the offset of `offset + weight`."""
        for term, offset in (*self._operands(node, "add"), (node, 0)):
            weight = self._stored(term, self.traced.shape[-1:])
            if weight and isinstance(offset, int | float):
                yield weight, float(offset)

    def _epsilons(self, node: Any, x: Node) -> Iterator[float]:
        """Yield the eps of `rsqrt(mean(x^2) + eps)`."""
        root = self._op(node, "rsqrt")
        for term, eps in self._operands(root and argument(root, 0), "add"):
            mean = self._op(term, "mean")
            if mean and isinstance(eps, float) and _keeps_last_axis_as_one(mean):
                square = self._uncast(argument(mean, 0))
                if square and self._stored(squared(square)) is x:
                    yield eps

    def _operands(self, node: Any, name: str) -> list[tuple[Any, Any]]:
        """The two operands of a commutative op, in both orders."""
        op = self._op(node, name)
        if op is None or len(arguments(op)) != 2:
            return []
        a, b = arguments(op)
        return [(a, b), (b, a)]

    def _op(self, node: Any, name: str) -> Node | None:
        found = self._uncast(node)
        return found if found and op_name(found) == name else None

    def _uncast(self, node: Any, until: torch.dtype | None = None) -> Node | None:
        """Look through casts. None if one is to a type other than float32 or the result's."""
        while is_tensor(node) and dtype_of(node) in (self.traced.dtype, torch.float32):
            if not is_cast(node) or dtype_of(node) == until:
                assert isinstance(node, Node)
                return node
            node = argument(node, 0)
        return None

    def _stored(self, node: Any, shape: torch.Size | None = None) -> Node | None:
        """The tensor before any widening, if the kernel can read it. By default shaped like x."""
        found = self._uncast(node, self.traced.dtype)
        fits = has_shape(found, shape or self.traced.shape) and dtype_of(found) == self.traced.dtype
        return found if fits else None


def _keeps_last_axis_as_one(mean: Node) -> bool:
    return axes(mean, "dim") == [value(mean).dim() - 1] and argument(mean, "keepdim") is True


def between(inputs: set[Node], result: Node) -> list[Node]:
    found = [result]
    for node in found:
        sources = operands(node)
        found += [source for source in sources if source not in inputs and source not in found]
    return found
