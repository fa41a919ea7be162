"""comfy-kitchen's `QuantizedTensor`, read by its layout. comfy-kitchen itself is never imported.

With an input that is not quantized too, its matmuls dequantize the weight.
"""

from typing import Any

import torch
from torch.fx import Node

from fp4pass.graph.build import Builder, is_row_major
from fp4pass.graph.flow import Flow, is_kitchen
from fp4pass.graph.nodes import Unproved, shape_of, show, value
from fp4pass.kernels.operands import FP8_TENSOR, MXFP8, NVFP4, Format
from fp4pass.kernels.tiling import tiled_shape
from fp4pass.recognise import subclasses
from fp4pass.recognise.matmuls import Matmul
from fp4pass.recognise.weights import Factor, Parts, Weight, check_frozen, check_private

# Each layout's format, and the inner tensors that hold its block scales and its global scale.
_LAYOUTS: dict[str, tuple[Format, str | None, str | None]] = {
    "TensorCoreNVFP4Layout": (NVFP4, "_param_block_scale", "_param_scale"),
    "TensorCoreMXFP8Layout": (MXFP8, "_param_scale", None),
    "TensorCoreFP8Layout": (FP8_TENSOR, None, "_param_scale"),
}


def is_source(node: Node) -> bool:
    return is_kitchen(subclasses.holder_of(node))


def read_weight(matmul: Matmul, flow: Flow) -> Weight:
    holder, covered = subclasses.untranspose(matmul, "comfy-kitchen")
    tensor = value(holder)
    format, scales, factor = _layout(tensor)
    if len(shape_of(holder)) != 2 or matmul.offsets is not None:
        raise Unproved("its QuantizedTensor is not one matrix")
    (n, k), codes = shape_of(holder), tensor._qdata
    if codes.dtype != format.data_dtype:
        raise Unproved(f"its QuantizedTensor holds {show(codes.dtype)}")
    if getattr(tensor._params, "transposed", False) or not is_row_major(codes):
        raise Unproved("its QuantizedTensor is not stored row by row")
    if tuple(codes.shape) != (n, k // format.per_byte) or k % (format.block_k or 1):
        raise Unproved(f"its QuantizedTensor of {[n, k]} is padded")
    tiles = tiled_shape(*format.scale_shape(n, k)) if scales else ()
    if scales and not _are_tiles(getattr(tensor, scales), tiles, format):
        raise Unproved("its QuantizedTensor does not have tiled block scales")
    if factor and getattr(tensor, factor).numel() != 1:
        raise Unproved("its QuantizedTensor has more than one global scale")
    check_frozen(flow, (holder,), matmul.node)
    check_private(flow, [node for node in covered if not is_kitchen(node)], matmul)

    def parts(build: Builder) -> Parts:
        scale = None
        if scales:
            scale = build.bitcast(build.inner(holder, scales), format.scale_dtype)
            scale = build.reshape(scale, *tiles)
        factors = (Factor(build.inner(holder, factor)),) if factor else ()
        return Parts(build.inner(holder, "_qdata"), scale, factors)

    stored, is_swapped = (holder,), format == NVFP4
    return Weight(
        format, n, k, parts, stored, covered, has_global_scale=True, high_nibble_first=is_swapped
    )


def _layout(tensor: Any) -> tuple[Format, str | None, str | None]:
    """ComfyUI derives layouts of its own, so this goes by the class that dequantizes."""
    layout = next(kind for kind in tensor.layout_cls.__mro__ if "dequantize" in vars(kind))
    if not layout.__module__.startswith("comfy_kitchen.") or layout.__name__ not in _LAYOUTS:
        raise Unproved(f"its layout {layout.__name__} is not one of {', '.join(_LAYOUTS)}")
    return _LAYOUTS[layout.__name__]


def _are_tiles(scale: torch.Tensor, tiles: tuple[int, ...], format: Format) -> bool:
    dtypes = (format.scale_dtype, torch.float8_e8m0fnu) if format.is_mx else (format.scale_dtype,)
    return (
        scale.dtype in dtypes and is_row_major(scale) and scale.numel() == torch.Size(tiles).numel()
    )
