"""vLLM's Marlin: weight-only, dense and MoE, on weights in its own layout."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass.kernels.chip import multiprocessors
from fp4pass.kernels.operands import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    Experts,
    Groups,
    Projection,
)
from fp4pass.lowering import emulation, providers
from fp4pass.lowering.backend import Backend, Kernel
from fp4pass.lowering.layouts import marlin as layout
from fp4pass.lowering.layouts.padding import padded
from fp4pass.lowering.problem import Offer, Problem, Refusal, evidence, refuse_dtype
from fp4pass.lowering.targets import GPUS, Arch, Target
from fp4pass.lowering.toolchain import show

_EXECUTED = ("sm90",)
TYPE_IDS = {4: 562949953487106, 8: 2814749767172868}  # vLLM's ScalarType ids of E2M1 and E4M3
_HAS_CUBINS = ("sm75", "sm80", "sm86", "sm87", "sm89")  # in vLLM's wheel; the rest is PTX


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    arch, tools = target.arch, target.toolchain
    if refusal := refuse_dtype(problem.dtype, arch):
        return refusal
    if arch not in GPUS:
        return f"vLLM's Marlin is not known to run on {arch.name}"
    if problem.format.is_mx and problem.dtype != torch.bfloat16:
        return f"takes {problem.format.name} only with bfloat16 activations"
    if problem.format == NVFP4 and problem.global_scale == "row":
        return "takes one global scale for a matrix, not one for each row"
    if refusal := tools.fault("marlin"):
        return refusal
    if arch.name not in _HAS_CUBINS and tools.driver and tools.driver < tools.marlin_ptx:
        return (
            f"vLLM has only PTX for {arch.name}, which a CUDA {show(tools.driver)} driver cannot "
            f"compile; install a driver for CUDA {show(tools.marlin_ptx)} or later"
        )
    if refusal := tools.refuse_triton(arch):  # which sorts the tokens and adds the biases
        return refusal
    sums_in_float16 = arch.name == "sm75" and problem.format.bits == 8
    caveat = "sums FP8 layers in float16 on sm75, which can overflow" if sums_in_float16 else ""
    offer = Offer("16bit", evidence(arch, _EXECUTED), layout="marlin", caveat=caveat)
    return emulation.offers(offer, problem)


# (weight data, block scales, global scale, locks) -> product
_Gemm = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]


def _multiply(gemm: _Gemm, weight: Projection, dtype: torch.dtype) -> tuple[Tensor, Projection]:
    """The product, and `weight` with only the factor that is still to be applied to it.

    Marlin moves a code's bits as decode.cuh does, and expects the scales to make up for that.
    """
    device, bias = weight.data.device, 15 if dtype == torch.float16 else 127
    locks = torch.zeros(4 * multiprocessors(device), dtype=torch.int32, device=device)
    if weight.format.is_mx:
        return gemm(weight.data, weight.scale[0].view(torch.float8_e8m0fnu), None, locks), weight
    if weight.format == NVFP4:
        factor = weight.global_scale
        if factor is None:
            factor = torch.ones(weight.data.shape[:-2], dtype=torch.float32, device=device)
        first, *rest = (
            gemm(weight.data, plane, factor.reshape(-1) * (share * 2.0 ** (bias - 8)), locks)
            for plane, share in zip(
                weight.scale.view(torch.float8_e4m3fn), layout.PLANE_FACTORS, strict=False
            )
        )
        return sum(rest, first), weight._replace(global_scale=None)
    scale, weight = _fp8_scales(weight)
    scale = (scale * 2.0 ** (bias - 7)).to(dtype)
    order = layout.order_row_scales if scale.shape[-2] == 1 else layout.order_block_scales
    return gemm(weight.data, order(scale), None, locks), weight


def _fp8_scales(weight: Projection) -> tuple[Tensor, Projection]:
    """Scales [(E,) blocks, padded N] for Marlin, which rounds them to 16 bits.

    Of a row's scale it gets only the power of two, and the rest is applied in float32 afterwards.
    """
    experts, n = weight.data.shape[:-2], weight.n
    if weight.format.block_k:
        return weight.scale.mT.repeat_interleave(128, -1), weight
    exact = weight.scale.reshape(*experts, -1).expand(*experts, n)
    if weight.global_scale is not None:
        exact = exact * weight.global_scale.reshape(*experts, -1)
    power = (exact.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(2.0**-22, 2.0**7)
    return F.pad(power, (0, padded(n) - n))[..., None, :], weight._replace(
        global_scale=exact / power
    )


def _pad_input(x: Tensor) -> Tensor:
    if x.shape[1] % 128:
        return F.pad(x, (0, -x.shape[1] % 128)).contiguous()
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone().contiguous()


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    from fp4pass.kernels.triton.epilogue import finish

    x = _pad_input(emulation.round_input(x, scheme, weight.input_scale))

    def gemm(data: Tensor, scale: Tensor, global_scale: Tensor | None, locks: Tensor) -> Tensor:
        product: Tensor = providers.library("marlin")._C.marlin_gemm(
            *(x, None, data, None, scale, global_scale, None, locks),
            *(TYPE_IDS[weight.format.bits], len(x), padded(weight.n), x.shape[1]),
            *(False, True, False),  # no atomics, partial sums in float32, no zero points
        )
        return product

    product, rest = _multiply(gemm, weight, x.dtype)
    return finish([product], [rest])


def _grouped(x: Tensor, matrices: Sequence[Projection], activation: str, groups: Groups) -> Tensor:
    """Marlin's grouped GEMM. Gate and up are separate calls, so each keeps its own global scale."""
    from fp4pass.kernels.triton.epilogue import finish

    x, (experts, counts), first = _pad_input(x), groups.tiles.T.contiguous(), matrices[0]
    rows = torch.arange(len(x), dtype=torch.int32, device=x.device).view(-1, groups.height)
    sorted_rows = torch.where(rows % groups.height < counts[:, None], rows, len(x)).flatten()
    used_rows = (counts > 0).sum(0, keepdim=True, dtype=torch.int32) * groups.height
    unused_weights = x.new_empty((len(x), 1), dtype=torch.float32)

    def gemm(data: Tensor, scale: Tensor, global_scale: Tensor | None, locks: Tensor) -> Tensor:
        product: Tensor = providers.library("marlin")._moe_C.moe_wna16_marlin_gemm(
            *(x, None, data, None, scale, global_scale, None, locks),
            *(sorted_rows, experts, used_rows, unused_weights, groups.height, 1, False),
            *(TYPE_IDS[first.format.bits], len(x), padded(first.n), x.shape[1]),
            *(False, True, False, -1, -1, -1),  # as above, and its own choice of tiles
        )
        return product

    products, rest = zip(*(_multiply(gemm, weight, x.dtype) for weight in matrices), strict=True)
    return finish(products, rest, activation, groups)


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    from fp4pass.kernels.triton import grouped

    def kernel(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts) -> Tensor:
        height = grouped.tile_tokens(ids.numel(), block.num_experts, most=64)
        return grouped.experts(_grouped, height, hidden, ids, weights, block)

    return emulation.experts(kernel, hidden, ids, weights, block, scheme)


BACKEND = Backend(
    "marlin",
    formats=(NVFP4, MXFP4, MXFP8, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK),
    kernels={"linear": Kernel(offers, linear), "experts": Kernel(offers, experts)},
)
