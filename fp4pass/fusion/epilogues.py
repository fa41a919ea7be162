"""Reading the pointwise ops that follow a linear. Each must be the only use of what it follows."""

from typing import NamedTuple

from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph.build import is_row_major
from fp4pass.graph.nodes import (
    argument,
    arguments,
    dtype_of,
    has_shape,
    is_metadata_check,
    op_name,
    value,
)

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


class Activation(NamedTuple):
    name: str
    nodes: list[Node]  # the last is its result


class Paired(NamedTuple):
    """The result of an op of two tensors, and its other operand."""

    result: Node
    other: Node


def activation_of(linear: Node) -> Activation | None:
    node = _only_use(linear)
    if node is None:
        return None
    name = op_name(node)
    if name == "silu":
        return Activation(name, [node])
    if name == "gelu":
        return Activation(_GELUS[argument(node, "approximate")], [node])
    square = _only_use(node) if name == "relu" else None
    if square is not None and squared(square) is node:
        return Activation("relu2", [node, square])
    return None


def product_with(node: Node) -> Paired | None:
    return _paired(node, "mul")


def addend_of(node: Node) -> Paired | None:
    """Read the addition of a residual of the same shape, or of a bias."""
    found = _paired(node, "add")
    if found is None:
        return None
    shape = value(node).shape
    fits = has_shape(found.other, shape) or has_shape(found.other, shape[-1:])
    return found if fits and dtype_of(found.other) == dtype_of(node) else None


def squared(node: Node) -> Node | None:
    """The base, if a node is `square(x)`, `x ** 2` or `x * x`."""
    if (name := op_name(node)) not in ("square", "pow", "mul"):
        return None
    base, *rest = arguments(node)
    is_square = (name, *rest) in (("square",), ("pow", 2), ("mul", base))
    return base if is_square and isinstance(base, Node) else None


def uses(node: Node) -> list[Node]:
    """The users that keep a node in the graph, including those that only ask for its shape."""
    return [user for user in node.users if not is_metadata_check(user)]


def _paired(node: Node, name: str) -> Paired | None:
    result = _only_use(node)
    if result is None or op_name(result) != name or len(arguments(result)) != 2:
        return None
    others = [other for other in result.all_input_nodes if other is not node]
    return Paired(result, others[0]) if others else None


def _only_use(node: Node) -> Node | None:
    """A node's only user, if that has the dtype and the layout of a kernel's output."""
    found = uses(node)
    if len(found) != 1 or not torch_private.is_plain(traced := value(found[0])):
        return None
    return found[0] if traced.dtype == dtype_of(node) and is_row_major(traced) else None
