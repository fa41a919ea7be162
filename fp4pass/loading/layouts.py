"""One projection's tensors, under any producer's names, as a `QuantWeight`."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fp4pass.kernels import codec
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Format
from fp4pass.loading.schemes import Scheme
from fp4pass.loading.stored import Stored
from fp4pass.lowering.formats import FORMATS, QuantWeight, are_powers_of_two, check_width

T = TypeVar("T")

PRE_SCALE = "pre_quant_scale"  # AWQ's factor for each input channel
_PARTS = {
    "weight": "data",
    "weight_packed": "data",
    "weight_scale": "scale",
    "weight_scale_inv": "scale",  # a multiplier, despite its name
    "weight_scale_2": "global_scale",
    "weight_global_scale": "global_scale",
    "input_scale": "input_scale",
    "input_global_scale": "input_scale",
    "activation_scale": "input_scale",
    "input_scale_2": "input_scale",
    PRE_SCALE: "pre_scale",
    "bias": "bias",
}
_DIVISORS = ("weight_global_scale", "input_global_scale")
# Any of these beside a weight marks its layer as quantized.
MARKERS = _PARTS.keys() - {"weight", "bias"}
INPUT_SCALES = {name for name, part in _PARTS.items() if part == "input_scale"}
OF_INPUT = {*INPUT_SCALES, PRE_SCALE}


class UnpackableError(Error):
    """The tensors are valid, but no packed layer can hold them exactly."""


class Projection(NamedTuple):
    weight: QuantWeight
    bias: Tensor | None


def decode(
    tensors: Mapping[str, Tensor], shape: tuple[int, ...], declared: Scheme | None
) -> Projection:
    """Check one projection's tensors, and build its weight and bias.

    `shape` is the [(E,) N, K] that the model expects, and `declared` is the config's scheme.
    """
    parts = _parts(tensors)
    data, scale = parts["data"], parts["scale"]
    format = _format(data, scale, shape, declared)
    spec = FORMATS[format]
    check_width(spec, shape[-1])
    expected = (*shape[:-1], shape[-1] // spec.per_byte)
    if data.shape != expected:
        raise Error(
            f"the weight has shape {list(data.shape)}, but the model needs {list(expected)} "
            f"for {format} with N={shape[-2]}, K={shape[-1]}"
        )
    if format == "nvfp4" and "global_scale" not in parts:
        raise Error("nvfp4 needs weight_scale_2 or weight_global_scale, which is missing")
    for name in tensors:
        if format != "nvfp4" and _PARTS[name] == "global_scale":
            raise Error(f"{name} is extra: only nvfp4 has a global scale, and this is {format}")
    if format == "fp8_block" and scale.dtype == torch.uint8:
        scale = codec.decode_scale(scale)

    input_scale, input_scheme = parts.get("input_scale"), None
    if declared is not None and declared.format == format:
        input_scheme = declared.input_scheme
        if not declared.static:
            input_scale = None
        elif input_scale is None:
            raise Error(
                f"the config declares static {input_scheme} activations, "
                "but input_scale or input_global_scale is missing"
            )
    if input_scheme == "fp8_group_ue8m0" and not are_powers_of_two(scale):
        input_scheme = "fp8_group"  # or a kernel that takes only exponents might be chosen
    weight = QuantWeight(
        data, scale, format, parts.get("global_scale"), input_scale, input_scheme=input_scheme
    )
    _check_scales(weight)
    return Projection(weight, parts.get("bias"))


def codes(tensors: Mapping[str, T]) -> T:
    for name in ("weight", "weight_packed"):
        if name in tensors:
            return tensors[name]
    raise Error(f"weight is missing; there is only {', '.join(tensors)}")


def shape_of(codes: Tensor | Stored) -> tuple[int, ...]:
    """The [(E,) N, K] of a weight, going by its codes."""
    if len(codes.shape) not in (2, 3):
        raise Error(f"the weight has shape {list(codes.shape)}, which is not that of a matrix")
    return (*codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1))


def dequantize(tensors: Mapping[str, Tensor]) -> Tensor:
    """The real weight in float32, with any factor for its input multiplied in."""
    shape = shape_of(codes(tensors))
    own = {name: tensor for name, tensor in tensors.items() if name not in OF_INPUT}
    weight = decode(own, shape, None).weight
    factor = pre_scale(tensors[PRE_SCALE], shape[-1]) if PRE_SCALE in tensors else 1
    if weight.data.is_meta:
        return torch.empty(shape, dtype=torch.float32, device="meta")
    return weight.dequantize().mul_(factor)


def pre_scale(factor: Tensor, k: int) -> Tensor:
    if factor.shape != (k,):
        raise Error(f"{PRE_SCALE} has shape {list(factor.shape)}, but the model needs [{k}]")
    _check_factor(PRE_SCALE, factor)
    return factor.float()


def placeholder(scheme: Scheme, shape: tuple[int, ...], has_bias: bool) -> Projection:
    """A projection on the meta device, as a checkpoint of this scheme would hold it."""
    spec, (*experts, n, k) = FORMATS[scheme.format], shape
    check_width(spec, k)
    with torch.device("meta"):
        weight = QuantWeight(
            torch.empty((*experts, n, k // spec.per_byte), dtype=spec.data_dtype),
            torch.empty((*experts, *spec.scale_shape(n, k)), dtype=spec.scale_dtype),
            scheme.format,
            torch.empty(experts) if scheme.format == "nvfp4" else None,
            torch.empty(experts) if scheme.static else None,
            input_scheme=scheme.input_scheme,
        )
        return Projection(weight, torch.empty(shape[:-1]) if has_bias else None)


def narrow(
    tensors: Mapping[str, Stored], format: Format, axis: str, part: range
) -> dict[str, Stored]:
    """The tensors of a valid dense weight, cut down to a `part` of its N or K `axis`."""
    n, width = codes(tensors).shape
    k = width * format.per_byte
    narrowed = {}
    for name, tensor in tensors.items():
        # The rows and columns of the weight that one element covers.
        spans = {
            "data": (1, format.per_byte),
            "scale": (format.block_n or n, format.block_k or k),
        }.get(_PARTS[name], (1 if math.prod(tensor.shape) == n else n, k))
        dim = "NK".index(axis)
        if _PARTS[name] in ("bias", "pre_scale"):
            runs_along = "N" if name == "bias" else "K"
            narrowed[name] = tensor.narrow(0, part) if axis == runs_along else tensor
        else:
            grid, span = tensor.viewed((-(-n // spans[0]), -(-k // spans[1]))), spans[dim]
            narrowed[name] = grid.narrow(dim, range(part.start // span, -(-part.stop // span)))
    return narrowed


def share_fp8_group(projections: Collection[Projection]) -> bool:
    """Give all of a layer's projections `fp8_group` inputs if one has them, and say if so.

    `decode` chooses that for scales that are not the declared powers of two, as only some may be.
    """
    if not any(projection.weight.input_scheme == "fp8_group" for projection in projections):
        return False
    for projection in projections:
        projection.weight.input_scheme = "fp8_group"
    return True


def weight_only(projection: Projection) -> Projection:
    w = projection.weight
    return Projection(QuantWeight(w.data, w.scale, w.format, w.global_scale), projection.bias)


def _parts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename a producer's tensors to our names, and invert any scale that is a divisor."""
    parts: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if name not in _PARTS:
            raise Error(
                f"{name} belongs to a scheme that is not supported, such as one with zero "
                "points; leaving it out would change the result"
            )
        part = _PARTS[name]
        if part in parts:
            both = " and ".join(other for other in tensors if _PARTS.get(other) == part)
            raise Error(f"there are both {both}, and only one can apply")
        if part not in ("data", "scale"):
            _check_factor(name, tensor)
        if name in _DIVISORS:
            tensor = torch.where(tensor == 0, 0, 1 / tensor.float())  # zero stays "never set"
        parts[part] = tensor
    for part, name in (("data", "weight"), ("scale", "weight_scale")):
        if part not in parts:
            raise Error(f"{name} is missing; there is only {', '.join(tensors)}")
    return parts


