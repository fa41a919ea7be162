"""`delta_layer`: all of a gated delta net between its projections, for a few tokens a sequence."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass import samples
from fp4pass.lowering.problem import Sizes
from fp4pass.ops import causal_conv, delta_rule, sequences
from fp4pass.ops.op import FusedOp, Sample

_NAME = "delta_layer"


def definition(
    x: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    conv_state: Tensor,
    a: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    state: Tensor,
    z: Tensor,
    norm_weight: Tensor,
    eps: float,
    rows: Tensor | None,
    counts: Tensor | None,
) -> Tensor:
    """`causal_conv`, `delta_rule` and a gated RMSNorm, in float32. The result is [B, T, H, V].

    The channels of `x`, [B, T, C], are all the queries, then the keys, then the values. `a` and `b`
    are [B, T, H], `a_log` and `dt_bias` [H], `z` is [B, T, H, V] and `norm_weight` [V].
    `conv_state` has the dtype of `x`, and both states are updated in place.
    """
    heads, key_width, width = state.shape[1:]
    mixed = causal_conv.definition(
        x.float(), conv_weight, conv_bias, conv_state, rows, counts, "silu"
    )
    query, key = mixed[..., : -heads * width].unflatten(2, (2, -1, key_width)).unbind(2)
    value = mixed[..., -heads * width :].unflatten(2, (heads, width))
    g = -a_log.float().exp() * F.softplus(a.float() + dt_bias)
    beta = b.float().sigmoid()
    out = delta_rule.definition(query, key, value, g, beta, state, rows, counts, True)
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps)
    out = out * norm_weight * F.silu(z.float())
    return x.new_empty(out.shape).copy_(sequences.without_padding(out, counts))


def problem(dtype: torch.dtype, taps: int, key_width: int, value_width: int) -> Sizes:
    return Sizes.of(_NAME, dtype, taps=taps, key_width=key_width, value_width=value_width)


def _empty(x: Tensor, *others: Any) -> Tensor:
    *_, z, _norm_weight, _eps, _rows, _counts = others
    return x.new_empty(z.shape)


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    key_heads, heads, width = 2, 4, 128
    channels = (2 * key_heads + heads) * width
    rows, calls = torch.tensor([2, 0], device=device), []
    for length in (1, 5):
        conv = random(2, length, channels), random(channels, 4), None, random(3, channels, 4)
        gates = random(2, length, heads), random(heads), random(heads) - 2, random(2, length, heads)
        state = torch.randn(3, heads, width, width, device=device)
        norm = random(2, length, heads, width), random(width), 1e-6
        counts = torch.tensor([length, length // 2], device=device)
        calls.append((*conv, *gates, state, *norm, rows, counts))
    yield Sample(problem(dtype, 4, width, width), calls)


OP = FusedOp(
    name=_NAME,
    operands=(
        "Tensor x, Tensor conv_weight, Tensor? conv_bias, Tensor(a!) conv_state, "
        "Tensor a, Tensor a_log, Tensor dt_bias, Tensor b, Tensor(b!) state, "
        "Tensor z, Tensor norm_weight, float eps, Tensor? rows, Tensor? counts"
    ),
    definition=definition,
    empty=_empty,
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
)
