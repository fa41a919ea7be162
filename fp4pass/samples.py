"""Random layers, for `fp4pass doctor`, the benchmarks and the tests."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fp4pass.kernels.operands import Experts, Projection
from fp4pass.lowering.formats import FORMATS, QuantWeight

if TYPE_CHECKING:
    from fp4pass.modules import QuantExperts

Device = torch.device | str

# One count between each two thresholds of the kernels. Small ones repeat, to be judged together.
TOKEN_COUNTS = (*[1] * 16, *[5] * 4, 12, 12, 40, 160)
ROUNDING_BOUND = 0.008  # for a relative error. Rounding a result to bf16 costs about 0.003.
_INPUT_SCALES = {"nvfp4": 0.004, "fp8_tensor": 0.03}  # that suit normally distributed inputs


def usual_scheme(format: str) -> str:
    """How checkpoints in this format most often quantize their activations."""
    return {"fp8_channel": "fp8_token", "fp8_block": "fp8_group"}.get(format, format)


def _uniform(shape: Sequence[int], device: Device) -> Tensor:
    """In float32, also while a model is being loaded under another default type."""
    return torch.rand(tuple(shape), dtype=torch.float32, device=device)


def random_weight(format: str, *shape: int, device: Device = "cpu", **kwargs: Any) -> QuantWeight:
    """[(E,) N, K] with every code, and a different scale for each block and expert.

    The real weights have a standard deviation near K^-0.5, so outputs are about as large as inputs.
    """
    spec, (*experts, n, k) = FORMATS[format], shape
    data = torch.randint(256, (*experts, n, k // spec.per_byte), dtype=torch.uint8, device=device)
    if spec.bits == 8:
        data = torch.where(data & 0x7F == 0x7F, 0, data).view(torch.float8_e4m3fn)  # not NaN
    step = k**-0.5 / (3 if spec.bits == 4 else 100)
    spread = torch.exp2(3 * _uniform((*experts, *spec.scale_shape(n, k)), device) - 2)
    if format == "nvfp4":
        scale = (64 * spread).to(torch.float8_e4m3fn)
        kwargs.setdefault("global_scale", step / 64 * (0.5 + _uniform(experts, device)))
    elif spec.is_mx:
        scale = (127 + torch.log2(step * spread).round()).to(torch.uint8)
    else:
        scale = step * spread
    return QuantWeight(data, scale, format, **kwargs)


def random_projection(
    format: str,
    *shape: int,
    dtype: torch.dtype | None = None,
    device: Device = "cpu",
    scheme: str = "",
) -> Projection:
    """The same as kernels take it, with an input scale. Given a `dtype`, it has a bias of it."""
    w = random_weight(format, *shape, device=device, input_scale=_INPUT_SCALES.get(format))
    bias = None if dtype is None else torch.randn(shape[:-1], dtype=dtype, device=device)
    scale = w.scale
    if scheme == "fp8_group_ue8m0":  # which declares that the weight's scales are powers of two
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return Projection(FORMATS[format], w.data, scale, w.global_scale, w.input_scale, bias)


def random_block(
    format: str, count: int, hidden: int, width: int, activation: str, **kwargs: Any
) -> Experts:
    """Gated experts as kernels take them. `kwargs` go to `random_projection`."""
    shapes = (width, hidden), (width, hidden), (hidden, width)
    gate, up, down = (random_projection(format, count, *shape, **kwargs) for shape in shapes)
    return Experts(gate, up, down, activation)


def random_experts(
    format: str,
    count: int,
    hidden: int,
    width: int,
    activation: str = "silu",
    bias: bool = False,
    device: Device = "cpu",
    **kwargs: Any,
) -> "QuantExperts":
    """`relu2` experts have no gate. `kwargs` go to each `QuantWeight`."""
    from fp4pass.modules import QuantExperts  # which imports the ops, whose samples are made here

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
    scores, ids = _uniform((tokens, count), device).topk(top_k)
    return ids, (4 * scores).softmax(-1)
