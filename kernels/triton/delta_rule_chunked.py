"""The gated delta rule for a prompt, 64 tokens at a time, on tensor cores.

Token i adds k_i u_i^T to the decayed state. Within a chunk that starts from the state S, let s_i be
the sum of g up to token i, and D_ij = exp(s_i - s_j) for j <= i. Unrolling the rule gives

    u_i   = beta_i (v_i - exp(s_i) S^T k_i - sum of D_ij (k_i . k_j) u_j over j < i)
    out_i = exp(s_i) S^T q_i + sum of D_ij (q_i . k_j) u_j over j <= i

With tokens as rows, and A_ij = beta_i D_ij (k_i . k_j) below the diagonal, that is the UT transform
of "Gated Delta Networks" (Yang, Kautz and Hatamizadeh):

    U   = M (V - exp(s) K S)                           M = (I + A)^-1 diag(beta)
    out = exp(s) Q S + P U                             P = D * (Q K^T)
    S   = exp(s_last) S + K^T (exp(s_last - s) U)

M and P do not depend on the state, so `_prepare` makes them for all chunks at once. `_scan` then
walks through the chunks with the state in registers, in float32. Columns of the state are
independent, so several programs share a head.

No exponent is positive, so no decay is too strong. The norms of queries and keys are folded into
the factors of each token, so both reach the tensor cores as they are stored, without rounding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.launchers.arguments import cdiv
from fp4pass.kernels.triton.delta_rule_operands import (
    Operands,
    load_gates,
    load_head,
    locate_state,
    norm_factor,
)
from fp4pass.kernels.triton.sequences import count_of, row_of

_LEVELS = tl.constexpr(6)
_CHUNK = tl.constexpr(2**_LEVELS.value)
_LEAST_G = tl.constexpr(-80.0)  # as in the op's definition


class Tile(NamedTuple):
    columns: int  # of the state
    warps: int
    stages: int


PREPARE_WARPS = 4
WGMMA_SCAN = Tile(columns=64, warps=4, stages=3)  # no fewer columns: see `padded`
SCAN = Tile(columns=32, warps=4, stages=2)


@triton.jit
def _invert(a: tl.tensor) -> tl.tensor:
    """(I + A)^-1 for a strictly lower triangular A, from diagonal blocks that double in size.

    The inverse of [[L, 0], [C, R]] is [[L^-1, 0], [-R^-1 C L^-1, R^-1]]. If X holds the inverses of
    the blocks so far, each new corner is thus a part of -X A X. Unlike in a series of powers of A,
    which reach 1e17 for repeated keys, the factors stay of the order of one. So they fit float16,
    which is as precise as TF32 and twice as fast.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -a, 0.0))
    minus_a = (-a).to(tl.float16)
    for level in tl.static_range(1, _LEVELS):
        blocks = inverse.to(tl.float16)
        corners = tl.dot(tl.dot(blocks, minus_a).to(tl.float16), blocks)
        inverse = tl.where((i ^ j) >> level == 1, corners, inverse)
    return inverse


