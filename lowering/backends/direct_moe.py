"""The `direct` backend's kernels for a fused MoE block: its routing, and all that follows."""

from fp4pass.kernels.launchers import experts, routing
from fp4pass.lowering.backend import Kernel
from fp4pass.lowering.problem import (
    Offer,
    Problem,
    Refusal,
    Sizes,
    evidence,
    refuse_dtype,
    refuse_widths,
)
from fp4pass.lowering.targets import CPU, Target

_EXECUTED = ("sm90",)
_LIMITS = {
    "experts": routing.MOST_EXPERTS,
    "picks": routing.MOST_PICKS,
    "groups": routing.MOST_PICKS,
}


def _offers(target: Target) -> list[Offer] | Refusal:
    arch = target.arch
    if not arch.has("bf16"):
        return "needs a GPU" if arch == CPU else f"{arch.name} is older than Ampere (sm80)"
    return target.refuse_nvrtc() or [Offer("16bit", evidence(arch, _EXECUTED, compiled=True))]


def _routing_offers(problem: Sizes, target: Target) -> list[Offer] | Refusal:
    for name, most in _LIMITS.items():
        if problem[name] > most:
            return f"takes up to {most} {name}, not {problem[name]}"
    return _offers(target)


def _block_offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    refusal = refuse_dtype(problem.dtype, target.arch) or refuse_widths(problem, n=1, k=8)
    return refusal or _offers(target)


KERNELS = {
    "routing": Kernel(_routing_offers, routing.route),
    "moe_block": Kernel(_block_offers, experts.moe_block),
}
