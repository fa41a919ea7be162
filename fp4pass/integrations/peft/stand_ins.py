"""Weightless modules that take the place of packed ones while PEFT adds an adapter.

PEFT picks its targets by their classes and their parameters' names. With these in place, a config
means the same layers as on the 16-bit model, and PEFT never holds a packed weight.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from fp4pass import torch_private
from fp4pass.modules import QuantExperts, QuantLinear


class StandIn(nn.Module):
    packed: QuantLinear | QuantExperts

    def _stand_for(self, packed: QuantLinear | QuantExperts) -> None:
        vars(self)["packed"] = packed  # not a child, so that PEFT does not look inside
        self.to_freeze = nn.ParameterList(packed.parameters())
        self.train(packed.training)


class Linear(StandIn, nn.Linear):
    def __init__(self, packed: QuantLinear, dtype: torch.dtype) -> None:
        super().__init__(packed.in_features, packed.out_features, device="meta")
        self.weight = nn.Parameter(packed.weight.new_empty(0, dtype=dtype))
        self.register_parameter("bias", packed.bias)
        self._stand_for(packed)
        # Later on, PEFT would otherwise give an adapter the weight's type, which may be FP8.
        vars(packed)["compute_dtype"] = dtype


class Experts(StandIn):
    def __init__(self, packed: QuantExperts) -> None:
        super().__init__()
        for name in ("up_proj" if packed.gate_proj is None else "gate_up_proj", "down_proj"):
            empty = torch.empty(0, device=packed.down_proj.weight.device)
            self.register_parameter(name, nn.Parameter(empty))
        self._stand_for(packed)


@contextlib.contextmanager
def standing_in(model: nn.Module) -> Iterator[None]:
    """At the end, each packed layer is wherever its stand-in has been moved to."""
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    dtype = next(floats, torch.get_default_dtype())
    try:
        _replace(model, QuantLinear, lambda packed: Linear(packed, dtype))
        _replace(model, QuantExperts, Experts)
        yield
    finally:
        _replace(model, StandIn, lambda stand_in: stand_in.packed)


def _replace(model: nn.Module, kind: type, replacement: Callable[..., nn.Module]) -> None:
    """A module that has several names gets one replacement."""
    new = {module: replacement(module) for module in model.modules() if isinstance(module, kind)}
    for parent in list(model.modules()):
        children = torch_private.children(parent)
        children.update({name: new[child] for name, child in children.items() if child in new})
