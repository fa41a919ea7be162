"""vLLM's routed experts, on `fp4pass::experts`.

vLLM keeps the router, the shared experts and the reduction over ranks. It loads the gate and up
projections into parameters named `w13_*`, and the down projection into `w2_*`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from fp4pass.kernels.errors import Error
from fp4pass.loading import experts, layouts
from fp4pass.loading.layouts import Projection
from fp4pass.loading.sources import naming
from fp4pass.modules import QuantExperts
from fp4pass.serving.plan import Plan
from fp4pass.serving.tensors import Leaf, Storage, take

_ACTIVATIONS = {"swigluoai": "swiglu_oss"} | {
    name + suffix: name
    for name in ("silu", "gelu", "gelu_tanh", "relu2")
    for suffix in ("", "_no_mul")
}
# Settings of a block that change its arithmetic in ways that our op does not have.
_UNSUPPORTED = ("swiglu_limit", "swiglu_alpha", "swiglu_beta", "qat_activation_key")


class Fp4passExpertsMethod(FusedMoEMethodBase):
    def __init__(self, name: str, storage: Storage, plan: Plan, layer: Any) -> None:
        super().__init__(layer.moe_config)
        self.name, self.storage, self.plan = name, storage, plan
        self.weight_dtype = storage.format.name  # gpt-oss's loader asks
        self.roles = ("gate", "up") if self.moe.is_act_and_mul else ("up",)
        # gpt-oss alternates the rows of gate and up, and its loader cuts between scale blocks.
        self.is_interleaved = self.moe.activation.value == "swigluoai"
        if reason := self._refusal(layer):
            raise Error(f"{name}: fp4pass cannot serve experts with {reason}")

    def _refusal(self, layer: Any) -> str | None:
        moe, parallel = self.moe, self.moe.moe_parallel_config
        if moe.activation.value not in _ACTIVATIONS:
            return f"the activation {moe.activation.value}"
        if self.is_interleaved and self.storage.method != "mxfp4":
            return f"gpt-oss's activation from a {self.storage.method} checkpoint"
        if layer.apply_router_weight_on_input:
            return "routing weights that scale the input"
        if moe.is_lora_enabled:
            return "--enable-lora"
        if parallel.use_all2all_kernels and parallel.all2all_backend != "allgather_reducescatter":
            return f"--all2all-backend {parallel.all2all_backend}"
        return next((key for key in _UNSUPPORTED if getattr(moe, key) is not None), None)

    def maybe_roundup_sizes(self, hidden_size: int, width: int, *_: Any) -> tuple[int, int]:
        return hidden_size, width + -width % (32 if self.is_interleaved else 1)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        """Only vLLM's own kernels read one."""

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Callable[..., Any],
        **_: Any,
    ) -> None:
        storage, width = self.storage, intermediate_size_per_partition
        shapes = dict.fromkeys(self.roles, (width, hidden_size)) | {"down": (hidden_size, width)}
        with naming(self.name):
            if self.moe.tp_size > 1:
                storage.check_cut("K", width)
            projections = {
                role: layouts.placeholder(storage.scheme, (num_experts, *shape), self.moe.has_bias)
                for role, shape in shapes.items()
            }
            weightless = self._block(projections)
        self.plan.expect(self.name, layer, weightless, self.moe.experts_per_token)

        for stack, role, count in (("w13", "up", len(self.roles)), ("w2", "down", 1)):
            n, k = shapes[role]
            for leaf in self._leaves(params_dtype):
                shape: tuple[int, ...]
                if leaf.name == "bias":
                    shape = (count * n,)
                elif leaf.span == "tensor":
                    shape = (count,) if stack == "w13" else ()
                else:
                    rows, columns = storage.shape(leaf, n, k)
                    shape = (count * rows, columns)
                loaded = nn.Parameter(leaf.blank((num_experts, *shape)), requires_grad=False)
                loader = self._loader(leaf, weight_loader)
                vars(loaded).update(weight_loader=loader, quant_method=leaf.span)
                layer.register_parameter(f"{stack}_{leaf.name}", leaf.mark(loaded))

    def _leaves(self, dtype: torch.dtype) -> list[Leaf]:
        return self.storage.leaves() + [Leaf("bias", "bias", dtype)] * self.moe.has_bias

    def _loader(self, leaf: Leaf, shard: Callable[..., Any]) -> Callable[..., Any]:
        def load(
            param: nn.Parameter,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str | None,
            expert_id: int | None,
            return_success: bool = False,
        ) -> Any:
            with naming(self.name):
                loaded = leaf.conformed(loaded_weight)
            if expert_id is None:  # gpt-oss's loader hands over this rank's part of all experts
                param.data.zero_()[tuple(map(slice, loaded.shape))] = loaded
                return True
            # Under its own name, vLLM would keep one input scale for both gate and up.
            weight_name = weight_name.replace("input_scale", "scale")
            return shard(param, loaded, weight_name, shard_id, expert_id, return_success)

        vars(load)["supports_moe_loading"] = True
        return load

    def process_weights_after_loading(self, layer: Any) -> None:
        self.plan.pack(self.name, layer, lambda: self._packed(layer), self.moe.experts_per_token)

    def _packed(self, layer: Any) -> QuantExperts:
        tensors: dict[str, dict[str, Tensor]] = {role: {} for role in (*self.roles, "down")}
        for leaf in self._leaves(layer.params_dtype):
            tensors["down"][leaf.name] = take(layer, f"w2_{leaf.name}")
            both = take(layer, f"w13_{leaf.name}")
            halves = both.chunk(len(self.roles), 1)
            if self.is_interleaved:
                halves = both[:, 0::2], both[:, 1::2]
            for role, half in zip(self.roles, halves, strict=True):
                tensors[role][leaf.name] = half.contiguous()
        projections = {role: self.storage.decode(own) for role, own in tensors.items()}
        layouts.share_fp8_group(projections.values())
        return self._block(projections)

    def _block(self, projections: Mapping[str, Projection]) -> QuantExperts:
        return experts.block_of(projections, _ACTIVATIONS[self.moe.activation.value])

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        """An expert of another rank maps to -1, as padding is, and contributes nothing."""
        if (local := layer.expert_map) is not None:
            topk_ids = local[topk_ids].masked_fill(topk_ids < 0, -1)
        out: Tensor = layer.packed(x, topk_ids, topk_weights)
        return out
