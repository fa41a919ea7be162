"""Loads a model.

It first packs a weightless model on the meta device, so most errors show before any weight is read.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils.logging import tqdm

from fp4pass.integrations import linear_attention
from fp4pass.kernels.errors import Error
from fp4pass.loading import (
    architecture,
    dequantized,
    files,
    inventory,
    rehearsal,
    spreading,
    towers,
)
from fp4pass.loading.architecture import Wanted
from fp4pass.loading.files import Folder
from fp4pass.loading.quantizer import PackedConfig
from fp4pass.loading.skeleton import Skeleton, read_config
from fp4pass.loading.spreading import Device, DeviceMap, Placement, Strategy
from fp4pass.loading.stored import Stored
from fp4pass.lowering.targets import arch_of

log = logging.getLogger("fp4pass")


def devices(
    device: Device | None,
    mesh: DeviceMesh | None,
    device_map: DeviceMap | None,
    max_memory: Mapping[int | str, int | str] | None,
) -> Placement | Strategy:
    if device_map is not None:
        if device is not None or mesh is not None:
            raise Error(
                "device_map chooses the devices, so it goes with neither device nor device_mesh"
            )
        return spreading.parse(device_map, max_memory)
    device = spreading.checked(mesh.device_type if mesh is not None and device is None else device)
    if mesh is not None and device.type != mesh.device_type:
        raise Error(f"device is {device}, but device_mesh is of {mesh.device_type} devices")
    return spreading.parse(device, max_memory)


def load(
    folder: Folder,
    wanted: Wanted,
    where: Placement | Strategy,
    dtype: torch.dtype | str | None,
    keywords: Mapping[str, Any],
    mesh: DeviceMesh | None = None,
) -> PreTrainedModel:
    """`keywords` are options of the pass, and settings of the config."""
    config, declaration = read_config(folder)
    overrides = {k: v for k, v in keywords.items() if architecture.takes(config, k)}
    options = rehearsal.parse_options({k: v for k, v in keywords.items() if k not in overrides})
    skeleton = Skeleton(wanted.config or config, declaration, replace(wanted, overrides=overrides))
    if type(skeleton.config) is not type(config):  # an auto class passes the text config alone
        skeleton.config.dtype = config.dtype or skeleton.config.dtype
    dtype = rehearsal.dtype(dtype, skeleton.config.dtype, arch_of(where.main()))
    found = inventory.take(skeleton, folder.tensors())
    shard = rehearsal.shard(skeleton, found, 1 if mesh is None else mesh.size())
    shard = replace(shard, rank=0 if mesh is None else mesh.get_local_rank())
    packed = PackedConfig(found.formats, shard.shapes(skeleton.model))
    rehearsal.run(skeleton.model, found, shard, dtype, options.target(where.main()), options)
    placement = where.place(skeleton.model) if isinstance(where, Strategy) else where
    for name in skeleton.model.state_dict():
        placement.home(name)

    plain = shard.plain(found.plain, found.targets)
    model: PreTrainedModel = _load_unpacked(folder, skeleton, plain, packed, placement, dtype)
    quiet = None if found.packed else True
    for layer in tqdm(found.packed, desc="Loading packed weights", disable=quiet):
        with placement.replacing(model, layer.name) as device:
            rehearsal.install(
                model, shard.layer(layer), device, dtype, options.target(device), options
            )
    shard.settle(model)
    if mesh is not None and shard.split.cuts:
        shard.link(model, mesh.get_group().group_name)
    dequantized.mark(model, found.dequantized)
    if shard.rank == 0:
        dequantized.warn(found.dequantized)
        _warn_of_unused(model, found.unused)
    if config.get_text_config() is not config and len(config.sub_configs) > 1:
        towers.guard(model)
    linear_attention.bind(model)
    model.name_or_path = model.config.name_or_path = folder.source
    return model


def _warn_of_unused(model: PreTrainedModel, unused: list[str]) -> None:
    if unused:
        parts = inventory.listing({".".join(name.split(".")[:2]) for name in unused})
        kind = type(model).__name__
        log.warning("fp4pass: %s does not use %d tensors under %s", kind, len(unused), parts)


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
            state_dict=dict(tensors),
            quantization_config=config if config.layers or config.shapes else None,
            generation_config=_generation_config(folder),
            dtype=dtype,
            device_map=dict(placement.homes),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # such as unquantized experts that do not stack
        raise Error(f"transformers could not load the unquantized weights: {error}") from error
    missing = {key for key in info["missing_keys"] if not skeleton.is_in_new_head(key)}
    if faulty := {*missing, *info["unexpected_keys"]}:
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
