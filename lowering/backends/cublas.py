"""torch's scaled matmuls: FP8, MXFP8 and FP4 weights and activations."""

import dataclasses
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from fp4pass.kernels.codec import FP8_SCHEMES
from fp4pass.kernels.launchers.arguments import with_aligned_rows
from fp4pass.kernels.launchers.widen import widen
from fp4pass.kernels.operands import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    Experts,
    Fp8Input,
    Groups,
    Projection,
)
from fp4pass.lowering.backend import Backend, Kernel
from fp4pass.lowering.problem import (
    Offer,
    Problem,
    Refusal,
    evidence,
    only_fp8_inputs,
    refuse_dtype,
    refuse_tensor_cores,
    refuse_widths,
)
from fp4pass.lowering.targets import Arch, Target
from fp4pass.lowering.toolchain import show

_EXECUTED = ("sm90",)
_BLACKWELL = "sm100 sm103 sm107 sm120 sm121"  # torch is not known to serve sm110 but per tensor
_ROWS = f"sm89 sm90 {_BLACKWELL}"
# (format, input scheme): the architectures
_RECIPES = {
    ("fp8_tensor", "fp8_tensor"): f"{_ROWS} sm110",
    ("fp8_tensor", "fp8_token"): _ROWS,
    ("fp8_channel", "fp8_tensor"): _ROWS,
    ("fp8_channel", "fp8_token"): _ROWS,
    ("fp8_block", "fp8_group"): "sm90",
    ("fp8_block", "fp8_group_ue8m0"): "sm90",
    ("mxfp8", "mxfp8"): _BLACKWELL,
    ("nvfp4", "nvfp4"): _BLACKWELL,
    ("mxfp4", "mxfp4"): "sm100 sm103",
}


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    arch, format, scheme = target.arch, problem.format, problem.native_scheme()
    if format.bits == 4 and arch.has("fp8") and not arch.has("fp4"):
        return _offers_as_fp8(problem, target)
    if refusal := refuse_dtype(problem.dtype, arch) or refuse_tensor_cores(format, arch):
        return refusal
    if arch.name not in _RECIPES.get((format.name, scheme), "").split():
        return f"torch has no {format.name} kernel for {scheme} activations on {arch.name}"
    grouped = (format.name, scheme, arch.name, problem.dtype)
    if problem.op == "experts" and grouped != ("fp8_channel", "fp8_token", "sm90", torch.bfloat16):
        return "takes experts only as fp8_channel with per-token scales, in bfloat16 on sm90"
    if format.name == "fp8_block" and (target.toolchain.nvrtc or (0, 0)) < (12, 9):
        return "block scales need torch for CUDA 12.9 or later"
    by_rows = (format, scheme) != (FP8_TENSOR, "fp8_tensor") or problem.global_scale
    if by_rows and arch.name == "sm89" and target.toolchain.torch < (2, 12):
        # It always clears its workspace on the default stream (pytorch issue 177651).
        return (
            f"torch {show(target.toolchain.torch)}'s row-wise FP8 kernel for sm89 can hang on a "
            "side stream or in a CUDA graph; upgrade to torch 2.12"
        )
    if format.name == "mxfp4" and problem.dtype != torch.bfloat16:
        return "takes mxfp4 only with bfloat16 activations"
    if format.block_k and problem.global_scale not in ("", "tensor" if format == NVFP4 else ""):
        return f"takes no global scale for each {problem.global_scale} of a {format.name} weight"
    n, k = (128, 128) if format.name == "fp8_block" else (16, 32 if format.block_k else 16)
    if refusal := refuse_widths(problem, n, k) or target.toolchain.refuse_triton(arch):
        return refusal
    if format.scale_dtype == torch.float32:
        return [Offer(scheme, evidence(arch, _EXECUTED), problem.tokens_for(1), by_columns=True)]
    return [Offer(scheme, evidence(arch, _EXECUTED), layout="tiled", converts_from=128)]


def _offers_as_fp8(problem: Problem, target: Target) -> list[Offer] | Refusal:
    """Offer to convert ("widen") FP4 weights to FP8 on each call, for FP8 tensor cores.

    That moves 1.5 bytes a weight, which pays off from about 1000 rows on Hopper.
    """
    found = offers(
        dataclasses.replace(problem, format=FP8_CHANNEL, input_scheme="fp8_token"), target
    )
    if isinstance(found, Refusal):
        return f"would widen {problem.format.name} to fp8_channel, but {found}"
    offer = Offer(
        "fp8_token",
        evidence(target.arch, _EXECUTED),
        min_tokens=problem.tokens_for(1024),
        widens=True,
        rounds_weights=problem.format == NVFP4,
    )
    return [offer]


def _fp8_input_offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    return only_fp8_inputs(offers(problem, target))


def _for_scheme(weight: Projection, scheme: str, arch: Arch) -> Projection:
    return widen(weight, arch) if (weight.format.bits, scheme) == (4, "fp8_token") else weight


def _row_scales(weight: Projection) -> Tensor:
    """float32 [(E,) N], with the global scale in them."""
    experts = weight.data.shape[:-2]
    scale = weight.scale.reshape(*experts, -1)
    if weight.global_scale is not None:
        scale = scale * weight.global_scale.reshape(*experts, -1)
    return scale.expand(*experts, weight.n).contiguous()


def _has_one_scale(weight: Projection) -> bool:
    return weight.scale.dim() == 0 and weight.global_scale is None


