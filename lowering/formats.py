"""The formats by name, and `QuantWeight`: tensors checked to be a valid weight in one of them."""

import torch
from torch import Tensor

from fp4pass.kernels import codec, operands
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Format, Projection

FORMATS = {
    format.name: format
    for format in (
        operands.NVFP4,
        operands.MXFP4,
        operands.MXFP8,
        operands.FP8_TENSOR,
        operands.FP8_CHANNEL,
        operands.FP8_BLOCK,
    )
}

# The ways in which a checkpoint can declare its activations quantized, with the precision of each.
# `codec.round_input` defines them.
INPUT_SCHEMES = {
    "16bit": "16bit",
    "fp8_tensor": "fp8",
    "fp8_token": "fp8",
    "fp8_group": "fp8",
    "fp8_group_ue8m0": "fp8",
    "mxfp8": "fp8",
    "mxfp8_floor": "fp8",
    "nvfp4": "fp4",
    "mxfp4": "fp4",
    "mxfp4_ceil": "fp4",
    "mxfp4_floor": "fp4",
}
_INPUT_BLOCK = {"nvfp4": 16} | {name: 32 for name in INPUT_SCHEMES if name.startswith("mx")}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise Error(f"unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name]


def check_width(format: Format, k: int) -> None:
    """Raise unless K is a whole number of scale blocks. Only block FP8 may have a partial one."""
    if format.block_n == 1 and format.block_k and k % format.block_k:
        raise Error(f"K={k} is not a multiple of {format.name}'s scale block of {format.block_k}")


def are_powers_of_two(scale: Tensor) -> bool:
    """Whether no float32 mantissa has a bit set. Scales without values pass."""
    return scale.is_meta or not (scale.float().view(torch.int32) & 0x7FFFFF).any()


class QuantWeight:
    """A quantized weight of N outputs by K inputs, or a stack of E of them for experts.

    The real weight is `data * scale * global_scale`, laid out as ModelOpt stores it; see
    docs/formats.md. `input_scheme` is how the checkpoint declares the layer's input quantized. By
    default an `input_scale` means the static scheme of the format, and none means 16 bits.
    """

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: str,
        global_scale: Tensor | float | None = None,
        input_scale: Tensor | float | None = None,
        *,
        input_scheme: str | None = None,
    ) -> None:
        spec = format_named(format)
        self.format = format
        self.data = _checked_data(data, spec)
        self.shape = torch.Size((*data.shape[:-1], data.shape[-1] * spec.per_byte))
        check_width(spec, self.shape[-1])
        self.scale = _checked_scale(scale, spec, self.shape, data.device)
        self.global_scale = self._checked_factor("global_scale", global_scale, per_row=True)
        self.input_scale = self._checked_factor("input_scale", input_scale, per_row=False)
        self.input_scheme = self._checked_scheme(input_scheme)
        self._check_scale_values()

    def __repr__(self) -> str:
        return f"QuantWeight({self.format}, shape={list(self.shape)}, input={self.input_scheme})"

    def dequantize(self) -> Tensor:
        """The real weight, in float32."""
        whole = Projection(FORMATS[self.format], self.data, self.scale, self.global_scale)
        if len(self.shape) == 2:
            return codec.dequantize(whole)
        return torch.stack([codec.dequantize(whole.expert(e)) for e in range(self.shape[0])])

    def uncalibrated(self) -> list[int]:
        """The experts (0 for a dense layer) whose input scale is zero, or too small to invert."""
        if self.input_scale is None or self.input_scale.is_meta:
            return []
        unusable = self.input_scale.flatten() < torch.finfo(torch.float32).tiny
        return unusable.nonzero().flatten().tolist()

    def _checked_factor(
        self, name: str, value: Tensor | float | None, per_row: bool
    ) -> Tensor | None:
        """A float32 multiplier, as [(E,)] or [(E,) N]."""
        if value is None:
            return None
        if not isinstance(value, Tensor | float | int):
            raise Error(f"{name} must be a tensor or a number, not {type(value).__name__}")
        factor = torch.as_tensor(value).detach().to(self.data.device, torch.float32)
        experts, rows = self.shape[:-2], self.shape[:-1]
        shapes = (experts, rows) if per_row else (experts,)
        if factor.numel() == 1:
            factor = factor.reshape(()).expand(experts)
        elif shape := next((s for s in shapes if _same_but_for_ones(factor.shape, s)), None):
            factor = factor.reshape(shape)
        else:
            expected = " or ".join(dict.fromkeys(str(list(s)) for s in ((), *shapes)))
            raise Error(f"{name} has shape {list(factor.shape)}; expected {expected}")
        _check_finite(name, factor)
        return factor.contiguous()

    def _check_scale_values(self) -> None:
        """Check what backends assume of the scales, since the choice never sees values."""
        if self.scale.is_meta:
            return
        if self.format == "nvfp4" and self.scale.view(torch.uint8).max() > 0x80:
            raise Error("scale holds negative values, but NVFP4's block scales are unsigned")
        declares_powers = self.format == "fp8_block" and self.input_scheme == "fp8_group_ue8m0"
        if declares_powers and not are_powers_of_two(self.scale):
            raise Error("the scales are declared to be powers of two (ue8m0), but are not")

    def _checked_scheme(self, scheme: str | None) -> str:
        if scheme is None:
            if self.input_scale is None:
                return "16bit"
            return "nvfp4" if self.format == "nvfp4" else "fp8_tensor"
        if scheme not in INPUT_SCHEMES:
            raise Error(f"unknown input scheme {scheme!r}; they are {', '.join(INPUT_SCHEMES)}")
        if self.shape[-1] % (block := _INPUT_BLOCK.get(scheme, 1)):
            raise Error(f"K={self.shape[-1]} is not a multiple of {scheme} inputs' block, {block}")
        return scheme


