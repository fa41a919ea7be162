"""Marlin's and CUTLASS's layouts both pad N and K to multiples of 128."""

import torch
import torch.nn.functional as F
from torch import Tensor


def padded(size: int) -> int:
    return -(-size // 128) * 128


def pad_bytes(tensor: Tensor, rows: int, columns: int) -> Tensor:
    """A one-byte tensor as uint8, with zeros added to its last two axes."""
    *_, has_rows, has_columns = tensor.shape
    return F.pad(tensor.view(torch.uint8), (0, columns - has_columns, 0, rows - has_rows))
