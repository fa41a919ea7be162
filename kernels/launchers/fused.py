"""Runs linears that share an input, with their neighbours, on the kernel for their tokens."""

import functools

import torch
from torch import Tensor

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers import stream, tiled
from fp4pass.kernels.launchers.arguments import cdiv, norm_fields, with_aligned_rows
from fp4pass.kernels.operands import Fused, Norm
from fp4pass.kernels.runtime.driver import Kernel


def fused(x: Tensor, layer: Fused, chip: Chip) -> list[Tensor]:
    """One launch. A norm that is too large for each block to repeat takes another before it."""
    x, norm, (tokens, k) = with_aligned_rows(x, 16), layer.norm, x.shape
    if layer.residual is not None:
        layer = layer._replace(residual=with_aligned_rows(layer.residual, 2))
    kept = []
    if norm is not None:
        norm = norm._replace(weight=with_aligned_rows(norm.weight, 16))
        if stream.takes_norm(tokens, k):
            layer = layer._replace(norm=norm)
        else:
            x = _normalized(x, norm, chip)
            kept = [x] if layer.keeps_input else []
            layer = layer._replace(norm=None, keeps_input=False)
    kernels = stream if tokens <= stream.MOST_TOKENS else tiled
    outputs: list[Tensor] = kernels.fused(x, layer, chip)
    return kept + outputs


def _normalized(x: Tensor, norm: Norm, chip: Chip) -> Tensor:
    out = x.new_empty(x.shape)
    fields = (x.data_ptr(), x.stride(0), *norm_fields(norm), out.data_ptr())
    _norm_kernel(x.shape[1], x.dtype, chip).launch(x.device, len(x), fields)
    return out


@functools.cache
def _norm_kernel(k: int, dtype: torch.dtype, chip: Chip) -> Kernel:
    """A thread takes two vectors of 8 values, or more if K is above 16384."""
    warps = min(cdiv(k, 32 * 16), 32)
    macros = {"K": k, "HALF": dtype == torch.float16, "WARPS": warps, "PDL": chip.has("pdl")}
    return Kernel("rms_norm", {n: int(v) for n, v in macros.items()}, chip.binary, 32 * warps)
