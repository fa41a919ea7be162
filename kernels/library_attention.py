"""torch's fused attention kernels, called for the log-sum-exp that its public function drops."""

import torch
from torch import Tensor
from torch.backends import cuda

from fp4pass.kernels.chip import Chip

_UNIT = 1024  # cuDNN builds a kernel for each length, which pays only for a few long ones


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, chip: Chip
) -> tuple[Tensor, Tensor] | None:
    """Of [B, T, heads, D] tensors: the result in that shape, and its log-sum-exp as [B, H, T].

    None where torch has no kernel for them. Only cuDNN's use wgmma and tcgen05.
    """
    if query.shape[1] % _UNIT or not query.is_cuda:
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    problem = cuda.SDPAParams(q, k, v, None, 0.0, True, True)
    if (chip.has("wgmma") or chip.has("tcgen05")) and cuda.can_use_cudnn_attention(problem):
        out, log_totals, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, compute_log_sumexp=True, is_causal=True, scale=scale
        )
    elif q.shape[3] % 8 == 0 and cuda.can_use_flash_attention(problem):
        out, log_totals, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
            q, k, v, is_causal=True, scale=scale
        )
    else:
        return None
    return out.transpose(1, 2), log_totals.reshape(q.shape[:3]).contiguous()
