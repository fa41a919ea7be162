"""torchao's tensor subclasses, read by type and attributes. torchao itself is never imported."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph.build import Builder, is_row_major
from fp4pass.graph.flow import Flow, is_quantized_subclass, is_stored, is_torchao
from fp4pass.graph.nodes import (
    Unproved,
    argument,
    is_cast,
    is_tensor,
    op_name,
    shape_of,
    show,
    swaps_last_axes,
    value,
)
from fp4pass.kernels.operands import FP8_BLOCK, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Format
from fp4pass.kernels.tiling import tiled_shape
from fp4pass.recognise.matmuls import Matmul
from fp4pass.recognise.weights import Factor, Parts, Weight, check_frozen, check_private

_MX_FORMATS = {torch.float4_e2m1fn_x2: MXFP4, torch.float8_e4m3fn: MXFP8}
_MX_SCHEMES = {
    (MXFP4, "RCEIL"): "mxfp4_ceil",
    (MXFP4, "FLOOR"): "mxfp4_floor",
    (MXFP4, "EVEN"): "mxfp4",
    (MXFP8, "RCEIL"): "mxfp8",
    (MXFP8, "FLOOR"): "mxfp8_floor",
}


class _Kind(NamedTuple):
    format: Format
    scheme: str
    factor: str | None = None  # the attribute that holds the global scale
    input_scale: str | float | None = None


def is_source(node: Node) -> bool:
    """Whether a weight is a torchao tensor, or one that was told to dequantize itself."""
    return is_torchao(holder_of(node))


def holder_of(node: Node) -> Node:
    """The quantized subclass that `node` is, or is dequantized from, if there is one."""
    while is_tensor(node) and not is_quantized_subclass(node) and _is_passed_through(node):
        node = argument(node, 0)
    return node


def _is_passed_through(node: Node) -> bool:
    return op_name(node) == "dequantize" or is_cast(node) or swaps_last_axes(node)


def read_weight(matmul: Matmul, flow: Flow) -> Weight:
    holder, covered = untranspose(matmul, "torchao")
    tensor = value(holder)
    name = type(tensor).__name__
    if name not in _READERS:
        raise Unproved(f"torchao's {name} is not one of {', '.join(_READERS)}")
    if is_torchao(matmul.weight) and matmul.node.kwargs.get("bias") is not None:
        raise Unproved("its bias is given by keyword, which torchao may ignore")
    *stack, n, k = shape_of(holder)
    if bool(stack) != (matmul.offsets is not None):
        raise Unproved(f"a stack of {name}s is supported only in grouped_mm")
    # Only the subclass's own matmuls quantize their input.
    kind = _READERS[name](tensor, tensor.act_quant_kwargs if is_torchao(matmul.weight) else None)
    format, tiled = kind.format, getattr(tensor, "is_swizzled_scales", False)
    if not is_row_major(tensor.qdata) or (format.block_n == 1 and not is_row_major(tensor.scale)):
        raise Unproved(f"its {name} is not stored row by row")
    if stack and format == NVFP4 and is_torchao(matmul.weight):
        raise Unproved("grouped_mm on an NVFP4Tensor scales its input by each expert's maximum")
    if stack and tiled:
        raise Unproved("experts cannot have tiled scales")
    scale_shape = (*stack, *format.scale_shape(n, k))
    if tiled:
        scale_shape = tiled_shape(*scale_shape)
    if format != FP8_TENSOR and tensor.scale.numel() != torch.Size(scale_shape).numel():
        raise Unproved(f"its {name} has scales of shape {list(tensor.scale.shape)}")
    check_frozen(flow, (holder,), matmul.node)
    check_private(flow, [node for node in covered if not is_torchao(node)], matmul)

    def parts(build: Builder) -> Parts:
        data = build.bitcast(build.inner(holder, "qdata"), format.data_dtype)
        scale, input_scale, factors = None, None, []
        if format == FP8_BLOCK:
            scale = build.cast(build.inner(holder, "scale"), torch.float32)
        elif format != FP8_TENSOR:
            scale = build.bitcast(build.inner(holder, "scale"), format.scale_dtype)
            scale = build.reshape(scale, *scale_shape)
        if kind.factor:
            per_row = format == FP8_TENSOR and tensor.scale.shape[-2:-1] == (n,)
            factors = [Factor(build.inner(holder, kind.factor), per_row=per_row)]
        if isinstance(kind.input_scale, str):
            input_scale = build.inner(holder, kind.input_scale)
        elif kind.input_scale is not None:
            input_scale = build.full((), kind.input_scale)
        return Parts(data, scale, tuple(factors), input_scale=input_scale)

    experts = stack[0] if stack else 0
    return Weight(
        format, n, k, parts, (holder,), covered, experts, scheme=kind.scheme, has_global_scale=True
    )


def untranspose(matmul: Matmul, library: str) -> tuple[Node, tuple[Node, ...]]:
    """Find the stored [(E,) N, K] tensor, and the steps between it and the matmul."""
    node, steps = matmul.weight, []
    while not is_stored(node):
        if not _is_passed_through(node):
            raise Unproved(f"its {library} weight passes through {op_name(node)}")
        steps.append(node)
        node = argument(node, 0)
    last = matmul.weight_axes[-1] == matmul.k
    if (
        last == bool(sum(map(swaps_last_axes, steps)) % 2)
        or matmul.k not in matmul.weight_axes[-2:]
    ):
        raise Unproved(f"its {library} weight is not summed over its last axis")
    if torch_private.symbols(value(node)):
        raise Unproved(f"its {library} weight has a dynamic shape")
    return node, tuple(steps)


def _nvfp4(tensor: Any, asked: Any) -> _Kind:
    if tensor.block_size != 16 or (asked is not None and asked.block_size != 16):
        raise Unproved("its NVFP4Tensor does not have blocks of 16")
    factor = None if tensor.per_tensor_scale is None else "per_tensor_scale"
    if asked is None:
        return _Kind(NVFP4, "16bit", factor)
    if asked.use_dynamic_per_tensor_scale:
        return _Kind(NVFP4, "nvfp4", factor)
    if tensor.act_per_tensor_scale is None:
        return _Kind(NVFP4, "nvfp4", factor, 1.0)
    return _Kind(NVFP4, "nvfp4", factor, "act_per_tensor_scale")


def _mx(tensor: Any, asked: Any) -> _Kind:
    format = _MX_FORMATS.get(tensor.elem_dtype)
    if format is None or tensor.block_size != 32:
        raise Unproved(
            f"its MXTensor has {show(tensor.elem_dtype)} in blocks of {tensor.block_size}, "
            "not E2M1 or E4M3 in blocks of 32"
        )
    if asked is None:
        return _Kind(format, "16bit")
    inputs = _MX_FORMATS.get(asked.elem_dtype)
    scheme = _MX_SCHEMES.get((inputs, asked.scaling_mode.name)) if inputs else None
    if scheme is None or asked.block_size != 32:
        raise Unproved(
            f"no input scheme has {show(asked.elem_dtype)} in blocks of {asked.block_size} "
            f"with {asked.scaling_mode.name} scales"
        )
    return _Kind(format, scheme)


def _float8(tensor: Any, asked: Any) -> _Kind:
    if tensor.qdata.dtype != torch.float8_e4m3fn:
        raise Unproved(f"its Float8Tensor holds {show(tensor.qdata.dtype)}, not float8_e4m3fn")
    *stack, n, k = tensor.shape
    scales, scheme = tuple(tensor.scale.shape), _float8_scheme(asked)
    if tensor.scale.numel() == 1 or scales in ((*stack, 1, 1), (*stack, n, 1)):
        return _Kind(FP8_TENSOR, scheme, "scale")
    if n % 128 == k % 128 == 0 and scales == (*stack, n // 128, k // 128):
        return _Kind(FP8_BLOCK, scheme)
    raise Unproved(f"its Float8Tensor has blocks of {list(tensor.block_size)}")


def _float8_scheme(asked: Any) -> str:
    if asked is None:
        return "16bit"
    bounded = asked.hp_value_lb is not None or asked.hp_value_ub is not None
    if asked.float8_dtype != torch.float8_e4m3fn or bounded:
        raise Unproved("its input is quantized with bounds on the scale, or not to float8_e4m3fn")
    granularity = asked.granularity
    name = type(granularity).__name__
    if name == "PerTensor":
        return "fp8_tensor"
    if name == "PerRow" and getattr(granularity, "dim", -1) == -1:
        return "fp8_token"
    if name == "PerBlock" and list(granularity.block_size) == [1, 128]:
        return "fp8_group"
    raise Unproved(f"no input scheme quantizes {granularity}")


_READERS = {"NVFP4Tensor": _nvfp4, "MXTensor": _mx, "Float8Tensor": _float8}
