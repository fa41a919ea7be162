"""Ops that stand for TensorRT's own layers in a traced graph. None writes, and none is stored."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass.ops import delta_rule


@torch.library.custom_op("fp4pass_tensorrt::scan", mutates_args=())
def scan(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    out, last = delta_rule.scan(state, q, k, v, g, beta)
    return out.contiguous(), last.contiguous()


@torch.library.custom_op("fp4pass_tensorrt::attention", mutates_args=())
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """softmax(query @ key.T + mask) @ value, on [B, heads, positions, D].

    Several query heads may share a key. Keys beyond the mask's length are not read.
    """
    key, value = (x[:, :, : mask.shape[3]] for x in (key, value))
    out = F.scaled_dot_product_attention(query, key, value, mask, scale=1.0, enable_gqa=True)
    return out.contiguous()


@torch.library.custom_op("fp4pass_tensorrt::written", mutates_args=())
def written(cache: Tensor, new: Tensor, start: int) -> Tensor:
    """`cache` with `new` from position `start` on. In an engine, both are the same memory."""
    return cache.slice_scatter(new, 2, start, start + new.shape[2])


@torch.library.custom_op("fp4pass_tensorrt::prefix", mutates_args=())
def prefix(cache: Tensor, length: int) -> Tensor:
    """The first positions of a cache. A slice would make tracing guard on their number."""
    return cache[:, :, :length].clone(memory_format=torch.contiguous_format)


scan.register_fake(lambda state, q, k, v, *_: (v.new_empty(v.shape), state.new_empty(state.shape)))
attention.register_fake(lambda q, k, v, mask: q.new_empty((*q.shape[:3], v.shape[3])))
written.register_fake(lambda cache, new, start: cache.new_empty(cache.shape))
prefix.register_fake(lambda x, length: x.new_empty((*x.shape[:2], length, x.shape[3])))

_OPS = torch.ops.fp4pass_tensorrt
SCAN, ATTENTION = _OPS.scan.default, _OPS.attention.default
WRITTEN, PREFIX = _OPS.written.default, _OPS.prefix.default
