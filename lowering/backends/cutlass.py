"""FlashInfer's CUTLASS kernels, on FP4 tensor cores: NVFP4 x NVFP4, and MXFP4 experts x MXFP8."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass.kernels.operands import (
    MXFP4,
    NVFP4,
    Experts,
    Projection,
)
from fp4pass.kernels.reference import OSS_ALPHA, OSS_LIMIT
from fp4pass.lowering import providers, warm_up
from fp4pass.lowering.backend import Backend, Kernel
from fp4pass.lowering.layouts.padding import padded
from fp4pass.lowering.problem import (
    Offer,
    Problem,
    Refusal,
    evidence,
    refuse_dtype,
    refuse_tensor_cores,
    refuse_widths,
)
from fp4pass.lowering.targets import Arch, Target
from fp4pass.lowering.toolchain import show

# (activation, gated): FlashInfer's name for it
_ACTIVATIONS = {
    ("silu", True): "Swiglu",
    ("swiglu_oss", True): "Swiglu",  # with the constants that `experts` passes
    ("gelu", True): "Geglu",
    ("gelu_tanh", True): "GegluTanh",
    ("relu2", False): "Relu2",
}


def offers(problem: Problem, target: Target) -> list[Offer] | Refusal:
    arch, format = target.arch, problem.format
    if refusal := refuse_dtype(problem.dtype, arch) or refuse_tensor_cores(format, arch):
        return refusal
    if problem.global_scale == "row":
        return "takes one global scale for a matrix, not one for each row"
    refusal = (
        _refuse_linear(problem, target) if problem.op == "linear" else _refuse_experts(problem)
    )
    if refusal := refusal or target.toolchain.fault("cutlass") or _refuse_nvcc(target):
        return refusal
    scheme = "nvfp4" if format == NVFP4 else "mxfp8"
    # Converting on each call reads and writes the scales of a linear, but all weights of experts.
    layout = "tiled" if problem.op == "linear" else "cutlass"
    return [Offer(scheme, evidence(arch), layout=layout, converts_from=problem.tokens_for(128))]


def _refuse_nvcc(target: Target) -> Refusal | None:
    arch, nvcc = target.arch, target.toolchain.flashinfer_nvcc
    needed = (12, 9) if arch.name == "sm107" else arch.min_cuda  # which it can build as sm_100f
    if nvcc is None or nvcc >= needed:
        return None
    return (
        f"FlashInfer needs nvcc {show(needed)} for {arch.name}, but has {show(nvcc)}; "
        "point CUDA_HOME at a newer CUDA toolkit"
    )


def _refuse_linear(problem: Problem, target: Target) -> Refusal | None:
    if problem.format != NVFP4:
        return "FlashInfer's dense CUTLASS kernel takes no MXFP4"
    return refuse_widths(problem, n=32, k=32) or target.toolchain.refuse_triton(target.arch)


def _refuse_experts(problem: Problem) -> Refusal | None:
    if (problem.activation, problem.gated) not in _ACTIVATIONS:
        return "its fused kernel lacks this block's activation"
    if problem.format != NVFP4:
        return "takes no global scale with MXFP4" if problem.global_scale else None
    if problem.activation == "swiglu_oss":
        return "has one global scale for gate and up, which the clamps do not let us correct"
    return None if problem.static_input else "needs the checkpoint's input scales"


def linear(x: Tensor, weight: Projection, scheme: str, arch: Arch) -> Tensor:
    shape = "linear", weight.n, weight.k, x.dtype
    return warm_up.call(lambda: _linear(x, weight, scheme), shape, x)


def _linear(x: Tensor, weight: Projection, scheme: str) -> Tensor:
    from fp4pass.kernels.triton import epilogue, inputs

    static = inputs.static_scale(x, scheme, [weight])
    assert static is not None
    data, scale, _ = inputs.quantize(x, scheme, static, order="tiles")
    product = providers.library("cutlass").mm_fp4(
        a=data,
        b=weight.data.contiguous().T,
        a_descale=_as_matrix(scale),
        b_descale=_as_matrix(weight.scale).T,
        alpha=(static * _factor(weight)).reshape(1),
        out_dtype=x.dtype,
        backend="cutlass",
    )
    return epilogue.finish([product], [weight._replace(global_scale=None)])


def _as_matrix(tiled: Tensor) -> Tensor:
    """View tiled scales in the shape of the padded matrix, which is how FlashInfer takes them."""
    return tiled.reshape(*tiled.shape[:-5], 128 * tiled.shape[-5], -1)


def _factor(weight: Projection) -> Tensor | float:
    return 1.0 if weight.global_scale is None else weight.global_scale


def _nvfp4_scales(block: Experts) -> tuple[list[Tensor], Tensor | float]:
    """`quant_scales`, and the ratio of up's global scale to gate's.

    The kernel applies one factor to both, so it gets gate's, and its hidden activations come out
    too small by that ratio. Quantizing them with a multiplier larger by the ratio undoes that.
    """
    up, down, lead = block.first[0], block.down, block.first[-1]
    given = [weight.input_scale for weight in block.first if weight.input_scale is not None]
    assert down.input_scale is not None
    first_input = torch.stack(given).amax(0)
    ratio = _factor(up) / _factor(lead)
    first = [1 / first_input, _as_matrix(up.scale).view(torch.int32), first_input * _factor(lead)]
    second = [ratio / down.input_scale, _as_matrix(down.scale).view(torch.int32)]
    return [*first, *second, down.input_scale * _factor(down)], ratio


def _biases(block: Experts, ratio: Tensor | float, dtype: torch.dtype) -> dict[str, Tensor]:
    """The biases of both GEMMs as keyword arguments. The kernel takes both or neither."""
    if all(weight.bias is None for weight in (*block.first, block.down)):
        return {}

    def bias_of(weight: Projection) -> Tensor:
        if weight.bias is None:
            return block.down.data.new_zeros((block.num_experts, padded(weight.n)), dtype=dtype)
        return F.pad(weight.bias, (0, -weight.n % 128))

    up, *gate = map(bias_of, block.first)
    up = up / (ratio[:, None] if isinstance(ratio, Tensor) else ratio)
    first, second = torch.cat([up, *gate], 1), bias_of(block.down)
    return {"fc1_expert_biases": first.to(dtype), "fc2_expert_biases": second.to(dtype)}


def _routing(ids: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The routing as FlashInfer takes it: -1 for no expert, and no expert twice for one token.

    Its sort for large batches keeps only the first slot that names an expert, and its sum then
    reads memory that was never written for the others. So their weights go to the first.
    """
    same = ids[:, :, None] == ids[:, None, :]
    used = (ids >= 0) & (ids < count) & ~same.tril(-1).any(-1)
    merged = torch.where(same & used[:, :, None], weights[:, None, :].float(), 0).sum(-1)
    return torch.where(used, ids, -1).int().contiguous(), merged.contiguous()


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str, arch: Arch
) -> Tensor:
    down, has_bias = block.down, any(weight.bias is not None for weight in block.projections)
    kind = scheme, hidden.dtype, block.activation, has_bias
    shape = "experts", block.num_experts, ids.shape[1], down.n, down.k, *kind
    return warm_up.call(lambda: _experts(hidden, ids, weights, block, scheme), shape, hidden)


