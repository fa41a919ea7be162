"""The question put to each backend, and the form of its answer."""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from fp4pass.kernels.operands import Experts, Format, Projection
from fp4pass.lowering.targets import GPUS, Arch, Target

# executed: run on this architecture against the reference. compiled: built for it, and the
# instructions checked. declared: only the source says that it works.
Evidence = Literal["executed", "compiled", "declared"]


@dataclass(frozen=True)
class Problem:
    """Everything about a layer that the choice may depend on: types and shapes, never values."""

    op: Literal["linear", "experts"]
    format: Format
    n: int  # for experts, N and K are the down projection's: hidden and intermediate size
    k: int
    dtype: torch.dtype
    input_scheme: str = "16bit"  # as the checkpoint declares it
    num_experts: int = 0
    top_k: int = 0
    activation: str = ""  # empty for experts that are a single projection

    @staticmethod
    def of_linear(weight: Projection, dtype: torch.dtype, input_scheme: str = "16bit") -> "Problem":
        return Problem("linear", weight.format, int(weight.n), int(weight.k), dtype, input_scheme)

    @staticmethod
    def of_experts(
        block: Experts, top_k: int, dtype: torch.dtype, input_scheme: str = "16bit"
    ) -> "Problem":
        format, n, k = block.down.format, int(block.down.n), int(block.down.k)
        routing = int(block.num_experts), int(top_k)
        return Problem("experts", format, n, k, dtype, input_scheme, *routing, block.activation)


@dataclass(frozen=True)
class Offer:
    """One way in which a backend can serve a problem. It is right for any number of tokens."""

    scheme: str  # what it does to the activations
    evidence: Evidence
    min_tokens: int = 1  # the range in which it is the fast way
    max_tokens: int | None = None
    emulated: bool = False  # it rounds the activations, but gains no speed from that


Refusal = str  # a sentence, with the numbers in it


class Backend(Protocol):
    """What each module in `backends` provides."""

    def offers(self, problem: Problem, target: Target) -> list[Offer] | Refusal: ...

    def linear(self, x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor: ...

    def experts(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
    ) -> Tensor: ...


def own_evidence(arch: Arch) -> Evidence:
    """The evidence for our own kernels, which the tests compile for every known GPU."""
    if arch.name == "sm90":
        return "executed"
    return "compiled" if arch in GPUS else "declared"


def refuse_dtype(dtype: torch.dtype, arch: Arch) -> Refusal | None:
    """Every GPU kernel multiplies 16-bit activations on tensor cores."""
    if arch.name == "cpu":
        return "needs a GPU"
    feature = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if feature is None:
        return f"needs bfloat16 or float16 activations, not {str(dtype).removeprefix('torch.')}"
    if arch.has(feature):
        return None
    if arch.has("fp16"):
        return f"{arch.name} has no bfloat16 tensor cores; use float16"
    return f"{arch.name} is older than Turing (sm75)"
