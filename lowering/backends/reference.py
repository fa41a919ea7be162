"""Plain torch. It serves every op in every format, by running the op's own definition."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4pass.kernels import reference
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Experts, Projection
from fp4pass.lowering import emulation
from fp4pass.lowering.backend import Backend, Kernel
from fp4pass.lowering.problem import Offer, Problem, Refusal, Sizes, evidence
from fp4pass.lowering.targets import Arch, Target


def _layer_offers(problem: Problem, target: Target) -> list[Offer]:
    offer = Offer("16bit", evidence(target.arch, ("cpu", "sm90")), invariant_batch=1)
    return emulation.offers(offer, problem)


def _fused_offers(problem: Problem | Sizes, target: Target) -> list[Offer]:
    scheme = problem.input_scheme if isinstance(problem, Problem) else "16bit"
    return [Offer(scheme, evidence(target.arch, ("cpu",)))]


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    return reference.linear(x, weight, emulation.scheme_of(scheme))


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    if hidden.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Error(
            "the reference backend reads the routing on the host, so a CUDA graph cannot capture "
            "its experts; use bfloat16 or float16 and another backend, or no CUDA graphs"
        )
    return reference.experts(hidden, ids, weights, block, emulation.scheme_of(scheme))


class _Reference(Backend):
    """Only layers need kernels of their own here, to translate the plan's input scheme."""

    def offers(self, problem: Problem | Sizes, target: Target) -> list[Offer] | Refusal:
        if problem.op in self.kernels:
            return self.kernels[problem.op].offers(problem, target)
        return _fused_offers(problem, target)

    def kernel(self, op: str, definition: Callable[..., Any]) -> Kernel:
        return self.kernels.get(op) or Kernel(_fused_offers, lambda *args: definition(*args[:-1]))


BACKEND = _Reference(
    "reference",
    formats=(),
    kernels={"linear": Kernel(_layer_offers, linear), "experts": Kernel(_layer_offers, experts)},
)
