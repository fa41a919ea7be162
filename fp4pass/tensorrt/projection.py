"""One projection, or a stack of them, as TensorRT layers.

A quantized GEMM is written as dequantize layers in front of an ordinary one, which TensorRT fuses.
Its patterns take one global scale for each operand. So a scale that varies by row, expert or token
is split into a scalar, which goes into the pattern, and a factor on the float32 result.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass.kernels import codec
from fp4pass.kernels.operands import FP8_BLOCK, NVFP4, Projection
from fp4pass.tensorrt.network import Network, Value
from fp4pass.tensorrt.readers import Gathered, Whole

# Where an input's own maximum sets its scale, that maximum is brought near 1 (448 / 256 for FP8,
# 2688 / 2048 for FP4), so that a float16 product cannot overflow.
_RANGE_AND_UNIT = {
    "nvfp4": (codec.E2M1_MAX * codec.E4M3_MAX, 2.0**-11),
    "fp8_tensor": (codec.E4M3_MAX, 2.0**-8),
    "fp8_token": (codec.E4M3_MAX, 2.0**-8),
}
_TINY = 1e-30


def project(
    net: Network, x: Value, weight: Projection, scheme: str, type: str, native: bool
) -> Value:
    """[(B,) M, K] to [(B,) M, N], or for a native stack [1 or E, M, K] to [E, M, N].

    The GEMM is in `type`, and so is the result unless a factor made it float32.
    """
    if native:
        w, row_factor = _native_weight(net, weight, type)
    else:
        w, row_factor = _table_weight(net, weight, type, Whole(net))
    if x.shape[-1] != weight.k:  # lost in a reshape, and needed to quantize by blocks
        x = net.reshape(x, (*[0] * (len(x.shape) - 1), weight.k))
    if len(w.shape) < len(x.shape):
        w = net.reshape(w, (1, *w.shape))
    x, input_factor = _rounded_input(net, x, scheme, weight.input_scale, type)
    y = _gemm(net, x, w, scheme)
    if input_factor is not None:
        y = net.mul(net.cast(y, "FLOAT"), input_factor)
    if row_factor is not None:
        y = net.mul(net.cast(y, "FLOAT"), row_factor.unsqueeze(-2))
    return y if weight.bias is None else net.add(y, weight.bias.unsqueeze(-2))


def project_gathered(net: Network, x: Value, stack: Projection, experts: Value, type: str) -> Value:
    """[S, M, K] to [S, M, N] in float32, where x[s] meets the weight of `experts[s]`."""
    reader = Gathered(net, experts)
    w, row_factor = _table_weight(net, stack, type, reader)
    y = net.cast(_gemm(net, net.cast(x, type), w, "16bit"), "FLOAT")
    if row_factor is not None:
        y = net.mul(y, reader.floats(row_factor.unsqueeze(-2)))
    return y if stack.bias is None else net.add(y, reader.floats(stack.bias.unsqueeze(-2)))


def _gemm(net: Network, x: Value, w: Value, scheme: str) -> Value:
    type = x.dtype.name
    if type == "HALF" and scheme == "16bit":
        # TensorRT reads these casts as a request to accumulate in float32.
        x, w = net.cast(x, "FLOAT"), net.cast(w, "FLOAT")
    return net.cast(net.matmul_transposed(x, w), type)


def _split(scales: Tensor) -> tuple[Tensor, Tensor | None]:
    """Factor `scales` into a positive scalar and the rest, which is None if it is all ones."""
    largest = scales.abs().max()
    scalar = torch.where(largest > 0, largest, 1.0)
    return scalar, None if bool((scales == scalar).all()) else scales / scalar


def _row_scales(weight: Projection) -> Tensor:
    """The product of the scales that span whole rows, as [(E,) N or 1]."""
    stack = weight.data.shape[:-2]
    scales = torch.ones(*stack, 1, dtype=torch.float32, device=weight.data.device)
    if weight.format.block_k is None:
        scales = scales * weight.scale.reshape(*stack, -1)
    if weight.global_scale is not None:
        scales = scales * weight.global_scale.reshape(*stack, -1)
    return scales


def _native_weight(net: Network, weight: Projection, type: str) -> tuple[Value, Tensor | None]:
    """The weight in TensorRT's own FP4 or FP8 type, and the factor that its rows still lack."""
    format, rows = weight.format, _row_scales(weight)
    scalar, factor = _split(rows)
    if format == FP8_BLOCK:
        block = (*[1] * (weight.data.dim() - 2), 128, 128)
        codes, scale = net.constant(_whole_blocks(weight), "FP8"), weight.scale * scalar
        if scale.numel() == 1:  # TensorRT takes that for a scalar, and refuses a block shape
            w = net.dequantize(codes, net.constant(scale.reshape(())), type)
        else:
            w = net.dequantize(codes, net.constant(scale), type, block)
        return _cropped(net, w, weight), factor
    codes = net.constant(weight.data, "FP4" if format.bits == 4 else "FP8")
    if format.is_mx:
        w = net.dequantize(codes, net.constant(weight.scale, "E8M0"), type)
        return w, None if weight.global_scale is None else rows
    scale = net.constant(scalar)
    if format == NVFP4:
        scale = net.dequantize(net.constant(weight.scale, "FP8"), scale, type)
    return net.dequantize(codes, scale, type), factor