@triton.jit
def _locate_chunk(
    matrices: tl.tensor, factors: tl.tensor, chunk: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where M, P and the four rows of factors lie. `chunk` counts through sequences and heads."""
    index = tl.arange(0, _CHUNK)
    m_at = matrices + chunk * (2 * _CHUNK * _CHUNK) + (index[:, None] * _CHUNK + index[None, :])
    return m_at, m_at + _CHUNK * _CHUNK, factors + chunk * (4 * _CHUNK)


@triton.jit(do_not_specialize=["length"])
def _prepare(
    operands: Operands,
    counts: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    length: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """M, P and the factors of one chunk of one head."""
    chunk, head = tl.program_id(0) // operands.heads, tl.program_id(0) % operands.heads
    sequence, index = tl.program_id(1).to(tl.int64), tl.arange(0, _CHUNK)
    count = count_of(counts, sequence, length)
    if chunk * _CHUNK >= count:
        return
    token, is_real = sequence * length + chunk * _CHUNK + index, chunk * _CHUNK + index < count
    k_index = tl.arange(0, KEYS)[None, :]
    q = load_head(operands.query, token[:, None], head, k_index, is_real[:, None])
    k = load_head(operands.key, token[:, None], head, k_index, is_real[:, None])
    g, beta = load_gates(operands, token, head, is_real)
    q_factor, k_factor = norm_factor(operands, q, 1) * operands.scale, norm_factor(operands, k, 1)
    sums = tl.cumsum(tl.maximum(g, _LEAST_G, propagate_nan=tl.PropagateNan.ALL), 0)
    total = tl.sum(tl.where(index == _CHUNK - 1, sums, 0.0))

    first = (sequence * operands.heads + head) * tl.cdiv(length, _CHUNK)
    m_at, p_at, factors = _locate_chunk(matrices, factors, first + chunk)
    tl.store(factors + index, k_factor * tl.exp(sums))
    tl.store(factors + _CHUNK + index, q_factor * tl.exp(sums))
    tl.store(factors + 2 * _CHUNK + index, k_factor * tl.exp(total - sums))
    tl.store(factors + 3 * _CHUNK, tl.exp(total))

    i, j = index[:, None], index[None, :]
    decay = tl.exp(tl.where(i >= j, sums[:, None] - sums[None, :], -float("inf")))
    decay *= k_factor[None, :]
    tl.store(p_at, tl.dot(q, k.T) * decay * q_factor[:, None])
    a = tl.where(i > j, tl.dot(k, k.T) * decay * (beta * k_factor)[:, None], 0.0)
    tl.store(m_at, _invert(a) * beta[None, :])


@triton.jit
def _add_updates(
    state: tl.tensor, updates: tl.tensor, factor: tl.tensor, k: tl.tensor
) -> tl.tensor:
    """S + K^T diag(factor) U.

    Scaling U lets K stay in shared memory. But a short key's factor is up to 1000, and that product
    could overflow float16.
    """
    if k.dtype == tl.float16:
        state = tl.dot((k * factor[:, None]).to(k.dtype).T, updates.to(k.dtype), state)
    else:
        state = tl.dot(k.T, (updates * factor[:, None]).to(k.dtype), state)
    return state


@triton.jit(do_not_specialize=["length"])
def _scan(
    operands: Operands,
    rows: tl.tensor,
    counts: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The results and the new state of some columns of one head."""
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    index, k_index = tl.arange(0, _CHUNK), tl.arange(0, KEYS)
    v_index = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    count, row = count_of(counts, sequence, length), row_of(rows, sequence)
    held, within = locate_state(operands, row, head, k_index[:, None], v_index)
    state = tl.load(held, within & (count > 0), other=0.0)

    width, chunks = operands.value.width, tl.cdiv(length, _CHUNK)
    out += head * width + v_index
    out_stride, in_head = operands.heads * width, v_index < width
    first = (sequence * operands.heads + head) * chunks
    for chunk in tl.range(tl.cdiv(count, _CHUNK), num_stages=STAGES):
        position = chunk * _CHUNK + index[:, None]
        token, is_real = sequence * length + position, position < count
        m_at, p_at, own = _locate_chunk(matrices, factors, first + chunk)
        q = load_head(operands.query, token, head, k_index[None, :], is_real)
        k = load_head(operands.key, token, head, k_index[None, :], is_real)
        v = load_head(operands.value, token, head, v_index, is_real)
        k_from_start, q_from_start = tl.load(own + index), tl.load(own + _CHUNK + index)
        k_to_end, decay = tl.load(own + 2 * _CHUNK + index), tl.load(own + 3 * _CHUNK)

        rounded = state.to(k.dtype)
        missing = v - tl.dot(k, rounded) * k_from_start[:, None]
        updates = tl.dot(tl.load(m_at), missing.to(k.dtype))
        result = tl.dot(q, rounded) * q_from_start[:, None]
        result = tl.dot(tl.load(p_at), updates.to(k.dtype), result)
        tl.store(out + token * out_stride, result, (position < length) & in_head)
        state = _add_updates(state * decay, updates, k_to_end, k)
    tl.store(held, state, within & (count > 0))

    for chunk in range(tl.cdiv(count, _CHUNK), chunks):  # all padding
        position = chunk * _CHUNK + index[:, None]
        token = sequence * length + position
        tl.store(out + token * out_stride, 0.0, (position < length) & in_head)


def run(
    operands: Operands,
    rows: Tensor | None,
    counts: Tensor | None,
    out: Tensor,
    keys: int,
    has_wgmma: bool,
) -> None:
    """Fill `out`, [B, T, H, V]. The scratch memory is 272 bytes for each token and head."""
    batch, length, heads, width = out.shape
    size = _CHUNK.value
    chunks = cdiv(length, size)
    matrices = out.new_empty((batch, heads, chunks, 2, size, size))
    factors = out.new_empty((batch, heads, chunks, 4, size), dtype=torch.float32)
    _prepare[(chunks * heads, batch)](
        operands, counts, matrices, factors, length, keys, num_warps=PREPARE_WARPS
    )
    tile = WGMMA_SCAN if has_wgmma else SCAN
    _scan[(cdiv(width, tile.columns), heads, batch)](
        operands,
        rows,
        counts,
        matrices,
        factors,
        out,
        length,
        keys,
        tile.columns,
        tile.stages,
        num_warps=tile.warps,
    )
