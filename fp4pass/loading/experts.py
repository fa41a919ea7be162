"""Reads the shapes and activation of a transformers MoE block, and builds its `QuantExperts`.

This goes by the attributes of transformers' experts interface, and so needs no import of it.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass.kernels import reference
from fp4pass.loading.layouts import Projection
from fp4pass.modules import QuantExperts

# What each expert's projections are called on disk.
ROLES = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}
JOINED = "gate_up"  # the role of a projection that holds both
_STACKS = ("gate_up_proj", "up_proj", "down_proj")
PARAMETERS = (*_STACKS, *(f"{stack}_bias" for stack in _STACKS))


def is_experts(module: nn.Module) -> bool:
    flags = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate")
    return all(hasattr(module, flag) for flag in flags)


def has_stacks(module: nn.Module) -> bool:
    """Whether this holds experts, with or without transformers' interface for them."""
    if is_experts(module):
        return True
    names = ("gate_up_proj", "down_proj")
    stacks = (getattr(module, name, None) for name in names)
    are_stacks = all(isinstance(stack, Tensor) and stack.dim() == 3 for stack in stacks)
    return are_stacks and module.state_dict().keys() <= set(names)


def described(module: Any) -> Any:
    """`module`, or for experts that lack the interface, a copy with a guess at its attributes."""
    if is_experts(module) or not has_stacks(module):
        return module
    guess = copy.copy(module)
    guess.has_gate, guess.has_bias, guess.is_concatenated = True, False, True
    _, rows, columns = module.down_proj.shape
    guess.is_transposed = module.gate_up_proj.shape[1:] == (columns, 2 * rows)
    if not hasattr(module, "_apply_gate"):
        guess._apply_gate = functools.partial(_usual_gate, getattr(module, "act_fn", nn.SiLU()))
    return guess


def _usual_gate(activation: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return activation(gate) * up


def refusal(module: Any) -> str | None:
    """Why `QuantExperts` cannot stand in for these experts."""
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises the output of each expert"
    for name, _ in module.named_parameters(recurse=False):
        if name not in PARAMETERS:
            return f"it has a parameter {name} besides its projections"
    return None


def split(module: Any, gate_up: Tensor) -> dict[str, Tensor]:
    """Views of the gate and up rows of [E, 2I, ...]."""
    if module.is_concatenated:
        return dict(zip(("gate", "up"), gate_up.chunk(2, 1), strict=True))
    return {"gate": gate_up[:, 0::2], "up": gate_up[:, 1::2]}


def weights(module: Any) -> dict[str, Tensor]:
    """Each projection as an [E, N, K] view."""
    stacks = _stacks(module, "")
    if module.is_transposed:
        stacks = [stack.mT for stack in stacks]
    return _by_role(module, *stacks)


def biases(module: Any) -> dict[str, Tensor]:
    return _by_role(module, *_stacks(module, "_bias")) if module.has_bias else {}


def _stacks(module: Any, suffix: str) -> list[Tensor]:
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return [getattr(module, name + suffix).detach() for name in names]


def _by_role(module: Any, first: Tensor, down: Tensor) -> dict[str, Tensor]:
    return {**(split(module, first) if module.has_gate else {"up": first}), "down": down}


def pack(
    module: nn.Module, projections: Mapping[str, Projection], kind: type[QuantExperts]
) -> QuantExperts:
    """The replacement for `module`, which is left as it is."""
    own = OwnActivation(module)
    known = _identify(own, "gate" in projections, projections["down"].weight.shape[-1])
    return block_of(projections, known or own, kind)


def block_of(
    projections: Mapping[str, Projection],
    activation: str | nn.Module,
    kind: type[QuantExperts] = QuantExperts,
) -> QuantExperts:
    gate, up, down = projections.get("gate"), projections["up"], projections["down"]
    return kind(
        gate.weight if gate else None,
        up.weight,
        down.weight,
        activation,
        gate_bias=gate.bias if gate else None,
        up_bias=up.bias,
        down_bias=down.bias,
    )


class OwnActivation(nn.Module):
    """An activation that our kernels lack, run by a weightless copy of the experts module."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        dropped = (getattr(module, name, None) for name in PARAMETERS)
        memo: dict[int, Any] = {id(tensor): None for tensor in dropped if tensor is not None}
        if hasattr(module, "config"):
            memo[id(module.config)] = module.config
        self.family: Any = copy.deepcopy(module, memo)

    def forward(self, gate: Tensor | None, up: Tensor) -> Tensor:
        if gate is None:
            out: Tensor = self.family.act_fn(up)
        elif self.family.is_concatenated:
            out = self.family._apply_gate(torch.cat((gate, up), -1))
        else:
            out = self.family._apply_gate(torch.stack((gate, up), -1).flatten(-2))
        return out


def _identify(own: OwnActivation, gated: bool, width: int) -> str | None:
    """The name of our activation that computes the same, from 1e-3 to infinity and on NaN."""
    if next(own.parameters(), None) is not None or next(own.buffers(), None) is not None:
        return None  # what it computes can change
    magnitudes = torch.logspace(-3, 9, 73, dtype=torch.float32, device="cpu")
    odd = magnitudes.new_tensor([0, torch.inf, -torch.inf, torch.nan])
    values = torch.cat((-magnitudes, magnitudes, odd))
    pairs = torch.cartesian_prod(values, values)
    rows = torch.arange(len(pairs) + -len(pairs) % width, device="cpu").view(-1, width)
    gate, up = pairs[rows % len(pairs)].unbind(-1)

    def evaluate(function: Callable[..., Tensor], *args: str) -> Tensor:
        return function(*args, gate.clone() if gated else None, up.clone())

    theirs = evaluate(own)
    tolerance = 1e-5 * theirs.abs() + 2e-6 * (
        up.abs().nan_to_num(1, 1).clamp(min=1) if gated else 1
    )
    for name in reference.ACTIVATIONS:
        if gated or name != "swiglu_oss":
            ours = evaluate(reference.activate, name)
            close = (ours - theirs).abs() <= tolerance
            if torch.where(theirs.isfinite(), close, ~ours.isfinite()).all():
                return name
    return None
