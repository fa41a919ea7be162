"""`torch._scaled_mm` on a stored weight, together with the quantization of its input."""

from typing import NamedTuple

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import (
    Unproved,
    argument,
    dtype_of,
    numel,
    op_name,
    shape_of,
    show,
    swaps_last_axes,
    value,
)
from fp4pass.graph.rewrite import Rewrite
from fp4pass.kernels.operands import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
)
from fp4pass.kernels.tiling import tiled_shape
from fp4pass.ops.decode_input import DECODE_INPUT
from fp4pass.recognise import activations, linears, weights
from fp4pass.recognise.weights import Factor, Parts, Weight

aten = torch.ops.aten
SCALED_MMS = {"_scaled_mm", "_scaled_mm_v2"}
_BLOCK_FORMATS = {
    (torch.float4_e2m1fn_x2, torch.float8_e4m3fn): NVFP4,
    (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu): MXFP4,
    (torch.float8_e4m3fn, torch.float8_e8m0fnu): MXFP8,
}


class _Side(NamedTuple):
    data: Node
    scale: Node
    global_scales: tuple[Node, ...] = ()


def read(node: Node, flow: Flow) -> Rewrite:
    a, b, bias = _arguments(node)
    flow.check_ordinary((a.data, a.scale, b.data, b.scale))
    if not flow.is_packed(b.data) or flow.follows_matmul(b.data):
        raise Unproved("the second operand of its _scaled_mm is not a stored weight")
    format, input_format = _formats(a, b)
    n, k = shape_of(b.data)[1], shape_of(b.data)[0] * format.per_byte
    if torch_private.symbols(value(b.data)) or torch_private.symbols(value(b.scale)):
        raise Unproved("its weight has a dynamic shape")
    stored = (b.data, b.scale, *b.global_scales)
    weights.check_frozen(flow, stored, node)
    quantizer = activations.read_quantizer(flow, node, a.data, a.scale, input_format)

    def parts(build: Builder) -> Parts:
        data = build.bitcast(build.contiguous(_transposed(build, b.data)), format.data_dtype)
        factors = [Factor(scale, is_late=True) for scale in (*a.global_scales, *b.global_scales)]
        scale = input_scale = None
        if format == FP8_TENSOR:
            factors.append(Factor(b.scale, per_row=numel(b.scale) > 1, is_late=True))
        elif format == FP8_BLOCK:
            scale = build.contiguous(_transposed(build, b.scale))
        else:
            assert format.block_k is not None
            scale = build.bitcast(b.scale, format.scale_dtype)
            scale = build.reshape(scale, *tiled_shape(n, k // format.block_k))
        if quantizer and quantizer.scale:
            input_scale = quantizer.scale
            if quantizer.power < 0:
                input_scale = build(aten.reciprocal.default, build.cast(input_scale, torch.float32))
            if format == NVFP4:  # the op multiplies by the input's scale; `_scaled_mm` does not
                factors.append(Factor(quantizer.scale, -quantizer.power, is_late=True))
        elif quantizer and format == NVFP4:
            input_scale = build.full((), 1.0)
        return Parts(data, scale, tuple(factors), input_scale=input_scale)

    scheme = quantizer.scheme if quantizer else "16bit"
    weight = Weight(format, n, k, parts, stored, (), scheme=scheme)
    needed = [quantizer.x, *filter(None, [quantizer.scale])] if quantizer else [a.data, a.scale]
    linears.check_operands(flow, node, needed[0], weight)
    tail = linears.read_epilogue(flow, node, weight, bias, [*needed, *a.global_scales])
    path = activations.before_reshapes(flow, quantizer.x, tail.end) if quantizer else []

    def emit(build: Builder) -> Node:
        if not path:
            # Codes times scales can overflow float16, or vanish in it, where the product does not.
            wide = torch.bfloat16 if dtype_of(node) == torch.bfloat16 else torch.float32
            rows = build(DECODE_INPUT, a.data, a.scale, input_format.name, wide)
        else:
            x = build.cast(path[-1], torch.promote_types(dtype_of(path[-1]), dtype_of(tail.end)))
            rows = build.reshape(x, -1, k)
        return linears.call_linear(build, rows, weight, tail)

    covered = (*(quantizer.covered if quantizer else ()), *path, *stored, *tail.covered)
    return Rewrite.of_one(node, tail.end, emit, covered)


def _transposed(build: Builder, node: Node) -> Node:
    return argument(node, 0) if swaps_last_axes(node) else build.permute(node, (1, 0))


def _arguments(node: Node) -> tuple[_Side, _Side, Node | None]:
    a, b = argument(node, 0), argument(node, 1)
    if argument(node, "out") is not None:
        raise Unproved("its _scaled_mm writes into a given tensor")
    if op_name(node) == "_scaled_mm":
        if argument(node, "scale_result") is not None:
            raise Unproved("its _scaled_mm scales its result")
        scale_a, scale_b = argument(node, "scale_a"), argument(node, "scale_b")
        return _Side(a, scale_a), _Side(b, scale_b), argument(node, "bias")

    def side(data: Node, name: str) -> _Side:
        scale, *more = argument(node, f"scale_{name}")
        tiled = list(argument(node, f"swizzle_{name}") or ())[:1] == [1]
        if tiled != (dtype_of(scale).itemsize == 1) or any(numel(other) != 1 for other in more):
            raise Unproved("its scaled_mm has scales in an unknown layout")
        return _Side(data, scale, tuple(more))

    if argument(node, "contraction_dim"):
        raise Unproved("its scaled_mm names the axes to sum over")
    return side(a, "a"), side(b, "b"), argument(node, "bias")


def _formats(a: _Side, b: _Side) -> tuple[Format, Format]:
    """The weight's format, and the one whose blocks along K the input's scales have."""
    (m, _), (k, n) = shape_of(a.data), shape_of(b.data)
    kinds = [(dtype_of(side.data), dtype_of(side.scale)) for side in (a, b)]
    scales = shape_of(a.scale), shape_of(b.scale)
    if kinds[0] == kinds[1] and (format := _BLOCK_FORMATS.get(kinds[1])):
        assert format.block_k is not None
        blocks, rest = divmod(k * format.per_byte, format.block_k)
        sizes = [torch.Size(tiled_shape(rows, blocks)).numel() for rows in (m, n)]
        if not rest and sizes == [numel(a.scale), numel(b.scale)]:
            return format, format
    elif kinds[1] == (torch.float8_e4m3fn, torch.float32) and kinds[0][1] == torch.float32:
        if numel(a.scale) == numel(b.scale) == 1:
            return FP8_TENSOR, FP8_TENSOR
        if scales == ((m, 1), (1, n)):
            return FP8_TENSOR, FP8_CHANNEL
        if k % 128 == 0 and scales == ((m, k // 128), (k // 128, -(-n // 128))):
            return FP8_BLOCK, FP8_BLOCK
    raise Unproved(
        f"no format has {show(kinds[1][0])} weights of shape {[n, k]} with {show(kinds[1][1])} "
        f"scales of shape {list(scales[1])}, for input scales of shape {list(scales[0])}"
    )