def _experts(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str) -> Tensor:
    library, up, down = providers.library("cutlass"), block.first[0], block.down
    x = F.pad(hidden, (0, -hidden.shape[1] % 128)).contiguous()
    ones = torch.ones(block.num_experts, dtype=torch.float32, device=x.device)
    extra: dict[str, Any] = {}
    if scheme == "nvfp4":
        scales, ratio = _nvfp4_scales(block)
    else:
        first, second = (_as_matrix(weight.scale).view(torch.int32) for weight in (up, down))
        scales, ratio = [first, ones, second, ones], 1.0
        x, input_scales = library.mxfp8_quantize(x, is_sf_swizzled_layout=True)
        extra.update(input_sf=input_scales, use_mxfp8_act_scaling=True)
    if block.activation == "swiglu_oss":
        extra.update(swiglu_alpha=OSS_ALPHA * ones, swiglu_beta=ones, swiglu_limit=OSS_LIMIT * ones)
    name = _ACTIVATIONS[block.activation, block.gate is not None]
    ids, weights = _routing(ids, weights, block.num_experts)
    out = hidden.new_empty(x.shape)
    library.fused_moe.cutlass_fused_moe(
        input=x,
        token_selected_experts=ids,
        token_final_scales=weights,
        fc1_expert_weights=up.data.view(torch.int64),
        fc2_expert_weights=down.data.view(torch.int64),
        output_dtype=hidden.dtype,
        quant_scales=scales,
        output=out,
        activation_type=library.tllm_enums.ActivationType[name],
        use_fused_finalize=False,  # which would add the experts up atomically, in any order
        **_biases(block, ratio, hidden.dtype),
        **extra,
    )
    return out[:, : down.n].contiguous()


BACKEND = Backend(
    "cutlass",
    formats=(NVFP4, MXFP4),
    kernels={"linear": Kernel(offers, linear), "experts": Kernel(offers, experts)},
)
