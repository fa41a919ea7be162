"""Runs linears that share an input, with their neighbours, on the kernel for their tokens."""

import functools

import torch
from torch import Tensor

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers import hopper, stream, tiled
from fp4pass.kernels.launchers.arguments import cdiv, norm_fields, with_aligned_rows
from fp4pass.kernels.operands import Fused, Norm
from fp4pass.kernels.runtime.driver import Kernel


def fused(x: Tensor, layer: Fused, chip: Chip) -> list[Tensor]:
    """One launch. A norm that is too large for each block to repeat takes another before it."""
    x, norm, (tokens, k) = with_aligned_rows(x, 16), layer.norm, x.shape
    if layer.residual is not None:
        layer = layer._replace(residual=with_aligned_rows(layer.residual, 2))
    is_many, kept = not stream.takes(x, layer), []
    on_pipeline = is_many and hopper.takes(layer, x.dtype, chip)
    # The norm's launch can write x in the order in which the pipeline is fastest.
    is_arranged = on_pipeline and norm is not None and not layer.keeps_input
    if norm is not None:
        norm = norm._replace(weight=with_aligned_rows(norm.weight, 16))
        if stream.takes_norm(tokens, k):
            layer = layer._replace(norm=norm)
        else:
            x = _normalized(x, norm, is_arranged, chip)
            kept = [x] if layer.keeps_input else []
            layer = layer._replace(norm=None, keeps_input=False)
    if on_pipeline:
        return kept + hopper.fused(x, layer, chip, is_arranged)
    return kept + (tiled.fused if is_many else stream.fused)(x, layer, chip)


def _normalized(x: Tensor, norm: Norm, arranged: bool, chip: Chip) -> Tensor:
    out = x.new_empty(x.shape)
    fields = (x.data_ptr(), x.stride(0), *norm_fields(norm), out.data_ptr())
    _norm_kernel(x.shape[1], x.dtype, arranged, chip).launch(x.device, len(x), fields)
    return out


@functools.cache
def _norm_kernel(k: int, dtype: torch.dtype, arranged: bool, chip: Chip) -> Kernel:
    """A thread takes two vectors of 8 values, or more if K is above 16384."""
    warps = min(cdiv(k, 32 * 16), 32)
    macros = {"K": k, "HALF": dtype == torch.float16, "WARPS": warps, "PDL": chip.has("pdl")}
    macros["ARRANGED"] = arranged
    return Kernel("rms_norm", {n: int(v) for n, v in macros.items()}, chip.binary, 32 * warps)
