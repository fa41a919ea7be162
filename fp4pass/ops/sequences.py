"""`rows` and `counts`, by which an op with a recurrent state serves a ragged batch.

Sequence b has the state `state[rows[b]]`, and only its first `counts[b]` tokens are real. The rest
are padding: they do not affect the state, and their results are zeros. A sequence without real
tokens has no state, so its row may be any number; the rows of the others must differ. None stands
for row b, and for all tokens. Nothing here reads a value on the host.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp4pass.kernels.errors import Error


def check(op: str, batch: int, state: Tensor, rows: Tensor | None, counts: Tensor | None) -> None:
    for name, tensor in (("rows", rows), ("counts", counts)):
        if tensor is not None:
            check_shape(op, name, tensor, (batch,))
            if tensor.dtype != torch.int64:
                raise Error(f"{op}: {name} must be int64, not {tensor.dtype}")
    if rows is None and counts is None and state.shape[0] < batch:
        raise Error(f"{op}: there are {batch} sequences, but only {state.shape[0]} states")


def check_shape(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise Error(f"{op}: {name} must have the shape {list(shape)}, not {list(tensor.shape)}")


def without_padding(x: Tensor, counts: Tensor | None) -> Tensor:
    """[B, T, ...] with zeros for the padding."""
    if counts is None:
        return x
    is_real = torch.arange(x.shape[1], device=x.device) < counts[:, None]
    return torch.where(_widened(is_real, x), x, 0)


def read(state: Tensor, batch: int, rows: Tensor | None, counts: Tensor | None) -> Tensor:
    """Each sequence's state, and any state for a sequence that has none."""
    if rows is None and counts is None:
        return state[:batch]
    return state[_rows(state, batch, rows, counts).clamp(min=0)]


def write(state: Tensor, new: Tensor, rows: Tensor | None, counts: Tensor | None) -> None:
    """Store the states of the sequences that have one."""
    batch = new.shape[0]
    if rows is None and counts is None:
        state[:batch].copy_(new)
        return
    owns = torch.arange(len(state), device=state.device)[:, None] == _rows(
        state, batch, rows, counts
    )
    state.copy_(torch.where(_widened(owns.any(1), state), new[owns.int().argmax(1)], state))


def _rows(state: Tensor, batch: int, rows: Tensor | None, counts: Tensor | None) -> Tensor:
    """With -1 for a sequence that has no state."""
    rows = torch.arange(batch, device=state.device) if rows is None else rows
    return rows if counts is None else torch.where(counts > 0, rows, -1)


def _widened(mask: Tensor, like: Tensor) -> Tensor:
    return mask.reshape(*mask.shape, *[1] * (like.dim() - mask.dim()))
