"""What the kernels of a ragged batch share. fp4pass/ops/sequences.py defines `rows` and `counts`.

Triton compiles a kernel anew when an integer becomes 1 or a multiple of 16. So the length is passed
with that turned off, and no stride depends on it: all tokens of a batch lie along one axis.
"""

from torch import Tensor

import triton
import triton.language as tl


@triton.jit
def count_of(counts: tl.tensor, sequence: tl.tensor, length: tl.tensor) -> tl.tensor:
    """How many of a sequence's tokens are real."""
    count = length
    if counts is not None:
        count = tl.minimum(tl.maximum(tl.load(counts + sequence), 0), length).to(tl.int32)
    return count


@triton.jit
def row_of(rows: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """Which of the states is a sequence's."""
    row = sequence
    if rows is not None:
        row = tl.load(rows + sequence)
    return row


def by_token(x: Tensor) -> Tensor:
    """[B, T, ...] as [B * T, N] with dense rows. A slice of a dense tensor's rows is not copied."""
    flat = x.reshape(x.shape[0] * x.shape[1], -1)
    return flat if flat.stride(1) == 1 else flat.contiguous()


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
