"""The delta rule's operands as its kernels take them, and how they read them."""

from typing import NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.launchers.arguments import next_power_of_2
from fp4pass.kernels.triton.sequences import by_token


class Heads(NamedTuple):
    """The queries, keys or values of all tokens. It is one argument of a kernel."""

    data: Tensor  # [B * T, heads * width]
    stride: int
    width: tl.constexpr
    group: tl.constexpr  # how many of the rule's heads share one of these


class Operands(NamedTuple):
    """All but `rows` and `counts`, as Triton cannot pass on a tuple that holds None."""

    query: Heads
    key: Heads
    value: Heads
    g: Tensor
    beta: Tensor
    state: Tensor
    state_strides: tuple[int, ...]
    heads: tl.constexpr
    normalize: tl.constexpr
    scale: tl.constexpr  # of the queries


def gather(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    normalize: bool,
) -> Operands:
    heads = value.shape[2]

    def heads_of(x: Tensor) -> Heads:
        data, group = by_token(x), heads // x.shape[2]
        return Heads(data, data.stride(0), tl.constexpr(x.shape[3]), tl.constexpr(group))

    return Operands(
        query=heads_of(query),
        key=heads_of(key),
        value=heads_of(value),
        g=g.contiguous(),
        beta=beta.contiguous(),
        state=state,
        state_strides=state.stride(),
        heads=tl.constexpr(heads),
        normalize=tl.constexpr(normalize),
        scale=tl.constexpr(key.shape[3] ** -0.5),
    )


def padded(width: int) -> int:
    """The size of a tile that holds a whole head.

    From 64 on, all of a `wgmma`'s operands have one swizzle. Where two swizzles take turns at one
    address of shared memory, the ptxas 12.8 in Triton 3.6 can lose a descriptor's base address.
    """
    return max(64, next_power_of_2(width))


@triton.jit
def load_head(
    x: Heads, token: tl.tensor, head: tl.tensor, column: tl.tensor, is_real: tl.tensor
) -> tl.tensor:
    """`token` counts through the whole batch. Padding reads as zeros."""
    at = x.data + token * x.stride + head // x.group * x.width + column
    return tl.load(at, is_real & (column < x.width), other=0.0)


@triton.jit
def load_gates(
    operands: Operands, token: tl.tensor, head: tl.tensor, is_real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """g and beta. For padding they are zeros, which leave the state as it is."""
    at = token * operands.heads + head
    g = tl.load(operands.g + at, is_real, other=0.0)
    return g.to(tl.float32), tl.load(operands.beta + at, is_real, other=0.0).to(tl.float32)


@triton.jit
def locate_state(
    operands: Operands, row: tl.tensor, head: tl.tensor, k_index: tl.tensor, v_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a tile of a state, and which of them are within it."""
    strides = operands.state_strides
    at = row * strides[0] + head * strides[1] + k_index * strides[2] + v_index * strides[3]
    return operands.state + at, (k_index < operands.key.width) & (v_index < operands.value.width)


@triton.jit
def norm_factor(operands: Operands, x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """What each query or key along AXIS is to be multiplied by."""
    wide = x.to(tl.float32)
    factor = tl.rsqrt(tl.sum(wide * wide, AXIS) + 1e-6)
    if not operands.normalize:
        factor = tl.full(factor.shape, 1.0, tl.float32)
    return factor
