"""Which linears and which attention can be fused launches, and what runs them."""

from collections.abc import Callable

import torch
from torch import Tensor

from fp4pass.kernels import reference, stream
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Fused
from fp4pass.lowering import layouts, problem
from fp4pass.lowering.choice import Choice
from fp4pass.lowering.problem import Evidence, Problem, Refusal
from fp4pass.lowering.targets import Arch, Target

MOST_LINEARS = 8  # in one launch, whose arguments must fit 4 KiB
takes_norm = stream.takes_norm

KERNELS: dict[str, Callable[[Tensor, Fused, Arch], list[Tensor]]] = {
    "direct": stream.fused,
    "reference": lambda x, layer, arch: reference.fused(x, layer),
}


def refuse(linear: Problem, choice: Choice, tokens: int) -> Refusal | None:
    """A fused launch stands in for the choice's own kernel, and never overrules it."""
    if not 1 <= tokens <= stream.MOST_TOKENS:
        return f"the fused kernel takes 1 to {stream.MOST_TOKENS} tokens, not {tokens}"
    step = choice.at(tokens)
    if step.backend not in KERNELS:
        return f"{step.backend} has no fused kernel"
    if linear.layout not in layouts.SHARED:
        return f"the weights are in the {linear.layout} layout"
    if step.scheme != "16bit":
        return "the fused kernel does not quantize activations"
    if step.batch:
        return "batch_invariant needs the same kernel at every number of tokens"
    return None


def evidence(backend: str, arch: Arch) -> Evidence:
    return problem.evidence(f"fused {backend}", arch, compiled=backend == "direct")


def run(backend: str, x: Tensor, layer: Fused, arch: Arch) -> list[Tensor]:
    if backend not in KERNELS:
        raise Error(f"{backend} has no fused kernel; was this graph made by a newer fp4pass?")
    return KERNELS[backend](x, layer, arch)


def takes_attention(dtype: torch.dtype, group: float, width: int, target: Target) -> bool:
    """`group` is the query heads for each key head. Turing lacks Triton's matrix instruction."""
    refusal = problem.refuse_dtype(dtype, target.arch) or target.toolchain.refuse_triton(
        target.arch
    )
    return not refusal and target.arch.has("bf16") and group in range(1, 33) and width <= 256


def attention_evidence(arch: Arch) -> Evidence:
    return problem.evidence("attention", arch, compiled=True)
