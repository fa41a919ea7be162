"""Loading and planning. Both pack a weightless model first, so most faults show before any read."""

import copy
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils.logging import tqdm

from fp4pass.kernels.errors import Error
from fp4pass.loading import bypasses, files, inventory, planning, schemes
from fp4pass.loading.files import Folder, Stored
from fp4pass.loading.layers import Layer, naming, slots
from fp4pass.loading.quantizer import PackedConfig
from fp4pass.loading.skeleton import Skeleton
from fp4pass.lowering.targets import CPU, Arch, Target, arch_of
from fp4pass.options import Options
from fp4pass.packing import best_layout
from fp4pass.report import Report

log = logging.getLogger("fp4pass")

# Cast by a parent, packed codes would pass for weights. Any other use fails on their type, and
# is often in a branch that inference never takes.
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_META = torch.device("meta")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int | None,
    dtype: torch.dtype | str | None,
    revision: str | None,
    options: Options,
) -> PreTrainedModel:
    if options.inductor:
        raise Error(
            "mode and Inductor's options have no effect on load; give them to torch.compile"
        )
    device = _device(device)
    folder = Folder(source, revision)
    skeleton = _skeleton(folder)
    dtype = _dtype(dtype, skeleton.config, arch_of(device))
    with folder.tensors() as tensors:
        found = inventory.take(skeleton, tensors)
        layers = _stored_layers(skeleton, found)
        _rehearse(skeleton, layers, dtype, options.target(device), options)
        model: PreTrainedModel = _load_unpacked(
            folder, skeleton, found.plain, layers, device, dtype
        )
        progress = tqdm(layers, desc="Loading packed weights", disable=None if layers else True)
        _install(model, progress, device, dtype, options.target(device), options)
    if found.unused:
        parts = inventory.listing({".".join(name.split(".")[:2]) for name in found.unused})
        kind, count = type(model).__name__, len(found.unused)
        log.warning("fp4pass: %s does not use %d tensors under %s", kind, count, parts)
    model.name_or_path = model.config.name_or_path = folder.source
    return model


def plan(source: str, options: Options) -> Report:
    """From the headers of local weights if there are any, and otherwise from the config."""
    folder = Folder(source)
    skeleton = _skeleton(folder)
    target = options.target(_device(None))
    dtype = _dtype(None, skeleton.config, target.arch)
    if not folder.has_weights():
        return _rehearse(skeleton, _declared_layers(skeleton), dtype, target, options)
    with folder.tensors() as tensors:
        layers = _stored_layers(skeleton, inventory.take(skeleton, tensors))
        return _rehearse(skeleton, layers, dtype, target, options)


def _skeleton(folder: Folder) -> Skeleton:
    config = folder.json(files.CONFIG)
    return Skeleton(config, schemes.declaration(config, folder.json(files.MODELOPT_CONFIG)))


def _layer(skeleton: Skeleton, name: str, tensors: Mapping[str, Stored] | None) -> Layer:
    roles = slots(skeleton.modules[name])
    return Layer(name, {role: skeleton.scheme(name, role) for role in roles}, tensors)


def _stored_layers(skeleton: Skeleton, found: inventory.Inventory) -> list[Layer]:
    return [_layer(skeleton, name, tensors) for name, tensors in found.packed.items()]


def _declared_layers(skeleton: Skeleton) -> list[Layer]:
    layers = (_layer(skeleton, name, None) for name in skeleton.layers())
    return [layer for layer in layers if any(layer.declared.values())]


def _install(
    model: Any,
    layers: Iterable[Layer],
    device: torch.device,
    dtype: torch.dtype,
    target: Target,
    options: Options,
) -> None:
    for layer in layers:
        packed = layer.build(model.get_submodule(layer.name), device, dtype, options.preferences)
        with naming(layer.name):
            packed.set_layout(best_layout(packed, dtype, target, options.preferences))
        model.set_submodule(layer.name, packed)


def _rehearse(
    skeleton: Skeleton,
    layers: Sequence[Layer],
    dtype: torch.dtype,
    target: Target,
    options: Options,
) -> Report:
    """Pack the skeleton itself, and choose a kernel for each layer."""
    for layer in layers:
        for reader, attribute in bypasses.weight_uses(skeleton.model, layer.name, "weight"):
            if attribute in _CASTS:
                raise Error(f"{layer.name} is quantized, but {reader} reads its weight directly")
    _install(skeleton.model, layers, _META, dtype, target, options)
    return planning.report(skeleton.model, dtype, target)


def _load_unpacked(
    folder: Folder,
    skeleton: Skeleton,
    tensors: Mapping[str, Stored],
    layers: Sequence[Layer],
    device: torch.device,
    dtype: torch.dtype,
) -> Any:
    """The model with every weight but those of `layers`, which stay on the meta device."""
    try:
        model, info = skeleton.model_class.from_pretrained(
            None,
            config=copy.deepcopy(skeleton.config),
            state_dict={name: tensor.lazy() for name, tensor in tensors.items()},
            quantization_config=PackedConfig(layer.name for layer in layers) if layers else None,
            generation_config=_generation_config(folder),
            dtype=dtype,
            device_map={"": device},
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # such as unquantized experts that do not stack
        raise Error(f"transformers could not load the unquantized weights: {error}") from error
    if faulty := {*info["missing_keys"], *info["unexpected_keys"]}:
        raise Error(f"the checkpoint and the model do not agree on {inventory.listing(faulty)}")
    # Under a quantizer, some releases of transformers take a tensor of any shape without a word.
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    shapes |= {name: shape for name, shape, _ in info["mismatched_keys"]}
    for name, tensor in skeleton.model.state_dict().items():
        if shapes.get(name, tensor.shape) != tensor.shape:
            raise Error(
                f"the checkpoint gives {name} the shape {list(shapes[name])}, "
                f"but the model needs {list(tensor.shape)}"
            )
    return model


def _generation_config(folder: Folder) -> GenerationConfig | None:
    if not (fields := folder.json(files.GENERATION_CONFIG)):
        return None
    try:
        return GenerationConfig.from_dict(fields)
    except (TypeError, ValueError, AttributeError) as error:
        raise Error(f"{files.GENERATION_CONFIG} is not valid: {error}") from None


def _device(given: torch.device | str | int | None) -> torch.device:
    if given is None:
        given = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise Error(f"device must be 'cpu', 'cuda' or one such as 'cuda:1', not {given!r}")
    if device.type == "cpu":
        return device
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise Error(f"there is no device {device}: torch sees {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _dtype(given: torch.dtype | str | None, config: Any, arch: Arch) -> torch.dtype:
    if given is not None and given != "auto":
        if (name := str(given).removeprefix("torch.")) not in _DTYPES:
            raise Error(f"dtype must be one of {', '.join(_DTYPES)}, not {given!r}")
        return _DTYPES[name]
    stored = _DTYPES.get(str(config.dtype).removeprefix("torch."), torch.bfloat16)
    if arch == CPU:
        return stored
    return torch.bfloat16 if arch.has("bf16") and stored != torch.float16 else torch.float16
