"""Plain-torch encoding and decoding: of elements, of whole weights and of activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass.kernels.operands import MXFP4, MXFP8, NVFP4, PLAIN, Format, Projection

E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_MIN = 2.0**-9  # the smallest subnormal
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The schemes with E4M3 elements and float32 scales, and the columns to a scale: None for all.
FP8_SCHEMES = {"fp8_tensor": None, "fp8_token": None, "fp8_group": 128, "fp8_group_ue8m0": 128}
_TINY = 1e-30  # stands in for the largest magnitude of a block of zeros
# MX schemes that scale a block's maximum into [least, 2 * least) and let the top of that saturate.
# `mxfp4` is compressed-tensors' rule; the other two are the MX specification's.
_MX_FLOORS = {"mxfp4": 3.5, "mxfp4_floor": 4.0, "mxfp8_floor": 256.0}


def _e2m1_pairs() -> Tensor:
    """For each byte, its two float32 values as one int64, so that one look-up decodes both."""
    values = [*E2M1_MAGNITUDES, *(-value for value in E2M1_MAGNITUDES)]
    pairs = [[values[byte & 15], values[byte >> 4]] for byte in range(256)]
    return torch.tensor(pairs, dtype=torch.float32, device="cpu").view(torch.int64).flatten()


_E2M1_PAIRS = _e2m1_pairs()
_E4M3_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    """`table[codes]` for bytes on the CPU. `gather` uses all cores, and `index_select` only one."""
    return table.expand(*codes.shape[:-1], -1).gather(-1, codes.long())


def divide(x: Tensor, divisor: float) -> Tensor:
    """`x / divisor`, with the same bits on every device.

    Given a Python number, CUDA multiplies by its reciprocal. A scale that is then off in its last
    bit rounds ties the other way, and 16-bit values are often ties.
    """
    return x / x.new_full((), divisor)


def decode_e2m1(data: Tensor) -> Tensor:
    """uint8 [..., K/2] to float32 [..., K]."""
    if data.is_cpu:
        return _look_up(_E2M1_PAIRS, data).view(torch.float32)
    # A table would be a copy from the host, which a CUDA graph cannot capture. Moved to the same
    # fields of an E4M3 byte, a code reads 2^6 too small: the exponent biases are 1 and 7.
    codes = torch.stack((data & 15, data >> 4), -1).flatten(-2)
    return ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).float() * 2.0**6


def decode_e4m3(data: Tensor) -> Tensor:
    """E4M3 to float32. On the CPU, a table is several times faster than torch's cast."""
    return _look_up(_E4M3_VALUES, data.view(torch.uint8)) if data.is_cpu else data.float()


def round_e2m1(x: Tensor) -> Tensor:
    """The nearest E2M1 value, ties to even, saturating."""
    magnitude = x.abs().clamp(max=E2M1_MAX)
    spacing = torch.where(magnitude < 2, 0.5, torch.where(magnitude < 4, 1.0, 2.0))
    return ((magnitude / spacing).round() * spacing).copysign(x)


def encode_e2m1(x: Tensor) -> Tensor:
    """float32 [..., K] to uint8 [..., K/2]."""
    magnitude = round_e2m1(x).abs()
    # Codes 0-4 are spaced by 0.5, then 3, 4 and 6 are codes 5, 6 and 7.
    index = torch.minimum(2 * magnitude, magnitude + 2).clamp(max=7).to(torch.uint8)
    codes = index | (x < 0).to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4


def encode_e4m3(x: Tensor) -> Tensor:
    """The nearest E4M3 value, saturating where a bare cast would give NaN."""
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def decode_scale(scale: Tensor) -> Tensor:
    """Block scales of any format as float32."""
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()


def ceil_e8m0(x: Tensor) -> Tensor:
    """The E8M0 byte of the smallest power of two that is at least float32 `x` >= 0."""
    # Adding a full mantissa carries into the exponent field unless the mantissa was zero.
    return ((x.view(torch.int32) + 0x7FFFFF) >> 23).clamp(0, 254).to(torch.uint8)


