"""`save_pretrained` for a diffusers model with packed layers.

diffusers reads no compressed-tensors, so the state is written as it is. The config names fp4pass as
its method, which diffusers refuses unless `fp4pass.register()` was called.
"""

import json
import os
from typing import Any

from fp4pass.kernels.errors import Error
from fp4pass.modules import QuantLinear
from fp4pass.saving import folder
from fp4pass.state import PackedWeight

_STEM = "diffusion_pytorch_model"


def save(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    max_shard_size: int | str = folder.SHARD_SIZE,
    safe_serialization: bool = True,
    **others: Any,
) -> None:
    if refused := [name for name, value in others.items() if value]:
        raise Error(f"save_pretrained of a packed model takes no {refused[0]}")
    if not safe_serialization:
        raise Error("a packed model is saved only as safetensors")
    if getattr(model, "peft_config", None):
        raise Error("this model has an adapter; save that with save_lora_adapter, and unload it")
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
        raise Error(f"cannot save a model that {type(quantizer).__name__} has quantized too")
    layers = {
        name: _scheme(name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedWeight)
    }
    state = model.state_dict()
    if absent := [key for key, tensor in state.items() if tensor.is_meta]:
        raise Error(f"cannot save {absent[0]}: it is offloaded, or on the meta device")
    if not is_main_process:
        return
    config = json.loads(model.to_json_string())
    config["quantization_config"] = {"quant_method": "fp4pass", "layers": layers}
    with folder.staged(save_directory, _STEM) as staging:
        folder.write_shards(staging, state.items(), max_shard_size, _STEM)
        (staging / model.config_name).write_text(json.dumps(config, indent=2) + "\n")


def _scheme(name: str, layer: PackedWeight) -> dict[str, Any]:
    if not isinstance(layer, QuantLinear) or not type(layer).__module__.startswith("fp4pass."):
        raise Error(f"cannot save {name}: a {type(layer).__name__} would not be read back as one")
    if layer.weight_scale_2 is not None and layer.format != "nvfp4":
        raise Error(f"cannot save {name}: only nvfp4 is stored with a global scale")
    is_static = layer.input_scale is not None
    return {"format": layer.format, "input_scheme": layer.input_scheme, "static": is_static}
