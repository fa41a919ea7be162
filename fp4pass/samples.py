"""Random layers, for `fp4pass doctor`, the benchmarks and the tests."""

from typing import Any

import torch
from torch import Tensor

from fp4pass.lowering.formats import FORMATS, QuantWeight
from fp4pass.modules import QuantExperts

Device = torch.device | str


def random_weight(format: str, *shape: int, device: Device = "cpu", **kwargs: Any) -> QuantWeight:
    """[(E,) N, K] with every code, and a different scale for each block and expert.

    The real weights have a standard deviation near K^-0.5, so outputs are about as large as inputs.
    """
    spec, (*experts, n, k) = FORMATS[format], shape
    data = torch.randint(256, (*experts, n, k // spec.per_byte), dtype=torch.uint8, device=device)
    if spec.bits == 8:
        data = torch.where(data & 0x7F == 0x7F, 0, data).view(torch.float8_e4m3fn)  # not NaN
    step = k**-0.5 / (3 if spec.bits == 4 else 100)
    spread = torch.exp2(3 * torch.rand((*experts, *spec.scale_shape(n, k)), device=device) - 2)
    if format == "nvfp4":
        scale = (64 * spread).to(torch.float8_e4m3fn)
        kwargs.setdefault("global_scale", step / 64 * (0.5 + torch.rand(experts, device=device)))
    elif spec.is_mx:
        scale = (127 + torch.log2(step * spread).round()).to(torch.uint8)
    else:
        scale = step * spread
    return QuantWeight(data, scale, format, **kwargs)


def random_experts(
    format: str,
    count: int,
    hidden: int,
    width: int,
    activation: str = "silu",
    bias: bool = False,
    device: Device = "cpu",
    **kwargs: Any,
) -> QuantExperts:
    """`relu2` experts have no gate. `kwargs` go to each `QuantWeight`."""
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    if activation == "relu2":
        del shapes["gate"]
    weights = {
        name: random_weight(format, count, *shape, device=device, **kwargs)
        for name, shape in shapes.items()
    }
    biases = {
        f"{name}_bias": torch.randn(count, n, device=device)
        for name, (n, _) in shapes.items()
        if bias
    }
    return QuantExperts(weights.get("gate"), weights["up"], weights["down"], activation, **biases)


def random_routing(
    tokens: int, count: int, top_k: int, device: Device = "cpu"
) -> tuple[Tensor, Tensor]:
    """Distinct expert ids for each token, and float32 weights that sum to one."""
    scores, ids = torch.rand(tokens, count, device=device).topk(top_k)
    return ids, (4 * scores).softmax(-1)
