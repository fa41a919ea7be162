"""Our weight-only CUDA kernels, which read the checkpoint's layout and are built by NVRTC.

`stream` is for few tokens (decode), from sm80 on. `pipeline` is for many (prefill), on Hopper.
"""

from typing import Protocol

import torch
from torch import Tensor

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers import hopper, stream
from fp4pass.kernels.launchers.arguments import BoundLinear
from fp4pass.kernels.operands import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    Experts,
    Projection,
)
from fp4pass.lowering import emulation
from fp4pass.lowering.backend import Backend, Kernel
from fp4pass.lowering.problem import (
    Evidence,
    Offer,
    Problem,
    Refusal,
    evidence,
    refuse_dtype,
    refuse_widths,
)
from fp4pass.lowering.targets import Arch, Target, arch_named
from fp4pass.lowering.toolchain import show

_EXECUTED = ("sm90",)


class Kernels(Protocol):
    def linear(self, x: Tensor, weight: Projection, chip: Chip) -> Tensor: ...

    def bind_linear(
        self, weight: Projection, dtype: torch.dtype, tokens: int, chip: Chip
    ) -> BoundLinear: ...

    def experts(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, chip: Chip
    ) -> Tensor: ...


def evidence_on(arch: Arch) -> Evidence:
    return evidence(arch, _EXECUTED, compiled=True)


def _refuse(problem: Problem, target: Target) -> Refusal | None:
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
    return None


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    if refusal := _refuse(problem, target):
        return refusal
    few, has_pipeline = _few_tokens(problem), _has_pipeline(problem, target.arch)
    offer = Offer(
        "16bit",
        evidence_on(target.arch),
        max_tokens=None if has_pipeline else few,
        invariant_batch=min(few, 16),
        kernels=((1, "stream"), (few + 1, "pipeline")) if has_pipeline else ((1, "stream"),),
    )
    return emulation.offers(offer, problem)


def _fused_offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    shown = evidence_on(target.arch)
    return _refuse(problem, target) or [Offer("16bit", shown)]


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


def bind_linear(weight: Projection, dtype: torch.dtype, tokens: int, arch: Arch) -> BoundLinear:
    # Both kinds end a range at 16 tokens, so none reaches past the change from one to the other.
    return _kernels(Problem.of_linear(weight, dtype), tokens, arch).bind_linear(
        weight, dtype, tokens, arch
    )


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    def kernel(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts) -> Tensor:
        problem = Problem.of_experts(block, ids.shape[1], hidden.dtype)
        return _kernels(problem, ids.shape[0], arch).experts(hidden, ids, weights, block, arch)

    return emulation.experts(kernel, hidden, ids, weights, block, scheme)


BACKEND = Backend(
    "direct",
    formats=(NVFP4, MXFP4, MXFP8, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK),
    kernels={
        "linear": Kernel(offers, linear, bind_linear),
        "experts": Kernel(offers, experts),
        "fused_linear": Kernel(_fused_offers, stream.fused),
    },
)
