"""Quantized layers in plain torch: their definition, the CPU path and the tests' oracle.

All arithmetic is float32, and the result is rounded once to the input's type. Rows are made
contiguous before they are summed, since torch orders a sum by its operand's strides.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass.kernels.codec import factored, round_input
from fp4pass.kernels.operands import Experts, Projection

OSS_ALPHA = 1.702
OSS_LIMIT = 7.0
_CPU_CHUNK = 1 << 20  # weights that are expanded at a time, so that they stay in the cache


def _swiglu_oss(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=OSS_LIMIT)
    return gate * torch.sigmoid(OSS_ALPHA * gate) * (up.clamp(-OSS_LIMIT, OSS_LIMIT) + 1)


_POINTWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}
ACTIVATIONS = (*_POINTWISE, "swiglu_oss")


def activate(activation: str, gate: Tensor | None, up: Tensor) -> Tensor:
    """f(gate) * up, or f(up) for experts without a gate."""
    if gate is None:
        return _POINTWISE[activation](up)
    if activation == "swiglu_oss":
        return _swiglu_oss(gate, up)
    return _POINTWISE[activation](gate) * up


def linear(x: Tensor, weight: Projection, scheme: str = "16bit") -> Tensor:
    """[M, K] to [M, N], with the input first rounded as `scheme` says."""
    return product(round_input(x.float(), scheme, weight.input_scale), weight).to(x.dtype)


def product(x: Tensor, weight: Projection) -> Tensor:
    """Float32 [M, K] to float32 [M, N]."""
    if torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return product(x, weight)
    x = x.contiguous()
    chunks = row_chunks(weight, _CPU_CHUNK) if x.is_cpu else [weight]
    parts = [_product_of_chunk(x, chunk) for chunk in chunks]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _product_of_chunk(x: Tensor, weight: Projection) -> Tensor:
    """A row's scales multiply the weights, but one that is not finite the finished sum.

    The pass may have folded in a factor from after the matmul. An infinite one must give an
    infinity, as it did in the source, and not the NaN of a sum of infinities.
    """
    values, factors = factored(weight)
    for factor in factors:
        values.mul_(factor.where(factor.isfinite(), 1).reshape(-1, 1))
    out = F.linear(x, values)
    for factor in factors:
        out = out * factor.where(~factor.isfinite(), 1)
    return out if weight.bias is None else out + weight.bias.float()


def row_chunks(weight: Projection, size: int) -> Iterator[Projection]:
    """A weight as several with fewer outputs, each of about `size` elements at most."""
    block = weight.format.block_n or 1
    step = max(1, size // weight.k // block) * block
    if step >= weight.n:
        yield weight
        return
    format, data, scale, factor, _, bias, _ = weight.untiled()
    for start in range(0, weight.n, step):
        rows, blocks = slice(start, start + step), slice(start // block, (start + step) // block)
        yield Projection(
            format,
            data[rows],
            scale[blocks] if format.block_n else scale,
            factor[rows] if factor is not None and factor.numel() > 1 else factor,
            bias=None if bias is None else bias[rows],
        )


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str = "16bit"
) -> Tensor:
    """out[t] = sum over slots j of weights[t, j] * expert ids[t, j] applied to hidden[t].

    An id outside the range of experts contributes nothing.
    """
    out = hidden.new_zeros((*ids.shape, block.down.n), dtype=torch.float32)
    for index, token, slot in routes(ids, block.num_experts):
        x, factors = hidden[token].float(), weights[token, slot].float()
        out[token, slot] = weighted_expert(block, index, x, factors, scheme)
    return out.sum(1).to(hidden.dtype)


def routes(ids: Tensor, count: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each of `count` experts that is picked, with the tokens and slots that pick it."""
    for index in ids[(ids >= 0) & (ids < count)].unique().tolist():
        token, slot = (ids == index).nonzero(as_tuple=True)
        yield index, token, slot


def weighted_expert(
    block: Experts, index: int, x: Tensor, factors: Tensor, scheme: str = "16bit"
) -> Tensor:
    """One expert applied to float32 [M, H], and each row multiplied by its routing weight."""
    if block.up is not None:
        gate = None if block.gate is None else linear(x, block.gate.expert(index), scheme)
        x = activate(block.activation, gate, linear(x, block.up.expert(index), scheme))
    return linear(x, block.down.expert(index), scheme) * factors[:, None]
