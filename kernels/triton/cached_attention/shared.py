"""What prefill and decode share: their operands, and the online softmax in base 2.

Its state is, for each query, the largest score so far, and relative to that the total of the
weights and the weighted sum of the values.
"""

import math
from typing import NamedTuple

from torch import Tensor

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e38)  # a first largest score; -inf less itself would be NaN
LOG2_E = tl.constexpr(math.log2(math.e))


class Head(NamedTuple):
    """What the kernels are specialised on."""

    key_heads: int
    group: int  # query heads for each of those
    width: int
    value_width: int
    window: int
    softcap: float


class Call(NamedTuple):
    """The operands of `cached_attention`, each with a dense last axis."""

    new: tuple[Tensor, Tensor, Tensor]  # query, key, value
    cache: tuple[Tensor, Tensor]
    batch: tuple[Tensor, Tensor, Tensor]  # rows, starts, counts
    sinks: Tensor | None
    scale: float
    head: Head

    @property
    def slots(self) -> int:
        return self.cache[0].shape[2]


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


@triton.jit
def base_2_scores(products: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(s / CAP) if there is a cap, where tanh(y) = 2 sigmoid(2y) - 1."""
    if CAP != 0:
        scores = (2 * tl.sigmoid(products * (2 * scale / CAP)) - 1) * (CAP * LOG2_E)
    else:
        scores = products * (scale * LOG2_E)
    return scores


@triton.jit
def load_rows(
    base: tl.tensor, offsets: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Rows of WIDTH values, padded with zeros. `valid` is None where all rows are."""
    column = columns(WIDTH)[None, :]
    pointers = base + offsets[:, None] + column
    if valid is not None:
        rows = tl.load(pointers, valid[:, None] & (column < WIDTH), other=0.0)
    elif column.shape[1] > WIDTH:
        rows = tl.load(pointers, column < WIDTH, other=0.0)
    else:
        rows = tl.load(pointers)
    return rows


@triton.constexpr_function
def padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def columns(WIDTH: tl.constexpr) -> tl.tensor:
    return tl.arange(0, padded(WIDTH))


@triton.jit
def nothing_seen(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    sums = tl.zeros((ROWS, padded(WIDTH)), tl.float32)
    return tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32), sums


@triton.jit
def add_block(state: tl.tuple, scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """The state after a block of keys with these scores."""
    earlier, total, sums = state
    largest = tl.maximum(earlier, tl.max(scores, 1))
    weights, fading = tl.exp2(scores - largest[:, None]), tl.exp2(earlier - largest)
    total = total * fading + tl.sum(weights, 1)
    return largest, total, tl.dot(weights.to(values.dtype), values, sums * fading[:, None])


@triton.jit
def with_sink(total: tl.tensor, largest: tl.tensor, sink: tl.tensor) -> tl.tensor:
    """A sink is one more score, whose value is zero."""
    return total + tl.exp2(sink.to(tl.float32) * LOG2_E - largest)


@triton.jit
def cached(
    keys: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    slots: tl.tensor,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """One head of one row of the cache, as a source."""
    first = (row * HEAD.key_heads + head) * slots
    return (
        keys + first * HEAD.width,
        HEAD.width,
        values + first * HEAD.value_width,
        HEAD.value_width,
    )
