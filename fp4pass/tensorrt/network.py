"""TensorRT's layers as functions of tensors, so that the converters read as formulas."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4pass.tensorrt import compat

Value = Any  # a tensorrt.ITensor. Types and operations go by the names in TensorRT's enums.
Size = int | Value  # if it is known only at run time, as `Network.size` gives it
Body = Callable[..., Sequence[Value]]  # adds the layers of a branch or a loop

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

    def size(self, x: Value, axis: int) -> Value:
        """The size of an axis at run time, as int64 of shape [1]."""
        shape = self._net.add_shape(x).get_output(0)
        return self.gather(shape, self.constant(torch.tensor([axis % len(x.shape)])))

    def sizes(self, x: Value) -> list[Size]:
        return [size if size >= 0 else self.size(x, axis) for axis, size in enumerate(x.shape)]

    def _shape(self, sizes: Sequence[Size]) -> Value:
        parts = [self.constant(torch.tensor([s])) if isinstance(s, int) else s for s in sizes]
        return self._net.add_concatenation(parts).get_output(0)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """Among plain numbers, 0 keeps the size at that position."""
        layer = self._net.add_shuffle(x)
        if all(isinstance(size, int) for size in shape):
            layer.reshape_dims = tuple(shape)
        else:
            layer.set_input(1, self._shape(shape))
            layer.zero_is_placeholder = False
        return layer.get_output(0)

    def unsqueeze(self, x: Value, axis: int) -> Value:
        axes = self.constant(torch.tensor([axis % (len(x.shape) + 1)]))
        return self._net.add_unsqueeze(x, axes).get_output(0)

    def with_rank(self, x: Value, rank: int) -> Value:
        return x if len(x.shape) == rank else self.with_rank(self.unsqueeze(x, 0), rank)

    def transpose(self, x: Value) -> Value:
        """Swap the last two axes."""
        layer, rank = self._net.add_shuffle(x), len(x.shape)
        layer.first_transpose = (*range(rank - 2), rank - 1, rank - 2)
        return layer.get_output(0)

    def resize(self, x: Value, axis: int, size: Size, fill: float | None = None) -> Value:
        """Cut the end off an axis, or extend it with `fill`."""
        if isinstance(size, int) and x.shape[axis] == size:
            return x
        shape, rank = self.sizes(x), len(x.shape)
        shape[axis] = size
        layer = self._net.add_slice(x, [0] * rank, [1] * rank, [1] * rank)
        layer.set_input(2, self._shape(shape))
        if fill is not None:
            layer.mode = self._trt.SampleMode.FILL
            layer.set_input(4, self.constant(torch.tensor(fill, dtype=_DTYPES[x.dtype.name])))
        return layer.get_output(0)

    def arange(self, size: Value) -> Value:
        layer = self._net.add_fill([1], self._trt.FillOperation.LINSPACE, self._type("INT32"))
        layer.set_input(0, size)
        layer.set_input(1, self.constant(torch.tensor(0, dtype=torch.int32)))
        layer.set_input(2, self.constant(torch.tensor([1], dtype=torch.int32)))
        return layer.get_output(0)

    def full(self, size: Value, value: Value | int) -> Value:
        """An int32 vector of one number."""
        number = value if isinstance(value, int) else self.cast(value, "INT32")
        return self.add(self.mul(self.arange(size), 0), number)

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

    def sub(self, x: Value, other: Value | Tensor | float) -> Value:
        return self.binary("SUB", x, other)

    def ceil_div(self, x: Value, divisor: Value | int) -> Value:
        return self.binary("FLOOR_DIV", self.sub(self.add(x, divisor), 1), divisor)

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

    def cumsum(self, x: Value, axis: int, exclusive: bool = False) -> Value:
        along, how = self.constant(torch.tensor(axis)), self._trt.CumulativeOperation.SUM
        return self._net.add_cumulative(x, along, how, exclusive, False).get_output(0)

    def gather(self, x: Value, index: Value) -> Value:
        return self._net.add_gather(x, index, 0).get_output(0)

    def take_along(self, x: Value, index: Value, axis: int) -> Value:
        layer = self._net.add_gather_v2(x, index, self._trt.GatherMode.ELEMENT)
        layer.axis = axis % len(x.shape)
        return layer.get_output(0)

    def look_up(self, table: Tensor, index: Value) -> Value:
        return self.gather(self.constant(table), index)

    def scatter(self, x: Value, index: Value, updates: Value) -> Value:
        return self._net.add_scatter(x, index, updates, self._trt.ScatterMode.ELEMENT).get_output(0)

    def matmul(self, x: Value, w: Value) -> Value:
        how = self._trt.MatrixOperation
        return self._net.add_matrix_multiply(x, how.NONE, w, how.NONE).get_output(0)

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

    def attention(
        self, query: Value, key: Value, value: Value, mask: Value, lengths: Value | None
    ) -> Value:
        """A fused kernel where TensorRT has one for these types and sizes, else matmuls."""
        how = self._trt.AttentionNormalizationOp.SOFTMAX, self._trt.CausalMaskKind.NONE
        layer = self._net.add_attention_v2(query, key, value, *how)
        layer.mask, layer.decomposable = mask, True
        if lengths is not None:
            layer.key_value_lengths = lengths
        return layer.get_output(0)

    def update_cache(self, cache: Value, new: Value, starts: Value) -> Value:
        """`cache` must be an input of the network, and the result an output at the same address."""
        mode = self._trt.KVCacheMode.LINEAR
        return self._net.add_kv_cache_update(cache, new, starts, mode).get_output(0)

    def branch(
        self, condition: Value, then: Body, otherwise: Body, *operands: Value
    ) -> list[Value]:
        """Only one of the two runs. Their results must have the same shapes."""
        choice = self._net.add_if_conditional()
        choice.name = f"branch at {self._net.num_layers}"
        choice.set_condition(self.reshape(condition, ()))
        inside = [choice.add_input(operand).get_output(0) for operand in operands]
        pairs = zip(then(*inside), otherwise(*inside), strict=True)
        return [choice.add_output(*pair).get_output(0) for pair in pairs]

    def scan(self, body: Body, state: Value, operands: Sequence[Value], axis: int) -> list[Value]:
        """Loop `out, state = body(state, *slices)` along an axis: all outs, and the last state."""
        count = self.reshape(self.cast(self.size(operands[0], axis), "INT32"), ())
        loop = self._net.add_loop()
        loop.name = f"loop at {self._net.num_layers}"
        loop.add_trip_limit(count, self._trt.TripLimit.COUNT)
        carried = loop.add_recurrence(state)
        slices = [loop.add_iterator(operand, axis).get_output(0) for operand in operands]
        out, state = body(carried.get_output(0), *slices)
        carried.set_input(1, state)
        outs = loop.add_loop_output(out, self._trt.LoopOutput.CONCATENATE, axis)
        outs.set_input(1, count)
        last = loop.add_loop_output(carried.get_output(0), self._trt.LoopOutput.LAST_VALUE)
        return [outs.get_output(0), last.get_output(0)]
