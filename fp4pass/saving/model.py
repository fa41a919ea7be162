"""`save_pretrained` for a transformers model with packed layers."""

import copy
import itertools
import os
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from fp4pass.kernels.errors import Error
from fp4pass.loading.stand_ins import BatchedExperts, GroupedLinear, QuantEmbedding
from fp4pass.modules import QuantExperts, QuantLinear
from fp4pass.saving import folder
from fp4pass.saving.compressed import Encoder
from fp4pass.state import PackedWeight, QuantLayer

Layers = dict[str, QuantLinear | QuantExperts]

# Arguments of transformers' method that we lack, and what to do instead. Its others concern only
# adapters and uploads.
_REFUSED = {
    "state_dict": "call load_state_dict first",
    "variant": "save to another folder",
    "push_to_hub": "call model.push_to_hub",
    "distributed_checkpoint": "save from one process",
}


def save(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    max_shard_size: int | str = folder.SHARD_SIZE,
    save_original_format: bool = True,
    **others: Any,
) -> None:
    """Write a compressed-tensors checkpoint. The model is left as it is."""
    for argument, advice in _REFUSED.items():
        if others.get(argument):
            raise Error(f"save_pretrained of a packed model takes no {argument}; {advice}")
    layers = _layers(model)
    if not is_main_process or (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        return
    config = _config(model)
    with torch.device("meta"):
        original = type(model)(copy.deepcopy(config))
    encoder = Encoder(original)
    plain, states = _states(model, layers)
    paths = {name: name for name in layers}
    # Codes cannot be rearranged as values are, and transformers also reads a model's own names.
    if save_original_format and not any(map(encoder.names.is_rearranged, layers)):
        paths = {name: encoder.names.on_disk(name) for name in layers}
        plain = revert_weight_conversion(original, plain)
    packed = (encoder.encode(name, paths[name], layers[name], states[name]) for name in layers)

    with folder.staged(save_directory) as staging:
        folder.write_shards(staging, itertools.chain(*packed, plain.items()), max_shard_size)
        config.quantization_config = encoder.config({key: t.dim() for key, t in plain.items()})
        if model.is_remote_code():
            custom_object_save(model, staging, config=config)
        config.save_pretrained(staging)
        if model.can_generate():
            model.generation_config.save_pretrained(staging)
    encoder.warn()


def _layers(model: nn.Module) -> Layers:
    """The packed layers. Their types must be exact, as a subclass computes something else."""
    layers: Layers = {}
    for name, module in model.named_modules(remove_duplicate=False):
        quantizer = getattr(module, "hf_quantizer", None)
        if quantizer is not None and not type(quantizer).__module__.startswith("fp4pass."):
            raise Error(f"cannot save a model that {type(quantizer).__name__} has quantized too")
        is_stack = type(module) is PackedWeight and name.rpartition(".")[0] in layers
        if (
            type(module) is QuantLinear
            or type(module) is QuantExperts
            or type(module) is BatchedExperts
        ):
            layers[name] = module
        elif (
            isinstance(module, PackedWeight | QuantLayer | GroupedLinear | QuantEmbedding)
            and not is_stack
        ):
            raise Error(
                f"cannot save {name}: compressed-tensors has no form for a {type(module).__name__}"
            )
    return layers


def _config(model: Any) -> Any:
    """A copy of the model's config as it is to be saved, but without quantization."""
    config = copy.deepcopy(model.config)
    for part in (config, *vars(config).values()):
        if isinstance(part, PreTrainedConfig):
            vars(part).pop("quantization_config", None)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    return config


def _states(model: Any, layers: Layers) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    """The model's state outside its packed layers, and that of each of them."""
    plain = {}
    states: dict[str, dict[str, Tensor]] = {name: {} for name in layers}
    for key, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise Error(f"cannot save {key}: it is offloaded, or on the meta device")
        if name := next((n for depth in (1, 2) if (n := key.rsplit(".", depth)[0]) in layers), ""):
            states[name][key.removeprefix(f"{name}.")] = tensor
        else:  # the experts' own activation is a copy of the original module
            plain[key.replace(".activation.family.", ".")] = tensor
    for key in model._keys_to_ignore_on_save or ():
        plain.pop(key, None)
    return remove_tied_weights_from_state_dict(plain, model), states
