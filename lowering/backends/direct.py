"""Our weight-only CUDA kernels, which read the checkpoint's layout and are built by NVRTC."""

from typing import Protocol

from torch import Tensor

from fp4pass.kernels import hopper, stream
from fp4pass.kernels.chip import Chip
from fp4pass.kernels.operands import Experts, Projection
from fp4pass.lowering import emulation
from fp4pass.lowering.problem import (
    Offer,
    Problem,
    Refusal,
    evidence,
    refuse_dtype,
    refuse_widths,
)
from fp4pass.lowering.targets import Arch, Target, arch_named
from fp4pass.lowering.toolchain import show


class Kernels(Protocol):
    def linear(self, x: Tensor, weight: Projection, chip: Chip) -> Tensor: ...

    def experts(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, chip: Chip
    ) -> Tensor: ...


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    arch, nvrtc = target.arch, target.toolchain.nvrtc
    if refusal := refuse_dtype(problem.dtype, arch):
        return refusal
    if not arch.has("bf16"):
        return f"{arch.name} lacks the m16n8k16 matrix instruction, which came with sm80"
    if refusal := refuse_widths(problem, n=1, k=8):
        return refusal
    if nvrtc is None:
        return "NVRTC was not found; install a CUDA build of torch"
    if nvrtc < (needed := arch_named(arch.binary).min_cuda):
        return (
            f"NVRTC {show(nvrtc)} cannot build for {arch.name}; "
            f"install torch for CUDA {show(needed)} or later"
        )
    max_tokens = None if _has_pipeline(problem, arch) else _few_tokens(problem)
    batch = min(_few_tokens(problem), 16)
    offer = Offer(
        "16bit",
        evidence("direct", arch, compiled=True),
        max_tokens=max_tokens,
        invariant_batch=batch,
    )
    return emulation.offers(offer, problem)


def _has_pipeline(problem: Problem, arch: Arch) -> bool:
    """Whether the kernel for many tokens takes every projection of the layer."""
    return all(hopper.fits(problem.format, problem.dtype, *shape, arch) for shape in problem.shapes)


def _few_tokens(problem: Problem) -> int:
    if problem.op == "linear":
        return 16
    # Sorting pays from about four tokens for each expert.
    return max(2, min(4 * problem.num_experts, stream.MOST_PAIRS) // problem.top_k)


def _kernels(problem: Problem, tokens: int, arch: Arch) -> Kernels:
    return hopper if tokens > _few_tokens(problem) and _has_pipeline(problem, arch) else stream


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    kernels = _kernels(Problem.of_linear(weight, x.dtype), x.shape[0], arch)
    return kernels.linear(emulation.round_input(x, scheme, weight.input_scale), weight, arch)


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    def kernel(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts) -> Tensor:
        problem = Problem.of_experts(block, ids.shape[1], hidden.dtype)
        return _kernels(problem, ids.shape[0], arch).experts(hidden, ids, weights, block, arch)

    return emulation.experts(kernel, hidden, ids, weights, block, scheme)
