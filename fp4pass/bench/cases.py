"""The layers that are measured, and what a contender has to provide for one."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels import reference
from fp4pass.kernels.operands import Experts
from fp4pass.modules import QuantExperts, QuantLinear

Layer = QuantLinear | QuantExperts
Inputs = tuple[Tensor, ...]
# (layer, its case, the token counts to come) -> the call to time. None if it does not apply.
Contender = Callable[[Layer, "Case", Sequence[int]], Callable[..., Tensor] | None]

_ROTATED_BYTES = 200e6  # several times any L2 cache
_CHECKED_TOKENS = 64


@dataclass(frozen=True)
class Case:
    format: str
    n: int  # for experts, the hidden size
    k: int
    experts: int = 0
    top_k: int = 0
    device: str = "cuda"

    @property
    def op(self) -> str:
        return "experts" if self.experts else "linear"

    @property
    def shape(self) -> str:
        return f"{self.n}x{self.k}" + (f" {self.top_k}/{self.experts}" if self.experts else "")

    def layers(self) -> list[Layer]:
        """Copies of the layer to cycle through, so that no call finds its weights in L2.

        Experts need only one, as their routing changes instead.
        """
        scheme = "fp8_group" if self.format == "fp8_block" else None
        if self.experts:
            sizes = self.experts, self.n, self.k
            layer = samples.random_experts(
                self.format, *sizes, device=self.device, input_scheme=scheme
            )
            assert layer.gate_proj is not None
            layer.gate_proj.weight_scale_2 = layer.up_proj.weight_scale_2  # the peers take only one
            return [layer]
        weight = samples.random_weight(
            self.format, self.n, self.k, device=self.device, input_scheme=scheme
        )
        copies = max(2, math.ceil(_ROTATED_BYTES / weight.data.nbytes))
        return [copy.deepcopy(QuantLinear(weight)) for _ in range(copies)]

    def inputs(self, tokens: int) -> list[Inputs]:
        """Inputs to cycle through.

        Routing is uniform; at one token, successive calls share no expert.
        """
        x = torch.randn(tokens, self.n if self.experts else self.k, device=self.device).bfloat16()
        if not self.experts:
            return [(x,)]
        routings = [
            samples.random_routing(tokens, self.experts, self.top_k, self.device) for _ in range(4)
        ]
        if tokens == 1:
            disjoint = torch.randperm(self.experts, device=self.device).view(-1, 1, self.top_k)
            routings = [(ids, routings[0][1]) for ids in disjoint]
        return [(x, ids.int().contiguous().clone(), weights) for ids, weights in routings]


def expected(layer: Layer, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """A sample of token indices, from first to last, and the reference's float32 results there."""
    x, *routing = inputs
    rows = torch.linspace(0, len(x) - 1, min(len(x), _CHECKED_TOKENS), device=x.device).long()
    weights = layer.projections()
    if isinstance(layer, QuantLinear):
        return rows, reference.linear(x[rows].float(), weights[0])
    block = Experts(None, None, weights[0], "silu").of(weights)
    return rows, reference.experts(x[rows].float(), routing[0][rows], routing[1][rows], block)


def weight_bytes(layer: Layer, inputs: Inputs) -> float:
    """The bytes of weights that one call must read."""
    total = sum(weight.data.nbytes + weight.scale.nbytes for weight in layer.projections())
    if isinstance(layer, QuantLinear):
        return total
    return total * len(inputs[1].unique()) / layer.num_experts


_LINEARS = ((34816, 5120), (5120, 17408), (6144, 4096), (4096, 4096))
CASES = (
    *(Case(format, *shape) for format in ("nvfp4", "mxfp4", "fp8_block") for shape in _LINEARS),
    Case("nvfp4", 2048, 512, experts=256, top_k=8),
    Case("mxfp4", 2880, 2880, experts=32, top_k=4),
)
TOKENS = (1, 16, 64, 256, 1024, 4096)
