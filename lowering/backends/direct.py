"""Our weight-only CUDA kernels, which read the checkpoint's layout and are built by NVRTC.

`stream` is for few tokens (decode) and `tiled` for many (prefill), both from sm80 on. On Hopper,
`pipeline` takes FP4's many.
"""

from typing import Protocol

import torch
from torch import Tensor

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.launchers import fused, hopper, stream, tiled
from fp4pass.kernels.launchers.arguments import BoundLinear
from fp4pass.kernels.launchers.experts import MOST_PAIRS
from fp4pass.kernels.operands import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    PLAIN,
    Experts,
    Projection,
)
from fp4pass.lowering import emulation
from fp4pass.lowering.backend import Backend, Kernel
from fp4pass.lowering.backends import direct_moe
from fp4pass.lowering.problem import (
    Evidence,
    Offer,
    Problem,
    Refusal,
    evidence,
    refuse_dtype,
    refuse_widths,
)
from fp4pass.lowering.targets import Arch, Target

_EXECUTED = ("sm90",)


class Kernels(Protocol):
    def linear(self, x: Tensor, weight: Projection, chip: Chip) -> Tensor: ...

    def bind_linear(
        self, weight: Projection, dtype: torch.dtype, tokens: int, chip: Chip
    ) -> BoundLinear | None: ...

    def experts(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, chip: Chip
    ) -> Tensor: ...


_KERNELS: dict[str, Kernels] = {"stream": stream, "tiled": tiled, "pipeline": hopper}


def evidence_on(arch: Arch) -> Evidence:
    return evidence(arch, _EXECUTED, compiled=True)


def _refuse(problem: Problem, target: Target) -> Refusal | None:
    arch = target.arch
    if refusal := refuse_dtype(problem.dtype, arch):
        return refusal
    if not arch.has("bf16"):
        return f"{arch.name} lacks the m16n8k16 matrix instruction, which came with sm80"
    if refusal := refuse_widths(problem, n=1, k=8):
        return refusal
    return target.refuse_nvrtc()


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    if refusal := _refuse(problem, target):
        return refusal
    few, many = _few_tokens(problem), _for_many(problem, target)
    offer = Offer(
        "16bit",
        evidence_on(target.arch),
        max_tokens=None if many else few,
        outpaced_from=few + 1 if many == "tiled" else None,
        invariant_batch=min(few, 16),
        kernels=((1, "stream"), (few + 1, many)) if many else ((1, "stream"),),
    )
    return emulation.offers(offer, problem)


def _fused_offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    most = None if tiled.fits(problem.format, problem.k) else stream.MOST_TOKENS
    return _refuse(problem, target) or [Offer("16bit", evidence_on(target.arch), max_tokens=most)]


def _for_many(problem: Problem, target: Target) -> str | None:
    """The kernel for many tokens that takes every projection of the layer, if one does."""
    format, arch = problem.format, target.arch
    if problem.op == "experts" and target.toolchain.refuse_triton(arch):  # which sorts the tokens
        return None
    if all(hopper.fits(format, problem.dtype, *shape, arch) for shape in problem.shapes):
        return "pipeline"
    return "tiled" if all(tiled.fits(format, k) for _, k in problem.shapes) else None


def _few_tokens(problem: Problem) -> int:
    if problem.op == "linear":
        return 16
    # Sorting pays from about four tokens for each expert.
    return max(2, min(4 * problem.num_experts, MOST_PAIRS) // problem.top_k)


def _kernels(problem: Problem, tokens: int, arch: Arch) -> Kernels:
    many = _for_many(problem, Target.of(arch)) if tokens > _few_tokens(problem) else None
    return _KERNELS[many or "stream"]


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    kernels = _kernels(Problem.of_linear(weight, x.dtype), x.shape[0], arch)
    return kernels.linear(emulation.round_input(x, scheme, weight.input_scale), weight, arch)


def bind_linear(
    weight: Projection, dtype: torch.dtype, tokens: int, arch: Arch
) -> BoundLinear | None:
    # All kinds end a range at 16 tokens, so none reaches past the change from one to the other.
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
    formats=(NVFP4, MXFP4, MXFP8, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK, PLAIN),
    kernels={
        "linear": Kernel(offers, linear, bind_linear),
        "experts": Kernel(offers, experts),
        "fused_linear": Kernel(_fused_offers, fused.fused),
        "extended_linear": Kernel(_fused_offers, fused.fused),
        **direct_moe.KERNELS,
    },
)
