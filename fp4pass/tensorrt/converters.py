"""Torch-TensorRT converters for the canonical ops. kernels/reference.py defines what they compute.

They expect a node that program.py has settled: its `input_scheme` is the one to apply, and its
`preferences` are the form of the weights.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fp4pass.kernels.operands import Projection
from fp4pass.kernels.reference import OSS_ALPHA, OSS_LIMIT
from fp4pass.lowering import layouts
from fp4pass.ops.experts import OP as EXPERTS
from fp4pass.ops.experts import experts_of
from fp4pass.ops.linear import OP as LINEAR
from fp4pass.ops.operands import projection_of
from fp4pass.tensorrt import compat, support
from fp4pass.tensorrt.network import Network, Value
from fp4pass.tensorrt.projection import project


@functools.cache
def register() -> None:
    converter = compat.torch_tensorrt().conversion.dynamo_tensorrt_converter
    converter(LINEAR.canonical, supports_dynamic_shapes=True)(linear)
    converter(EXPERTS.canonical, supports_dynamic_shapes=True)(experts)


def linear(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Value:
    x, *tensors, format, scheme, form = args
    net, x = Network(context), compat.as_tensorrt(context, x, f"{name}_x")
    (weight,) = layouts.convert([projection_of(format, tensors)], layouts.CHECKPOINT)
    type, native = x.dtype.name, form == support.NATIVE
    if len(x.shape) in (2, 3):  # the ranks that TensorRT quantizes
        return net.cast(project(net, x, weight, scheme, type, native), type)
    y = project(net, net.reshape(x, (-1, weight.k)), weight, scheme, type, native)
    return net.reshape(net.cast(y, type), net.shape_with_last(x, weight.n))


def experts(context: Any, target: Any, args: Sequence[Any], kwargs: Any, name: str) -> Value:
    """Every expert runs on every token, as batched GEMMs, and the routing weighs the results.

    That is E / top_k times the arithmetic that the routing asks for. TensorRT has no grouped GEMM
    for these GPUs, and gathering the chosen experts would copy them, unpacked, for each token.
    """
    *operands, activation, format, scheme, form = args
    net = Network(context)
    x, ids, weights = (compat.as_tensorrt(context, operands[i], f"{name}_{i}") for i in range(3))
    block = experts_of(format, operands[3:], activation)
    block = block.of(layouts.convert(block.projections, layouts.CHECKPOINT))
    type, native = x.dtype.name, form == support.NATIVE

    def through(x: Value, weight: Projection) -> Value:
        return net.cast(project(net, x, weight, scheme, type, native), "FLOAT")

    x, ids, weights = map(net.stack_of_one, (x, ids, weights))
    if block.up is not None:
        gate = None if block.gate is None else through(x, block.gate)
        x = _activate(net, activation, gate, through(x, block.up))
    y = through(x, block.down)  # [E, T, N]

    expert = net.constant(torch.arange(block.num_experts).view(-1, 1, 1))
    hit = net.binary("EQUAL", net.cast(ids, "INT64"), expert)  # [E, T, top_k]
    share = net.reduce("SUM", net.where(hit, net.cast(weights, "FLOAT"), 0.0), [-1])
    # An expert that was not chosen may overflow on this token, and 0 * inf is not 0.
    y = net.where(net.binary("EQUAL", share, 0.0), share, net.mul(y, share))
    return net.cast(net.reduce("SUM", y, [0], keep=False), type)


def _activate(net: Network, activation: str, gate: Value | None, up: Value) -> Value:
    if gate is None:
        return _pointwise(net, activation, up)
    if activation != "swiglu_oss":
        return net.mul(_pointwise(net, activation, gate), up)
    gate = net.binary("MIN", gate, OSS_LIMIT)
    up = net.binary("MAX", net.binary("MIN", up, OSS_LIMIT), -OSS_LIMIT)
    return net.mul(gate, net.activation("SIGMOID", net.mul(gate, OSS_ALPHA)), net.add(up, 1.0))


def _pointwise(net: Network, activation: str, x: Value) -> Value:
    if activation == "silu":
        return net.mul(x, net.activation("SIGMOID", x))
    if activation == "relu2":
        positive = net.activation("RELU", x)
        return net.mul(positive, positive)
    return net.activation({"gelu": "GELU_ERF", "gelu_tanh": "GELU_TANH"}[activation], x)
