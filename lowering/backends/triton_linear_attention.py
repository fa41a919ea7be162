"""The `triton` backend's kernels for linear attention: the gated delta rule and its convolution."""

from typing import Any

from torch import Tensor

from fp4pass.lowering.backend import Kernel
from fp4pass.lowering.problem import Offer, Refusal, Sizes, evidence, refuse_dtype
from fp4pass.lowering.targets import Target

_EXECUTED = ("sm90",)


def _offers(problem: Sizes, target: Target) -> list[Offer] | Refusal:
    arch = target.arch
    if refusal := refuse_dtype(problem.dtype, arch) or target.toolchain.refuse_triton(arch):
        return refusal
    if not arch.has("bf16"):
        return f"Triton uses no tensor cores on {arch.name}"
    # No Triton that the tests run has a ptxas for sm107.
    return [Offer("16bit", evidence(arch, _EXECUTED, compiled=arch.name != "sm107"))]


def _causal_conv_offers(problem: Sizes, target: Target) -> list[Offer] | Refusal:
    if problem["taps"] > 8:
        return f"takes convolutions over up to 8 tokens, not {problem['taps']}"
    return _offers(problem, target)


def _causal_conv(*operands: Any) -> Tensor:
    from fp4pass.kernels.triton.causal_conv import causal_conv

    return causal_conv(*operands[:-1])


def _delta_rule_offers(problem: Sizes, target: Target) -> list[Offer] | Refusal:
    # With 256 the scan spills registers, and Triton 3.6's build for Hopper read out of bounds.
    if problem["key_width"] > 128:
        return f"takes keys of up to 128 values, not {problem['key_width']}"
    return _offers(problem, target)


def _delta_rule(*arguments: Any) -> Tensor:
    from fp4pass.kernels.triton.delta_rule import delta_rule

    *operands, arch = arguments
    return delta_rule(*operands, has_wgmma=arch.has("wgmma"))


KERNELS = {
    "causal_conv": Kernel(_causal_conv_offers, _causal_conv),
    "delta_rule": Kernel(_delta_rule_offers, _delta_rule),
}
