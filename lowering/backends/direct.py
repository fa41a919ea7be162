"""Our weight-only CUDA kernels, which read the checkpoint's layout and are built by NVRTC."""

from torch import Tensor

from fp4pass.kernels import direct
from fp4pass.kernels.operands import Experts, Projection
from fp4pass.lowering import emulation
from fp4pass.lowering.problem import Offer, Problem, Refusal, own_evidence, refuse_dtype
from fp4pass.lowering.targets import Arch, Target, arch_named
from fp4pass.lowering.toolchain import show


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    arch, nvrtc = target.arch, target.toolchain.nvrtc
    if refusal := refuse_dtype(problem.dtype, arch):
        return refusal
    if not arch.has("bf16"):
        return f"{arch.name} lacks the m16n8k16 matrix instruction, which came with sm80"
    if nvrtc is None:
        return "NVRTC was not found; install a CUDA build of torch"
    if nvrtc < (needed := arch_named(arch.binary).min_cuda):
        return (
            f"NVRTC {show(nvrtc)} cannot build for {arch.name}; "
            f"install torch for CUDA {show(needed)} or later"
        )
    offer = Offer("16bit", own_evidence(arch), max_tokens=_max_tokens(problem))
    return emulation.offers(offer, problem)


def _max_tokens(problem: Problem) -> int:
    if problem.op == "linear":
        return 16
    # An expert is read once for each token that picks it, where a grouped kernel reads it once.
    return max(2, problem.num_experts // (2 * problem.top_k))


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    return direct.linear(emulation.round_input(x, scheme, weight.input_scale), weight, arch.binary)


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    def kernel(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts) -> Tensor:
        return direct.experts(hidden, ids, weights, block, arch.binary)

    return emulation.experts(kernel, hidden, ids, weights, block, scheme)
