"""What TensorRT can serve on each architecture. Nothing here needs TensorRT or a GPU."""

import torch

from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4
from fp4pass.lowering.choice import Choice, Step
from fp4pass.lowering.layouts import CHECKPOINT
from fp4pass.lowering.problem import Evidence, Problem, Refusal
from fp4pass.lowering.targets import GPUS, Arch
from fp4pass.tensorrt.compat import INSTALL, PLAIN, RTX

_FORMATS = (NVFP4, MXFP4, MXFP8, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK)
RTX_TARGETS = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")

# The forms of a weight: in TensorRT's FP4 and FP8 types, as integers that index a table, or as such
# integers of which only the chosen experts' are read.
NATIVE = "tensorrt"
TABLE = "tensorrt-table"
GATHER = "tensorrt-gather"

# The input schemes that TensorRT's quantize layers compute, and the tensor cores that each needs.
_INPUT_FEATURE = {"nvfp4": "fp4", "mxfp8": "fp4", "fp8_tensor": "fp8", "fp8_token": "fp8"}


def check_target(arch: Arch, flavour: str, gpu: Arch | None) -> None:
    """Raise if this TensorRT cannot build for `arch`. `gpu` is this machine's, if it has one."""
    rtx_targets = ", ".join(RTX_TARGETS)
    if arch not in GPUS:
        known = ", ".join(known.name for known in GPUS)
        raise Error(f"there is no TensorRT engine for {arch.name}; the targets are {known}")
    if flavour == RTX and arch.name not in RTX_TARGETS:
        raise Error(
            f"TensorRT-RTX builds for {rtx_targets}, not for {arch.name}; for that, export on "
            f"such a GPU with plain TensorRT in its place ({INSTALL[PLAIN]})"
        )
    if flavour == PLAIN and arch != gpu:
        raise Error(
            f"plain TensorRT builds only for the GPU at hand ({gpu.name if gpu else 'none'}), not "
            f"for {arch.name}; TensorRT-RTX builds for {rtx_targets} on any machine "
            f"({INSTALL[RTX]})"
        )


def holds_4_bits(arch: Arch) -> bool:
    return arch.name != "sm75"  # the builder refuses even INT4 there


def has_float32_gemm(arch: Arch, flavour: str) -> bool:
    """TensorRT-RTX has none for Turing. Some releases build one anyway, and it gives zeros."""
    return (arch.name, flavour) != ("sm75", RTX)


def choose(problem: Problem, arch: Arch, flavour: str, activations: str) -> Choice:
    """The form of a layer's weights, and how its input is quantized."""
    if problem.format not in _FORMATS:
        raise Error(f"the converters take only {', '.join(f.name for f in _FORMATS)} weights")
    if problem.dtype == torch.bfloat16 and not arch.has("bf16"):
        raise Error(f"{arch.name} has no bfloat16 tensor cores; use float16")
    if problem.format.bits == 4 and not holds_4_bits(arch):
        raise Error(
            f"TensorRT has no 4-bit type on {arch.name} to hold {problem.format.name} weights; "
            "an FP8 checkpoint would work, and so would torch.compile without TensorRT"
        )
    scheme = "16bit" if activations == "16bit" else problem.input_scheme
    unrounded = _refuse_scheme(scheme, problem, arch)
    if unrounded and activations == "checkpoint":
        raise Error(f"{unrounded}; activations='auto' would keep them in 16 bits")
    foreign = _refuse_native(problem, arch)
    form = TABLE if foreign else NATIVE
    if problem.op == "experts" and (scheme == "16bit" or activations != "checkpoint"):
        form, foreign = GATHER, foreign or "would run every expert on every token"
        if scheme != "16bit" and not unrounded:
            unrounded = "need every expert to run on every token, as with activations='checkpoint'"
    reasons = ((NATIVE, foreign), (f"{scheme} activations", unrounded))
    evidence: Evidence = "compiled" if flavour == RTX else "declared"
    step = Step(1, form, "16bit" if unrounded else scheme, evidence, CHECKPOINT)
    hints = (_what_experts_read(problem, form),) if problem.op == "experts" else ()
    return Choice((step,), tuple((name, why) for name, why in reasons if why), hints)


def most_tiles(experts: int) -> int:
    """How many experts' weights the gathered form reads at most. experts.py derives it."""
    return experts + experts // 2


def _what_experts_read(problem: Problem, form: str) -> str:
    count, top_k = problem.num_experts, problem.top_k
    if form == NATIVE:
        return f"{form} reads all {count} experts of a block and runs each on every token"
    return (
        f"{form} reads {top_k} of a block's {count} experts for each token, "
        f"and the weights of {most_tiles(count)} at most in a call"
    )


def _refuse_native(problem: Problem, arch: Arch) -> Refusal | None:
    format = problem.format
    if not arch.has("fp4" if format.bits == 4 or format.is_mx else "fp8"):
        return f"{arch.name} lacks the types of {format.name}"
    if format.block_n == 1 and any(k == format.block_k for _, k in problem.shapes):
        return f"K={format.block_k} is a single block, whose scale TensorRT takes for a scalar"
    return None


def _refuse_scheme(scheme: str, problem: Problem, arch: Arch) -> Refusal | None:
    if scheme == "16bit":
        return None
    if scheme not in _INPUT_FEATURE:
        return f"the converters do not quantize activations as {scheme}"
    if not arch.has(_INPUT_FEATURE[scheme]):
        return f"{arch.name} has no tensor cores for {scheme} activations"
    if _refuse_native(problem, arch):
        return f"weights decoded by a table cannot use tensor cores for {scheme} activations"
    if problem.op == "experts" and scheme in ("nvfp4", "fp8_tensor") and not problem.static_input:
        return f"experts need an input_scale for {scheme} activations in TensorRT"
    return None
