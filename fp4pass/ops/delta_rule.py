"""`delta_rule`: the gated delta rule of linear attention, which continues from a state.

Each head has a state S, [K, V], and each token does

    S = exp(g) S;    S = S + beta k (v - S^T k)^T;    out = S^T q / sqrt(K)

The definition takes a prompt in chunks, as the kernels do. kernels/triton/delta_rule_chunked.py
derives that form.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels.errors import Error
from fp4pass.lowering.problem import Sizes
from fp4pass.ops import sequences
from fp4pass.ops.op import BoundOp, Sample

_NAME = "delta_rule"
CHUNK = 64
_LEAST_G = -80.0  # it forgets all. A lower one would only cost the sums of g their precision.


def definition(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    rows: Tensor | None,
    counts: Tensor | None,
    normalize: bool,
) -> Tensor:
    """[B, T, H, V], from queries and keys [B, T, Hk, K], values [B, T, H, V] and gates [B, T, H].

    Each H / Hk heads in a row share a query and a key, which `normalize` scales to a length of one.
    `state`, [R, H, K, V] in float32, is updated in place. sequences.py has `rows` and `counts`.
    """
    return through(scan, query, key, value, g, beta, state, rows, counts, normalize)


def through(
    scan: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    rows: Tensor | None,
    counts: Tensor | None,
    normalize: bool,
) -> Tensor:
    """The definition around any form of `scan`, whose loop cannot be traced for every length."""
    batch, _, heads, _ = value.shape
    q, k, v, g, beta = (  # by head. A token of zeros leaves the state as it is.
        sequences.without_padding(tensor, counts).float().transpose(1, 2)
        for tensor in (query, key, value, g[..., None].clamp(min=_LEAST_G), beta[..., None])
    )
    if normalize:
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q * q.shape[-1] ** -0.5, k))
    out, last = scan(sequences.read(state, batch, rows, counts), q, k, v, g, beta)
    sequences.write(state, last, rows, counts)
    out = sequences.without_padding(out.transpose(1, 2), counts)
    return value.new_empty(value.shape).copy_(out)


def scan(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """All tokens' results and the last state, from [B, H, K, V] and five of [B, H, T, width]."""
    advance, outs = _step if q.shape[2] == 1 else _chunk, []
    for parts in zip(*(x.split(CHUNK, 2) for x in (q, k, v, g, beta)), strict=True):
        out, state = advance(state, *parts)
        outs.append(out)
    return torch.cat(outs, 2), state


def _step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """One token's result, and the state after it."""
    state = state * g.exp()
    state = state + k.mT * (beta * (v - k @ state))
    return q @ state, state


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Several tokens' results, and the state after them."""
    sums, total = g.cumsum(2), g.sum(2, keepdim=True)
    decay = (sums - sums.mT).clamp(max=0).exp().tril()
    updates = _invert(beta * decay * (k @ k.mT)) @ (beta * (v - sums.exp() * (k @ state)))
    out = sums.exp() * (q @ state) + (decay * (q @ k.mT)) @ updates
    return out, total.exp() * state + (k * decay[..., -1:, :].mT).mT @ updates


def _invert(a: Tensor) -> Tensor:
    """(I + A)^-1 for the part A below the diagonal, from diagonal blocks that double in size."""
    index = torch.arange(a.shape[-1], device=a.device)
    inverse, size = (index[:, None] == index).to(a.dtype), 1
    while size < a.shape[-1]:
        block = index // size
        is_new = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse, size = torch.where(is_new, -inverse @ a @ inverse, inverse), 2 * size
    return inverse


def problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    rows: Tensor | None,
    counts: Tensor | None,
    normalize: bool,
) -> Sizes:
    if key.dim() != 4 or value.dim() != 4 or value.shape[2] % key.shape[2]:
        raise Error(
            f"{_NAME} takes keys [B, T, Hk, K] and values [B, T, H, V] with H a multiple of Hk, "
            f"not {list(key.shape)} and {list(value.shape)}"
        )
    (batch, length, heads, width), key_width = value.shape, key.shape[3]
    for name, tensor in (("query", query), ("key", key)):
        sequences.check_shape(_NAME, name, tensor, (batch, length, *key.shape[2:]))
        if tensor.dtype != value.dtype:
            raise Error(f"{_NAME}: {name} is {tensor.dtype}, but value is {value.dtype}")
    for name, tensor in (("g", g), ("beta", beta)):
        sequences.check_shape(_NAME, name, tensor, (batch, length, heads))
    sequences.check_shape(_NAME, "state", state, (*state.shape[:1], heads, key_width, width))
    if state.dtype != torch.float32:
        raise Error(f"{_NAME}: state must be float32, not {state.dtype}")
    sequences.check(_NAME, batch, state, rows, counts)
    return Sizes.of(_NAME, value.dtype, key_width=int(key_width))


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    rows = torch.tensor([2, 0], device=device)
    calls: list[tuple[Any, ...]] = []
    for length in (1, 150):
        heads = torch.randn(2, length, 8, 128, dtype=dtype, device=device).split((2, 2, 4), 2)
        g, beta = torch.randn(2, 2, length, 4, device=device)
        gates = -F.softplus(g - 3), beta.sigmoid().to(dtype)
        state = torch.randn(3, 4, 128, 128, device=device)
        counts = torch.tensor([length, length // 3], device=device)
        calls.append((*heads, *gates, state, rows, counts, True))
    yield Sample(problem(*calls[0]), calls)


OP = BoundOp(
    name=_NAME,
    operands=(
        "Tensor query, Tensor key, Tensor value, Tensor g, Tensor beta, Tensor(a!) state, "
        "Tensor? rows, Tensor? counts, bool normalize"
    ),
    definition=definition,
    problem=problem,
    empty=lambda query, key, value, *rest: value.new_empty(value.shape),
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
)
