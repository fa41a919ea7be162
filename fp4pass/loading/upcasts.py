"""Keeps a 16-bit model's activations in 16 bits.

A model names the weights that transformers is to keep in float32. Some name a norm that then
hands float32 to the next layer, or a linear that is still given 16 bits. The first call would fail.
"""

import inspect
import re
from typing import Any

import torch
from torch import nn

from fp4pass.loading.bypasses import weight_uses


def drop_harmful(model: Any) -> None:
    """Strike those names from the lists of a model that has no weights yet."""
    always, beside_fp16 = model._keep_in_fp32_modules_strict, model._keep_in_fp32_modules
    for name, module in model.named_modules():
        naming = {
            p for p in always | beside_fp16 if re.search(p.replace("*", ".*"), f"{name}.weight")
        }
        if naming and _promotes(module):
            always -= naming
            beside_fp16 -= naming
        # It also runs in bf16, so only a parent that looks at its type would cast for it.
        elif naming and type(module) is nn.Linear and not any(weight_uses(model, name, "weight")):
            beside_fp16 -= naming


def _promotes(module: nn.Module) -> bool:
    """Whether this is a norm whose result takes the type of its weight."""
    parameters = dict(module.named_parameters())
    is_norm = list(parameters) == ["weight"] and parameters["weight"].dim() == 1
    if not is_norm or len(inspect.signature(module.forward).parameters) != 1:
        return False
    weight = torch.empty(parameters["weight"].shape, dtype=torch.float32, device="meta")
    x = weight.bfloat16()[None, None]
    return bool(torch.func.functional_call(module, {"weight": weight}, x).dtype == torch.float32)
