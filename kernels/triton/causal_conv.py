"""The causal depthwise convolution, for prompts and for decode.

A program computes a tile of tokens by channels, and reads it once for each tap, shifted by a token;
all but the first read hit the L1 cache. Only a sequence's first tile reaches back into the state.
The same program also writes the new state, so no two programs race for it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.launchers.arguments import cdiv, next_power_of_2
from fp4pass.kernels.triton.sequences import by_token, count_of, dense, row_of


class Tile(NamedTuple):
    tokens: int  # for a prompt, at least the taps
    channels: int
    warps: int


PROMPT = Tile(tokens=32, channels=128, warps=4)
DECODE = Tile(tokens=1, channels=128, warps=4)


@triton.jit
def _load_wide(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask, other=0.0).to(tl.float32)


@triton.jit
def _sum_taps(
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    token: tl.tensor,
    is_real: tl.tensor,
    in_channels: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The convolution with zeros before the first token.

    All loads come first: spreading a weight over the tile takes a barrier, which no load passes.
    """
    tile, wanted = x[None, :] + token.to(tl.int64) * stride, is_real & in_channels[None, :]
    taps = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
    for back in tl.static_range(TAPS):
        inputs = tl.load(tile - back * stride, wanted & (token >= back), other=0.0)
        taps += ((inputs, _load_wide(weight + (TAPS - 1 - back), in_channels)),)
    total = tl.zeros(tile.shape, tl.float32)
    for back in tl.static_range(TAPS):
        total += taps[back][0].to(tl.float32) * taps[back][1][None, :]
    return total


@triton.jit
def _add_earlier(
    total: tl.tensor,
    held: tl.tensor,
    slot_stride: tl.tensor,
    weight: tl.tensor,
    token: tl.tensor,
    in_channels: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Add what the state's inputs give to the first tokens. Slot s is position s - TAPS."""
    for slot in tl.static_range(1, TAPS):
        earlier = _load_wide(held + slot * slot_stride, in_channels)
        for tap in tl.static_range(slot):
            term = earlier * _load_wide(weight + tap, in_channels)
            total = tl.where(token == slot - 1 - tap, total + term[None, :], total)
    return total


@triton.jit
def _keep_last(
    held: tl.tensor,
    slot_stride: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    in_channels: tl.tensor,
    TAPS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Shift `count` inputs into the state."""
    slot = tl.arange(0, SLOTS)[:, None].to(tl.int64)
    position, written = count - TAPS + slot, (slot < TAPS) & in_channels[None, :]
    new = _load_wide(x[None, :] + position * stride, written & (position >= 0))
    old = _load_wide(held[None, :] + (slot + count) * slot_stride, written & (position < 0))
    tl.debug_barrier()  # other threads read what this one overwrites
    tl.store(held[None, :] + slot * slot_stride, tl.where(position >= 0, new, old), written)


@triton.jit(do_not_specialize=["length"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    state_strides: tl.tuple,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    SILU: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """WIDTH is the number of channels, and SLOTS is TAPS as a power of two."""
    tiles: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    first, sequence = tl.program_id(0) // tiles * TOKENS, tl.program_id(1).to(tl.int64)
    channel = tl.program_id(0) % tiles * CHANNELS + tl.arange(0, CHANNELS)
    token = first + tl.arange(0, TOKENS)[:, None]
    count, row = count_of(counts, sequence, length), row_of(rows, sequence)
    is_real, in_channels = token < count, channel < WIDTH
    x += sequence * length * stride + channel
    weight += channel * TAPS

    total = _sum_taps(x, stride, weight, token, is_real, in_channels, TAPS)
    if (first == 0) & (count > 0):
        held = state + row * state_strides[0] + channel * state_strides[1]
        total = _add_earlier(total, held, state_strides[2], weight, token, in_channels, TAPS)
        _keep_last(held, state_strides[2], x, stride, count, in_channels, TAPS, SLOTS)

    if bias is not None:
        total += _load_wide(bias + channel, in_channels)[None, :]
    if SILU:
        total = tl.fdiv(total, 1 + tl.exp(-total))
    out += (sequence * length + token) * WIDTH + channel[None, :]
    tl.store(out, tl.where(is_real, total, 0.0), (token < length) & in_channels[None, :])


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    rows: Tensor | None,
    counts: Tensor | None,
    activation: str,
) -> Tensor:
    """As fp4pass/ops/causal_conv.py defines it."""
    (batch, length, width), taps = x.shape, weight.shape[1]
    out = x.new_empty(x.shape)
    if not out.numel():
        return out
    x, tile = by_token(x), DECODE if length == 1 else PROMPT
    tiles = cdiv(length, tile.tokens) * cdiv(width, tile.channels)
    with torch.cuda.device_of(x):
        _convolve[(tiles, batch)](
            x,
            dense(weight),
            dense(bias),
            state,
            dense(rows),
            dense(counts),
            out,
            stride=x.stride(0),
            state_strides=state.stride(),
            length=length,
            WIDTH=width,
            TAPS=taps,
            SLOTS=next_power_of_2(taps),
            SILU=activation == "silu",
            TOKENS=tile.tokens,
            CHANNELS=tile.channels,
            num_warps=tile.warps,
        )
    return out
