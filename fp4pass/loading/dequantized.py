"""Layers that the checkpoint has quantized, but whose real weight the model needs."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from fp4pass.loading import layouts
from fp4pass.loading.inventory import listing
from fp4pass.report import DEQUANTIZED

log = logging.getLogger("fp4pass")


def mark(model: nn.Module, reasons: Mapping[str, str]) -> None:
    """Leave each reason with its module, for reports."""
    for name, reason in reasons.items():
        module = model.get_submodule(name)
        setattr(module, DEQUANTIZED, f"dequantized, as {reason}")
        module.register_load_state_dict_pre_hook(_dequantize_state)


def warn(reasons: Mapping[str, str]) -> None:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    for reason, layers in names.items():
        log.warning("fp4pass: dequantizing %s, as %s", listing(layers), reason)


def _dequantize_state(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Let `load_state_dict` take the state of a model in which this layer was packed."""
    if f"{prefix}weight_scale" in state and f"{prefix}weight" in state:
        leaves = (leaf for leaf in ("weight", *layouts.MARKERS) if prefix + leaf in state)
        tensors = {leaf: state.pop(prefix + leaf) for leaf in leaves}
        state[f"{prefix}weight"] = layouts.dequantize(tensors).to(
            module.get_parameter("weight").dtype
        )
