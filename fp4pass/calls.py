"""What quantized layers can ask for, with their operands.

Ops take flat lists of tensors. A call is such a list given back its structure, whether the tensors
are real or traced, so that eager mode and the pass put the same problem to the choice.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4pass.kernels import codec, reference
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Experts, Fp8Input, Fused, Norm, Packing, Projection
from fp4pass.lowering import folding, fusion, layouts
from fp4pass.lowering import plan as plans
from fp4pass.lowering.formats import format_named
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import Arch

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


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


def experts_of(format: str, tensors: Sequence[Any], activation: str) -> Experts:
    gate, up, down = (
        None if tensors[i] is None else projection_of(format, tensors[i : i + 5], i < 10)
        for i in (0, 5, 10)
    )
    assert down is not None
    return Experts(gate, up, down, activation)


def _check_input(x: Tensor, weight: Projection) -> None:
    if x.dtype not in _DTYPES:
        raise Error(f"the input must be bfloat16, float16 or float32, not {x.dtype}")
    if x.dim() == 0 or x.shape[-1] != weight.k:
        raise Error(f"the input has shape {list(x.shape)}, but the layer takes K={weight.k}")


def _check_device(x: Tensor, operands: Sequence[Tensor | None]) -> None:
    device = x.device
    for tensor in operands:
        if tensor is not None and tensor.device != device:
            raise Error(f"the input is on {device}, but the layer has a tensor on {tensor.device}")


class LinearCall(NamedTuple):
    x: Tensor  # [..., K]
    weight: Projection

    @staticmethod
    def parse(operands: Sequence[Any]) -> "LinearCall":
        x, *tensors, format = operands
        call = LinearCall(x, projection_of(format, tensors))
        _check_input(x, call.weight)
        _check_device(x, tensors)
        return call

    def problem(self, input_scheme: str) -> Problem:
        return Problem.of_linear(self.weight, self.x.dtype, input_scheme)

    def empty(self) -> Tensor:
        return self.x.new_empty((*self.x.shape[:-1], self.weight.n))

    def run(self, plan: str, arch: Arch) -> Tensor:
        if self.x.numel() == 0:
            return self.empty()
        rows = self.x.reshape(-1, self.weight.k)
        kernel = plans.select(plan, rows.shape[0])
        (weight,) = kernel.reading([self.weight])
        out = kernel.over_batches(
            lambda x: kernel.backend.linear(x, weight, kernel.scheme, arch), rows
        )
        return out.view(*self.x.shape[:-1], -1)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """For the input. Rounding of the activations counts as the identity."""
        (weight,) = layouts.readable([self.weight])
        return [(grad.float() @ codec.dequantize(weight)).to(grad.dtype)]


class ExpertsCall(NamedTuple):
    x: Tensor  # [T, K]
    ids: Tensor  # [T, top_k]
    weights: Tensor  # [T, top_k]
    block: Experts

    @staticmethod
    def parse(operands: Sequence[Any]) -> "ExpertsCall":
        x, ids, weights, *tensors, activation, format = operands
        block = experts_of(format, tensors, activation)
        _check_input(x, block.up or block.down)
        _check_device(x, (ids, weights, *tensors))
        if ids.dtype not in (torch.int32, torch.int64) or weights.dtype not in _DTYPES:
            raise Error(
                "topk_ids must be int32 or int64 and topk_weights a float of up to 32 bits, "
                f"not {ids.dtype} and {weights.dtype}"
            )
        if x.dim() != 2 or ids.shape[:-1] != x.shape[:1] or weights.shape != ids.shape:
            raise Error(
                "experts take hidden [T, K] with topk_ids and topk_weights [T, top_k], not "
                f"{list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
            )
        if ids.shape[1] == 0:
            raise Error("top_k is 0: each token needs at least one expert id")
        return ExpertsCall(x, ids, weights, block)

    def problem(self, input_scheme: str) -> Problem:
        return Problem.of_experts(self.block, self.ids.shape[1], self.x.dtype, input_scheme)

    def empty(self) -> Tensor:
        return self.x.new_empty((self.x.shape[0], self.block.down.n))

    def run(self, plan: str, arch: Arch) -> Tensor:
        if self.x.numel() == 0:
            return self.empty()
        kernel = plans.select(plan, self.x.shape[0])
        block = self.block.of(kernel.reading(self.block.projections))

        def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            return kernel.backend.experts(x, ids, weights, block, kernel.scheme, arch)

        return kernel.over_batches(run, self.x, self.ids, self.weights)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """For the input and the routing weights. Rounding of activations counts as the identity."""
        block = self.block.of(layouts.readable(self.block.projections))

        def forward(x: Tensor, weights: Tensor) -> Tensor:
            return reference.experts(x, self.ids, weights, block)

        return list(torch.func.vjp(forward, self.x, self.weights)[1](grad))


class FusedCall(NamedTuple):
    x: Tensor  # [..., K]
    layer: Fused  # whose residual is [..., N] or [N]

    @staticmethod
    def parse(operands: Sequence[Any]) -> "FusedCall":
        x, *tensors, format, norm_weight, eps, offset, activation, residual = operands
        weights = [
            LinearCall.parse((x, data, scale, global_scale, None, bias, format)).weight
            for data, scale, global_scale, bias in zip(*tensors, strict=True)
        ]
        _check_device(x, (norm_weight, residual))
        for name, tensor in (("norm's weight", norm_weight), ("residual", residual)):
            if tensor is not None and tensor.dtype != x.dtype:
                raise Error(f"the input is {x.dtype}, but the fused {name} is {tensor.dtype}")
        norm = None if norm_weight is None else Norm(norm_weight, eps, offset)
        return FusedCall(x, Fused(weights, norm, activation, residual))

    def empty(self) -> list[Tensor]:
        return [self.x.new_empty((*self.x.shape[:-1], n)) for n in self.layer.widths]

    def run(self, backend: str, arch: Arch) -> list[Tensor]:
        rows, layer = self.x.reshape(-1, self.x.shape[-1]), self.layer
        if layer.residual is not None:
            residual = layer.residual.reshape(-1, layer.widths[0]).expand(len(rows), -1)
            layer = layer._replace(residual=residual)
        return [out.view(*self.x.shape[:-1], -1) for out in fusion.run(backend, rows, layer, arch)]


class Fp8Call(NamedTuple):
    """The data is [..., K] with scales [..., 1] or [], or [..., G, 128] with scales [..., G]."""

    x: Fp8Input
    weight: Projection
    tokens: tuple[int, ...]  # the leading sizes

    @staticmethod
    def parse(operands: Sequence[Any]) -> "Fp8Call":
        x, x_scale, data, scale, global_scale, bias, format, scheme, dtype = operands
        weight = projection_of(format, (data, scale, global_scale, None, bias))
        _check_device(x, (x_scale, data, scale, global_scale, bias))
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
        return Fp8Call(Fp8Input(x, x_scale, scheme, dtype), weight, tokens)

    def empty(self) -> Tensor:
        return self.x.data.new_empty((*self.tokens, self.weight.n), dtype=self.x.dtype)

    def run(self, backend: str, arch: Arch) -> Tensor:
        data, scale, *_ = self.x
        if data.numel() == 0:
            return self.empty()
        if scale.dim():
            scale = scale.reshape(-1, scale.shape[-1])
        rows = self.x._replace(data=data.reshape(-1, self.weight.k), scale=scale)
        return folding.run(backend, rows, self.weight, arch).view(*self.tokens, -1)


Call = LinearCall | ExpertsCall