def _whole_blocks(weight: Projection) -> Tensor:
    """Block FP8 codes, with zeros to fill the last blocks."""
    padding = (0, -weight.k % 128, 0, -weight.n % 128)
    return F.pad(weight.data.view(torch.uint8), padding) if any(padding) else weight.data


def _cropped(net: Network, w: Value, weight: Projection) -> Value:
    return net.resize(net.resize(w, -2, weight.n), -1, weight.k)


def _table_weight(
    net: Network, weight: Projection, type: str, reader: Whole | Gathered
) -> tuple[Value, Tensor | None]:
    """Like `_native_weight`, without the format's own types: the codes index a table."""
    format, stack = weight.format, [0] * (weight.data.dim() - 2)
    scalar, factor = _split(_row_scales(weight))
    byte = torch.arange(256, dtype=torch.uint8)
    if format.bits == 4:
        w = reader.decoded(weight.data, codec.decode_e2m1(byte[:16])[::2])
    else:
        data = _whole_blocks(weight) if format == FP8_BLOCK else weight.data
        w = reader.decoded(data, byte.view(torch.float8_e4m3fn).float())
    if format.block_n is None or format.block_k is None:
        return net.cast(net.mul(w, scalar), type), factor
    if format == FP8_BLOCK:
        scale = reader.floats(weight.scale * scalar)
    else:
        values = codec.decode_scale(byte.view(format.scale_dtype))
        scale = reader.decoded(weight.scale, values * scalar.cpu())
    rows, columns = weight.scale.shape[-2:]
    blocks = net.reshape(w, (*stack, rows, format.block_n, columns, format.block_k))
    blocks = net.mul(blocks, net.reshape(scale, (*stack, rows, 1, columns, 1)))
    w = net.reshape(blocks, (*stack, rows * format.block_n, columns * format.block_k))
    return net.cast(_cropped(net, w, weight), type), factor


def _rounded_input(
    net: Network, x: Value, scheme: str, input_scale: Tensor | None, type: str
) -> tuple[Value, Value | Tensor | None]:
    """`codec.round_input` of `x`, as a tensor of `type` and a factor that it still lacks."""
    if scheme == "16bit":
        return net.cast(x, type), None
    if scheme == "mxfp8":
        return net.dequantize(
            *net.quantize_blocks(net.cast(x, type), 32, "FP8", "E8M0"), type
        ), None
    if input_scale is not None and scheme != "fp8_token":
        scalar, factor = _split(input_scale[..., None, None])
    else:
        limit, unit = _RANGE_AND_UNIT[scheme]
        axes = [-1] if scheme == "fp8_token" else range(len(x.shape))
        largest = net.reduce("MAX", net.unary("ABS", net.cast(x, "FLOAT")), axes)
        factor = net.binary("DIV", net.binary("MAX", largest, _TINY), limit * unit)
        scalar = torch.tensor(unit, dtype=torch.float32)
    if factor is not None:
        x = net.binary("DIV", net.cast(x, "FLOAT"), factor)
    scale = net.constant(scalar)
    if scheme == "nvfp4":
        codes, block_scales = net.quantize_blocks(x, 16, "FP4", "FP8", scale)
        return net.dequantize(codes, net.dequantize(block_scales, scale, type), type), factor
    return net.dequantize(net.quantize(x, scale, "FP8"), scale, type), factor
