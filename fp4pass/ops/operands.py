"""Quantized weights as the flat operands that a torch op takes, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Packing, Projection
from fp4pass.lowering.formats import format_named

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def projection_schema(prefix: str = "", optional: bool = False) -> str:
    """The five tensors of a `Projection`, in a schema."""
    kind = "Tensor?" if optional else "Tensor"
    required = [f"{kind} {prefix}{field}" for field in ("data", "scale")]
    rest = [f"Tensor? {prefix}{field}" for field in ("global_scale", "input_scale", "bias")]
    return ", ".join(required + rest)


def format_operand(format: str, packing: Packing | None) -> str:
    """The format's name, then for a packed weight ":layout:N:K" (down's sizes, for experts)."""
    return ":".join(map(str, (format, *(packing or ()))))


def projection_of(operand: str, tensors: Sequence[Any], transposed: bool = False) -> Projection:
    format, *packing = operand.split(":")
    weight = Projection(format_named(format), *tensors)
    if not packing:
        return weight
    layout, n, k = packing
    sizes = (int(k), int(n)) if transposed else (int(n), int(k))
    return weight._replace(packing=Packing(layout, *sizes))


def check_input(x: Tensor, weight: Projection) -> None:
    if x.dtype not in DTYPES:
        raise Error(f"the input must be bfloat16, float16 or float32, not {x.dtype}")
    if x.dim() == 0 or x.shape[-1] != weight.k:
        raise Error(f"the input has shape {list(x.shape)}, but the layer takes K={weight.k}")


def check_device(x: Tensor, operands: Sequence[Tensor | None]) -> None:
    device = x.device
    for tensor in operands:
        if tensor is not None and tensor.device != device:
            raise Error(f"the input is on {device}, but the layer has a tensor on {tensor.device}")
