"""A gated delta net between its projections, in one launch. fp4pass/ops/delta_layer.py defines it.

A program takes one value head of one sequence. It keeps that head's states in registers while it
goes through the tokens, so they are read once and written once, and it has the whole norm.

The convolution's state is two windows of [channels, taps]: one for the query and the key, and one
for the value. All value heads of a key head read the first. The last of them writes it, once the
others have raised their flags.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.launchers.arguments import next_power_of_2
from fp4pass.kernels.triton.flags import await_flags, raise_flag
from fp4pass.kernels.triton.sequences import by_token, count_of, dense, row_of
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Tile(NamedTuple):
    """It must not depend on the batch, or a sequence's sums would."""

    warps: int
    registers: int  # of a thread, at most
    prefetch: int  # bytes from one prefetch of the state to the next; zero for no prefetching


ONE_TOKEN = Tile(warps=4, registers=255, prefetch=64)  # two programs fit a multiprocessor
SEVERAL_TOKENS = Tile(warps=8, registers=255, prefetch=64)  # the loop would spill with 4 warps


class Rows(NamedTuple):
    data: Tensor  # [B * T, N]
    stride: int


class Padded(NamedTuple):
    """A layer's sizes, as powers of two."""

    group: tl.constexpr
    key_width: tl.constexpr
    width: tl.constexpr
    taps: tl.constexpr


class Layer(NamedTuple):
    """All but the optional operands, as Triton cannot pass on a tuple that holds None.

    The states' strides are constants, so that a thread needs one address for all that it holds.
    """

    x: Rows
    a: Rows
    b: Rows
    z: Rows
    conv_weight: Tensor
    conv_state: Tensor
    conv_strides: tuple[tl.constexpr, ...]
    a_log: Tensor
    dt_bias: Tensor
    state: Tensor
    state_strides: tuple[tl.constexpr, ...]
    norm_weight: Tensor
    heads: tl.constexpr
    group: tl.constexpr  # how many of them share a query and a key
    key_width: tl.constexpr
    width: tl.constexpr
    taps: tl.constexpr
    padded: Padded
    scale: tl.constexpr  # of the queries


class Channels(NamedTuple):
    """Those of one window."""

    index: tl.tensor  # [channels, 1]
    within: tl.tensor


class Step(NamedTuple):
    """All that a token brings to the state."""

    q: tl.tensor  # [K, 1]
    k: tl.tensor
    v: tl.tensor  # [1, V]
    gate: tl.tensor  # the norm's weight times silu(z)
    decay: tl.tensor
    beta: tl.tensor


@triton.jit
def _channels_of(layer: Layer, head: tl.tensor) -> tuple[Channels, Channels]:
    key_channels: tl.constexpr = layer.heads // layer.group * layer.key_width
    both = tl.arange(0, 2 * layer.padded.key_width)[:, None]
    is_key, line = both // layer.padded.key_width, both % layer.padded.key_width
    shared = is_key * key_channels + head // layer.group * layer.key_width + line
    column = tl.arange(0, layer.padded.width)[:, None]
    own = 2 * key_channels + head * layer.width + column
    return Channels(shared, line < layer.key_width), Channels(own, column < layer.width)


