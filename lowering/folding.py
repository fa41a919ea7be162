"""Which linears can leave the quantization of their input to the graph, and what runs them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fp4pass.kernels.codec import FP8_SCHEMES
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Fp8Input, Projection
from fp4pass.lowering import emulation, problem
from fp4pass.lowering.backends import cublas, deepgemm, reference, triton
from fp4pass.lowering.choice import Step
from fp4pass.lowering.layouts import CHECKPOINT
from fp4pass.lowering.problem import Evidence, Problem, Refusal
from fp4pass.lowering.targets import CPU, Arch


class Kernel(NamedTuple):
    run: Callable[[Fp8Input, Projection, Arch], Tensor]
    by_columns: bool  # the order of block scales that spares it a copy


KERNELS = {
    "cublas": Kernel(cublas.fp8_linear, by_columns=True),
    "deepgemm": Kernel(deepgemm.fp8_linear, by_columns=True),
    "triton": Kernel(triton.fp8_linear, by_columns=False),
    "reference": Kernel(reference.fp8_linear, by_columns=False),
}


def takes_fp8(step: Step, arch: Arch) -> bool:
    """An emulated scheme ends in a 16-bit kernel, except on the CPU, where all are float32."""
    scheme = emulation.scheme_of(step.scheme) if arch == CPU else step.scheme
    return scheme in FP8_SCHEMES and step.backend in KERNELS


def refuse(linear: Problem, step: Step) -> Refusal | None:
    """For a step that `takes_fp8`."""
    scheme = emulation.scheme_of(step.scheme)
    if step.batch:
        return "batch_invariant needs the same kernel at every number of tokens"
    if linear.layout != CHECKPOINT:
        return f"the weights are in the {linear.layout} layout"
    if linear.scales_by_batch(scheme):
        return f"{scheme} activations have no static scale"
    if linear.k % (width := FP8_SCHEMES[scheme] or 1):
        return f"K={linear.k} is not a multiple of the activations' block of {width}"
    return None


def evidence(backend: str, arch: Arch) -> Evidence:
    return problem.evidence(f"folded {backend}", arch)


def run(backend: str, x: Fp8Input, weight: Projection, arch: Arch) -> Tensor:
    if backend not in KERNELS:
        raise Error(f"{backend} takes no FP8 input; was this graph made by a newer fp4pass?")
    return KERNELS[backend].run(x, weight, arch)
