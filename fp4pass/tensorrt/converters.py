"""Torch-TensorRT converters for the canonical ops, those of layer_ops.py, and a few of torch's.

A canonical op must have been settled by program.py: its `input_scheme` is the one to apply, and its
`preferences` are the form of the weights.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fp4pass.lowering import layouts
from fp4pass.ops.experts import OP as EXPERTS
from fp4pass.ops.experts import experts_of
from fp4pass.ops.linear import OP as LINEAR
from fp4pass.ops.operands import projection_of
from fp4pass.tensorrt import compat, layer_ops, recurrence, support
from fp4pass.tensorrt import experts as moe
from fp4pass.tensorrt.network import Network, Size, Value
from fp4pass.tensorrt.projection import project

# It hides a key as well as the type's least value does, and stays finite when a kernel scales it.
_MASKED = -(2.0**15)
_NARROWED = (torch.bfloat16, torch.int64)  # to int32, by the `where` of Torch-TensorRT 2.11


@functools.cache
def register() -> None:
    conversion = compat.torch_tensorrt().conversion
    converter = conversion.dynamo_tensorrt_converter
    for op, function in {
        LINEAR.canonical: linear,
        EXPERTS.canonical: experts,
        layer_ops.SCAN: scan,
        layer_ops.ATTENTION: attention,
        layer_ops.WRITTEN: written,
        layer_ops.PREFIX: prefix,
        torch.sym_max: larger_size,
        torch.ops.aten.gather.default: gather,
    }.items():
        converter(op, supports_dynamic_shapes=True)(function)
    converter(
        torch.ops.aten.where.self,
        capability_validator=lambda node, settings: node.meta["val"].dtype in _NARROWED,
        priority=conversion.ConverterPriority.HIGH,
        supports_dynamic_shapes=True,
    )(where)


def linear(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Value:
    x, *tensors, format, scheme, form = args
    net, x = Network(context), compat.as_tensorrt(context, x, f"{name}_x")
    (weight,) = layouts.convert([projection_of(format, tensors)], layouts.CHECKPOINT)
    type, native = x.dtype.name, form == support.NATIVE
    if len(x.shape) in (2, 3):  # the ranks that TensorRT quantizes
        return net.cast(project(net, x, weight, scheme, type, native), type)
    y = project(net, net.reshape(x, (-1, weight.k)), weight, scheme, type, native)
    return net.reshape(net.cast(y, type), (*net.sizes(x)[:-1], weight.n))


def experts(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Value:
    *operands, activation, format, scheme, form = args
    net = Network(context)
    x, ids, weights = _values(context, operands[:3], name)
    block = experts_of(format, operands[3:], activation)
    block = block.of(layouts.convert(block.projections, layouts.CHECKPOINT))
    if form == support.GATHER:
        return moe.gathered(net, x, ids, weights, block)
    return moe.every(net, x, ids, weights, block, scheme)


def scan(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Sequence[Value]:
    return tuple(recurrence.scan(Network(context), *_values(context, args, name)))


def attention(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Value:
    net, (query, key, value, mask) = Network(context), _values(context, args, name)
    mask, lengths = net.binary("MAX", mask, _MASKED), None
    if (capacity := key.shape[2]) not in (-1, mask.shape[3]):  # a whole static cache
        lengths = net.full(net.size(query, 0), net.size(mask, 3))
        mask = net.resize(mask, 3, capacity, fill=_MASKED)
    return net.attention(query, key, value, mask, lengths)


def written(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Value:
    net, (cache, new, start) = Network(context), args
    return net.update_cache(cache, new, net.full(net.size(new, 0), _size(net, start)))


def prefix(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Value:
    net, (cache, length) = Network(context), args
    return net.resize(cache, 2, _size(net, length))


def larger_size(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Value:
    net = Network(context)
    varying, other = sorted(args, key=lambda size: isinstance(size, int))
    return net.binary("MAX", _size(net, varying), _size(net, other))


def gather(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Value:
    """Many routers need it, and Torch-TensorRT's takes only fixed sizes."""
    x, index = _values(context, (args[0], args[2]), name)
    return Network(context).take_along(x, index, args[1])


def where(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Value:
    net, operands = Network(context), _values(context, args, name)
    rank = max(len(x.shape) for x in operands)
    type = "BF16" if any(x.dtype.name == "BF16" for x in operands) else "INT64"
    condition, x, other = (net.with_rank(x, rank) for x in operands)
    return net.where(net.cast(condition, "BOOL"), net.cast(x, type), net.cast(other, type))


def _values(context: Any, args: Sequence[Any], name: str) -> list[Value]:
    return [compat.as_tensorrt(context, arg, f"{name}_{i}") for i, arg in enumerate(args)]


def _size(net: Network, number: Any) -> Size:
    return number if isinstance(number, int) else net.reshape(net.cast(number, "INT64"), (1,))
