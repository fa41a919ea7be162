"""Plain torch. It serves everything, and expands each weight to float32 for the call."""

import torch
from torch import Tensor

from fp4pass.kernels import reference
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Experts, Fp8Input, Projection
from fp4pass.lowering import emulation
from fp4pass.lowering.problem import Offer, Problem, Refusal, evidence
from fp4pass.lowering.targets import Arch, Target


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    return emulation.offers(
        Offer("16bit", evidence("reference", target.arch), invariant_batch=1), problem
    )


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    return reference.linear(x, weight, emulation.scheme_of(scheme))


def fp8_linear(x: Fp8Input, weight: Projection, arch: Arch) -> Tensor:
    return reference.fp8_linear(x, weight)


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    if hidden.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Error(
            "the reference backend reads the routing on the host, so a CUDA graph cannot capture "
            "its experts; use bfloat16 or float16 and another backend, or no CUDA graphs"
        )
    return reference.experts(hidden, ids, weights, block, emulation.scheme_of(scheme))