def _check_factor(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise Error(f"{name} must be floating point, not {tensor.dtype}")
    if not tensor.is_meta and not tensor.float().isfinite().all():
        raise Error(f"{name} holds NaN or infinity")


def _format(data: Tensor, scale: Tensor, shape: tuple[int, ...], declared: Scheme | None) -> str:
    if data.dtype == torch.uint8:
        return "nvfp4" if scale.dtype == torch.float8_e4m3fn else _mxfp4(scale, declared)
    if data.dtype != torch.float8_e4m3fn:
        raise Error(
            f"the weight has a scale but is {data.dtype}; "
            "only FP4 packed in uint8 and float8_e4m3fn are supported"
        )
    # The FP8 formats differ only in the shape of the scale, so where the config names one, a scale
    # of another shape is damaged and must not pass for another format.
    if declared is not None and FORMATS[declared.format].bits == 8:
        return declared.format
    is_exponent = scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
    names = ("mxfp8", "fp8_block") if is_exponent else ("fp8_tensor", "fp8_channel", "fp8_block")
    shapes = {name: (*shape[:-2], *FORMATS[name].scale_shape(*shape[-2:])) for name in names}
    # A row of tiles may have as many scales as the weight has rows.
    if scale.shape == shapes["fp8_block"] and scale.shape[-1] > 1:
        return names[0] if scale.shape == shapes[names[0]] else "fp8_block"
    for name, expected in shapes.items():
        if scale.numel() == math.prod(expected):
            return name
    raise Error(
        f"weight_scale has shape {list(scale.shape)}, which fits no FP8 format "
        f"for a weight of shape {list(shape)}"
    )


def _mxfp4(scale: Tensor, declared: Scheme | None) -> str:
    if scale.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise Error(f"weight_scale of an FP4 weight must be E4M3 or E8M0, not {scale.dtype}")
    if declared is not None and declared.format == "nvfp4":
        raise Error(f"the config declares nvfp4, but weight_scale is {scale.dtype}, not E4M3")
    return "mxfp4"


def _check_scales(weight: QuantWeight) -> None:
    factor = weight.global_scale
    if factor is not None and not factor.is_meta and not (factor > 0).all():
        raise Error("weight_scale_2 or weight_global_scale is zero or negative")
