"""Makes a shadow follow its model's PEFT adapters, so that a switch of LoRA compiles nothing.

Each plain LoRA layer of the shadow has one adapter of its own, of the model's largest rank.
The active ones are copied into it side by side, scaled, and padded with zeros:

    A = [A1; A2; 0]     B = [s1 B1, s2 B2, 0]     so that B A = s1 B1 A1 + s2 B2 A2

PEFT is imported here only if the caller has imported it, since otherwise there are no adapters.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass.kernels.errors import Error

_OWN = "active"


def unwrapped(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, and any other model as it is."""
    if not (peft := sys.modules.get("peft")) or not isinstance(model, peft.PeftModel):
        return model
    if (config := model.active_peft_config).peft_type != peft.PeftType.LORA:
        raise Error(f"of PEFT's adapters only LoRA can be decoded, not {type(config).__name__}")
    return model.get_base_model()


def check(model: Any) -> None:
    """Refuse adapters that depend on what `PeftModel.generate` does around the model's passes."""
    # For prompt tuning and the like, it lends the model a method of its own.
    unwrapped(getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", None))
    for config in getattr(model, "peft_config", {}).values():
        if getattr(config, "alora_invocation_tokens", None):
            raise Error("an adapter with alora_invocation_tokens cannot be decoded")


class Adapters:
    """The adapters of a model, as its shadow has them."""

    def __init__(self, model: nn.Module, shadow: nn.Module) -> None:
        self._pairs: list[tuple[Any, Any]] = []  # a LoRA layer, and its twin in the shadow
        self._others: list[Any] = []  # whose twins stay as they were made
        if sys.modules.get("peft"):
            from peft.tuners.tuners_utils import BaseTunerLayer
            from peft.utils import AuxiliaryTrainingWrapper

            for name, layer in model.named_modules():
                if _is_plain_lora(layer):
                    self._pairs.append((layer, shadow.get_submodule(name)))
                elif isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
                    self._others.append(layer)
        for layer, twin in self._pairs:
            _give_own_adapter(twin, max([*_ranks(layer, layer.lora_A), _active_rank(layer)]))
        self._settings_of_others = list(map(_settings, self._others))
        self._copied: tuple[list[Any], Tensor] | None = None
        self.refresh()

    def is_stale(self) -> bool:
        """Whether the model's adapters were switched in a way that needs a new shadow."""
        return self._settings_of_others != list(map(_settings, self._others)) or any(
            layer.merged or _active_rank(layer) > twin.lora_A[_OWN].out_features
            for layer, twin in self._pairs
        )

    def refresh(self) -> bool:
        """Copy the active adapters, and return whether the shadow may now compute something else.

        Values are compared, since PEFT swaps weights through `.data`, which leaves no trace.
        """
        if not self._pairs:
            return bool(self._others)
        settings = [_settings(layer) for layer, _ in self._pairs]
        weights = [
            matrices[name].weight.flatten()
            for layer, _ in self._pairs
            for name in _active(layer)
            for matrices in (layer.lora_A, layer.lora_B)
        ]
        values = torch.cat(weights) if weights else torch.empty(0)
        if self._copied and self._copied[0] == settings and torch.equal(self._copied[1], values):
            return bool(self._others)
        for layer, twin in self._pairs:
            _copy_active(layer, twin.lora_A[_OWN].weight, twin.lora_B[_OWN].weight)
        self._copied = settings, values
        return True


def _is_plain_lora(layer: nn.Module) -> bool:
    from peft.tuners import lora

    if type(layer) is not lora.Linear or not layer.lora_A:
        return False
    return not (layer.lora_variant or layer.merged or any(layer.lora_bias.values()))


def _active(layer: Any) -> list[str]:
    names = [] if layer.disable_adapters else layer.active_adapters
    return [name for name in names if name in layer.lora_A]


def _ranks(layer: Any, names: Any) -> list[int]:
    return [len(layer.lora_A[name].weight) for name in names]


def _active_rank(layer: Any) -> int:
    return sum(_ranks(layer, _active(layer)))


def _settings(layer: Any) -> tuple[Any, ...]:
    """What decides a layer's result besides its tensors."""
    scales = {name: float(scale) for name, scale in vars(layer).get("scaling", {}).items()}
    merged = list(vars(layer).get("merged_adapters", ()))
    return list(layer.active_adapters), layer.disable_adapters, merged, scales


def _give_own_adapter(twin: Any, rank: int) -> None:
    weights = [matrix.weight for matrix in twin.lora_A.values()]
    dtype = functools.reduce(torch.promote_types, (weight.dtype for weight in weights))

    def matrix(inputs: int, outputs: int) -> nn.ModuleDict:
        linear = nn.Linear(inputs, outputs, bias=False, device="meta", dtype=dtype)
        return nn.ModuleDict({_OWN: linear.to_empty(device=weights[0].device)})

    twin.lora_A, twin.lora_B = matrix(twin.in_features, rank), matrix(rank, twin.out_features)
    twin.lora_dropout, twin.scaling = nn.ModuleDict({_OWN: nn.Identity()}), {_OWN: 1}
    twin.enable_adapters(True)
    twin.set_adapter(_OWN, inference_mode=True)


def _copy_active(layer: Any, a: Tensor, b: Tensor) -> None:
    a.zero_()
    b.zero_()
    names, start = _active(layer), 0
    for name, rank in zip(names, _ranks(layer, names), strict=True):
        a[start : start + rank] = layer.lora_A[name].weight
        b[:, start : start + rank] = layer.lora_B[name].weight * layer.scaling[name]
        start += rank
