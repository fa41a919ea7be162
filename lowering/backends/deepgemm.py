"""DeepGEMM: block FP8 weights and activations, dense and grouped."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from fp4pass.kernels.operands import (
    FP8_BLOCK,
    Experts,
    Fp8Input,
    Groups,
    Projection,
)
from fp4pass.lowering import providers
from fp4pass.lowering.backend import Backend, Kernel
from fp4pass.lowering.problem import Offer, Problem, Refusal, evidence, refuse_widths
from fp4pass.lowering.targets import Arch, Target

_EXECUTED = ("sm90",)
_ARCHS = ("sm90", "sm100", "sm103", "sm107", "sm120", "sm121")
_ONE_THREAD = threading.Lock()  # its cache of kernels has no lock of its own (DeepJIT PR 12)


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    arch, tools = target.arch, target.toolchain
    if arch.name not in _ARCHS:
        return f"DeepGEMM has no kernels for {arch.name}"
    if problem.dtype != torch.bfloat16:
        return "needs bfloat16 activations"
    if refusal := refuse_widths(problem, n=64, k=128):
        return refusal
    powers_of_two = problem.input_scheme == "fp8_group_ue8m0"
    if arch.name != "sm90" and not powers_of_two:
        return f"on {arch.name} it would round this checkpoint's scales to powers of two"
    if refusal := tools.fault("deepgemm") or tools.refuse_triton(arch):
        return refusal
    if arch.name in ("sm120", "sm121") and not tools.deepgemm_has_sm120:
        return f"this DeepGEMM has no kernels for {arch.name}; pip install --upgrade sgl-deep-gemm"
    scheme = problem.input_scheme if powers_of_two else "fp8_group"
    min_tokens = problem.tokens_for(32) if problem.op == "experts" else 1  # it pads each to 128
    return [Offer(scheme, evidence(arch, _EXECUTED), min_tokens, by_columns=True)]


def _quantize(x: Tensor, scheme: str, groups: Groups | None, arch: Arch) -> Fp8Input:
    from fp4pass.kernels.triton import inputs

    data, scale, _ = inputs.quantize(x, scheme, None, groups, "columns", arch.has("pdl"))
    return Fp8Input(data, scale, scheme, x.dtype)


def _multiply(
    x: Fp8Input, matrices: Sequence[Projection], activation: str, groups: Groups | None, arch: Arch
) -> Tensor:
    from fp4pass.kernels.triton import epilogue, inputs

    library = providers.library("deepgemm")
    if hasattr(library, "set_pdl"):  # overlapping launches, which it leaves off
        library.set_pdl(True)
    data, scale, _ = inputs.arranged(x, "columns")
    owners = None
    if groups is not None:
        experts, counts = groups.tiles.T
        owners = torch.where(counts > 0, experts, -1).repeat_interleave(groups.height)
        if arch.name != "sm90":  # it packs the scales of unused rows too, and checks each
            scale.view(torch.int32).bitwise_and_(0x7F800000)
    products = []
    with _ONE_THREAD, torch.cuda.device_of(data):
        for weight in matrices:
            products.append(data.new_empty((len(data), weight.n), dtype=x.dtype))
            operands = (data, scale), (weight.data.contiguous(), weight.scale.contiguous())
            keep_float32 = {"disable_ue8m0_cast": arch.name == "sm90"}
            if owners is None:
                library.fp8_gemm_nt(*operands, products[-1], **keep_float32)
            else:
                gemm = library.m_grouped_fp8_gemm_nt_contiguous
                gemm(*operands, products[-1], owners, **keep_float32)
    return epilogue.finish(products, matrices, activation, groups)


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    return fp8_linear(_quantize(x, scheme, None, arch), weight, arch)


def fp8_linear(x: Fp8Input, weight: Projection, arch: Arch) -> Tensor:
    return _multiply(x, [weight], "none", None, arch)


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    from fp4pass.kernels.triton import grouped

    def matmul(
        x: Tensor, matrices: Sequence[Projection], activation: str, groups: Groups
    ) -> Tensor:
        return _multiply(_quantize(x, scheme, groups, arch), matrices, activation, groups, arch)

    providers.library("deepgemm").set_mk_alignment_for_contiguous_layout(128)
    return grouped.experts(matmul, 128, hidden, ids, weights, block)


BACKEND = Backend(
    "deepgemm",
    formats=(FP8_BLOCK,),
    kernels={
        "linear": Kernel(offers, linear),
        "experts": Kernel(offers, experts),
        "fp8_linear": Kernel(offers, fp8_linear),
    },
)
