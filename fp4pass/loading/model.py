"""Loads a model, or plans its kernels.

Both first pack a weightless model on the meta device, so most errors show before any weight is
read.
"""

import copy
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils.logging import tqdm

from fp4pass.integrations import linear_attention
from fp4pass.kernels.errors import Error
from fp4pass.loading import bypasses, files, inventory, planning, schemes, split, spreading
from fp4pass.loading.files import Folder, Stored
from fp4pass.loading.layers import Layer, naming, slots
from fp4pass.loading.quantizer import PackedConfig, resize
from fp4pass.loading.shards import Shard
from fp4pass.loading.skeleton import Skeleton
from fp4pass.loading.spreading import Placement
from fp4pass.lowering.targets import CPU, Arch, Target, arch_of
from fp4pass.options import Options
from fp4pass.parallel import ranks
from fp4pass.report import Report

log = logging.getLogger("fp4pass")

# A parent that casts a layer's weight would silently take packed codes for values, so it is
# refused. Any other use fails on their dtype, and is often in a branch that inference never takes.
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_META = torch.device("meta")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int | None,
    dtype: torch.dtype | str | None,
    revision: str | None,
    options: Options,
    device_mesh: DeviceMesh | None = None,
    device_map: str | None = None,
) -> PreTrainedModel:
    if options.inductor or options.fusions:
        raise Error(
            "fusions, mode and Inductor's options have no effect on load; give them to "
            "torch.compile"
        )
    if device_map not in (None, "auto"):
        raise Error(f"device_map must be 'auto', not {device_map!r}; for one device, give device")
    if device_map and (device is not None or device_mesh is not None):
        raise Error(
            "device_map chooses the devices, so it goes with neither device nor device_mesh"
        )
    mesh = None if device_mesh is None else ranks.tensor_parallel(device_mesh)
    with ranks.together(mesh):
        device = _device(mesh.device_type if mesh is not None and device is None else device)
        if mesh is not None and device.type != mesh.device_type:
            raise Error(f"device is {device}, but device_mesh is of {mesh.device_type} devices")
        return _load(Folder(source, revision), device, dtype, options, mesh, bool(device_map))


def _load(
    folder: Folder,
    device: torch.device,
    dtype: torch.dtype | str | None,
    options: Options,
    mesh: DeviceMesh | None,
    spread: bool,
) -> PreTrainedModel:
    skeleton = _skeleton(folder)
    dtype = _dtype(dtype, skeleton.config, arch_of(device))
    with folder.tensors() as tensors:
        found = inventory.take(skeleton, tensors)
        layers = _stored_layers(skeleton, found)
        shard = _shard(skeleton, layers, found.rearranged, 1 if mesh is None else mesh.size())
        shard = replace(shard, rank=0 if mesh is None else mesh.get_local_rank())
        config = PackedConfig((layer.name for layer in layers), shard.shapes(skeleton.model))
        _rehearse(skeleton.model, layers, shard, dtype, options.target(device), options)
        placement: Placement = {"": device}
        if spread and (free := spreading.free_memory()):
            placement = spreading.place(skeleton.model, free)

        plain = shard.plain(found.plain, found.targets)
        model: PreTrainedModel = _load_unpacked(folder, skeleton, plain, config, placement, dtype)
        for layer in tqdm(layers, desc="Loading packed weights", disable=None if layers else True):
            with spreading.replacing(model, layer.name, placement) as home:
                _install(model, shard.layer(layer), home, dtype, options.target(home), options)
    shard.settle(model)
    if mesh is not None and shard.split.cuts:
        shard.link(model, mesh.get_group().group_name)
    if found.unused and shard.rank == 0:
        parts = inventory.listing({".".join(name.split(".")[:2]) for name in found.unused})
        kind, count = type(model).__name__, len(found.unused)
        log.warning("fp4pass: %s does not use %d tensors under %s", kind, count, parts)
    linear_attention.bind(model)
    model.name_or_path = model.config.name_or_path = folder.source
    return model


def plan(source: str, options: Options) -> Report:
    return plan_ranks(source, options, 1)[0].report


def plan_ranks(source: str, options: Options, world_size: int) -> list[planning.Rank]:
    """Each rank's report and weight memory, without loading weights.

    The plan comes from the headers of local weights if there are any, and otherwise from the
    config.
    """
    folder = Folder(source)
    skeleton = _skeleton(folder)
    target = options.target(_device(None))
    dtype = _dtype(None, skeleton.config, target.arch)

    def plan_each(layers: Sequence[Layer], fixed: Collection[str]) -> Iterator[planning.Rank]:
        shard = _shard(skeleton, layers, fixed, world_size)
        for rank in range(world_size):
            model = copy.deepcopy(skeleton.model) if rank < world_size - 1 else skeleton.model
            report = _rehearse(model, layers, replace(shard, rank=rank), dtype, target, options)
            yield planning.Rank(report, planning.weight_bytes(model), planning.packed_bytes(model))

    if not folder.has_weights():
        return list(plan_each(_declared_layers(skeleton), ()))
    with folder.tensors() as tensors:
        found = inventory.take(skeleton, tensors)
        return list(plan_each(_stored_layers(skeleton, found), found.rearranged))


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


def _shard(
    skeleton: Skeleton, layers: Sequence[Layer], fixed: Collection[str], world_size: int
) -> Shard:
    """Plan the cuts, and return rank 0's shard.

    The packed layers are checked whole first, as their formats decide the cuts.
    """
    if world_size == 1:
        return Shard(split.Split(), {})
    formats = {layer.name: layer.format(skeleton.modules[layer.name]) for layer in layers}
    return Shard(split.plan(skeleton.model, formats, fixed, world_size), formats)


def _install(
    model: Any,
    layer: Layer,
    device: torch.device,
    dtype: torch.dtype,
    target: Target,
    options: Options,
) -> None:
    packed = layer.build(model.get_submodule(layer.name), device, dtype, options.preferences)
    with naming(layer.name):
        packed.set_layout(options.preferences.layout(packed.problems(dtype), target))
    model.set_submodule(layer.name, packed)


def _rehearse(
    model: Any,
    layers: Sequence[Layer],
    shard: Shard,
    dtype: torch.dtype,
    target: Target,
    options: Options,
) -> Report:
    """Do a dry run of loading on a weightless model, and choose a kernel for each layer."""
    for layer in layers:
        for reader, attribute in bypasses.weight_uses(model, layer.name, "weight"):
            if attribute in _CASTS:
                raise Error(f"{layer.name} is quantized, but {reader} reads its weight directly")
    resize(model, shard.shapes(model))
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    for layer in layers:
        _install(model, shard.layer(layer), _META, dtype, target, options)
    shard.settle(model)
    shard.link(model, group="")
    return planning.report(model, dtype, target)


def _load_unpacked(
    folder: Folder,
    skeleton: Skeleton,
    tensors: Mapping[str, Stored],
    config: PackedConfig,
    placement: Placement,
    dtype: torch.dtype,
) -> Any:
    """The model with every weight but those of the packed layers, which stay on the meta device."""
    try:
        model, info = skeleton.model_class.from_pretrained(
            None,
            config=copy.deepcopy(skeleton.config),
            state_dict={name: tensor.lazy() for name, tensor in tensors.items()},
            quantization_config=config if config.layers or config.shapes else None,
            generation_config=_generation_config(folder),
            dtype=dtype,
            device_map=dict(placement),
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
