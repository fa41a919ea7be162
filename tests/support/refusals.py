"""Every refusal that a test may meet: the backend, the layers and GPUs, and the reason.

A test that needs a backend calls `require`. A listed refusal is asserted and ends the test as an
expected failure. Any other fails it, so a backend cannot lose its tests by refusing more.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from fp4pass.lowering import providers
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import GPUS, Arch, Target, arch_of
from fp4pass.lowering.toolchain import Toolchain

BF16 = torch.bfloat16
FP8 = ("fp8_tensor", "fp8_channel", "fp8_block")
ALL = "direct cutlass deepgemm cublas marlin triton"


class Listed(NamedTuple):
    backends: str
    reason: str  # a regular expression
    layers: Callable[[Problem], bool] = lambda p: True
    gpus: Callable[[Arch], bool] = lambda arch: True
    tools: Callable[[Toolchain, Arch], bool] = lambda tools, arch: True


def formats(*names):
    return lambda p: p.format.name in names


def other_formats(*names):
    return lambda p: p.format.name not in names


def misaligned(p, n, k):
    return any(rows % n or columns % k for rows, columns in p.shapes)


def lacking(feature):
    return lambda arch: not arch.has(feature)


def named(*names):
    return lambda arch: arch.name in names


def other_than(*names):
    return lambda arch: arch.name not in names


def recipe(p):
    return p.format.name, p.native_scheme()


def is_row_wise(p):
    per_tensor = recipe(p) == ("fp8_tensor", "fp8_tensor") and not p.global_scale
    return p.format.name in ("nvfp4", "mxfp4", "fp8_tensor", "fp8_channel") and not per_tensor


def is_grouped_by_torch(p):
    return (recipe(p) == ("fp8_channel", "fp8_token") or p.format.bits == 4) and p.dtype == BF16


def cublas_units(p):
    return (128, 128) if p.format.name == "fp8_block" else (16, 16)


def only_rounds_weights(backend, problem, arch):
    """Whether the backend's one way to run the layer is to round its weights to FP8."""
    return (backend, problem.format.name) == ("cublas", "nvfp4") and not arch.has("fp4")


def ungated_or_unknown(p):
    return p.op == "experts" and p.gated == (p.activation == "relu2")


NO_FP4 = "FP4 tensor cores"
NO_RECIPE = r"torch has no \w+ kernel"
NOT_GROUPED = "takes experts only as fp8_channel"
UNALIGNED = r"[NK]=\d+ is not a multiple of"
NO_FP8_INPUT = "does not multiply these weights by an FP8 input"
DEEPGEMM_GPUS = ("sm90", "sm100", "sm103", "sm107", "sm120", "sm121")

