"""Rounds the weights of layers, and builds their packed replacements."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass.kernels import codec
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import NVFP4
from fp4pass.loading import experts, layers
from fp4pass.loading.layouts import Projection
from fp4pass.loading.sources import naming
from fp4pass.lowering.formats import QuantWeight, format_named

# Elements rounded at a time. That bounds the float32 temporaries, and on a CPU keeps them in cache.
_CHUNK, _CPU_CHUNK = 1 << 24, 1 << 18
# A weight this much smaller than one that it is joined to would lose its block scales to underflow.
_SHARING_LIMIT = 1024


class Rounder:
    """Packs the layers of one model, whose weights must outlive it."""

    def __init__(self, format: str, rounding: str) -> None:
        self.format = format_named(format)
        if rounding not in ("nearest", "search"):
            raise Error(f"rounding must be 'nearest' or 'search', not {rounding!r}")
        self.search = rounding == "search"
        self._rounded: dict[tuple[int, bool], QuantWeight] = {}  # so a shared weight stays shared

    def pack(self, group: Mapping[str, nn.Module]) -> dict[str, layers.Packed]:
        """Pack one block of experts, or linear layers that are to share a global scale."""
        (name, first), *_ = group.items()
        if experts.is_experts(first):
            with naming(name):
                return {name: layers.pack(first, self._experts(first))}
        weights = {name: layers.matrix(module) for name, module in group.items()}
        factors = self._global_scales(weights)
        packed = {}
        for name, weight in weights.items():
            key = id(group[name].weight), layers.is_conv1d(group[name])
            if key not in self._rounded:
                self._rounded[key] = self._weight(self._round(weight, factors[name]))
            bias: Any = group[name].bias
            projection = Projection(self._rounded[key], bias)
            packed[name] = layers.pack(group[name], {"": projection})
        return packed

    def _experts(self, module: nn.Module) -> dict[str, Projection]:
        stacks = experts.weights(module)
        each: dict[str, list[tuple[Tensor, ...]]] = {role: [] for role in stacks}
        for index in range(len(stacks["down"])):
            for roles in ([role for role in stacks if role != "down"], ["down"]):
                weights = {role: stacks[role][index] for role in roles}
                for role, factor in self._global_scales(weights).items():
                    each[role].append(self._round(weights[role], factor))
        biases = {role: bias.contiguous() for role, bias in experts.biases(module).items()}
        projections = {}
        for role, rounded in each.items():
            stacked = [torch.stack(parts) for parts in zip(*rounded, strict=True)]
            projections[role] = Projection(self._weight(stacked), biases.get(role))
        return projections

    def _weight(self, parts: Sequence[Tensor]) -> QuantWeight:
        return QuantWeight(parts[0], parts[1], self.format.name, *parts[2:])

    def _global_scales(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        """One for all the weights, if the format has one. This also checks their values."""
        sizes = {name: _largest(name, weight) for name, weight in weights.items()}
        if self.format != NVFP4:
            return dict.fromkeys(weights)
        # The search needs room above the largest block scale. A power of two keeps nearest
        # rounding's scales among its candidates.
        top = codec.E2M1_MAX * codec.E4M3_MAX / (2 if self.search else 1)
        factors: dict[str, Tensor | None] = {}
        for name, own in sizes.items():
            shared = torch.stack([size.to(own.device) for size in sizes.values()]).max()
            largest = torch.where((own == 0) | (own * _SHARING_LIMIT >= shared), shared, own)
            fitted = codec.divide(largest, top).clamp(min=2.0**-126)
            # compressed-tensors stores the reciprocal, and only a reciprocal survives that exactly.
            factors[name] = torch.where(largest > 0, fitted.reciprocal().reciprocal(), 1)
        return factors

    def _round(self, weight: Tensor, factor: Tensor | None) -> tuple[Tensor, ...]:
        """The data and scales of an [N, K] weight, and its global scale if it has one."""
        weight, block = weight.detach(), self.format.block_n
        if block is None:
            whole = codec.quantize(weight.float().contiguous(), self.format, search=self.search)
            return whole.data, whole.scale
        rows = max(1, (_CPU_CHUNK if weight.is_cpu else _CHUNK) // weight.shape[1] // block) * block
        chunks = [
            codec.quantize(part.float().contiguous(), self.format, factor, self.search)
            for part in weight.split(rows)
        ]
        parts = torch.cat([c.data for c in chunks]), torch.cat([c.scale for c in chunks])
        return parts if factor is None else (*parts, factor)


def _largest(name: str, weight: Tensor) -> Tensor:
    low, high = torch.aminmax(weight.detach())
    largest = torch.maximum(-low, high).float()
    if not weight.is_meta and not largest.isfinite():
        raise Error(f"{name}: the weight holds NaN or infinity")
    return largest
