"""Wraps diffusers' `from_pretrained` on being imported, which `register` arranges."""

from typing import Any

import torch
from diffusers.models.modeling_utils import ModelMixin

from fp4pass.kernels.errors import Error
from fp4pass.loading import files, model, producers, registration
from fp4pass.loading.diffusion import folders

_REFUSED = ("variant", "parallel_config", "use_flashpack", "ignore_mismatched_sizes")


def _model(cls: type, source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The packed model; None if the checkpoint is one for diffusers."""
    where = {k: v for k, v in registration.whereabouts(kwargs).items() if v is not None}
    settings = producers.settings(registration.json_file(source, files.CONFIG, where))
    method = settings.word("quant_method")
    # diffusers has a quantizer named "modelopt" too, for what it has saved itself.
    if args or not (method == "fp4pass" or (method == "modelopt" and settings.word("quant_algo"))):
        return None
    rest = {k: v for k, v in registration.effective(kwargs).items() if v is not None}
    for name in _REFUSED:
        if rest.pop(name, None):
            raise Error(f"from_pretrained of a packed model takes no {name}")
    rest.pop("offload_folder", None)  # which is for a device_map with "disk"
    wants_info = rest.pop("output_loading_info", False)
    dtype = rest.pop("dtype", rest.pop("torch_dtype", torch.float32))
    devices = model.devices(None, None, rest.pop("device_map", "cpu"), None)
    rest.pop("max_memory", None)  # a pipeline has chosen the device by it
    loaded = folders.load(registration.folder_of(source, kwargs), cls, devices, dtype, rest)
    kinds = ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")
    return (loaded, {kind: [] for kind in kinds}) if wants_info else loaded


registration.wrap(ModelMixin, _model)
