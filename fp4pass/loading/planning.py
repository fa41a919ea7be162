"""The choice for each packed layer of a model, without tracing the model."""

from typing import Any

import torch
from torch import nn

from fp4pass.kernels.errors import Error
from fp4pass.loading.layers import is_layer
from fp4pass.loading.sources import naming
from fp4pass.lowering.targets import Target
from fp4pass.modules import QuantExperts, QuantLinear
from fp4pass.parallel.collectives import whole_size
from fp4pass.preferences import Preferences
from fp4pass.report import Layer, Report, dequantized
from fp4pass.state import PackedWeight

_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def packed_bytes(model: nn.Module) -> int:
    return sum(
        weight_bytes(module) for module in model.modules() if isinstance(module, PackedWeight)
    )


def report(model: nn.Module, dtype: torch.dtype, target: Target) -> Report:
    """The report that compiling would give. Raises if no backend can serve a layer."""
    layers, skipped = [], dict(dequantized(model))
    for name, module in model.named_modules():
        if isinstance(module, QuantLinear | QuantExperts):
            chosen = top_k(model, name) if isinstance(module, QuantExperts) else 1
            with naming(name):
                for problem in module.problems(dtype, chosen):
                    choice = Preferences.decode(module.preferences).choose(problem, target)
                    layers.append(Layer(name, problem.op, problem.format.name, choice))
        elif name and ".activation." not in name and is_layer(module):
            skipped.setdefault(name, "not quantized")
    return Report(target.arch.name, list(dict.fromkeys(layers)), list(skipped.items()))


def expert_count(experts: Any) -> int:
    """On all ranks together."""
    held = experts.num_experts if isinstance(experts, QuantExperts) else len(experts.down_proj)
    return whole_size(experts) or int(held)


def top_k(model: Any, name: str) -> int:
    """How many experts each token picks, according to the router or else to the config."""
    block = model.get_submodule(name.rpartition(".")[0])
    config = model.config.get_text_config()
    counts = [getattr(module, "top_k", None) for module in block.modules()]
    counts += [getattr(config, key, None) for key in _TOP_K_KEYS]
    total = expert_count(model.get_submodule(name))
    for count in counts:
        if isinstance(count, int) and 0 < count <= total:
            return count
    raise Error(f"{name}: config.json gives no valid num_experts_per_tok")
