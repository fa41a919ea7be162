"""FLUX's LoRA loader compares an adapter with `weight.shape`, which for FP4 counts bytes."""

import functools
from typing import Any

import torch
from diffusers.loaders.lora_pipeline import FluxLoraLoaderMixin
from torch import nn

from fp4pass.modules import QuantLinear

_theirs = FluxLoraLoaderMixin._calculate_module_shape


@functools.wraps(_theirs)
def _shape(
    model: nn.Module, base_module: Any = None, base_weight_param_name: str | None = None
) -> Any:
    layer = base_module
    if layer is None and base_weight_param_name is not None:
        layer = model.get_submodule(base_weight_param_name.rpartition(".")[0])
    if isinstance(layer, QuantLinear):
        return torch.Size((layer.out_features, layer.in_features))
    return _theirs(model, base_module, base_weight_param_name)


FluxLoraLoaderMixin._calculate_module_shape = staticmethod(_shape)
