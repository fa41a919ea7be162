"""Our Triton kernels: weight-only, FP8 and FP4 GEMMs on the checkpoint's layout, and attention."""

from typing import Any

import torch
from torch import Tensor

from fp4pass.kernels.codec import FP8_SCHEMES
from fp4pass.kernels.launchers.arguments import BoundLinear
from fp4pass.kernels.operands import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    Experts,
    Fp8Input,
    Projection,
)
from fp4pass.lowering import emulation
from fp4pass.lowering.backend import Backend, Kernel
from fp4pass.lowering.backends import triton_linear_attention
from fp4pass.lowering.problem import (
    Offer,
    Problem,
    Refusal,
    Sizes,
    evidence,
    only_fp8_inputs,
    refuse_dtype,
)
from fp4pass.lowering.targets import Arch, Target

_EXECUTED = ("sm90",)
# Where a product compiles to the tensor cores for its types: from Triton 3.6 on, and also from 3.8
# on. Elsewhere it fails, or quietly multiplies in 16 bits.
_FP8 = ("sm89 sm90 sm100 sm103 sm107 sm120", "sm110 sm121")
_BLOCK_SCALED = {  # by format and input scheme
    ("nvfp4", "nvfp4"): ("sm100 sm103 sm120", "sm110 sm121"),
    ("mxfp4", "mxfp4"): ("sm100 sm103 sm120", "sm110 sm121"),
    ("mxfp8", "mxfp8"): ("sm100 sm103 sm120", "sm110 sm121"),
    ("mxfp4", "mxfp8"): ("sm100 sm103", ""),
}


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    arch = target.arch
    if refusal := refuse_dtype(problem.dtype, arch) or target.toolchain.refuse_triton(arch):
        return refusal
    # No Triton that the tests run has a ptxas for sm107.
    shown = evidence(arch, _EXECUTED, compiled=arch.name != "sm107")
    schemes = dict.fromkeys([problem.native_scheme(), "mxfp8"])
    native = [s for s in schemes if _has_tensor_cores(problem, s, target)]
    quantized = [Offer(s, shown, min_tokens=problem.tokens_for(17)) for s in native]
    weight_only, emulated = emulation.offers(Offer("16bit", shown, invariant_batch=64), problem)
    return [*quantized, weight_only, *([] if emulated.scheme in native else [emulated])]


def _has_tensor_cores(problem: Problem, scheme: str, target: Target) -> bool:
    if problem.op == "experts" and problem.scales_by_batch(scheme):
        return False
    always, recent = _BLOCK_SCALED.get((problem.format.name, scheme), ("", ""))
    if problem.format.scale_dtype == torch.float32 and scheme in FP8_SCHEMES:
        always, recent = _FP8
    is_recent = (target.toolchain.triton or (0, 0)) >= (3, 8)
    return target.arch.name in f"{always} {recent if is_recent else ''}".split()


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    from fp4pass.kernels.triton import scaled, weight_only

    if not emulation.is_weight_only(scheme):
        return scaled.linear(x, weight, scheme, arch)
    return weight_only.linear(emulation.round_input(x, scheme, weight.input_scale), weight, arch)


def bind_linear(weight: Projection, dtype: torch.dtype, tokens: int, arch: Arch) -> BoundLinear:
    from fp4pass.kernels.triton import weight_only

    return weight_only.bind_linear(weight, dtype, tokens, arch)


def _fp8_input_offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    return only_fp8_inputs(offers(problem, target))


def fp8_linear(x: Fp8Input, weight: Projection, arch: Arch) -> Tensor:
    from fp4pass.kernels.triton import scaled

    return scaled.fp8_linear(x, weight, arch)


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    from fp4pass.kernels.triton import scaled, weight_only

    def kernel(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts) -> Tensor:
        return weight_only.experts(hidden, ids, weights, block, arch)

    if not emulation.is_weight_only(scheme):
        return scaled.experts(hidden, ids, weights, block, scheme, arch)
    return emulation.experts(kernel, hidden, ids, weights, block, scheme)


def _attention_offers(problem: Sizes, target: Target) -> list[Offer] | Refusal:
    arch = target.arch
    if refusal := refuse_dtype(problem.dtype, arch) or target.toolchain.refuse_triton(arch):
        return refusal
    if not arch.has("bf16"):
        return f"Triton uses no tensor cores on {arch.name}"
    if problem["group"] > 32:
        return f"takes up to 32 query heads for each key head, not {problem['group']}"
    if problem["width"] > 256:
        return f"takes heads of up to 256 values, not {problem['width']}"
    return [Offer("16bit", evidence(arch, _EXECUTED, compiled=True))]


def attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, arch: Arch
) -> Tensor:
    from fp4pass.kernels.triton.attention import attend

    return attend(query, keys, values, mask, scale)


def cached_attention(*operands: Any) -> Tensor:
    from fp4pass.kernels.triton.cached_attention import attend

    return attend(*operands)


def attention_layer(*operands: Any) -> Tensor:
    *attended, steps, arch = operands
    return cached_attention(*attended, arch, steps)


BACKEND = Backend(
    "triton",
    formats=(NVFP4, MXFP4, MXFP8, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK),
    kernels={
        "linear": Kernel(offers, linear, bind_linear),
        "experts": Kernel(offers, experts),
        "fp8_linear": Kernel(_fp8_input_offers, fp8_linear),
        **triton_linear_attention.KERNELS,
        "attention": Kernel(_attention_offers, attention),
        "cached_attention": Kernel(_attention_offers, cached_attention),
        "attention_layer": Kernel(_attention_offers, attention_layer),
    },
)
