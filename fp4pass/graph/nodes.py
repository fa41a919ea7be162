"""Reading FX nodes alike, whether Dynamo recorded Python calls or export recorded ATen ops.

Matchers read a call through `argument`, `arguments` and `axes`, and never through `node.args`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fp4pass import torch_private
from fp4pass.graph import signatures


class Unproved(Exception):
    """Why a layer is left as it is: a sentence for the report. It never reaches the user."""


FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
CASTS = {"to", "_to_copy", "type", "type_as", "float", "half", "bfloat16", "int", "long"}
# These keep the elements in row-major order, unless `view` is given a dtype.
RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
RESHAPES |= {"view_as", "reshape_as", "contiguous", "clone"}


def op_name(node: Any) -> str:
    """One name for `torch.mul`, `x.mul`, `operator.mul` and `aten.mul.Tensor`.

    Anything from outside torch has its namespace in front, so it is not taken for a namesake.
    A literal has the empty name.
    """
    if not isinstance(node, Node):
        return ""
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


def argument(node: Node, key: int | str) -> Any:
    """A call's argument or its default, by position or by name. None if there is neither."""
    if key == 0 and node.args and isinstance(node.args[0], Node):
        return node.args[0]
    found = (arg for i, (parameter, arg) in enumerate(_bound(node)) if key in (i, parameter.name))
    return next(found, None)


def arguments(node: Node) -> tuple[Any, ...]:
    """A call's arguments in the order of its parameters, up to the last that is not a default."""
    bound = _bound(node)
    while bound and not isinstance(bound[-1][1], Node) and bound[-1][1] == bound[-1][0].default:
        bound.pop()
    return tuple(arg for _, arg in bound)


def axes(node: Node, *keys: int | str) -> list[int] | None:
    """The axes of its first argument that a call names, from 0 up. None unless all are literals."""
    given = torch_private.leaves([argument(node, key) for key in keys])
    source = argument(node, 0)
    if not is_tensor(source) or not all(isinstance(axis, int) for axis in given):
        return None
    return [axis % max(value(source).dim(), 1) for axis in given]


def _bound(node: Node) -> list[tuple[torch_private.Parameter, Any]]:
    return signatures.bind(node.target, op_name(node), node.args, node.kwargs)


def nodes_in(nested: Any) -> list[Node]:
    found: list[Node] = []
    fx.map_arg(nested, found.append)
    return found


def value(node: Any) -> Any:
    """What tracing recorded for a node, if anything."""
    if not isinstance(node, Node):
        return None
    return node.meta.get("val", node.meta.get("example_value"))


def value_key(node: Node) -> str:
    """The key in `node.meta` under which its tracer records the value."""
    return "val" if "val" in node.meta else "example_value"


def is_tensor(node: Any) -> bool:
    return isinstance(value(node), Tensor)


def is_number(node: Node) -> bool:
    return isinstance(value(node), int | float | torch.SymInt | torch.SymFloat | torch.Size)


def dtype_of(node: Any) -> torch.dtype:
    dtype: torch.dtype = value(node).dtype
    return dtype


def shape_of(node: Any) -> tuple[int, ...]:
    """The shape as it was traced. Asking does not make a dynamic size static."""
    return tuple(map(torch_private.hint, value(node).shape))


def numel(node: Node) -> int:
    return math.prod(shape_of(node))


def has_shape(node: Any, shape: Sequence[Any]) -> bool:
    """Whether a node is a plain tensor of this shape, for all values of the dynamic sizes."""
    traced = value(node)
    if not torch_private.is_plain(traced) or traced.dim() != len(shape):
        return False
    return all(statically_known_true(a == b) for a, b in zip(traced.shape, shape, strict=True))


def is_float(node: Any) -> bool:
    return is_tensor(node) and dtype_of(node) in FLOATS


def is_scalar(node: Node) -> bool:
    return is_tensor(node) and all(isinstance(s, int) and s == 1 for s in value(node).shape)


def is_cast(node: Any) -> bool:
    """Whether a node converts between float types or between index types, on one device."""
    if op_name(node) not in CASTS or not (
        is_tensor(node) and is_tensor(source := argument(node, 0))
    ):
        return False
    dtypes = {dtype_of(node), dtype_of(source)}
    alike = dtypes <= set(FLOATS) or dtypes <= set(INDICES)
    return alike and value(node).device == value(source).device


def is_reshape(node: Any) -> bool:
    if op_name(node) not in RESHAPES or not is_tensor(source := argument(node, 0)):
        return False
    return dtype_of(node) == dtype_of(source)


def swaps_last_axes(node: Any) -> bool:
    if not is_tensor(node) or (rank := value(node).dim()) < 2:
        return False
    name = op_name(node)
    if name == "transpose":
        return sorted(axes(node, 1, 2) or ()) == [rank - 2, rank - 1]
    if name == "permute":
        return axes(node, 1) == [*range(rank - 2), rank - 1, rank - 2]
    name = argument(node, 1) if name == "getattr" else name
    return name == "mT" or (rank == 2 and name in ("t", "T", "numpy_T"))


def is_metadata_check(node: Node) -> bool:
    """Whether it is the assertion that export puts before a cast, which reads no values."""
    return op_name(node) == "_assert_tensor_metadata"


def readers(node: Node) -> list[Node]:
    """The users of a node that see its values."""
    return [user for user in node.users if node in operands(user)]


def operands(node: Node) -> list[Node]:
    """The inputs whose values a node reads, unlike `x` in `w.type_as(x)` or `x.size()`."""
    name = op_name(node)
    if name in ("type_as", "view_as", "reshape_as", "expand_as", "to"):
        return nodes_in(argument(node, 0))
    asks_size = name in ("size", "sym_size", "numel", "sym_numel", "dim", "stride")
    asks_size |= name == "getattr" and argument(node, 1) in ("shape", "dtype", "device")
    copies_layout = "::" not in name and (name.startswith("new_") or name.endswith("_like"))
    if asks_size or copies_layout or is_metadata_check(node):
        return nodes_in(arguments(node)[1:])
    return node.all_input_nodes


def nearby(start: Node, limit: int, forwards: bool = False) -> Iterator[Node]:
    """Up to `limit` ancestors or descendants, nearest first, beginning with `start`."""
    queue = [start]
    for node in queue:
        yield node
        step = readers(node) if forwards else operands(node)
        queue += [other for other in step if other not in queue][: limit - len(queue)]


def show(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
