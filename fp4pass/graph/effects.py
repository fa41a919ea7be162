"""What a call writes to, and whose memory its result may share.

A call is presumed to write to all of its inputs, and to return any of them, unless a schema or a
list below says otherwise. A custom op's schema is trusted. ATen's are incomplete: a composite op
may return its input (`dropout`, `type_as`), and the norms update running statistics.
"""

import inspect
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import nodes, signatures
from fp4pass.graph.nodes import argument, nodes_in, op_name, value


def _names(text: str) -> set[str]:
    return set(text.split())


_BINARY = _names("add sub mul truediv floordiv mod pow matmul and or xor lshift rshift")
_IN_PLACE = {"setitem", *(f"i{name}" for name in _BINARY)}
_IN_PLACE |= {f"__{name}__" for name in _IN_PLACE}
_OPERATORS = _BINARY | _names("and_ or_ not_ neg invert abs eq ne lt le gt ge")
_OPERATORS |= {f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")}
# Composite ops and Python functions that only read, and return new memory.
_FRESH = _OPERATORS | _names(
    """
    linear bilinear conv1d conv2d conv3d scaled_dot_product_attention grouped_mm tensordot outer
    relu relu6 leaky_relu elu selu celu silu mish glu hardtanh hardswish hardsigmoid sigmoid tanh
    softmax log_softmax layer_norm rms_norm group_norm normalize norm embedding one_hot pad kron
    square ldexp where clip max min multiply divide true_divide subtract negative absolute isfinite
    repeat_interleave tile concat concatenate hstack vstack argsort take_along_dim tensor new_tensor
    size dim ndimension numel nelement stride element_size is_contiguous item tolist
    """
)
# Primitive ops that may return their input or a view of it, though their schemas deny it.
UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes dequantize lift")
# Those that only read, but may return an input or a view of it.
_ALIASING = nodes.CASTS | UNDECLARED_VIEWS
_ALIASING |= _names(
    """
    getitem __getitem__ getattr _get_data_attr export::access_subclass_inner_tensor pos as_tensor
    double short char byte bool cpu cuda detach_ requires_grad_ split einsum
    dropout alpha_dropout feature_dropout
    """
)


class Effects(NamedTuple):
    written: Sequence[Node]
    aliased: Sequence[Node]


def known(node: Node) -> Effects | None:
    """The effects of a node, or None if they must be presumed."""
    if node.op in ("placeholder", "get_attr", "output"):
        return Effects((), ())
    name, out = op_name(node), _outputs(node)
    if inspect.isfunction(node.target):
        if not (name in _FRESH or name in _ALIASING) or argument(node, "max_norm") is not None:
            return None
        out = nodes_in(argument(node, 0 if argument(node, "inplace") else "out"))
    if name in _IN_PLACE:
        out = nodes_in(argument(node, 0))
    elif name in _ALIASING:
        return Effects(out, out if _copies(node) else [*out, *nodes.operands(node)])
    elif name not in _FRESH:
        return _declared(node, out)
    return Effects(out, out)


def _outputs(node: Node) -> list[Node]:
    """What a call is given by keyword to write to: `out`, or ATen's `values` and `indices`."""
    ops = signatures.overloads(node.target, op_name(node)) if node.kwargs else ()
    keys = {p.name for op in ops for p in torch_private.parameters(op) if p.written}
    return nodes_in([node.kwargs.get(key) for key in {"out", *keys}])


def _declared(node: Node, out: list[Node]) -> Effects | None:
    ops = signatures.overloads(node.target, op_name(node))
    if not ops or not all(map(torch_private.declares_writes, ops)):
        return None
    parameters = [p for op in ops for p in torch_private.parameters(op)]
    written = out + nodes_in(
        [argument(node, key) for key in {p.name for p in parameters if p.written}]
    )
    marked = nodes_in([argument(node, key) for key in {p.name for p in parameters if p.aliased}])
    if marked or all(map(torch_private.declares_aliases, ops)):
        return Effects(written, out + marked)
    return Effects(written, out or nodes.operands(node))


def _copies(node: Node) -> bool:
    """Whether this call of an op that may return its input is sure not to."""
    name, source = op_name(node), value(argument(node, 0))
    if name == "einsum":  # of one tensor it can be a view
        return len(argument(node, 1)) > 1
    if not (torch_private.is_plain(source) and nodes.is_tensor(node)):
        return False
    if name in ("getitem", "__getitem__"):
        indices = map(value, nodes_in(argument(node, 1)))
        return any(isinstance(index, Tensor) and index.dim() > 0 for index in indices)
    converts = (source.dtype, source.device) != (nodes.dtype_of(node), value(node).device)
    return name != "getattr" and (converts or argument(node, "copy") is True)
