"""The `triton` backend's kernels for the gated delta rule, its convolution, and the whole layer."""

from typing import Any

from torch import Tensor

from fp4pass.lowering.backend import Kernel
from fp4pass.lowering.problem import Offer, Refusal, Sizes, evidence, refuse_dtype
from fp4pass.lowering.targets import Target

_EXECUTED = ("sm90",)
_LIMITS = {
    "taps": (8, "convolutions over up to {} tokens"),
    # With 256 the scan spills registers, and Triton 3.6's build for Hopper read out of bounds.
    "key_width": (128, "keys of up to {} values"),
    "value_width": (128, "value heads of up to {} values"),  # if a head's state is in registers
}


def _offers(problem: Sizes, target: Target) -> list[Offer] | Refusal:
    for name, size in problem.named:
        most, text = _LIMITS[name]
        if size > most:
            return f"takes {text.format(most)}, not {size}"
    arch = target.arch
    if refusal := refuse_dtype(problem.dtype, arch) or target.toolchain.refuse_triton(arch):
        return refusal
    if not arch.has("bf16"):
        return f"Triton uses no tensor cores on {arch.name}"
    # No Triton that the tests run has a ptxas for sm107.
    return [Offer("16bit", evidence(arch, _EXECUTED, compiled=arch.name != "sm107"))]


def _causal_conv(*operands: Any) -> Tensor:
    from fp4pass.kernels.triton.causal_conv import causal_conv

    return causal_conv(*operands[:-1])


def _delta_rule(*arguments: Any) -> Tensor:
    from fp4pass.kernels.triton.delta_rule import delta_rule

    *operands, arch = arguments
    return delta_rule(*operands, has_wgmma=arch.has("wgmma"))


def _delta_layer(*arguments: Any) -> Tensor:
    from fp4pass.kernels.triton.delta_layer import delta_layer

    *operands, arch = arguments
    return delta_layer(*operands, pdl=arch.has("pdl"))


KERNELS = {
    "causal_conv": Kernel(_offers, _causal_conv),
    "delta_rule": Kernel(_offers, _delta_rule),
    "delta_layer": Kernel(_offers, _delta_layer),
}
