"""Recognition's use of torch's private API. tests/recognise/test_foundations.py guards each one."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._guards import tracing
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides, dtype
ASSERT_OP = torch.ops.aten._assert_async.msg


def operator_name(target: Any) -> str | None:
    """Such as "aten::mul", for any overload of it; None for a Python function."""
    if isinstance(target, HigherOrderOperator):
        return f"higher_order::{target.name()}"
    if isinstance(target, OpOverload):
        target = target.overloadpacket
    return str(target._qualified_op_name) if isinstance(target, OpOverloadPacket) else None


def written_arguments(target: Any) -> set[tuple[int, str]] | None:
    """The position and name of each argument that an op may write to; None without a schema."""
    if isinstance(target, OpOverloadPacket):
        overloads = [getattr(target, name) for name in target.overloads()]
    elif isinstance(target, OpOverload):
        overloads = [target]
    else:
        return None
    return {
        (position, argument.name)
        for overload in overloads
        for position, argument in enumerate(overload._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    }


def may_return_alias(target: Any) -> bool:
    """Whether an op's schema lets its result share memory with an argument."""
    return isinstance(target, OpOverload) and any(r.alias_info for r in target._schema.returns)


def hint(size: Any) -> int:
    """The value that a size had when it was traced, without guarding on it; -1 if it had none."""
    if isinstance(size, int):
        return size
    return -1 if size.node.hint is None else int(size.node.hint)


def symbols(traced: Any) -> set[Any]:
    """The dynamic sizes and numbers that a traced value depends on."""
    if isinstance(traced, Tensor):
        traced = list(traced.shape)
    return set(free_symbols(traced))


def is_plain(traced: Any) -> bool:
    """Whether a traced value stands for an ordinary tensor, not for a subclass."""
    return isinstance(traced, FakeTensor)


def mode_of(traced: Tensor) -> FakeTensorMode:
    """The mode in which ops on a traced tensor give traced tensors."""
    assert isinstance(traced, FakeTensor)
    return traced.fake_mode


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Tensors are real in here, whatever is being compiled and whatever the defaults are."""
    with (
        tracing(None),
        unset_fake_temporarily(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        yield


def trace_to_aten(function: Callable[..., Any], layouts: Sequence[Layout]) -> fx.GraphModule:
    """A graph of ATen ops without writes. No tensor is allocated."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        inputs = [torch.empty_strided(shape, strides, dtype=t) for shape, strides, t in layouts]
    functional = torch.func.functionalize(function)
    return make_fx(functional, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def inner_names(traced: Any) -> list[str]:
    """The attributes in which a tensor subclass keeps its tensors."""
    return list(traced.__tensor_flatten__()[0]) if hasattr(traced, "__tensor_flatten__") else []


def inner_tensor_op() -> Any:
    """How an exported program reads a tensor inside a subclass."""
    importlib.import_module("torch.export.custom_ops")
    return torch.ops.export.access_subclass_inner_tensor.default


def copy_input(graph: fx.Graph, original: Any, inner: str | None = None) -> fx.Node:
    """An input of a Dynamo graph as one of `graph`, or else the tensor of that name inside it.

    That is static if its holder is: a CUDA graph would otherwise copy it on every call.
    """
    if inner is None:
        node: Any = graph.node_copy(original)
    else:
        node = graph.placeholder(f"{original.name}_{inner}")
        node.meta["example_value"] = getattr(original.meta["example_value"], inner)
        node.meta["tensor_dict"] = original.meta.get("tensor_dict", {})
    node._dynamo_source = None if inner else original._dynamo_source
    return cast(fx.Node, node)


def write_count(tensor: Tensor) -> int:
    """Grows with each write, except through `.data` and under `inference_mode`."""
    return 0 if tensor.is_inference() else int(tensor._version)
