"""Other libraries' kernels, each called as vLLM calls it.

What can be prepared ahead is not timed.
"""

import functools
import importlib.util
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass.bench.cases import Case, Contender, Layer
from fp4pass.kernels import codec
from fp4pass.kernels.chip import multiprocessors
from fp4pass.kernels.operands import NVFP4, Experts, Projection
from fp4pass.lowering import layouts, providers
from fp4pass.lowering.backends import direct
from fp4pass.lowering.backends.marlin import TYPE_IDS
from fp4pass.lowering.layouts.padding import pad_bytes, padded
from fp4pass.lowering.targets import PORTABLE, arch_of

Call = Callable[..., Tensor]


def _matrices(layer: Layer) -> list[Projection]:
    """[weight], or [gate above up, down] with both sizes padded to 128."""
    down, *first = layer.projections()
    if not first:
        return [down]

    def join(weights: list[Projection]) -> Projection:
        format, n, k = down.format, padded(weights[0].n), padded(weights[0].k)
        data = torch.cat([pad_bytes(w.data, n, k // 2) for w in weights], 1)
        scale = torch.cat([pad_bytes(w.scale, *format.scale_shape(n, k)) for w in weights], 1)
        return weights[0]._replace(data=data, scale=scale.view(format.scale_dtype))

    return [join(first[::-1]), join([down])]


def _sort(ids: Tensor, experts: int, height: int) -> tuple[Tensor, Tensor, Tensor]:
    rows = min(ids.numel() * height, ids.numel() + experts * (height - 1))
    order, owners, used = (ids.new_empty(size) for size in (rows, -(-rows // height), 1))
    ops = providers.library("marlin")._moe_C
    ops.moe_align_block_size(ids, experts, height, order, owners, used, None, None)
    return order, owners, used


def _silu_and_mul(x: Tensor) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // 2)
    providers.library("marlin")._C.silu_and_mul(out, x)
    return out


def _padding_once(call: Call, width: int) -> Call:
    """Pad each input once, outside the timing, as serving engines keep hidden states padded."""
    widen = functools.lru_cache(1)(lambda x: F.pad(x, (0, -width % 128)))
    return lambda x, *routing: call(widen(x), *routing)[:, :width]


def bf16(layer: Layer, case: Case, tokens: Sequence[int]) -> Call | None:
    if case.experts:
        return None
    weight = codec.dequantize(layer.projections()[0]).bfloat16()
    return lambda x: F.linear(x, weight)


def marlin(layer: Layer, case: Case, tokens: Sequence[int]) -> Call | None:
    if case.format == "fp8_block" or providers.load_fault("marlin"):
        return None
    ops, weights = providers.library("marlin"), layouts.convert_ahead(_matrices(layer), "marlin")
    device = weights[0].data.device
    locks = torch.zeros(4 * multiprocessors(device), dtype=torch.int32, device=device)

    def operands(w: Projection) -> tuple[Any, ...]:
        kind = torch.float8_e4m3fn if w.format == NVFP4 else torch.float8_e8m0fnu
        factor = None if w.global_scale is None else w.global_scale.reshape(-1) * 2.0**119
        return None, w.data, None, w.scale[0].view(kind), factor, None, locks

    prepared, flags = list(map(operands, weights)), (False, True, False)
    if not case.experts:
        sizes = case.n, case.k
        return lambda x: ops._C.marlin_gemm(x, *prepared[0], TYPE_IDS[4], len(x), *sizes, *flags)

    def call(x: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
        mean = ids.numel() / case.experts
        height = next((h for h in (8, 16, 32, 48) if mean < 0.9 * h), 64)
        table = (*_sort(ids, case.experts, height), routing, height)

        def gemm(x: Tensor, i: int, top_k: int) -> Any:
            sizes = TYPE_IDS[4], len(x), weights[i].n, weights[i].k
            arguments = (x, *prepared[i], *table, top_k, i == 1, *sizes, *flags, -1, -1, -1)
            return ops._moe_C.moe_wna16_marlin_gemm(*arguments)

        out = torch.empty_like(x)
        slots = gemm(_silu_and_mul(gemm(x, 0, case.top_k)), 1, 1)
        ops._moe_C.moe_sum(slots.view(*ids.shape, -1), out, None, None)
        return out

    return _padding_once(call, case.n)


class _HummingMatrix:
    """One matrix or stack, with Humming's own choice of tile for each number of rows."""

    def __init__(self, weight: Projection, rows: Sequence[int]) -> None:
        from humming import dtypes
        from humming.kernel.humming import HummingKernel
        from humming.layer import HummingLayer
        from humming.schema import HummingWeightSchema
        from humming.tune import get_heuristics_config

        stacked, nvfp4 = weight.data.dim() == 3, weight.format == NVFP4
        schema = HummingWeightSchema(
            b_dtype=dtypes.float4e2m1,
            bs_dtype=dtypes.float8e4m3 if nvfp4 else dtypes.float8e8m0,
            weight_scale_group_size=weight.format.block_k,
            weight_scale_2_type="tensor" if nvfp4 else None,
        )
        with torch.device("cuda"):
            self.layer = HummingLayer(
                *(weight.n, weight.k, schema),
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=len(weight.data) if stacked else None,
                torch_dtype=torch.bfloat16,
            )
        self.layer.weight.data.copy_(weight.data.view(torch.int32))
        self.layer.weight_scale.data.view(torch.uint8).copy_(weight.scale.view(torch.uint8))
        if weight.global_scale is not None:
            self.layer.weight_scale_2.data.view(-1).copy_(weight.global_scale)
        self.layer.transform()
        config, kind = self.layer.humming_config, "indexed" if stacked else "dense"
        self.tiles = {m: get_heuristics_config(config, shape_m=m, gemm_type=kind) for m in rows}
        self.compute = json.dumps(
            {"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": kind}
        )
        table = [[m - 1, m, tile] for m, tile in self.tiles.items()]
        HummingKernel.prepare_kernels(
            config.to_str(), self.compute, json.dumps(table)
        )  # in parallel

    def __call__(self, x: Tensor, rows: int, **more: Any) -> Any:
        tuning = json.dumps([[rows - 1, rows, self.tiles[rows]]])
        return self.layer(x, compute_config=self.compute, tuning_config=tuning, **more)


def humming(layer: Layer, case: Case, tokens: Sequence[int]) -> Call | None:
    if case.format == "fp8_block" or importlib.util.find_spec("humming") is None:
        return None
    if not case.experts:
        matrix = _HummingMatrix(layer.projections()[0], tokens)
        return lambda x: matrix(x, len(x))
    if providers.load_fault("marlin"):  # vLLM's sort and activation
        return None
    from fp4pass.kernels.triton.grouped import weighted_sum

    matrices = [_HummingMatrix(w, [t * case.top_k for t in tokens]) for w in _matrices(layer)]
    in_order = torch.arange(max(tokens) * case.top_k, dtype=torch.int32, device="cuda")

    def call(x: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
        rows, sort = ids.numel(), functools.cache(lambda height: _sort(ids, case.experts, height))

        def gemm(x: Tensor, matrix: _HummingMatrix, top_k: int) -> Any:
            order, owners, used = sort(matrix.tiles[rows]["block_shape"][0])
            table = {"sorted_ids": order, "expert_ids": owners, "num_tokens_padded": used}
            out = x.new_empty(rows, matrix.layer.shape_n)
            return matrix(x, rows, outputs=out, top_k=top_k, valid_shape_m=rows, **table)

        slots = gemm(_silu_and_mul(gemm(x, matrices[0], case.top_k)), matrices[1], 1)
        return weighted_sum(slots, ids, routing, in_order, case.experts)

    return _padding_once(call, case.n)


def deepgemm(layer: Layer, case: Case, tokens: Sequence[int]) -> Call | None:
    """DeepGEMM, with vLLM's kernel for quantizing the activations."""
    if (
        case.format != "fp8_block"
        or providers.load_fault("deepgemm")
        or providers.load_fault("marlin")
    ):
        return None
    library, (weight,) = providers.library("deepgemm"), layer.projections()
    library.set_pdl(True)

    def call(x: Tensor) -> Tensor:
        data, out = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x), case.n)
        scale = x.new_empty((case.k // 128, -(-len(x) // 4) * 4), dtype=torch.float32).T[: len(x)]
        quantize = providers.library("marlin")._C.per_token_group_fp8_quant
        quantize(x, data, scale, 128, 1e-10, -448.0, 448.0, False, True, True)
        library.fp8_gemm_nt(
            (data, scale), (weight.data, weight.scale), out, disable_ue8m0_cast=True
        )
        return out

    return call


def portable(layer: Layer, case: Case, tokens: Sequence[int]) -> Call | None:
    """On Hopper, `direct` as built for an unknown GPU, which stands in for the other GPUs."""
    if not arch_of(torch.device(case.device)).has("wgmma"):
        return None
    weights = layer.projections()
    if not case.experts:
        return lambda x: direct.linear(x, weights[0], "16bit", PORTABLE)
    block = Experts(None, None, weights[0], "silu").of(weights)
    return lambda x, ids, routing: direct.experts(x, ids, routing, block, "16bit", PORTABLE)


CONTENDERS: dict[str, Contender] = {
    "fp4pass": lambda layer, case, tokens: layer,
    "portable": portable,
    "marlin": marlin,
    "humming": humming,
    "deepgemm": deepgemm,
    "bf16": bf16,
}