REFUSALS = [
    Listed(ALL, "no bfloat16 tensor cores", lambda p: p.dtype == BF16, lacking("bf16")),

    Listed("direct", "lacks the m16n8k16", gpus=lacking("bf16")),
    Listed("direct", UNALIGNED, lambda p: misaligned(p, 1, 8)),

    Listed("cutlass", "takes only nvfp4, mxfp4", other_formats("nvfp4", "mxfp4")),
    Listed("cutlass", NO_FP4, gpus=lacking("fp4")),
    Listed("cutlass", "takes no MXFP4", lambda p: p.op == "linear" and p.format.is_mx),
    Listed("cutlass", UNALIGNED, lambda p: p.op == "linear" and misaligned(p, 32, 32)),
    Listed("cutlass", "lacks this block's activation", ungated_or_unknown),
    Listed("cutlass", "one global scale for gate and up", lambda p: p.activation == "swiglu_oss" and not p.format.is_mx),
    Listed("cutlass", "needs the checkpoint's input scales", lambda p: p.op == "experts" and not p.format.is_mx and not p.static_input),

    Listed("deepgemm", "takes only fp8_block", other_formats("fp8_block")),
    Listed("deepgemm", "has no kernels for", gpus=other_than(*DEEPGEMM_GPUS)),
    Listed("deepgemm", "needs bfloat16", lambda p: p.dtype != BF16),
    Listed("deepgemm", UNALIGNED, lambda p: misaligned(p, 64, 128)),
    Listed("deepgemm", "to powers of two", lambda p: p.input_scheme != "fp8_group_ue8m0", other_than("sm90")),

    Listed("cublas", "no FP8 tensor cores", formats(*FP8), lacking("fp8")),
    Listed("cublas", NO_FP4, formats("nvfp4", "mxfp4"), lacking("fp8")),
    Listed("cublas", "block-scaled tensor cores", formats("mxfp8"), lacking("fp4")),
    Listed("cublas", NO_RECIPE, lambda p: recipe(p) != ("fp8_tensor", "fp8_tensor"), named("sm110")),
    Listed("cublas", NO_RECIPE, formats("fp8_block"), other_than("sm90")),
    Listed("cublas", NO_RECIPE, formats("mxfp4"), named("sm107", "sm120", "sm121")),
    Listed("cublas", NO_RECIPE, lambda p: p.format.bits == 4 and p.input_scheme == "fp8_token", lambda arch: arch.has("fp4")),
    Listed("cublas", "mxfp4 only with bfloat16", lambda p: p.format.name == "mxfp4" and p.dtype != BF16, named("sm100", "sm103")),
    Listed("cublas", NOT_GROUPED, lambda p: p.op == "experts", other_than("sm90")),
    Listed("cublas", NOT_GROUPED, lambda p: p.op == "experts" and not is_grouped_by_torch(p)),
    Listed("cublas", UNALIGNED, lambda p: misaligned(p, *cublas_units(p))),
    Listed("cublas", UNALIGNED, lambda p: p.format.name == "nvfp4" and misaligned(p, 16, 32), lambda arch: arch.has("fp4")),

    Listed("marlin", "not known to run", gpus=lambda arch: arch not in GPUS),
    Listed("marlin", "only with bfloat16", lambda p: p.format.is_mx and p.dtype != BF16),

    Listed("triton", NO_FP8_INPUT, lambda p: p.op == "fp8_linear", lacking("fp8")),
    Listed("triton", NO_FP8_INPUT, lambda p: p.op == "fp8_linear" and p.format.name not in FP8),

    # Tools that are installed, but too old for the GPU.
    Listed("direct", "NVRTC .* cannot build", gpus=other_than("sm103", "sm107", "sm121"), tools=lambda t, arch: t.nvrtc < arch.min_cuda),
    Listed("direct", "NVRTC .* cannot build", gpus=named("sm103", "sm107", "sm121"), tools=lambda t, arch: t.nvrtc < (12, 8)),
    Listed("cublas", "need torch for CUDA 12.9", formats("fp8_block"), tools=lambda t, arch: t.nvrtc < (12, 9)),
    Listed("cublas", "can hang on a side stream", is_row_wise, named("sm89"), lambda t, arch: t.torch < (2, 12)),
    Listed("cutlass", "FlashInfer needs nvcc", gpus=other_than("sm107"), tools=lambda t, arch: t.flashinfer_nvcc and t.flashinfer_nvcc < arch.min_cuda),
    Listed("cutlass", "FlashInfer needs nvcc", gpus=named("sm107"), tools=lambda t, arch: t.flashinfer_nvcc and t.flashinfer_nvcc < (12, 9)),
    Listed("deepgemm", "this DeepGEMM has no kernels", gpus=named("sm120", "sm121"), tools=lambda t, arch: not t.deepgemm_has_sm120),
    Listed("marlin", "has only PTX", gpus=other_than("sm75", "sm80", "sm86", "sm87", "sm89"), tools=lambda t, arch: t.driver < t.marlin_ptx),
    Listed("triton deepgemm cublas marlin", "ptxas .* does not know", tools=lambda t, arch: t.ptxas < arch.min_cuda),
    Listed("cutlass", "ptxas .* does not know", lambda p: p.op == "linear", tools=lambda t, arch: t.ptxas < arch.min_cuda),
    Listed("triton", NO_FP8_INPUT, lambda p: p.op == "fp8_linear", named("sm110", "sm121"), lambda t, arch: t.triton < (3, 8)),
]  # fmt: skip


def listed_reasons(backend, problem, target):
    return [
        row.reason
        for row in REFUSALS
        if backend in row.backends.split()
        and row.layers(problem)
        and row.gpus(target.arch)
        and row.tools(target.toolchain, target.arch)
    ]


def offers_as_listed(backend, problem, target):
    """The backend's offers or its refusal, after asserting that the list says the same."""
    answer = BACKENDS[backend].offers(problem, target)
    reasons = listed_reasons(backend, problem, target)
    if isinstance(answer, str):
        is_listed = any(re.search(reason, answer) for reason in reasons)
        assert is_listed, f"{backend} on {target.arch.name}: {answer!r} is not listed for {problem}"
    else:
        assert not reasons, f"{backend} on {target.arch.name} takes {problem}, despite {reasons}"
        rounds = only_rounds_weights(backend, problem, target.arch)
        assert all(offer.rounds_weights == rounds for offer in answer)
    return answer


def this_gpu(backend):
    """The target that the tests run on. Skips if the backend's provider is not installed."""
    if fault := providers.load_fault(backend):
        pytest.skip(fault)
    return Target.of(arch_of(torch.device("cuda")))


def require(backend, problem, may_round_weights=False):
    """The backend's offers on this GPU. A listed refusal ends the test as an expected failure.

    So does an offer to round the weights, unless the test allows for that.
    """
    answer = offers_as_listed(backend, problem, this_gpu(backend))
    if isinstance(answer, str):
        pytest.xfail(f"{backend}: {answer}")
    if answer[0].rounds_weights and not may_round_weights:
        pytest.xfail(f"{backend}: takes these weights only by rounding them")
    return answer
