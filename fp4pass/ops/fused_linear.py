"""`fused_linear`: linears that share an input, with an RMSNorm, an activation and a residual.

    h = norm(x);   outputs = [linear(h) for each]   or   [activation(gate(h), up(h))];   + residual

Each of the three is optional, and only a single output takes a residual.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels import reference
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Fused, Norm
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.problem import Problem
from fp4pass.ops.linear import LinearCall
from fp4pass.ops.op import FusedOp, Sample
from fp4pass.ops.operands import check_device


def definition(x: Tensor, layer: Fused) -> list[Tensor]:
    """[M, K] to each output's [M, N]. A norm's result is rounded too, being a product's input."""
    rows = x.float().contiguous()
    if norm := layer.norm:
        rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + norm.eps)
        rows = (rows * (norm.offset + norm.weight.float())).to(x.dtype).float()
    outputs = [reference.linear(rows, weight) for weight in layer.projections]
    if layer.activation:
        up, gate, *_ = (*outputs, None)
        assert up is not None
        outputs = [reference.activate(layer.activation, gate, up)]
    if layer.residual is not None:
        outputs = [out + layer.residual for out in outputs]
    return [out.to(x.dtype) for out in outputs]


def problem(linear: Problem) -> Problem:
    return dataclasses.replace(linear, op=OP.name, input_scheme="16bit")


def _parse(x: Tensor, *operands: Any) -> Fused:
    *tensors, format, norm_weight, eps, offset, activation, residual = operands
    weights = [
        LinearCall.parse((x, data, scale, global_scale, None, bias, format)).weight
        for data, scale, global_scale, bias in zip(*tensors, strict=True)
    ]
    check_device(x, (norm_weight, residual))
    for name, tensor in (("norm's weight", norm_weight), ("residual", residual)):
        if tensor is not None and tensor.dtype != x.dtype:
            raise Error(f"the input is {x.dtype}, but the fused {name} is {tensor.dtype}")
    norm = None if norm_weight is None else Norm(norm_weight, eps, offset)
    return Fused(weights, norm, activation, residual)


def _empty(x: Tensor, *operands: Any) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], n)) for n in _parse(x, *operands).widths]


def _on_rows(kernel: Callable[..., list[Tensor]], x: Tensor, *operands: Any) -> list[Tensor]:
    """x is [..., K], and the residual [..., N] or [N]."""
    layer, rows = _parse(x, *operands), x.reshape(-1, x.shape[-1])
    if layer.residual is not None:
        residual = layer.residual.reshape(-1, layer.widths[0]).expand(len(rows), -1)
        layer = layer._replace(residual=residual)
    return [out.view(*x.shape[:-1], -1) for out in kernel(rows, layer)]


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    """Two linears that share a norm, and a gated pair with a residual."""

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    for format in FORMATS:
        first = samples.random_projection(format, 384, 512, dtype=dtype, device=device)
        pair = first, samples.random_projection(format, 384, 512, device=device)
        _, data, scales, global_scales, _, biases, _ = map(list, zip(*pair, strict=True))
        stored = data, scales, global_scales, biases, format
        shared = [(random(t, 512), *stored, random(512), 1e-6, 0.0, "", None) for t in (1, 4)]
        gated = [(random(t, 512), *stored, None, 0.0, 0.0, "silu", random(384)) for t in (2, 12)]
        yield Sample(problem(Problem.of_linear(first, dtype)), shared + gated)


OP = FusedOp(
    name="fused_linear",
    operands="Tensor x, Tensor[] data, Tensor[] scale, Tensor?[] global_scale, Tensor?[] bias, "
    "str format, Tensor? norm_weight, float norm_eps, float norm_offset, str activation, "
    "Tensor? residual",
    result="Tensor[]",
    definition=definition,
    empty=_empty,
    adapt=_on_rows,
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
)
