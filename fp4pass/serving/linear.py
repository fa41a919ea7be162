"""vLLM's linear layers and output head, on `fp4pass::linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)

from fp4pass.loading import layouts, rows
from fp4pass.loading.sources import naming
from fp4pass.modules import QuantLinear
from fp4pass.serving.plan import Plan
from fp4pass.serving.tensors import Leaf, Storage, take

# vLLM's loaders shard a parameter according to its class.
_MATRIX = {"input_dim": 1, "output_dim": 0}
_PARAMETERS = {
    "codes": (parameter.ModelWeightParameter, _MATRIX),
    "group": (parameter.GroupQuantScaleParameter, _MATRIX),
    "block": (parameter.BlockQuantScaleParameter, _MATRIX),
    "channel": (parameter.ChannelQuantScaleParameter, {"output_dim": 0}),
    "tensor": (parameter.PerTensorScaleParameter, {}),
}


@register_weight_loader_v2_supported_method
class Fp4passLinearMethod(LinearMethodBase):
    def __init__(self, name: str, storage: Storage, plan: Plan) -> None:
        self.name, self.storage, self.plan = name, storage, plan

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Callable[..., None],
    ) -> None:
        storage, widths = self.storage, output_partition_sizes
        n, k = sum(widths), input_size_per_partition
        with naming(self.name):
            for width in widths if n < output_size else widths[:-1]:
                storage.check_cut("N", width)
            if k < input_size:
                storage.check_cut("K", k)
            weightless = QuantLinear(*layouts.placeholder(storage.scheme, (n, k), False))
        self.plan.expect(self.name, layer, weightless)

        self.widths = widths
        if storage.format.name == "fp8_block":
            layer.weight_block_size = [storage.format.block_n, storage.format.block_k]
        for leaf in storage.leaves():
            kind, axes = _PARAMETERS[leaf.span]
            shape = (len(widths),) if leaf.span == "tensor" else storage.shape(leaf, n, k)
            loader = self._loader(leaf, weight_loader)
            loaded = kind(data=leaf.blank(shape), weight_loader=loader, **axes)
            layer.register_parameter(leaf.name, leaf.mark(loaded))

    def _loader(self, leaf: Leaf, shard: Callable[..., None]) -> Callable[..., None]:
        def load(param: nn.Parameter, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> None:
            with naming(self.name):
                shard(param, leaf.conformed(loaded_weight), *args, **kwargs)

        return load

    def process_weights_after_loading(self, layer: Any) -> None:
        packed = self.plan.pack(self.name, layer, lambda: self._packed(layer))
        layer.weight = packed.weight  # where vLLM's MLA and LoRA look for the device

    def _packed(self, layer: nn.Module) -> QuantLinear:
        """Merged parts keep their own scales. Equal ones stay one, which more kernels take."""
        storage = self.storage
        loaded = {leaf: take(layer, leaf.name) for leaf in storage.leaves()}
        scalars = [tensor for leaf, tensor in loaded.items() if leaf.span == "tensor"]
        agree = all(tensor.nan_to_num(-1).unique().numel() == 1 for tensor in scalars)
        widths = [sum(self.widths)] if agree else self.widths

        def part(leaf: Leaf, index: int) -> Tensor:
            if leaf.span == "tensor":
                return loaded[leaf][index]
            return torch.split(loaded[leaf], [storage.shape(leaf, n, 0)[0] for n in widths])[index]

        parts = [{leaf.name: part(leaf, i) for leaf in loaded} for i in range(len(widths))]
        return QuantLinear(*rows.join([storage.decode(tensors) for tensors in parts]))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """The bias is vLLM's, since under tensor parallelism only one rank may add it."""
        packed = layer.packed
        weight = packed.operands()[:-1]
        out: Tensor = torch.ops.fp4pass.linear.default(
            x, *weight, bias, packed.format_operand, packed.input_scheme, packed.preferences
        )
        return out
