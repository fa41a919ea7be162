"""Puts a checkpoint's contents into a module. Nothing changes until all of them have been read."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass import torch_private
from fp4pass.kernels.errors import Error
from fp4pass.loading import dequantized, layers, layouts, rehearsal, sources
from fp4pass.loading.diffusion import byte_orders
from fp4pass.loading.diffusion.contents import Contents, Weight
from fp4pass.loading.inventory import listing
from fp4pass.loading.stored import CPU, Stored, derive
from fp4pass.options import Options

log = logging.getLogger("fp4pass")

Names = Mapping[Tensor, list[str]]  # a tied tensor has several


def names_of(module: nn.Module) -> Names:
    """Each tensor of the module's state."""
    names = defaultdict(list)
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            names[tensor].append(name)
    return names


def missing(names: Names, contents: Contents) -> list[str]:
    given = contents.names()
    return [aliases[0] for aliases in names.values() if given.isdisjoint(aliases)]


def unstored(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The buffers and plain attributes that are no part of the module's state."""
    stored = names_of(module)
    for path, owner in module.named_modules():
        for leaf, value in (vars(owner) | dict(owner.named_buffers(recurse=False))).items():
            if isinstance(value, Tensor) and value not in stored:
                yield f"{path}.{leaf}".removeprefix("."), value


def fill(
    module: nn.Module,
    contents: Contents,
    device: torch.device | None,
    dtype: torch.dtype | None,
    options: Options,
    computed: Mapping[str, Tensor],
) -> None:
    """Without `device` or `dtype`, each tensor keeps its own. `computed` is for the `unstored`."""
    names = names_of(module)
    if absent := missing(names, contents):
        raise Error(f"the checkpoint has no {listing(absent)}")
    given = contents.names()
    unused = given.difference(*names.values()).union(contents.unused)
    packed: dict[str, nn.Module] = {}
    reasons, values = {}, dict(computed)
    for old, aliases in names.items():
        key = next(alias for alias in aliases if alias in given)
        path, weight = key.rpartition(".")[0], contents.weights.get(key)
        place, kind = device or old.device, _dtype(module, key, old, dtype)
        if weight is not None and old.dim() == 2 and weight.rows is None:
            weight = Weight([byte_orders.unpadded(weight.parts[0], *old.shape)], weight.scheme)
        if weight is None:
            new = _read(key, contents.plain[key], old, place, kind)
        elif reason := _obstacle(module, aliases, weight):
            reasons[path] = reason
            new = _read(key, _dequantized(key, weight, old), old, place, kind)
        else:
            layer = _packed(path, weight, old, place, kind, options)
            packed |= {alias.rpartition(".")[0]: layer for alias in aliases}
            continue
        values |= dict.fromkeys(aliases, new)

    for path, layer in packed.items():
        module.set_submodule(path, layer.train(module.get_submodule(path).training))
    for key, value in values.items():
        path, _, leaf = key.rpartition(".")
        setattr(module.get_submodule(path), leaf, value)
    if device is not None:
        module.to(device)  # for the buffers that are not stored
    dequantized.mark(module, reasons)
    dequantized.warn(reasons)
    if unused:
        log.warning("fp4pass: %s does not use %s", type(module).__name__, listing(unused))


def _stays_float32(module: nn.Module, key: str) -> bool:
    return not {*key.split(".")}.isdisjoint(getattr(module, "_keep_in_fp32_modules", None) or ())


def _dtype(module: nn.Module, key: str, old: Tensor, asked: torch.dtype | None) -> torch.dtype:
    if asked is None or not old.is_floating_point():
        return old.dtype
    return torch.float32 if _stays_float32(module, key) else asked


def _obstacle(module: nn.Module, aliases: list[str], weight: Weight) -> str | None:
    """Why the model needs the real weight that has these names."""
    path, _, leaf = aliases[0].rpartition(".")
    owner = module.get_submodule(path)
    if not isinstance(owner, nn.Linear) or leaf != "weight":
        return f"it is a {type(owner).__name__}, not a linear layer"
    if any(module.get_submodule(alias.rpartition(".")[0]) is not owner for alias in aliases):
        return "another layer shares its weight"
    if torch_private.has_hooks(owner) or "forward" in vars(owner):
        raise Error(f"{path} has hooks, which its replacement would lose; add them after loading")
    if _stays_float32(module, aliases[0]):
        return "the model keeps it in float32"
    format = byte_orders.block_format(weight.parts[0])
    if format is not None and owner.in_features % (format.block_k or 1):
        return f"K is not a multiple of {format.name}'s scale block"
    return layers.refusal(owner) or layers.obstacle(module, path)


def _packed(
    path: str,
    weight: Weight,
    old: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    options: Options,
) -> nn.Module:
    """The layer without its bias, which is loaded as any plain tensor is."""
    parts = weight.parts
    if len(parts) > 1 and any(layouts.PRE_SCALE in part for part in parts):
        raise Error(f"{path} is joined from weights that have a {layouts.PRE_SCALE}")
    source = sources.Matrix(parts[0]) if weight.rows is None else sources.Rows(parts, weight.rows)
    layer = layers.Layer(path, {"": weight.scheme}, {"": source})
    plain = nn.Linear(old.shape[1], old.shape[0], bias=False, device="meta")
    return rehearsal.build(plain, layer, device, dtype, options.target(device), options)


def _dequantized(key: str, weight: Weight, old: Tensor) -> Stored:
    def compute(device: torch.device) -> Tensor:
        matrices = []
        for part in weight.parts:
            codes = layouts.codes(part)
            is_kernel = len(codes.shape) > 3 and "weight" in part  # of a convolution
            flat = {**part, "weight": codes.map(lambda t: t.flatten(1))} if is_kernel else part
            values = sources.dequantized(key, flat).read(device)
            matrices.append(values.view(codes.shape) if is_kernel else values)
        whole = torch.cat(matrices)
        if weight.rows is not None:
            return whole[weight.rows]
        format = byte_orders.block_format(weight.parts[0])
        is_padded = (
            format and old.dim() == 2 and 0 < whole.shape[1] - old.shape[1] < (format.block_k or 1)
        )
        return whole[:, : old.shape[1]].contiguous() if is_padded else whole

    return derive(key, compute)


def _read(key: str, stored: Stored, old: Tensor, device: torch.device, dtype: torch.dtype) -> Any:
    if stored.shape != old.shape:
        raise Error(f"{key} has shape {list(stored.shape)}, but the model needs {list(old.shape)}")
    if stored.dtype in (torch.uint8, torch.int8) and old.is_floating_point():
        raise Error(f"{key} is {stored.dtype}, but has no scale")
    value = stored.read(CPU).to(device, dtype)
    return nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
