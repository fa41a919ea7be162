"""The choice for each packed layer of a model, without tracing the model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fp4pass.kernels.errors import Error
from fp4pass.loading.layers import is_layer, naming
from fp4pass.lowering.targets import Target
from fp4pass.modules import QuantExperts, QuantLinear
from fp4pass.parallel.collectives import whole_size
from fp4pass.preferences import Preferences
from fp4pass.report import Layer, Report
from fp4pass.state import QuantLayer

_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


@dataclass(frozen=True)
class Rank:
    """What one process of a split model would hold."""

    report: Report
    weight_bytes: int
    packed_bytes: int  # the part of those that is in packed layers


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def packed_bytes(model: nn.Module) -> int:
    return sum(weight_bytes(module) for module in model.modules() if isinstance(module, QuantLayer))


def report(model: nn.Module, dtype: torch.dtype, target: Target) -> Report:
    """The report that compiling would give. Raises if no backend can serve a layer."""
    layers, skipped = [], []
    for name, module in model.named_modules():
        if isinstance(module, QuantLinear | QuantExperts):
            top_k = _top_k(model, name) if isinstance(module, QuantExperts) else 1
            with naming(name):
                for problem in module.problems(dtype, top_k):
                    choice = Preferences.decode(module.preferences).choose(problem, target)
                    layers.append(Layer(name, problem.op, problem.format.name, choice))
        elif name and ".activation." not in name and is_layer(module):
            skipped.append((name, "not quantized"))
    return Report(target.arch.name, list(dict.fromkeys(layers)), skipped)


def _top_k(model: Any, name: str) -> int:
    """How many experts each token picks, according to the router or else to the config."""
    block = model.get_submodule(name.rpartition(".")[0])
    config = model.config.get_text_config()
    counts = [getattr(module, "top_k", None) for module in block.modules()]
    counts += [getattr(config, key, None) for key in _TOP_K_KEYS]
    experts = model.get_submodule(name)
    for count in counts:
        if isinstance(count, int) and 0 < count <= (whole_size(experts) or experts.num_experts):
            return count
    raise Error(f"{name}: config.json gives no valid num_experts_per_tok")