def _scale_elements(values: Tensor, format: Format, scale: Tensor) -> Tensor:
    """Multiply each of [N, K] `values` by the scale of its block. Overwrites `values`."""
    n, k = values.shape
    if format.block_k is None or format.block_n is None:
        return values.mul_(scale.reshape(-1, 1))
    if format.block_n == 1 and not k % format.block_k:
        return values.reshape(n, -1, format.block_k).mul_(scale[..., None]).flatten(1)
    rows = scale.repeat_interleave(format.block_n, 0)[:n]
    if k % format.block_k:
        return values.mul_(rows.repeat_interleave(format.block_k, 1)[:, :k])
    return values.reshape(n, -1, format.block_k).mul_(rows[..., None]).flatten(1)


def dequantize(weight: Projection) -> Tensor:
    """A dense projection's real weights, as float32 [N, K]."""
    values, factors = factored(weight)
    for factor in factors:
        values.mul_(factor.reshape(-1, 1))
    return values


def factored(weight: Projection) -> tuple[Tensor, list[Tensor]]:
    """Float32 [N, K] with the block scales applied, and the scales that hold for a whole row."""
    if weight.format == PLAIN:
        return weight.data.to(torch.float32, copy=True), []
    values = (decode_e2m1 if weight.format.bits == 4 else decode_e4m3)(weight.data)
    scale = (decode_e4m3 if weight.format == NVFP4 else decode_scale)(weight.untiled().scale)
    factors = [] if weight.global_scale is None else [weight.global_scale]
    if weight.format.block_k is None:
        return values, [scale, *factors]
    return _scale_elements(values, weight.format, scale), factors


