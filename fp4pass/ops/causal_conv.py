"""`causal_conv`: a short depthwise convolution over tokens, which continues from a state."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels.errors import Error
from fp4pass.lowering.problem import Sizes
from fp4pass.ops import sequences
from fp4pass.ops.op import BoundOp, Sample

_NAME = "causal_conv"
ACTIVATIONS = ("silu", "none")


def definition(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    rows: Tensor | None,
    counts: Tensor | None,
    activation: str,
) -> Tensor:
    """out[t] = activation(bias + sum of weight[:, w] * x[t - (W - 1) + w] over w), in float32.

    `x` is [B, T, C] and `weight` is [C, W]. `state`, [R, C, W], holds each sequence's last W inputs
    and is updated in place. For `rows` and `counts`, see sequences.py.
    """
    (batch, length, _), taps = x.shape, weight.shape[1]
    wide = torch.promote_types(x.dtype, torch.float32)
    earlier = sequences.read(state, batch, rows, counts).mT
    inputs = torch.cat((earlier.to(wide), x.to(wide)), 1)
    out = inputs[:, taps:] * weight[:, -1]
    for tap in range(1, taps):
        out = out + inputs[:, tap : tap + length] * weight[:, tap - 1]
    out = out if bias is None else out + bias
    out = F.silu(out) if activation == "silu" else out
    sequences.write(state, _last(inputs, taps, counts).mT, rows, counts)
    return x.new_empty(x.shape).copy_(sequences.without_padding(out, counts))


def _last(inputs: Tensor, taps: int, counts: Tensor | None) -> Tensor:
    """The last W real ones of [B, W + T, C]."""
    if counts is None:
        return inputs[:, -taps:]
    first = counts.clamp(0, inputs.shape[1] - taps)
    positions = first[:, None] + torch.arange(taps, device=inputs.device)
    return inputs.take_along_dim(positions[..., None], 1)


def problem(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    rows: Tensor | None,
    counts: Tensor | None,
    activation: str,
) -> Sizes:
    if x.dim() != 3 or weight.dim() != 2:
        raise Error(
            f"{_NAME} takes [B, T, C] and [C, W], not {list(x.shape)} and {list(weight.shape)}"
        )
    if activation not in ACTIVATIONS:
        raise Error(f"{_NAME}: activation must be {' or '.join(ACTIVATIONS)}, not {activation!r}")
    channels, taps = x.shape[2], int(weight.shape[1])
    sequences.check_shape(_NAME, "weight", weight, (channels, taps))
    if bias is not None:
        sequences.check_shape(_NAME, "bias", bias, (channels,))
    sequences.check_shape(_NAME, "state", state, (*state.shape[:1], channels, taps))
    sequences.check(_NAME, x.shape[0], state, rows, counts)
    return Sizes.of(_NAME, x.dtype, taps=taps)


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    rows, calls = torch.tensor([2, 0], device=device), []
    for length in (1, 100):
        counts = torch.tensor([length, length // 3], device=device)
        x, state = random(2, length, 512), random(3, 512, 4)
        calls.append((x, random(512, 4), None, state, rows, counts, "silu"))
    yield Sample(problem(*calls[0]), calls)


OP = BoundOp(
    name=_NAME,
    operands=(
        "Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state, Tensor? rows, Tensor? counts, "
        "str activation"
    ),
    definition=definition,
    problem=problem,
    empty=lambda x, *rest: x.new_empty(x.shape),
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
)