@triton.jit
def _locate_window(
    layer: Layer, channels: Channels, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The addresses of a window and of its weights, and which of them are within those."""
    slot, strides = tl.arange(0, layer.padded.taps)[None, :], layer.conv_strides
    held = layer.conv_state + row * strides[0] + (channels.index * strides[1] + slot * strides[2])
    weights = layer.conv_weight + (channels.index * layer.taps + slot)
    return held, weights, channels.within & (slot < layer.taps)


@triton.jit
def _locate_state(
    layer: Layer, row: tl.tensor, head: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of some columns of a head's state, and which of them are within it."""
    line, strides = tl.arange(0, layer.padded.key_width)[:, None], layer.state_strides
    first = layer.state + row * strides[0] + head * strides[1]
    within = (line < layer.key_width) & (column < layer.width)
    return first + line * strides[2] + column * strides[3], within


@triton.jit
def _prefetch(at: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [at], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _prefetch_head(
    layer: Layer,
    rows: tl.tensor,
    sequence: tl.tensor,
    head: tl.tensor,
    last_row: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Bring a head's states and weights into L2, while the kernel before this one still runs.

    That one may yet write `rows`, so the row is a guess, and reading it must leave nothing in L1.
    """
    row = sequence
    if rows is not None:
        row = tl.load(rows + sequence, volatile=True)
    row = tl.maximum(tl.minimum(row, last_row), 0)
    channels, strides = _channels_of(layer, head), layer.conv_strides
    for part in tl.static_range(2):
        index = tl.where(channels[part].within, channels[part].index, 0)
        _prefetch(layer.conv_state + row * strides[0] + index * strides[1])
        _prefetch(layer.conv_weight + index * layer.taps)
    column = tl.arange(0, (layer.padded.width + STEP - 1) // STEP)[None, :] * STEP
    _prefetch(layer.a_log + head)
    _prefetch(layer.dt_bias + head)
    _prefetch(layer.norm_weight + tl.minimum(column, layer.width - 1))
    held, within = _locate_state(layer, row, head, column)
    _prefetch(tl.where(within, held, layer.state))


@triton.jit
def _load_head(
    layer: Layer, bias: tl.tensor, row: tl.tensor, head: tl.tensor, has_state: tl.tensor
) -> tl.tuple:
    """A head's two windows, and all its weights."""
    channels = _channels_of(layer, head)
    windows, taps, biases = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for part in tl.static_range(2):
        held, weights, within = _locate_window(layer, channels[part], row)
        windows += (tl.load(held, within & has_state, other=0.0),)
        taps += (tl.load(weights, within, other=0.0),)
        if bias is not None:
            biases += (tl.load(bias + channels[part].index, channels[part].within, other=0.0),)
    column = tl.arange(0, layer.padded.width)[None, :]
    norm_weight = tl.load(layer.norm_weight + column, column < layer.width, other=0.0)
    a_log, dt_bias = tl.load(layer.a_log + head), tl.load(layer.dt_bias + head)
    return windows, (taps, biases, a_log, dt_bias, norm_weight)


@triton.jit
def _load_token(layer: Layer, token: tl.tensor, head: tl.tensor) -> tl.tuple:
    """x for each window, a, b and z. `token` counts through the whole batch."""
    channels, x = _channels_of(layer, head), layer.x.data + token * layer.x.stride
    shared = tl.load(x + channels[0].index, channels[0].within, other=0.0)
    own = tl.load(x + channels[1].index, channels[1].within, other=0.0)
    a = tl.load(layer.a.data + token * layer.a.stride + head)
    b = tl.load(layer.b.data + token * layer.b.stride + head)
    column, width = tl.arange(0, layer.padded.width)[None, :], layer.width
    z = layer.z.data + token * layer.z.stride + head * width + column
    return (shared, own), a, b, tl.load(z, column < width, other=0.0)


@triton.jit
def _shift(layer: Layer, window: tl.tensor, x: tl.tensor) -> tl.tensor:
    """A window without its first input, and with `x` as its last. Sums only pick a slot here."""
    slot = tl.arange(0, layer.padded.taps)[None, :]
    shifted = tl.where(slot == layer.taps - 1, x.to(tl.float32), 0.0)
    for old in tl.static_range(1, layer.taps):
        kept = tl.sum(tl.where(slot == old, window, 0.0), 1, keep_dims=True)
        shifted = tl.where(slot == old - 1, kept, shifted)
    return shifted


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e) for e = exp(x). The quotient makes up for what 1 + e loses of a small e."""
    e = tl.exp(tl.where(x > 20, 0.0, x))
    kept = (1 + e) - 1
    log = tl.where(kept == 0, e, tl.log(1 + e) * (e / tl.where(kept == 0, 1.0, kept)))
    return tl.where(x > 20, x, log)


@triton.jit
def _prepare(
    layer: Layer, weights: tl.tuple, windows: tl.tuple, token: tl.tuple
) -> tuple[tl.tuple, Step]:
    """The windows after a token, and all of its work that does not need the state."""
    taps, biases, a_log, dt_bias, norm_weight = weights
    x, a, b, z = token
    shifted, mixed = (), ()  # type: tl.tuple, tl.tuple
    for part in tl.static_range(2):
        shifted += (_shift(layer, windows[part], x[part]),)
        total = tl.sum(shifted[part] * taps[part].to(tl.float32), 1, keep_dims=True)
        if len(biases) > 0:
            total += biases[part].to(tl.float32)
        mixed += (_silu(total),)
    both = tl.reshape(mixed[0], (2, layer.padded.key_width))
    both *= tl.rsqrt(tl.sum(both * both, 1, keep_dims=True) + 1e-6)
    q, k = tl.split(tl.trans(both))
    g = -tl.exp(a_log.to(tl.float32)) * _softplus(a.to(tl.float32) + dt_bias.to(tl.float32))
    gate = norm_weight.to(tl.float32) * _silu(z.to(tl.float32))
    beta = tl.sigmoid(b.to(tl.float32))
    return shifted, Step(q[:, None], k[:, None], tl.trans(mixed[1]), gate, tl.exp(g), beta)


@triton.jit
def _advance(state: tl.tensor, step: Step) -> tl.tensor:
    recalled = step.decay * tl.sum(state * step.k, 0, keep_dims=True)
    return step.decay * state + step.k * (step.beta * (step.v - recalled))


@triton.jit
def _read_out(layer: Layer, state: tl.tensor, step: Step, eps: tl.tensor) -> tl.tensor:
    out = tl.sum(state * step.q, 0, keep_dims=True) * layer.scale
    mean = tl.sum(out * out, 1, keep_dims=True) / layer.width
    return out * tl.rsqrt(mean + eps) * step.gate


@triton.jit
def _store_window(layer: Layer, channels: Channels, row: tl.tensor, window: tl.tensor) -> None:
    held, _, within = _locate_window(layer, channels, row)
    tl.store(held, window, within)


@triton.jit(do_not_specialize=["length", "last_row"])
def _delta_layer(
    layer: Layer,
    bias: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    flags: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    length: tl.tensor,
    last_row: tl.tensor,
    SEVERAL: tl.constexpr,
    PDL: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """SEVERAL is whether `length` is above one. PREFETCH counts in columns of the state."""
    program = tl.program_id(0)
    head, sequence = program % layer.heads, (program // layer.heads).to(tl.int64)
    if PDL:
        gdc_launch_dependents()
        if PREFETCH > 0:
            _prefetch_head(layer, rows, sequence, head, last_row, PREFETCH)
        gdc_wait()
    count, row = count_of(counts, sequence, length), row_of(rows, sequence)
    first, column = sequence * length, tl.arange(0, layer.padded.width)[None, :]
    out += (first * layer.heads + head) * layer.width + column
    out_stride, in_head = layer.heads * layer.width, column < layer.width
    is_writer = (head + 1) % layer.group == 0

    # The small loads go ahead of the state's, so that they are worked on while that arrives.
    token = _load_token(layer, first, head)
    old, weights = _load_head(layer, bias, row, head, count > 0)
    held, within = _locate_state(layer, row, head, column)
    state = tl.load(held, within & (count > 0), other=0.0)
    # It takes both a barrier and a branch to keep ptxas from starting on the convolution first.
    # Also, where threads share a value of a state, all have now read it before one writes it.
    tl.debug_barrier()
    if count > 0:
        windows = old[0].to(tl.float32), old[1].to(tl.float32)
        if SEVERAL:
            for done in range(count - 1):
                windows, earlier = _prepare(layer, weights, windows, token)
                token = _load_token(layer, first + done + 1, head)
                state = _advance(state, earlier)
                tl.store(out + done * out_stride, _read_out(layer, state, earlier, eps), in_head)
        windows, step = _prepare(layer, weights, windows, token)
        if not is_writer:
            raise_flag(flags + program)
        state = _advance(state, step)
        tl.store(held, state, within)
        shared, own = _channels_of(layer, head)
        _store_window(layer, own, row, windows[1])
        tl.store(out + (count - 1) * out_stride, _read_out(layer, state, step, eps), in_head)
        if is_writer:
            back = 1 + tl.arange(0, layer.padded.group)
            await_flags(flags + program - back, back < layer.group)
            _store_window(layer, shared, row, windows[0])
    for padding in range(count, length):
        tl.store(out + padding * out_stride, 0.0, in_head)


def delta_layer(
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
    *,
    pdl: bool,
) -> Tensor:
    out = x.new_empty(z.shape)
    if not out.numel():
        return out
    (batch, length, heads, width), key_width = z.shape, state.shape[2]
    key_heads = (x.shape[2] - heads * width) // (2 * key_width)
    group, taps = heads // key_heads, conv_weight.shape[1]
    layer = Layer(
        x=_rows(x),
        a=_rows(a),
        b=_rows(b),
        z=_rows(z),
        conv_weight=conv_weight.contiguous(),
        conv_state=conv_state,
        conv_strides=tuple(map(tl.constexpr, conv_state.stride())),
        a_log=a_log.contiguous(),
        dt_bias=dt_bias.contiguous(),
        state=state,
        state_strides=tuple(map(tl.constexpr, state.stride())),
        norm_weight=norm_weight.contiguous(),
        heads=tl.constexpr(heads),
        group=tl.constexpr(group),
        key_width=tl.constexpr(key_width),
        width=tl.constexpr(width),
        taps=tl.constexpr(taps),
        padded=Padded(*(tl.constexpr(next_power_of_2(n)) for n in (group, key_width, width, taps))),
        scale=tl.constexpr(key_width**-0.5),
    )
    tile = SEVERAL_TOKENS if length > 1 else ONE_TOKEN
    with torch.cuda.device_of(x):
        _delta_layer[(batch * heads,)](
            layer,
            dense(conv_bias),
            dense(rows),
            dense(counts),
            flags=x.new_empty(batch * heads, dtype=torch.int64),
            out=out,
            eps=eps,
            length=length,
            last_row=min(len(state), len(conv_state)) - 1,
            SEVERAL=length > 1,
            PDL=pdl,
            PREFETCH=tile.prefetch // state.itemsize,
            num_warps=tile.warps,
            maxnreg=tile.registers,
            launch_pdl=pdl,
        )
    return out


def _rows(x: Tensor) -> Rows:
    data = by_token(x)
    return Rows(data, data.stride(0))
