"""`fused_linear`: linears that share an input, with an RMSNorm, an activation and a residual.

    h = norm(x);   outputs = [linear(h) for each]   or   [activation(gate(h), up(h))];   + residual

Each of the three is optional, and only a single output takes a residual. With the format
"16bit" the weights are those of ordinary linears, and the list of scales is empty.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels import reference
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import PLAIN, Format, Fused, Norm, Projection
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.problem import Problem
from fp4pass.ops.linear import LinearCall
from fp4pass.ops.op import FusedOp, Sample
from fp4pass.ops.operands import check_device, check_input


def definition(x: Tensor, layer: Fused) -> list[Tensor]:
    """[M, K] to each output's [M, N]. A norm's result is rounded too, being a product's input."""
    rows = x.float().contiguous()
    if norm := layer.norm:
        rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + norm.eps)
        rows = (rows * (norm.offset + norm.weight.float())).to(x.dtype).float()
    kept = [rows.to(x.dtype)] if layer.keeps_input else []
    outputs = [reference.linear(rows, weight) for weight in layer.projections]
    if layer.activation:
        up, gate, *_ = (*outputs, None)
        assert up is not None
        outputs = [reference.activate(layer.activation, gate, up)]
    if layer.residual is not None:
        outputs = [out + layer.residual for out in outputs]
    return kept + (outputs if layer.wide else [out.to(x.dtype) for out in outputs])


def problem(linear: Problem) -> Problem:
    return dataclasses.replace(linear, op=OP.name, input_scheme="16bit")


def _weights(x: Tensor, tensors: Sequence[Any], format: str) -> list[Projection]:
    if format != PLAIN.name:
        return [
            LinearCall.parse((x, data, scale, global_scale, None, bias, format)).weight
            for data, scale, global_scale, bias in zip(*tensors, strict=True)
        ]
    weights = [Projection.plain(*pair) for pair in zip(tensors[0], tensors[3], strict=True)]
    for weight in weights:
        check_input(x, weight)
        check_device(x, (weight.data, weight.bias))
        if weight.data.dtype != x.dtype:
            raise Error(f"the input is {x.dtype}, but a fused weight is {weight.data.dtype}")
    return weights


def _parse(x: Tensor, *operands: Any) -> Fused:
    """Operands after the residual are `extended_linear`'s."""
    format, norm_weight, eps, offset, activation, residual, *extended = operands[4:]
    weights = _weights(x, operands[:4], format)
    check_device(x, (norm_weight, residual))
    for name, tensor in (("norm's weight", norm_weight), ("residual", residual)):
        if tensor is not None and tensor.dtype != x.dtype:
            raise Error(f"the input is {x.dtype}, but the fused {name} is {tensor.dtype}")
    norm = None if norm_weight is None else Norm(norm_weight, eps, offset)
    layer = Fused(weights, norm, activation, residual, *extended)
    if layer.keeps_input and norm is None:
        raise Error("a fused linear can return its normalized input only if it has a norm")
    return layer


def _empty(x: Tensor, *operands: Any) -> list[Tensor]:
    layer = _parse(x, *operands)
    kept, dtype = [x.new_empty(x.shape)] * layer.keeps_input, torch.float32 if layer.wide else None
    return kept + [x.new_empty((*x.shape[:-1], n), dtype=dtype) for n in layer.widths]


def _on_rows(kernel: Callable[..., list[Tensor]], x: Tensor, *operands: Any) -> list[Tensor]:
    """x is [..., K], and the residual [..., N] or [N]."""
    if x.numel() == 0:
        return _empty(x, *operands)
    layer, rows = _parse(x, *operands), x.reshape(-1, x.shape[-1])
    if layer.residual is not None:
        residual = layer.residual.reshape(-1, layer.widths[0]).expand(len(rows), -1)
        layer = layer._replace(residual=residual)
    return [out.view(*x.shape[:-1], -1) for out in kernel(rows, layer)]


def sample_pair(
    format: Format, dtype: torch.dtype, device: torch.device
) -> tuple[Problem, tuple[Any, ...]]:
    """Two weights of 384 x 512, of which the first has a bias, as the op's five operands."""
    if format == PLAIN:
        first, second = torch.randn(2, 384, 512, dtype=dtype, device=device) / 512**0.5
        pair = Projection.plain(first, second[:, 0].clone()), Projection.plain(second)
    else:
        biased = samples.random_projection(format.name, 384, 512, dtype=dtype, device=device)
        pair = biased, samples.random_projection(format.name, 384, 512, device=device)
    _, data, scales, global_scales, _, biases, _ = map(list, zip(*pair, strict=True))
    stored = data, [] if format == PLAIN else scales, global_scales, biases, format.name
    return problem(Problem.of_linear(pair[0], dtype)), stored


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    """Two linears that share a norm, and a gated pair with a residual."""

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    for format in (*FORMATS.values(), PLAIN):
        asked, stored = sample_pair(format, dtype, device)
        shared = [(random(t, 512), *stored, random(512), 1e-6, 0.0, "", None) for t in (1, 4, 24)]
        gated = [(random(t, 512), *stored, None, 0.0, 0.0, "silu", random(384)) for t in (2, 12)]
        yield Sample(asked, shared + gated)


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
