"""What an adapter cannot do on a packed layer. It is found before PEFT changes anything."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from peft import PeftType
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from fp4pass.integrations.peft import stand_ins
from fp4pass.kernels.errors import Error
from fp4pass.modules import QuantLinear
from fp4pass.parallel import collectives

# The initialisations that neither read nor change the base weight.
_INITIALISATIONS = (True, False, "gaussian", "orthogonal", "eva", "nora")
_UNPACKED = "target other layers, or leave this one in 16 bits"


def check(model: nn.Module, config: Any, is_target: Callable[[str], bool]) -> None:
    """Raise if the adapter needs more of a packed layer than to call it. Stand-ins are in place."""
    for name, stand_in in packed_layers(model):
        parameters = (f"{name}.{own}" for own, _ in stand_in.named_parameters(recurse=False))
        is_parameter_target = _has_match(parameters, getattr(config, "target_parameters", None))
        parts = name.split(".")
        with_parents = [".".join(parts[: depth + 1]) for depth in range(len(parts))]
        tokens = getattr(config, "trainable_token_indices", None)
        if _has_match(with_parents, getattr(config, "modules_to_save", None)):
            raise Error(f"modules_to_save cannot train {name}, which is packed; {_UNPACKED}")
        if isinstance(tokens, dict) and _has_match([name], tokens):
            raise Error(
                f"trainable_token_indices cannot train {name}, which is packed; {_UNPACKED}"
            )
        if isinstance(stand_in, stand_ins.Experts) and (is_parameter_target or is_target(name)):
            raise Error(
                f"this adapter is for the routed experts {name}, which are packed and take none; "
                "target other layers, such as 'q_proj' or 'shared_expert.up_proj'"
            )
        if is_parameter_target:
            raise Error(
                f"target_parameters cannot adapt {name}, which is packed; use target_modules"
            )
        if is_target(name):
            if method := _other_method(config):
                raise Error(f"{name} is packed and takes plain LoRA, not {method}; {_UNPACKED}")
            if reason := of_layer(model, name, stand_in):
                raise Error(f"{name} takes no adapter, as {reason}")


def packed_layers(model: nn.Module) -> Iterator[tuple[str, stand_ins.StandIn]]:
    """Each stand-in, under the name that the layer had before any adapter."""
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, stand_ins.StandIn):
            yield name.replace(".base_layer", ""), module


def of_layer(model: Any, name: str, stand_in: stand_ins.StandIn) -> str | None:
    """Why no adapter at all can wrap this layer."""
    packed = stand_in.packed
    if not isinstance(packed, QuantLinear):
        return "it is a block of packed experts"
    if collectives.whole_size(packed):
        return "it is split over ranks"
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if stand_in is (head.get_base_layer() if isinstance(head, BaseTunerLayer) else head):
        return f"PEFT stores the head's weight with the adapter, and this is packed; {_UNPACKED}"
    if type(packed).forward is not QuantLinear.forward and not _acts_on_last_axis(stand_in):
        return f"{type(packed).__name__} does not map in_features to out_features"
    return None


@torch.no_grad()
def _acts_on_last_axis(stand_in: Any) -> bool:
    try:
        out = stand_in.packed(stand_in.weight.new_zeros((1, 1, stand_in.in_features)))
    except (RuntimeError, IndexError, Error):  # it takes another shape
        return False
    return bool(out.shape == (1, 1, stand_in.out_features))


def _other_method(config: Any) -> str | None:
    """What makes this more than plain LoRA."""
    if config.peft_type != PeftType.LORA:
        return type(config).__name__
    for field in dataclasses.fields(config):
        if field.metadata.get("is_lora_variant") and getattr(config, field.name):
            return field.name
    if config.init_lora_weights not in _INITIALISATIONS:
        return f"init_lora_weights={config.init_lora_weights!r}"
    return None


def _has_match(names: Iterable[str], endings: Iterable[str] | None) -> bool:
    suffixes = tuple(f".{ending}" for ending in endings or ())
    return any(f".{name}".endswith(suffixes) for name in names)
