"""The steps of loading that need no weights, which `load` and `plan` both take."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fp4pass.kernels.errors import Error
from fp4pass.loading import dequantized, planning, split
from fp4pass.loading.inventory import Inventory
from fp4pass.loading.layers import Layer
from fp4pass.loading.quantizer import resize
from fp4pass.loading.shards import Shard
from fp4pass.loading.skeleton import Skeleton
from fp4pass.loading.sources import naming
from fp4pass.loading.stored import META
from fp4pass.lowering.targets import CPU, Arch, Target
from fp4pass.options import Options
from fp4pass.report import Report
from fp4pass.state import QuantLayer

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def parse_options(keywords: Mapping[str, Any]) -> Options:
    options = Options.parse(keywords)
    if options.inductor or options.fusions:
        raise Error(
            "fusions, mode and Inductor's options have no effect on load; give them to "
            "torch.compile"
        )
    return options


def dtype_named(given: torch.dtype | str) -> torch.dtype:
    if (name := str(given).removeprefix("torch.")) not in _DTYPES:
        raise Error(f"dtype must be one of {', '.join(_DTYPES)}, not {given!r}")
    return _DTYPES[name]


def dtype(
    given: torch.dtype | str | None, declared: torch.dtype | str | None, arch: Arch
) -> torch.dtype:
    if given is not None and given != "auto":
        return dtype_named(given)
    stored = _DTYPES.get(str(declared).removeprefix("torch."), torch.bfloat16)
    if arch == CPU:
        return stored
    return torch.bfloat16 if arch.has("bf16") and stored != torch.float16 else torch.float16


def shard(skeleton: Skeleton, found: Inventory, world_size: int) -> Shard:
    """Plan the cuts, and return rank 0's shard."""
    cuts = split.plan(skeleton.model, found.formats, found.rearranged, world_size)
    return Shard(cuts, found.formats)


def install(
    model: Any,
    layer: Layer,
    device: torch.device,
    dtype: torch.dtype,
    target: Target,
    options: Options,
) -> None:
    module = model.get_submodule(layer.name)
    model.set_submodule(layer.name, build(module, layer, device, dtype, target, options))


def build(
    module: nn.Module,
    layer: Layer,
    device: torch.device,
    dtype: torch.dtype,
    target: Target,
    options: Options,
) -> nn.Module:
    """The packed replacement for `module`, in the layout that its kernels want."""
    packed = layer.build(module, device, dtype, options.preferences)
    for part in packed.modules():
        if isinstance(part, QuantLayer):
            with naming(layer.name):
                part.set_layout(options.preferences.layout(part.problems(dtype), target))
    return packed


def run(
    model: Any, found: Inventory, shard: Shard, dtype: torch.dtype, target: Target, options: Options
) -> Report:
    """Pack a weightless model, and choose a kernel for each layer."""
    resize(model, shard.shapes(model))
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    for layer in found.packed:
        install(model, shard.layer(layer), META, dtype, target, options)
    shard.settle(model)
    shard.link(model, group="")
    dequantized.mark(model, found.dequantized)
    return planning.report(model, dtype, target)
