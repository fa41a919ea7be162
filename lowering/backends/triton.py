"""Our Triton kernels, which read the checkpoint's layout."""

from torch import Tensor

from fp4pass.kernels.operands import Experts, Projection
from fp4pass.lowering import emulation
from fp4pass.lowering.problem import Offer, Problem, Refusal, own_evidence, refuse_dtype
from fp4pass.lowering.targets import Arch, Target
from fp4pass.lowering.toolchain import show


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    arch, ptxas = target.arch, target.toolchain.ptxas
    if refusal := refuse_dtype(problem.dtype, arch):
        return refusal
    if ptxas is None:
        return "Triton is not installed; pip install triton"
    if ptxas < arch.min_cuda:
        return (
            f"Triton's ptxas {show(ptxas)} does not know {arch.name}; upgrade torch, or point "
            f"TRITON_PTXAS_BLACKWELL_PATH at the ptxas of CUDA {show(arch.min_cuda)} or later"
        )
    return emulation.offers(Offer("16bit", own_evidence(arch)), problem)


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    from fp4pass.kernels.triton import weight_only

    x = emulation.round_input(x, scheme, weight.input_scale)
    return weight_only.linear(x, weight, arch)


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    from fp4pass.kernels.triton import weight_only

    def kernel(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts) -> Tensor:
        return weight_only.experts(hidden, ids, weights, block, arch)

    return emulation.experts(kernel, hidden, ids, weights, block, scheme)