def _checked_data(data: Tensor, format: Format) -> Tensor:
    if not isinstance(data, Tensor):
        raise Error(f"data must be a tensor, not {type(data).__name__}")
    data = data.detach()
    if format.bits == 4 and data.dtype == torch.float4_e2m1fn_x2:
        data = data.view(torch.uint8)
    if data.dtype != format.data_dtype:
        raise Error(f"{format.name} data must be {format.data_dtype}, not {data.dtype}")
    if data.dim() not in (2, 3) or data.numel() == 0:
        raise Error(f"data must be a matrix or a stack of matrices, not {list(data.shape)}")
    if format.bits == 8:
        _check_finite("data", data)
    return data.contiguous()


def _checked_scale(
    scale: Tensor, format: Format, shape: torch.Size, device: torch.device
) -> Tensor:
    if not isinstance(scale, Tensor):
        raise Error(f"scale must be a tensor, not {type(scale).__name__}")
    if scale.device != device:
        raise Error(f"data is on {device}, but scale is on {scale.device}")
    scale = scale.detach()
    if format.is_mx and scale.dtype == torch.float8_e8m0fnu:
        scale = scale.view(torch.uint8)
    elif format.scale_dtype == torch.float32 and scale.is_floating_point():
        scale = scale.float()
    if scale.dtype != format.scale_dtype:
        raise Error(f"{format.name} scales must be {format.scale_dtype}, not {scale.dtype}")
    expected = (*shape[:-2], *format.scale_shape(*shape[-2:]))
    if not _same_but_for_ones(scale.shape, expected):
        raise Error(
            f"scale has shape {list(scale.shape)}, but a {format.name} weight of shape "
            f"{list(shape)} needs {list(expected)}"
        )
    _check_finite("scale", scale)
    return scale.reshape(expected).contiguous()


def _same_but_for_ones(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether two shapes are equal without their axes of length one, which producers vary."""
    return [size for size in shape if size != 1] == [size for size in other if size != 1]


def _check_finite(name: str, tensor: Tensor) -> None:
    """Raise on NaN or infinity.

    The kernels decode by moving bits, and would read NaN as a number.
    """
    if tensor.is_meta:
        return
    if tensor.dtype == torch.float32:
        finite = bool(tensor.isfinite().all())
    else:
        # E8M0's NaN is 0xFF, and E4M3's are 0xFF and 0x7F: the largest unsigned and signed bytes.
        # Taking a maximum needs no temporary the size of the weight.
        finite = bool(tensor.view(torch.uint8).max() != 0xFF)
        if tensor.dtype == torch.float8_e4m3fn:
            finite &= bool(tensor.view(torch.int8).max() != 0x7F)
    if not finite:
        raise Error(f"{name} holds NaN or infinity")
