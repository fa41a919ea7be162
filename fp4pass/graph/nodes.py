"""Reading FX nodes alike, whether Dynamo recorded Python calls or export recorded ATen ops."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fp4pass import torch_private


class Unproved(Exception):
    """Why a layer is left as it is: a sentence for the report. It never reaches the user."""


FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
CASTS = {"to", "_to_copy", "type", "type_as", "float", "half", "bfloat16", "int", "long"}
# These keep the elements in row-major order, unless `view` is given a dtype.
RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
RESHAPES |= {"view_as", "reshape_as", "contiguous", "clone"}


def op_name(node: Node) -> str:
    """One name for `torch.mul`, `x.mul`, `operator.mul` and `aten.mul.Tensor`.

    Anything from outside torch has its namespace in front, so it is not taken for a namesake.
    """
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return f"fx::{node.op}"
    if name := torch_private.operator_name(node.target):
        return name.removeprefix("aten::")
    module = getattr(getattr(node.target, "__objclass__", node.target), "__module__", None) or ""
    name = getattr(node.target, "__name__", "")
    known = module.split(".")[0] in ("torch", "operator", "_operator", "builtins", "math")
    return name if known else f"python::{name}"


def argument(node: Node, position: int, *names: str, default: Any = None) -> Any:
    if position < len(node.args):
        return node.args[position]
    return next((node.kwargs[name] for name in names if name in node.kwargs), default)


def value(node: Any) -> Any:
    """What tracing recorded for a node, if anything."""
    if not isinstance(node, Node):
        return None
    return node.meta.get("val", node.meta.get("example_value"))


def value_key(node: Node) -> str:
    """Where in `meta` its tracer keeps that."""
    return "val" if "val" in node.meta else "example_value"


def is_tensor(node: Any) -> bool:
    return isinstance(value(node), Tensor)


def dtype_of(node: Any) -> torch.dtype:
    dtype: torch.dtype = value(node).dtype
    return dtype


def shape_of(node: Any) -> tuple[int, ...]:
    """The shape as it was traced. Asking does not make a dynamic size static."""
    return tuple(map(torch_private.hint, value(node).shape))


def numel(node: Node) -> int:
    return math.prod(shape_of(node))


def is_float(node: Any) -> bool:
    return is_tensor(node) and dtype_of(node) in FLOATS


def is_scalar(node: Node) -> bool:
    return is_tensor(node) and all(isinstance(s, int) and s == 1 for s in value(node).shape)


def is_cast(node: Node) -> bool:
    """A change of dtype that keeps the values, up to rounding to 16 bits."""
    source = argument(node, 0)
    if op_name(node) not in CASTS or not (is_tensor(node) and is_tensor(source)):
        return False
    dtypes = {dtype_of(node), dtype_of(source)}
    alike = dtypes <= set(FLOATS) or dtypes <= set(INDICES)
    return alike and value(node).device == value(source).device


def is_reshape(node: Node) -> bool:
    source = argument(node, 0)
    return op_name(node) in RESHAPES and is_tensor(source) and dtype_of(node) == dtype_of(source)


def swaps_last_axes(node: Node) -> bool:
    name, rank = op_name(node), len(shape_of(node))
    if name == "transpose":
        axes = argument(node, 1, "dim0") % rank, argument(node, 2, "dim1") % rank
        return sorted(axes) == [rank - 2, rank - 1]
    if name == "permute":
        order = [*node.args[1:]] if len(node.args) > 2 else list(argument(node, 1, "dims"))
        return order == [*range(rank - 2), rank - 1, rank - 2]
    name = str(node.args[1]) if name == "getattr" else name
    return name == "mT" or (rank == 2 and name in ("t", "T", "numpy_T"))


def is_metadata_check(node: Node) -> bool:
    """Export puts one before each cast. It reads no values, but would keep dead code alive."""
    return op_name(node) == "_assert_tensor_metadata"


def readers(node: Node) -> list[Node]:
    """The users of a node that see its values."""
    return [user for user in node.users if node in operands(user)]


def operands(node: Node) -> list[Node]:
    """The inputs whose values a node reads, unlike `x` in `w.type_as(x)` or `x.size()`."""
    name, inputs = op_name(node), node.all_input_nodes
    if name in ("type_as", "view_as", "reshape_as", "expand_as", "to"):
        return inputs[:1]
    asks_size = name in ("size", "sym_size", "numel", "sym_numel", "dim", "stride")
    asks_size |= name == "getattr" and node.args[1] in ("shape", "dtype", "device")
    if asks_size or name.startswith("new_") or name.endswith("_like") or is_metadata_check(node):
        return inputs[1:]
    return inputs


def nearby(start: Node, limit: int, forwards: bool = False) -> Iterator[Node]:
    """Up to `limit` ancestors or descendants, nearest first, beginning with `start`."""
    queue = [start]
    for node in queue:
        yield node
        step = readers(node) if forwards else operands(node)
        queue += [other for other in step if other not in queue][: limit - len(queue)]


def show(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
