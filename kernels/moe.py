"""What the kernels of an MoE block are given besides its experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp4pass.kernels.operands import Experts


class Router(NamedTuple):
    """How logits become picks and their weights. fp4pass/ops/routing.py has the formula."""

    top_k: int
    scoring: str  # "softmax" or "sigmoid". Only the latter takes a bias or groups.
    dtype: torch.dtype  # of the weights
    normalize: bool = False
    eps: float = 0.0
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    masked: float = 0.0  # what an expert of another group is ranked by


class Additions(NamedTuple):
    """What is added to the routed experts' sum: sigmoid(shared_logit) * shared(x) + residual.

    A shared expert comes either as dense weights or as its output. The tensors have x's type.
    """

    shared: Experts | None = None
    shared_output: Tensor | None = None  # [T, N]
    shared_logit: Tensor | None = None  # [T, 1]
    residual: Tensor | None = None  # [T, N]
