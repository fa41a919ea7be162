"""cuDNN's fused attention through torch, with the log-sum-exp that the public function drops."""

import torch
from torch import Tensor
from torch.backends import cuda

from fp4pass.kernels.chip import Chip

# cuDNN builds a kernel for each length, and is faster than ours only on long ones.
_UNIT = 4096


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, chip: Chip
) -> tuple[Tensor, Tensor] | None:
    """Of [B, T, heads, D] tensors: the result in that shape, and its log-sum-exp as [B, H, T].

    None where it would not pay. Its lead comes from the datacenter GPUs' asynchronous matmuls.
    """
    if query.shape[1] % _UNIT or not (chip.has("wgmma") or chip.has("tcgen05")):
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if not cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, True, True)):
        return None
    out, log_totals, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, compute_log_sumexp=True, is_causal=True, scale=scale
    )
    return out.transpose(1, 2), log_totals.reshape(q.shape[:3]).contiguous()
