"""`fp8_linear`: a linear whose input the graph has quantized to FP8 already.

The input is [..., K] with scales [..., 1] or [], or [..., G, 128] with scales [..., G].
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels import codec, reference
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Fp8Input, Projection
from fp4pass.lowering.problem import Problem
from fp4pass.ops.op import FusedOp, Sample
from fp4pass.ops.operands import check_device, projection_of


def definition(x: Fp8Input, weight: Projection) -> Tensor:
    """[M, K] to [M, N], where K is whole blocks of the input's scales."""
    scale = torch.atleast_2d(x.scale)
    blocks = x.data.float().unflatten(1, (scale.shape[1], -1))
    return reference.product((blocks * scale[..., None]).flatten(1), weight).to(x.dtype)


def problem(linear: Problem, scheme: str) -> Problem:
    return dataclasses.replace(linear, op=OP.name, input_scheme=scheme)


def _parse(*operands: Any) -> tuple[Fp8Input, Projection, tuple[int, ...]]:
    """The last is the input's leading sizes."""
    x, x_scale, data, scale, global_scale, bias, format, scheme, dtype = operands
    weight = projection_of(format, (data, scale, global_scale, None, bias))
    check_device(x, (x_scale, data, scale, global_scale, bias))
    if scheme not in codec.FP8_SCHEMES:
        raise Error(f"{scheme!r} is not one of {', '.join(codec.FP8_SCHEMES)}")
    width = codec.FP8_SCHEMES[scheme]
    row = (weight.k // width, width) if width else (weight.k,)
    tokens = tuple(x.shape[: -len(row)])
    scales = () if scheme == "fp8_tensor" else (*tokens, row[0] if width else 1)
    fits = x.shape[-len(row) :] == row and x_scale.shape == scales
    if not fits or (x.dtype, x_scale.dtype) != (torch.float8_e4m3fn, torch.float32):
        raise Error(
            f"{scheme} takes E4M3 {[*tokens, *row]} with float32 scales {list(scales)}, "
            f"not {x.dtype} {list(x.shape)} with {x_scale.dtype} {list(x_scale.shape)}"
        )
    return Fp8Input(x, x_scale, scheme, dtype), weight, tokens


def _empty(*operands: Any) -> Tensor:
    x, weight, tokens = _parse(*operands)
    return x.data.new_empty((*tokens, weight.n), dtype=x.dtype)


def _on_rows(kernel: Callable[..., Tensor], *operands: Any) -> Tensor:
    x, weight, tokens = _parse(*operands)
    if x.data.numel() == 0:
        return _empty(*operands)
    scale = x.scale.reshape(-1, x.scale.shape[-1]) if x.scale.dim() else x.scale
    rows = x._replace(data=x.data.reshape(-1, weight.k), scale=scale)
    return kernel(rows, weight).view(*tokens, -1)


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    for format in ("fp8_tensor", "fp8_channel", "fp8_block"):
        scheme = samples.usual_scheme(format)
        weight = samples.random_projection(format, 384, 512, dtype=dtype, device=device)
        stored = weight.data, weight.scale, weight.global_scale, weight.bias, format
        calls = []
        for tokens in (5, 160):
            rows = torch.randn(tokens, 512, device=device)
            if width := codec.FP8_SCHEMES[scheme]:
                rows = rows.unflatten(1, (-1, width))
            data, scale = codec.quantize_fp8(rows, scheme, weight.input_scale)
            calls.append((data, scale[..., 0] if width else scale, *stored, scheme, dtype))
        yield Sample(problem(Problem.of_linear(weight, dtype), scheme), calls)


OP = FusedOp(
    name="fp8_linear",
    operands="Tensor x, Tensor x_scale, Tensor data, Tensor scale, Tensor? global_scale, "
    "Tensor? bias, str format, str scheme, ScalarType dtype",
    definition=definition,
    empty=_empty,
    adapt=_on_rows,
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
)
