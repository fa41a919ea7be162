"""Causal attention of new tokens over a KV cache and over each other, which also extends the cache.

Lengths are read on the device, so one CUDA graph serves them all, and the work follows them and not
the size of the cache.

New tokens are read from their own tensors and written to the cache last. A layer with a window can
thus keep just that many positions, as a ring, however long a chunk of the prompt is.
"""

import torch
from torch import Tensor

from fp4pass.kernels.attention_steps import AttentionSteps
from fp4pass.kernels.chip import Chip
from fp4pass.kernels.triton.cached_attention import decode, prefill
from fp4pass.kernels.triton.cached_attention.shared import Call, Head, with_dense_rows
from fp4pass.kernels.triton.sequences import dense

_NO_STEPS = AttentionSteps()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: Tensor,
    starts: Tensor,
    counts: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    window: int,
    chip: Chip,
    steps: AttentionSteps = _NO_STEPS,
) -> Tensor:
    """The operands are those of fp4pass/ops/cached_attention.py. `steps` need one new token."""
    sequences, tokens, heads, width = query.shape
    _, key_heads, _, value_width = values.shape
    call = Call(
        new=(with_dense_rows(query), with_dense_rows(key), with_dense_rows(value)),
        cache=(keys, values),
        batch=(rows.contiguous(), starts.contiguous(), counts.contiguous()),
        sinks=dense(sinks),
        scale=scale,
        head=Head(key_heads, heads // key_heads, width, value_width, window, softcap),
    )
    out = query.new_empty((sequences, tokens, heads, value_width))
    with torch.cuda.device_of(query):
        if tokens == 1:
            decode.launch(call, steps, out, chip)
        else:
            prefill.launch(call, out, chip)
    return out
