"""`load_into`: one safetensors file, into a module that the caller has built."""

import os
import sys
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from fp4pass.kernels.errors import Error
from fp4pass.loading import layers, rehearsal, spreading, stored
from fp4pass.loading.diffusion import byte_orders, comfyui, contents, filling
from fp4pass.loading.diffusion.contents import Contents
from fp4pass.loading.grouping import Leaves
from fp4pass.loading.inventory import listing
from fp4pass.loading.schemes import Tensors
from fp4pass.loading.stored import Stored
from fp4pass.state import PackedWeight

Module = TypeVar("Module", bound=nn.Module)

_DENOISER = "model.diffusion_model."  # in a file that may also hold text encoders and a VAE


def load_into(
    module: Module,
    safetensors_file: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    byte_order: str | None = None,
    prefix: str | None = None,
    **options: Any,
) -> Module:
    """Load a file's tensors into `module`, with its FP4 and FP8 linears packed, and return it.

    The module may be on the meta device, and then goes to the GPU if there is one. Otherwise
    `device` and `dtype` default to the module's. A diffusers model also takes its original names.

    `byte_order` is "comfyui", "modelopt" or "modelopt_swizzled", and is needed for block-scaled
    weights unless the file names it. Only tensors that start with `prefix` are read; by default
    that is "model.diffusion_model." if the file has it. `options` are as for `load`.
    If this raises, the module is unchanged.
    """
    _check(module, safetensors_file, prefix)
    byte_orders.check(byte_order)
    parsed, names = rehearsal.parse_options(options), filling.names_of(module)
    dtype = None if dtype is None else rehearsal.dtype_named(dtype)
    is_weightless = any(tensor.is_meta for tensor in names)
    place = spreading.checked(device) if device is not None or is_weightless else None

    in_file = stored.headers(Path(safetensors_file).expanduser())
    tensors: Tensors = {tensor.name: tensor for tensor in in_file}
    known = {alias for aliases in names.values() for alias in aliases}
    if prefix is None:
        in_module, is_there = (any(n.startswith(_DENOISER) for n in ns) for ns in (known, tensors))
        prefix = _DENOISER if is_there and not in_module else ""
    tensors = {
        name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)
    }
    if not tensors:
        raise Error(f"{safetensors_file} has no tensor whose name starts with {prefix!r}")
    found = _contents(tensors, prefix, byte_order)
    if _is_diffusers(module) and filling.missing(names, found) and found.names() - known:
        from fp4pass.loading.diffusion import conversion

        if function := conversion.function_for(module):
            found = conversion.convert(found, function, module)
    filling.fill(module, found, place, dtype, parsed, _computed(module))
    return module


def _check(module: object, file: object, prefix: object) -> None:
    if not isinstance(module, nn.Module):
        raise Error(f"load_into takes an nn.Module, not {type(module).__name__}")
    if layers.is_layer(module):
        raise Error("a layer cannot be replaced in place by itself; wrap it in nn.Sequential")
    if any(isinstance(part, PackedWeight) for part in module.modules()):
        raise Error("the module has packed layers already; build a new one, on the meta device")
    if not isinstance(file, str | os.PathLike) or not Path(file).expanduser().is_file():
        raise Error(f"there is no file {file!r}; for a folder or a Hub model, use fp4pass.load")
    if not isinstance(prefix, str | None):
        raise Error(f"prefix must be a string, not {prefix!r}")


def _contents(tensors: Tensors, prefix: str, byte_order: str | None) -> Contents:
    header = contents.header_of(tensors)
    if contents.MODELOPT_HEADER in header:
        # It can write ComfyUI's marks too, while keeping its own order of the nibbles.
        return contents.sort(tensors, lambda layer: None, lambda layer, leaves: byte_order)
    tensors, schemes = comfyui.read(tensors, header, prefix)

    def order_of(layer: str, leaves: Leaves) -> str | None:
        return byte_order or ("comfyui" if layer in schemes else None)

    found = contents.sort(tensors, schemes.get, order_of)
    casts = {name: _with_unit_scale(t) for name, t in found.plain.items() if _is_cast(name, t)}
    plain = {name: tensor for name, tensor in found.plain.items() if name not in casts}
    return Contents({**found.weights, **casts}, plain)


def _is_cast(name: str, tensor: Stored) -> bool:
    """Whether this is a matrix that was converted to FP8 without a scale."""
    is_matrix = name.endswith(".weight") and len(tensor.shape) == 2
    return is_matrix and tensor.dtype == torch.float8_e4m3fn


def _with_unit_scale(codes: Stored) -> contents.Weight:
    one = stored.derive(f"{codes.name}_scale", lambda device: torch.ones((), device=device))
    return contents.Weight([{"weight": codes, "weight_scale": one}], None)


def _is_diffusers(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", None)
    return base is not None and isinstance(module, base)


def _computed(module: Any) -> dict[str, Tensor]:
    """The tensors that no file holds and that the meta device left empty, such as RoPE's tables."""
    empty = [name for name, tensor in filling.unstored(module) if tensor.is_meta]
    computed = {}
    if empty and _is_diffusers(module):
        with torch.device("cpu"), init_empty_weights(include_buffers=False):
            computed = dict(filling.unstored(type(module).from_config(module.config)))
    if lacking := [name for name in empty if name not in computed]:
        raise Error(
            f"{listing(lacking)} is on the meta device and no part of the module's state; build "
            "the module under accelerate.init_empty_weights(), which computes such tensors"
        )
    return {name: computed[name] for name in empty}
