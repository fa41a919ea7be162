"""Tensors as the CUDA kernels take them: cuda/weight.cuh's macros and its struct."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.operands import NVFP4, PLAIN, Format, Fused, Norm, Projection


class BoundLinear(NamedTuple):
    """A linear's kernel launch, with everything worked out but the input.

    It holds the weight's addresses and not its tensors, so it keeps no memory alive.
    """

    tokens: range  # the counts that it serves
    # (x, its tokens, the stride of its rows) to [..., N]. The rows must start on 16 bytes.
    launch: Callable[[Tensor, int, int], Tensor]


def cdiv(value: int, unit: int) -> int:
    """Triton's own `cdiv` and `next_power_of_2` take the host 5 microseconds a call."""
    return -(-value // unit)


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


def same_tiles(tokens: int, height: int, least: int) -> range:
    """The counts that fill as many tiles as `tokens`, where heights double from `least` to fit."""
    below = (tokens - 1) // height * height or (height // 2 if height > least else 0)
    return range(below + 1, -(-tokens // height) * height + 1)


def aligned(tensor: Tensor, unit: int) -> bool:
    """Whether each row is dense and starts on a multiple of `unit` bytes."""
    *outer, inner = tensor.stride()
    offsets = tensor.data_ptr()
    for stride in outer:
        offsets |= stride * tensor.itemsize
    return inner == 1 and offsets % unit == 0


def is_aligned(weight: Projection) -> bool:
    """Whether the weight can be read with the wide loads of stream.cuh's ALIGNED."""
    paired_scales = weight.format != NVFP4 or weight.tiled or aligned(weight.scale, 2)
    return paired_scales and weight.k * weight.format.bits % 128 == 0 and aligned(weight.data, 16)


def with_aligned_rows(tensor: Tensor, unit: int) -> Tensor:
    """`tensor`, or a copy if it is not `aligned`. A row's length must be a multiple of `unit`."""
    return tensor if aligned(tensor, unit) else tensor.clone(memory_format=torch.contiguous_format)


def _has_dense_scale_rows(weight: Projection) -> bool:
    scale = weight.scale
    if not weight.tiled:
        return weight.format.block_k is None or scale.stride(-1) == 1
    dense_tiles = scale.stride()[-3:] == (16, 4, 1) and scale.data_ptr() % 4 == 0
    return dense_tiles and (scale.shape[-4] == 1 or scale.stride(-4) == 512)


def prepare(weight: Projection, dtype: torch.dtype, unit: int) -> Projection:
    """Cast the bias to `dtype`, and copy data or scales if a kernel cannot read their strides."""
    scale, bias = weight.scale, weight.bias
    if not _has_dense_scale_rows(weight):
        scale = scale.clone(memory_format=torch.contiguous_format)
    if bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    return weight._replace(data=with_aligned_rows(weight.data, unit), scale=scale, bias=bias)


def is_prepared(weight: Projection, dtype: torch.dtype) -> bool:
    """Whether every kernel can read the weight where it is."""
    return all(
        ours is theirs for ours, theirs in zip(prepare(weight, dtype, 16), weight, strict=True)
    )


def outer_strides(tensor: Tensor, stacked: bool) -> tuple[int, int]:
    """The elements from expert to expert and from row to row; zero for an axis that it lacks."""
    strides = (*tensor.stride(), 0, 0)
    return (strides[0], strides[1]) if stacked else (0, strides[0])


def weight_fields(weight: Projection) -> list[int]:
    """The fields of cuda/weight.cuh's struct `Weight`, in order."""
    stacked = weight.data.dim() == 3
    fields: list[int] = []
    for tensor in (weight.data, weight.scale, weight.global_scale, weight.bias):
        if tensor is None:
            fields += (0, 0, 0)
        else:
            expert, row = outer_strides(tensor, stacked)
            fields += (tensor.data_ptr(), expert * tensor.itemsize, row * tensor.itemsize)
    return fields


def norm_fields(norm: Norm | None) -> tuple[int, int]:
    """The fields of cuda/norm.cuh's struct `Norm`. Its weight must be aligned."""
    if norm is None:
        return 0, 0
    (floats,) = struct.unpack("Q", struct.pack("ff", norm.eps, norm.offset))
    return norm.weight.data_ptr(), floats


class Results(NamedTuple):
    """What cuda/outputs.cuh is specialised on."""

    parts: int
    gated: bool = False
    residual: bool = False
    wide: bool = False

    @staticmethod
    def of(layer: Fused) -> "Results":
        parts = len(layer.projections)
        return Results(parts, len(layer.widths) < parts, layer.residual is not None, layer.wide)

    def macros(self) -> dict[str, int | str]:
        return {name.upper(): int(value) for name, value in self._asdict().items()}


def new_outputs(
    x: Tensor, widths: Sequence[int], residual: Tensor | None, wide: bool
) -> tuple[list[Tensor], list[int]]:
    """The outputs, and the fields of cuda/outputs.cuh's `Residual` and of each `Output`."""
    dtype = torch.float32 if wide else x.dtype
    outputs = [x.new_empty((*x.shape[:-1], n), dtype=dtype) for n in widths]
    fields = [0, 0] if residual is None else [residual.data_ptr(), residual.stride(0)]
    for out in outputs:
        fields += (out.data_ptr(), out.shape[-1])
    return outputs, fields


class Shape(NamedTuple):
    """What a kernel is specialised on, besides its tile."""

    format: Format
    n: int
    k: int
    dtype: torch.dtype
    tiled: bool = False
    activation: str = "none"

    @staticmethod
    def of(layer: Fused, dtype: torch.dtype) -> "Shape":
        """Its N is the sum of the outputs' widths."""
        first, activation = layer.projections[0], layer.activation or "none"
        return Shape(first.format, sum(layer.widths), first.k, dtype, first.tiled, activation)

    def macros(self, chip: Chip) -> dict[str, int | str]:
        return {
            "BITS": self.format.bits,
            "SCALING": scaling(self.format),
            "HALF": int(self.dtype == torch.float16),
            "N": self.n,
            "K": self.k,
            "TILED": int(self.tiled),
            "ACTIVATION": self.activation,
            "PDL": int(chip.has("pdl")),
        }


def scaling(format: Format) -> str:
    """The member of decode.cuh's `Scaling`."""
    if format == PLAIN:
        return "none"
    if format.scale_dtype == torch.float32:
        return "block" if format.block_k else "row"
    return "e8m0" if format.is_mx else "e4m3"
