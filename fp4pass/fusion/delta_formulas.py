"""Reading what a gated delta net has around its rule, backwards from each result.

    q, k, v  =  the channels of a convolution's result, in that order
    g        =  -exp(a_log) * softplus(a + dt_bias)
    beta     =  sigmoid(b)
    result   =  rms_norm(out) * weight * silu(z)

Operands may come in either order, with casts to float32 and back. Only values are read here:
delta_layer.py looks at writes and at other readers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fp4pass import torch_private
from fp4pass.fusion import norms
from fp4pass.graph import nodes
from fp4pass.graph.nodes import argument, arguments, dtype_of, has_shape, op_name, value

_SPLITS = {"split", "split_with_sizes", "tensor_split", "chunk"}
VIEWS = _SPLITS | nodes.RESHAPES | {"getitem", "slice", "narrow", "transpose", "permute", "alias"}


class Gates(NamedTuple):
    a: Node
    a_log: Node
    dt_bias: Node
    b: Node


class GatedNorm(NamedTuple):
    z: Node  # in any shape
    weight: Node
    eps: float


def split_from(query: Node, key: Node, values: Node) -> Node | None:
    """The [B, T, C] whose channels are just these three, each [B, T, heads, width].

    They are views of it, so their strides and offsets say which elements they hold, however they
    were spelled.
    """
    whole, first = _viewed(query), 0
    if not torch_private.is_plain(traced := value(whole)) or traced.dim() != 3:
        return None
    for node in (query, key, values):
        part = value(node)
        if _viewed(node) is not whole or part.untyped_storage() is not traced.untyped_storage():
            return None
        heads, width = part.shape[2:]
        strides = (*traced.stride()[:2], width * traced.stride(2), traced.stride(2))
        facts = [part.storage_offset() == traced.storage_offset() + first * traced.stride(2)]
        for size, stride, expected in zip(part.shape, part.stride(), strides, strict=True):
            facts.append(statically_known_true(size == 1) or stride == expected)
        fits = part.dtype == traced.dtype and has_shape(node, (*traced.shape[:2], heads, width))
        if not fits or not all(map(statically_known_true, facts)):
            return None
        first += heads * width
    return whole if statically_known_true(first == traced.shape[2]) else None


def _viewed(node: Node) -> Node:
    while op_name(node) in VIEWS:
        node = argument(node, 0)
    return node


class Formulas(norms.Reader):
    """For a layer whose result is the node that it is made with."""

    def gates(self, g: Node, beta: Node) -> Gates | None:
        shape = value(g).shape
        g, beta = _source(g), _source(beta)
        b = self._operand(self._inside(beta, "sigmoid"), shape)
        for negated, softplus in self._operands(g, "mul"):
            a_log = self._operand(self._inside(self._inside(negated, "neg"), "exp"), shape[2:])
            for term, other in self._operands(self._inside(softplus, "softplus"), "add"):
                a, dt_bias = self._operand(term, shape), self._operand(other, shape[2:])
                if a and a_log and dt_bias and b:
                    return Gates(a, a_log, dt_bias, b)
        return None

    def gated_norm(self, result: Node, out: Node) -> GatedNorm | None:
        """Read `result` as the norm of each head of `out`, in any shape that keeps heads whole."""
        width = value(out).shape[-1:]
        if not has_shape(result, (*self.traced.shape[:-1], *width)):
            return None
        for normed, silu in self._operands(result, "mul"):
            z = self._operand(self._inside(silu, "silu"), self.traced.shape)
            for x, eps, scale in self.factors(normed):
                weight = self._operand(scale, width)
                if z and weight and _source(x) is out:
                    return GatedNorm(_source(z), weight, eps)
        return None

    def _inside(self, node: Any, name: str) -> Any:
        """The argument of a call that has no other."""
        call = self._op(node, name)
        return argument(call, 0) if call and len(arguments(call)) == 1 else None

    def _operand(self, node: Any, shape: Sequence[Any]) -> Node | None:
        """The tensor before any widening. It may be in float32, unlike a linear's operands."""
        found = self._uncast(node, self.traced.dtype)
        return found if has_shape(found, shape) else None


def _source(node: Node) -> Node:
    """The earliest node that has the same elements in the same order."""
    while earlier := _rearranged(node):
        node = earlier
    return node


def _rearranged(node: Node) -> Node | None:
    """What a node is a reshape of, or equal to: by an idle cast, join or split."""
    source: Node
    if nodes.is_reshape(node) or nodes.is_cast(node):
        source = argument(node, 0)
    elif op_name(node) == "cat" and len(parts := nodes.nodes_in(argument(node, 0))) == 1:
        source = parts[0]
    elif op_name(node) == "getitem" and op_name(split := argument(node, 0)) in _SPLITS:
        source = argument(split, 0)
    else:
        return None
    is_whole = nodes.is_reshape(node) or has_shape(source, value(node).shape)
    return source if is_whole and dtype_of(source) == dtype_of(node) else None
