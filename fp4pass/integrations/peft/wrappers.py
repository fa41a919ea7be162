"""Wraps four methods of PEFT's, on being imported. Without packed layers they do what they did."""

import functools
from typing import Any

from peft.tuners import AdaptionPromptModel, lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn
from transformers.utils.versions import require_version

from fp4pass.integrations.peft import stand_ins
from fp4pass.kernels.errors import Error
from fp4pass.state import QuantLayer


def _injecting(original: Any) -> Any:
    @functools.wraps(original)
    def inject_adapter(tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(module, QuantLayer) for module in model.modules()):
            return original(tuner, model, *args, **kwargs)
        # Only now, so that an older PEFT can still be used on other models.
        require_version("peft>=0.22", "Adapters on packed layers need a newer PEFT.")
        from fp4pass.integrations.peft import injection

        return injection.inject(original, tuner, model, *args, **kwargs)

    return inject_adapter


def _with_stand_ins(original: Any) -> Any:
    @functools.wraps(original)
    def add_adapter(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with stand_ins.standing_in(tuner.model):
            return original(tuner, *args, **kwargs)

    return add_adapter


def _refusing_to_merge(original: Any) -> Any:
    @functools.wraps(original)
    def checked(owner: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for layer in owner.modules():
            if isinstance(layer, BaseTunerLayer) and isinstance(layer.get_base_layer(), QuantLayer):
                raise Error(
                    "an adapter cannot be merged into packed weights, as rounding them again would "
                    "lose much of it; run it unmerged, or merge it into the 16-bit model and "
                    "quantize that"
                )
        return original(owner, *args, **kwargs)

    return checked


for _owner, _name, _wrap in (
    (BaseTuner, "inject_adapter", _injecting),
    (AdaptionPromptModel, "add_adapter", _with_stand_ins),  # it asks a weight for its dtype
    (BaseTuner, "_check_merge_allowed", _refusing_to_merge),  # before any layer is merged
    (lora.Linear, "merge", _refusing_to_merge),  # which diffusers calls directly
):
    setattr(_owner, _name, _wrap(getattr(_owner, _name)))
