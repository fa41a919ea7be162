"""`attention`: scaled dot-product attention for one new position, with grouped heads."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass import samples
from fp4pass.lowering.problem import Sizes
from fp4pass.ops.op import FusedOp, Sample


def definition(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """[B, H * G, 1, D] over [B, H, L, D]. `mask` is boolean, and broadcasts to [B, 1, 1, L]."""
    wide = torch.promote_types(query.dtype, torch.float32)
    q, k, v = (tensor.to(wide) for tensor in (query, keys, values))
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return query.new_empty(query.shape).copy_(out)


def problem(dtype: torch.dtype, group: int, width: int) -> Sizes:
    """`group` is G, the query heads for each key head, and `width` is D."""
    return Sizes.of(OP.name, dtype, group=group, width=width)


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    query = torch.randn(2, 8, 1, 128, dtype=dtype, device=device)
    keys, values = torch.randn(2, 2, 2, 3000, 128, dtype=dtype, device=device)
    masks = None, torch.rand(2, 1, 1, 3000, device=device) < 0.5
    yield Sample(problem(dtype, 4, 128), [(query, keys, values, mask, 0.1) for mask in masks])


OP = FusedOp(
    name="attention",
    operands="Tensor query, Tensor keys, Tensor values, Tensor? mask, float scale",
    definition=definition,
    empty=lambda query, *rest: query.new_empty(query.shape),
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
    default_backend="triton",
)
