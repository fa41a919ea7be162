"""TensorRT's layers as functions of tensors, so that the converters read as formulas."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp4pass.tensorrt import compat

Value = Any  # a tensorrt.ITensor. Types and operations go by the names in TensorRT's enums.

TYPE_NAMES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.int64: "INT64",
    torch.int32: "INT32",
    torch.int8: "INT8",
    torch.uint8: "UINT8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


class Network:
    """Adds layers to the network of a Torch-TensorRT conversion context."""

    def __init__(self, context: Any) -> None:
        self._trt = compat.tensorrt()
        self._context = context
        self._net = context.net

    def _type(self, name: str) -> Any:
        return getattr(self._trt.DataType, name)

    def constant(self, tensor: Tensor, type: str | None = None) -> Value:
        """`tensor`'s bytes, read as `type`. A 4-bit type has two elements in each."""
        type = type or TYPE_NAMES[tensor.dtype]
        tensor = tensor.detach().cpu().contiguous()
        shape = list(tensor.shape)
        if type in ("FP4", "INT4"):
            shape[-1] *= 2
        # TensorRT borrows the memory until the build ends.
        self._context.cpu_weights_reference_holder.append(tensor)
        weights = self._trt.Weights(self._type(type), tensor.data_ptr(), math.prod(shape))
        return self._net.add_constant(shape, weights).get_output(0)

    def cast(self, x: Value, type: str) -> Value:
        return x if x.dtype.name == type else self._net.add_cast(x, self._type(type)).get_output(0)

    def reshape(self, x: Value, shape: Sequence[int] | Value) -> Value:
        """In a list, 0 keeps the size at that position."""
        layer = self._net.add_shuffle(x)
        if isinstance(shape, Sequence):
            layer.reshape_dims = tuple(shape)
        else:
            layer.set_input(1, shape)
            layer.zero_is_placeholder = False
        return layer.get_output(0)

    def stack_of_one(self, x: Value) -> Value:
        return self._net.add_unsqueeze(x, self.constant(torch.tensor([0]))).get_output(0)

    def shape_with_last(self, x: Value, size: int) -> Value:
        """The shape of `x` at run time, with its last entry replaced."""
        shape = self._net.add_shape(x).get_output(0)
        last = torch.arange(len(x.shape)) == len(x.shape) - 1
        return self.where(self.constant(last), self.constant(torch.tensor([size])), shape)

    def crop(self, x: Value, shape: Sequence[int]) -> Value:
        if tuple(x.shape) == tuple(shape):
            return x
        return self._net.add_slice(x, [0] * len(shape), shape, [1] * len(shape)).get_output(0)

    def _operand(self, value: Value | Tensor | float, like: Value) -> Value:
        """Numbers and torch tensors become constants of the type and rank of `like`."""
        if not isinstance(value, Tensor | float | int):
            return value
        tensor = torch.as_tensor(value, dtype=_DTYPES[like.dtype.name])
        return self.constant(tensor[(None,) * (len(like.shape) - tensor.dim())])

    def binary(self, operation: str, x: Value, *others: Value | Tensor | float) -> Value:
        code = getattr(self._trt.ElementWiseOperation, operation)

        def apply(left: Value, right: Value | Tensor | float) -> Value:
            return self._net.add_elementwise(left, self._operand(right, left), code).get_output(0)

        return functools.reduce(apply, others, x)

    def mul(self, x: Value, *others: Value | Tensor | float) -> Value:
        return self.binary("PROD", x, *others)

    def add(self, x: Value, other: Value | Tensor | float) -> Value:
        return self.binary("SUM", x, other)

    def unary(self, operation: str, x: Value) -> Value:
        return self._net.add_unary(x, getattr(self._trt.UnaryOperation, operation)).get_output(0)

    def activation(self, kind: str, x: Value) -> Value:
        return self._net.add_activation(x, getattr(self._trt.ActivationType, kind)).get_output(0)

    def where(self, condition: Value, x: Value, other: Value | float) -> Value:
        return self._net.add_select(condition, x, self._operand(other, x)).get_output(0)

    def reduce(self, operation: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
        mask = sum(1 << axis % len(x.shape) for axis in axes)
        code = getattr(self._trt.ReduceOperation, operation)
        return self._net.add_reduce(x, code, mask, keep).get_output(0)

    def look_up(self, table: Tensor, index: Value) -> Value:
        return self._net.add_gather(self.constant(table), index, 0).get_output(0)

    def matmul_transposed(self, x: Value, w: Value) -> Value:
        how = self._trt.MatrixOperation
        return self._net.add_matrix_multiply(x, how.NONE, w, how.TRANSPOSE).get_output(0)

    def quantize(self, x: Value, scale: Value, type: str) -> Value:
        return self._net.add_quantize(x, scale, self._type(type)).get_output(0)

    def quantize_blocks(
        self, x: Value, size: int, type: str, scale_type: str, global_scale: Value | None = None
    ) -> tuple[Value, Value]:
        """The codes, and a scale for each block of `size` along the last axis."""
        layer = self._net.add_dynamic_quantize(
            x, len(x.shape) - 1, size, self._type(type), self._type(scale_type)
        )
        if global_scale is not None:
            layer.set_input(1, global_scale)
        return layer.get_output(0), layer.get_output(1)

    def dequantize(
        self, codes: Value, scale: Value, type: str, block: Sequence[int] | None = None
    ) -> Value:
        """`scale` is a scalar, or has one entry for each block: by default along the last axis."""
        layer = self._net.add_dequantize(codes, scale, self._type(type))
        if block is not None:
            layer.block_shape = tuple(block)
        elif len(scale.shape):
            layer.axis = len(codes.shape) - 1
        return layer.get_output(0)