def _blocks(values: Tensor, format: Format) -> Tensor:
    """[N, K] `values`, padded with zeros, with each block along axes 1 and 3 of four."""
    n, k = values.shape
    rows, columns = format.block_n or n, format.block_k or k
    padded = F.pad(values, (0, -k % columns, 0, -n % rows))
    return padded.reshape(-1, rows, padded.shape[1] // columns, columns)


def _block_max(values: Tensor, format: Format) -> Tensor:
    """The largest magnitude in each block of [N, K] `values`, shaped as the format's scales."""
    return _blocks(values.abs(), format).amax((1, 3)).reshape(format.scale_shape(*values.shape))


def quantize(
    values: Tensor, format: Format, global_scale: Tensor | None = None, search: bool = False
) -> Projection:
    """Round float32 [N, K] `values` to nearest, with scales from each block's largest magnitude.

    NVFP4 derives its global scale from the whole tensor unless one is given. With `search`, a
    block takes whichever of a few scales around that one gives it the least squared error.
    """
    largest = _block_max(values, format)
    scale = divide(largest.clamp(min=_TINY), E2M1_MAX if format.bits == 4 else E4M3_MAX)
    if format == NVFP4:
        if global_scale is None:
            global_scale = divide(scale.max(), E4M3_MAX)
        scale = encode_e4m3((largest / (E2M1_MAX * global_scale)).clamp(min=E4M3_MIN))
    elif format.is_mx:
        scale = ceil_e8m0(scale)
    if search:
        scaled = values if global_scale is None else values / global_scale.reshape(-1, 1)
        scale = _best_scale(scaled, format, scale)
    step = _scale_elements(torch.ones_like(values), format, decode_scale(scale))
    if global_scale is not None:
        step = step * global_scale.reshape(-1, 1)
    encode = encode_e2m1 if format.bits == 4 else encode_e4m3
    return Projection(format, encode(values / step), scale, global_scale)


def _candidates(scale: Tensor, format: Format) -> Tensor:
    """The scales that the search tries, along a new first axis. `scale` is first, and wins ties."""
    if format.scale_dtype == torch.float32:  # only how the values fall on the grid can change
        return torch.stack([scale * 2 ** (quarter / 4) for quarter in range(4)])
    # Six E4M3 codes up, a block's largest value is near 4 instead of 6. Below, it is clipped.
    offsets, low, high = ((0, -1), 0, 254) if format.is_mx else ((0, -2, -1, *range(1, 7)), 1, 126)
    codes = scale.view(torch.uint8).int()
    stack = torch.stack([(codes + offset).clamp(low, high) for offset in offsets])
    return stack.to(torch.uint8).view(format.scale_dtype)


def _best_scale(values: Tensor, format: Format, scale: Tensor) -> Tensor:
    """For each block, the candidate around `scale` with the least squared error."""
    candidates = _candidates(scale, format)
    magnitudes = _blocks(values.abs(), format)
    steps = decode_scale(candidates).view(len(candidates), len(magnitudes), 1, -1, 1)
    errors = []
    for step in steps:
        error = _rounding_error(magnitudes / step, format).square_().sum((1, 3), keepdim=True)
        errors.append(error * (step / steps[0]).square())  # in units that cannot overflow
    best = torch.stack(errors, -1).argmin(-1).view(1, *scale.shape)
    raw = candidates.view(torch.uint8) if format == NVFP4 else candidates  # gather lacks E4M3
    return raw.gather(0, best)[0].view(format.scale_dtype)


def _rounding_error(magnitudes: Tensor, format: Format) -> Tensor:
    """What rounding to an element adds to float32 `magnitudes` >= 0, with no cast or branch."""
    largest, least_normal, mantissa = (E2M1_MAX, 1, 1) if format.bits == 4 else (E4M3_MAX, 2**-6, 3)
    clipped = magnitudes.clamp(max=largest)
    # Adding a number whose last bit is worth the elements' spacing rounds to that spacing.
    power = (clipped.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=least_normal)
    shift = power.mul_(2.0 ** (23 - mantissa))
    return clipped.add_(shift).sub_(shift).sub_(magnitudes)


def quantize_fp8(groups: Tensor, scheme: str, static: Tensor | None) -> tuple[Tensor, Tensor]:
    """Float32 `groups`, whose last axis shares a scale, as E4M3 and those scales.

    The pass traces this into graphs of any shape, so it must not depend on sizes.
    """
    if scheme == "fp8_tensor":
        assert static is not None
        scale = static
    else:
        scale = divide(groups.abs().amax(-1, keepdim=True).clamp(min=_TINY), E4M3_MAX)
    if scheme == "fp8_group_ue8m0":
        # The byte is moved to the exponent field, as Inductor cannot fuse a cast from E8M0.
        scale = (ceil_e8m0(scale).int() << 23).view(torch.float32)
    return encode_e4m3(groups / scale), scale


def dynamic_scale(x: Tensor, scheme: str) -> Tensor:
    """For `nvfp4` or `fp8_tensor` without an input scale: the one that just fits all of `x`."""
    largest = x.abs().max().float().clamp(min=_TINY)
    return divide(divide(largest, E2M1_MAX) if scheme == "nvfp4" else largest, E4M3_MAX)


def round_input(x: Tensor, scheme: str, input_scale: Tensor | None) -> Tensor:
    """What float32 [M, K] activations become under an input scheme. This defines the schemes.

    `input_scale` is a scalar or one per row. Without it, `nvfp4` and `fp8_tensor` take their
    scale from the whole of `x`.
    """
    if scheme == "16bit" or x.numel() == 0:
        return x
    if scheme == "nvfp4":
        static = None if input_scale is None else input_scale.reshape(-1, 1)
        return dequantize(quantize(x, NVFP4, static))
    if scheme in ("mxfp8", "mxfp4_ceil"):
        return dequantize(quantize(x, MXFP8 if scheme == "mxfp8" else MXFP4))
    if scheme in _MX_FLOORS:
        # The scale is 2^floor(log2(max / least)), and floor(log2(y)) is float32 y's exponent field.
        exponent = divide(_block_max(x, MXFP4), _MX_FLOORS[scheme]).view(torch.int32) >> 23
        scale = decode_scale(exponent.clamp(max=254).to(torch.uint8))[..., None]
        blocks = x.unflatten(1, (-1, 32))
        if scheme == "mxfp8_floor":
            return (encode_e4m3(blocks / scale).float() * scale).flatten(1)
        return (round_e2m1(blocks / scale) * scale).flatten(1)
    static = None
    if scheme == "fp8_tensor":
        static = dynamic_scale(x, scheme) if input_scale is None else input_scale
        static = static.reshape(-1, 1, 1)
    k = x.shape[1]
    width = FP8_SCHEMES[scheme] or k
    groups = F.pad(x, (0, -k % width)).unflatten(1, (-1, width))
    data, scale = quantize_fp8(groups, scheme, static)
    return (data.float() * scale).flatten(1)[:, :k]
