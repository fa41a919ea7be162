"""A router's picks as cuda/routing.cuh takes them, and the launch that makes them."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers.arguments import cdiv, with_aligned_rows
from fp4pass.kernels.moe import Router
from fp4pass.kernels.runtime.driver import Kernel

MOST_EXPERTS = 1024
MOST_PICKS = 32  # of experts for a token, and the most groups: each takes a lane
_WARPS = 4


def _type(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Routing(NamedTuple):
    experts: int
    top_k: int
    id_dtype: torch.dtype
    weight_dtype: torch.dtype
    shared: int = 0  # the shared expert's width, in widths of the others

    @property
    def paths(self) -> int:
        return self.top_k + self.shared

    def macros(self) -> dict[str, int | str]:
        return {
            "EXPERTS": self.experts,
            "TOP_K": self.top_k,
            "SHARED": self.shared,
            "ID": "i64" if self.id_dtype == torch.int64 else "int",
            "ROUTING": _type(self.weight_dtype),
        }


def route(logits: Tensor, bias: Tensor | None, router: Router, chip: Chip) -> tuple[Tensor, Tensor]:
    """[T, E] to the weights and the ids, both [T, top_k]."""
    tokens, experts = logits.shape
    logits = with_aligned_rows(logits, logits.itemsize)
    bias = None if bias is None else bias.contiguous()
    weights = logits.new_empty((tokens, router.top_k), dtype=router.dtype)
    ids = torch.empty_like(weights, dtype=torch.int64)
    kernel = _kernel(experts, logits.dtype, None if bias is None else bias.dtype, router, chip)
    if tokens:
        fields = [logits.data_ptr(), logits.stride(0), tokens]
        fields += (0 if bias is None else bias.data_ptr(), weights.data_ptr(), ids.data_ptr())
        kernel.launch(logits.device, cdiv(tokens, _WARPS), fields)
    return weights, ids


@functools.cache
def _kernel(
    experts: int, logits: torch.dtype, bias: torch.dtype | None, router: Router, chip: Chip
) -> Kernel:
    macros = {
        **Routing(experts, router.top_k, torch.int64, router.dtype).macros(),
        "LOGITS": _type(logits),
        "BIAS": _type(bias or logits),
        "HAS_BIAS": int(bias is not None),
        "SIGMOID": int(router.scoring == "sigmoid"),
        "EXPERT_GROUPS": router.groups,
        "TOP_GROUPS": router.top_groups,
        "MASKED": hex(*struct.unpack("I", struct.pack("f", router.masked))),
        "NORMALIZE": int(router.normalize),
        "EPSILON": repr(router.eps),
        "FACTOR": repr(router.scale),
        "WARPS": _WARPS,
        "PDL": int(chip.has("pdl")),
    }
    return Kernel("route", macros, chip.binary, 32 * _WARPS)
