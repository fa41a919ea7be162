"""`register`: transformers' `from_pretrained`, and so `pipeline`, load FP4 and FP8 packed.

transformers has no quantizer for several producers, and a quantizer cannot see how a checkpoint's
tensors are grouped before they are read. So the method itself is wrapped.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.integrations.accelerate import check_and_set_device_map
from transformers.integrations.peft import maybe_load_adapters
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.hub import cached_file

from fp4pass import imports
from fp4pass.kernels.errors import Error
from fp4pass.loading import architecture, files, model, producers
from fp4pass.loading.architecture import Wanted
from fp4pass.loading.files import Folder, Hub
from fp4pass.loading.schemes import Unsupported

log = logging.getLogger("fp4pass")

_HUB = ("token", "cache_dir", "subfolder", "local_files_only", "force_download")
# With one of these, the caller has asked transformers for a way of loading that is its own.
_THEIRS = ("state_dict", "gguf_file", "quantization_config")
# These make no difference to a safetensors checkpoint whose class is already chosen.
_NO_EFFECT = (
    *("trust_remote_code", "code_revision", "use_safetensors", "weights_only", "disable_mmap"),
    *("low_cpu_mem_usage", "offload_buffers", "offload_state_dict", "name_or_path"),
)


def register() -> None:
    """From now on, `from_pretrained` loads an FP4 or FP8 checkpoint as `fp4pass.load` does.

    That holds for transformers and for diffusers. Other checkpoints load as before.
    Calling this again changes nothing.
    """
    wrap(PreTrainedModel, _model)
    wrap(AutoConfig, _config)
    imports.import_after(
        "diffusers.models.modeling_utils", "fp4pass.loading.diffusion.registration"
    )


def wrap(owner: Any, ours: Callable[..., Any]) -> None:
    """Make the class's `from_pretrained` try `ours` first, which gives None to pass."""
    theirs = vars(owner)["from_pretrained"].__func__
    if hasattr(theirs, "loads_packed"):
        return

    @functools.wraps(theirs)
    def from_pretrained(
        cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        source = pretrained_model_name_or_path
        if source is None or any(kwargs.get(key) is not None for key in _THEIRS):
            return theirs(cls, source, *args, **kwargs)
        return ours(cls, source, args, dict(kwargs)) or theirs(cls, source, *args, **kwargs)

    from_pretrained.loads_packed = True  # type: ignore[attr-defined]
    owner.from_pretrained = classmethod(from_pretrained)


def _model(cls: type, source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The packed model; None if the checkpoint is one for transformers."""
    where = whereabouts(kwargs)
    adapter_kwargs = dict(kwargs.pop("adapter_kwargs", None) or {})
    adapter, source, adapter_kwargs = maybe_load_adapters(source, dict(where), **adapter_kwargs)  # type: ignore[arg-type]
    adapter_name = kwargs.pop("adapter_name", "default")
    wants_info = kwargs.pop("output_loading_info", False)
    fields, modelopt = (
        json_file(source, files.CONFIG, where),
        json_file(source, files.MODELOPT_CONFIG, where),
    )
    try:
        if producers.declaration(fields, modelopt) is producers.UNQUANTIZED:
            return None
        if args:
            raise Error("from_pretrained of a packed model takes no more positional arguments")
        loaded = _load(cls, source, where, kwargs)
    except Unsupported as error:
        if producers.settings(fields).word("quant_method") not in AUTO_QUANTIZER_MAPPING:
            raise
        log.warning("fp4pass: leaving %s to transformers, as %s", source, error)
        return None
    if adapter is not None:
        loaded.load_adapter(adapter, adapter_name=adapter_name, adapter_kwargs=adapter_kwargs)
    # Anything else that transformers would list is an error, or has had a warning.
    nothing: dict[str, Any] = {
        f"{kind}_keys": set() for kind in ("missing", "unexpected", "mismatched")
    }
    return (loaded, nothing | {"error_msgs": []}) if wants_info else loaded


def _load(cls: type, source: Any, where: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    rest = effective(kwargs)
    config, generation = rest.pop("config", None), rest.pop("generation_config", None)
    if config is not None and not isinstance(config, PreTrainedConfig):
        config = AutoConfig.from_pretrained(config, **where)
    old_dtype = rest.pop("torch_dtype", None)
    dtype = rest.pop("dtype", None) or old_dtype
    device_map = check_and_set_device_map(rest.pop("device_map", None)) or "cpu"
    devices = model.devices(None, None, device_map, rest.pop("max_memory", None))
    given = {key: value for key, value in rest.items() if value is not None}
    loaded = model.load(folder_of(source, kwargs), Wanted(cls, config), devices, dtype, given)
    if generation is not None:
        loaded.generation_config = generation
    return loaded


def _config(cls: type, source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The config of a quantized checkpoint whose `model_type` only `fp4pass.load` can place."""
    if Path(source).is_file():
        return None
    fields = json_file(source, files.CONFIG, whereabouts(kwargs))
    if fields.get("model_type") in transformers.CONFIG_MAPPING or kwargs.get("trust_remote_code"):
        return None
    kind = architecture.named_config(fields)
    if kind is None or not producers.settings(fields).values:
        return None
    fields, unused = PreTrainedConfig.get_config_dict(source, **kwargs)
    fields.pop("auto_map", None)
    return kind.from_dict(
        fields | {"model_type": kind.model_type}, name_or_path=str(source), **unused
    )


def effective(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that say how to load a checkpoint, rather than where it is."""
    others = (*whereabouts(kwargs), *_NO_EFFECT)
    return {key: value for key, value in kwargs.items() if key not in others and key[0] != "_"}


def folder_of(source: Any, kwargs: dict[str, Any]) -> Folder:
    revision = kwargs.get("_commit_hash") or kwargs.get("revision")
    hub = Hub(**{key: kwargs[key] for key in _HUB if kwargs.get(key) is not None})
    return Folder(source, None if Path(source).is_dir() else revision, hub)


def whereabouts(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in (*_HUB, "revision") if key in kwargs}


def json_file(source: Any, name: str, where: dict[str, Any]) -> dict[str, Any]:
    """Empty if the file cannot be had. transformers then says why, if it needs the file too."""
    path = cached_file(
        source,
        name,
        **where,
        _raise_exceptions_for_gated_repo=False,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return {} if path is None else files.read_json(Path(path))