def _quantize_fp8(x: Tensor, weight: Projection, scheme: str) -> Fp8Input:
    """Quantize `x` straight into the layout that the GEMM reads. Block scales may add rows."""
    from fp4pass.kernels.triton import inputs

    if FP8_SCHEMES[scheme]:
        rows = F.pad(x, (0, 0, 0, -len(x) % 4)) if len(x) % 4 else x
        data, scale, _ = inputs.quantize(rows, scheme, None, order="columns")
    else:
        static = inputs.static_scale(x, scheme, [weight])
        data, scale, _ = inputs.quantize(x, scheme, static)
        if static is not None and _has_one_scale(weight):
            scale = static
    return Fp8Input(data, scale, scheme, x.dtype)


def _fp8_rows(x: Fp8Input, weight: Projection) -> Tensor:
    from fp4pass.kernels.triton import inputs

    if x.scale.dim() == 0 and _has_one_scale(weight):
        data, scale = with_aligned_rows(x.data.contiguous(), 16), x.scale
        recipe, weight_scale = ScalingType.TensorWise, weight.scale
    else:
        data, scale, _ = inputs.arranged(x)
        recipe, weight_scale = ScalingType.RowWise, with_aligned_rows(_row_scales(weight)[None], 16)
    bias = None if weight.bias is None else weight.bias.to(x.dtype).contiguous()
    return F.scaled_mm(
        data, weight.data.T, scale, recipe, weight_scale, recipe, bias=bias, output_dtype=x.dtype
    )


def _fp8_blocks(x: Fp8Input, weight: Projection) -> Tensor:
    """The block FP8 GEMM. cuBLASLt needs the tokens, and the blocks along K, in multiples of 4."""
    from fp4pass.kernels.triton import inputs

    data, scale, _ = inputs.arranged(x, "columns", unit=4)
    blocks = weight.scale.shape[1]
    weight_scale = F.pad(weight.scale, (0, -blocks % 4)) if blocks % 4 else weight.scale
    scales = scale, ScalingType.BlockWise1x128, weight_scale.T, ScalingType.BlockWise128x128
    return F.scaled_mm(data, weight.data.T, *scales, output_dtype=x.dtype)[: len(x.data)]


def _block_scaled(x: Tensor, weight: Projection, scheme: str) -> Tensor:
    from fp4pass.kernels.triton import inputs

    static = inputs.static_scale(x, scheme, [weight])
    data, scale, _ = inputs.quantize(x, scheme, static, order="tiles")
    element = torch.float4_e2m1fn_x2 if weight.format.bits == 4 else torch.float8_e4m3fn
    kind = torch.float8_e8m0fnu if weight.format.is_mx else torch.float8_e4m3fn
    ours, theirs = [scale.view(kind).flatten()], [weight.scale.view(kind).flatten()]
    recipe, swizzle = [ScalingType.BlockWise1x32], [SwizzleType.SWIZZLE_32_4_4]
    if static is not None:
        factor = torch.ones_like(static) if weight.global_scale is None else weight.global_scale
        ours, theirs = [*ours, static.reshape(1)], [*theirs, factor.reshape(1)]
        recipe = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
        swizzle.append(SwizzleType.NO_SWIZZLE)
    a, b = data.view(element), weight.data.view(element).T
    return F.scaled_mm(a, b, ours, recipe, theirs, recipe, swizzle, swizzle, output_dtype=x.dtype)


def _with_dense_rows(weight: Projection) -> Projection:
    return weight._replace(data=with_aligned_rows(weight.data.contiguous(), 16))


def _add_bias(product: Tensor, weight: Projection) -> Tensor:
    from fp4pass.kernels.triton.epilogue import finish

    return finish([product], [weight._replace(global_scale=None)])


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    if scheme in FP8_SCHEMES:
        return fp8_linear(_quantize_fp8(x, weight, scheme), weight, arch)[: len(x)]
    weight = _with_dense_rows(weight)
    return _add_bias(_block_scaled(x, weight, scheme), weight)


def fp8_linear(x: Fp8Input, weight: Projection, arch: Arch) -> Tensor:
    weight = _with_dense_rows(_for_scheme(weight, x.scheme, arch))
    if weight.format.block_k is None:
        return _fp8_rows(x, weight)
    return _add_bias(_fp8_blocks(x, weight), weight)


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    from fp4pass.kernels.triton import epilogue, grouped, inputs

    def matmul(
        x: Tensor, matrices: Sequence[Projection], activation: str, groups: Groups
    ) -> Tensor:
        matrices = [_for_scheme(weight, scheme, arch) for weight in matrices]
        owners, counts = groups.tiles.T
        experts = torch.arange(block.num_experts, device=x.device)[:, None]
        ends = ((owners <= experts) & (counts > 0)).sum(1, dtype=torch.int32) * groups.height
        data, scale, _ = inputs.quantize(x, scheme, None, groups)
        products = [
            F.scaled_grouped_mm(  # type: ignore[attr-defined]
                *(data, weight.data.mT, scale.flatten(), ScalingType.RowWise),
                *(_row_scales(weight), ScalingType.RowWise),
                offs=ends,
            )
            for weight in matrices
        ]
        rest = [weight._replace(global_scale=None) for weight in matrices]
        return epilogue.finish(products, rest, activation, groups)

    return grouped.experts(matmul, 16, hidden, ids, weights, block)


BACKEND = Backend(
    "cublas",
    formats=(NVFP4, MXFP4, MXFP8, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK),
    kernels={
        "linear": Kernel(offers, linear),
        "experts": Kernel(offers, experts),
        "fp8_linear": Kernel(_fp8_input_offers, fp8_linear),
    },
)
