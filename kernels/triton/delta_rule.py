"""The gated delta rule: one token here, and prompts in delta_rule_chunked.py.

A column of the state, S[:, j], depends only on the values' column j. So a program takes some
columns of one head, and reads and writes them once:

    S = exp(g) S;    u = beta (v - S^T k);    S = S + k u^T;    out = S^T q
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.launchers.arguments import cdiv
from fp4pass.kernels.triton import delta_rule_chunked
from fp4pass.kernels.triton.delta_rule_operands import (
    Operands,
    gather,
    load_gates,
    load_head,
    locate_state,
    norm_factor,
    padded,
)
from fp4pass.kernels.triton.sequences import count_of, dense, row_of


class Tile(NamedTuple):
    columns: int
    warps: int


STEP = Tile(columns=32, warps=4)


@triton.jit
def _step(
    operands: Operands,
    rows: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    k_index, v_index = tl.arange(0, KEYS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_real, row = count_of(counts, sequence, 1) > 0, row_of(rows, sequence)
    held, within = locate_state(operands, row, head, k_index[:, None], v_index[None, :])
    state = tl.load(held, within & is_real, other=0.0)
    q = load_head(operands.query, sequence, head, k_index, is_real).to(tl.float32)
    k = load_head(operands.key, sequence, head, k_index, is_real).to(tl.float32)
    v = load_head(operands.value, sequence, head, v_index, is_real).to(tl.float32)
    g, beta = load_gates(operands, sequence, head, is_real)
    q *= norm_factor(operands, q, 0) * operands.scale
    k *= norm_factor(operands, k, 0)

    state *= tl.exp(g)
    update = beta * (v - tl.sum(state * k[:, None], 0))
    state += k[:, None] * update[None, :]
    tl.store(held, state, within & is_real)
    width = operands.value.width
    out += (sequence * operands.heads + head) * width + v_index
    tl.store(out, tl.sum(state * q[:, None], 0), v_index < width)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    rows: Tensor | None,
    counts: Tensor | None,
    normalize: bool,
    *,
    has_wgmma: bool,
) -> Tensor:
    """As fp4pass/ops/delta_rule.py defines it."""
    batch, length, heads, width = value.shape
    out = value.new_empty(value.shape)
    if not out.numel():
        return out
    operands = gather(query, key, value, g, beta, state, normalize)
    rows, counts, keys = dense(rows), dense(counts), padded(key.shape[3])
    with torch.cuda.device_of(value):
        if length == 1:
            grid = (cdiv(width, STEP.columns), heads, batch)
            _step[grid](operands, rows, counts, out, keys, STEP.columns, num_warps=STEP.warps)
        else:
            delta_rule_chunked.run(operands, rows, counts, out, keys, has_wgmma)
    return out
