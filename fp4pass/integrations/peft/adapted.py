"""Which layers of a model that already has adapters can be packed. This does not import PEFT."""

from typing import Any

_LORA = "peft.tuners.lora.layer", "Linear"


def refusal(model: Any, name: str) -> str | None:
    """Why the layer `name` must stay as it is, if it lies inside one of PEFT's layers."""
    parts = name.split(".")
    for depth in range(len(parts)):
        parent = model.get_submodule(".".join(parts[:depth]))
        if not hasattr(type(parent), "adapter_layer_names"):
            continue
        if parts[depth] != "base_layer":
            return "it is part of an adapter"
        is_lora = (type(parent).__module__, type(parent).__name__) == _LORA
        if not is_lora or parent.lora_variant or parent.merged:
            return "its adapter is not plain, unmerged LoRA"
        if hasattr(model, "get_output_embeddings") and parent is model.get_output_embeddings():
            return "PEFT stores the head's weight with its adapter"
    return None
