"""`load`, for the folder of a diffusers model."""

import inspect
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers.utils.versions import require_version

from fp4pass.kernels.errors import Error
from fp4pass.loading import files, producers, rehearsal
from fp4pass.loading.diffusion import byte_orders, contents, filling
from fp4pass.loading.diffusion.contents import Contents
from fp4pass.loading.files import Folder
from fp4pass.loading.schemes import Declaration, Tensors
from fp4pass.loading.spreading import Placement, Strategy
from fp4pass.lowering.targets import arch_of


def load(
    folder: Folder,
    model_class: type | None,
    where: Placement | Strategy,
    dtype: torch.dtype | str | None,
    keywords: Mapping[str, Any],
) -> Any:
    """`keywords` are `byte_order`, options of the pass, and settings of the config."""
    require_version("diffusers>=0.43", "A diffusers model needs fp4pass[diffusers].")
    if isinstance(where, Strategy) or len(set(where.homes.values())) > 1:
        raise Error("a diffusers model loads on one device; use diffusers' offloading after that")
    config, device = folder.json(files.CONFIG), where.main()
    declaration = producers.declaration(config, folder.json(files.MODELOPT_CONFIG))
    kind, rest = _model_class(config, model_class), dict(keywords)
    byte_orders.check(byte_order := rest.pop("byte_order", None))
    settings = inspect.signature(kind.__init__).parameters
    config |= {key: rest.pop(key) for key in keywords if key in settings}
    options = rehearsal.parse_options(rest)
    found = _contents(declaration.normalise(folder.tensors()), declaration, byte_order)
    dtype = rehearsal.dtype(dtype, _commonest_dtype(found), arch_of(device))
    model = _weightless(kind, config, dtype)
    filling.fill(model, found, device, dtype, options, computed={})
    model.register_to_config(_name_or_path=folder.source)
    return model.eval()


def _model_class(config: Mapping[str, Any], given: type | None) -> Any:
    import diffusers

    is_open = given in (None, diffusers.AutoModel)
    kind = getattr(diffusers, str(config["_class_name"]), None) if is_open else given
    if not isinstance(kind, type) or not issubclass(kind, diffusers.ModelMixin):
        raise Error(
            f"{given or config['_class_name']!r:.80} is not a model of diffusers "
            f"{diffusers.__version__}; give its class as model_class"
        )
    return kind


def _contents(tensors: Tensors, declaration: Declaration, byte_order: str | None) -> Contents:
    if contents.MODELOPT_HEADER not in contents.header_of(tensors):
        byte_order = byte_order or "modelopt"
    found = contents.sort(
        tensors, lambda layer: declaration.scheme([layer], "linear"), lambda *_: byte_order
    )
    for name, tensor in found.plain.items():
        is_codes = tensor.dtype == torch.float8_e4m3fn and name.endswith(".weight")
        if is_codes and declaration.scheme([name.removesuffix(".weight")], "linear"):
            raise Error(f"{name} is {tensor.dtype}, but {name}_scale is missing")
    return found


def _commonest_dtype(found: Contents) -> torch.dtype | None:
    counts = Counter(t.dtype for t in found.plain.values() if t.dtype.is_floating_point)
    return max(counts, key=counts.__getitem__, default=None)


def _weightless(kind: Any, config: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Built as diffusers builds it: with its buffers, and with `dtype` as the default."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with init_empty_weights(include_buffers=False):
            return kind.from_config({k: v for k, v in config.items() if k != "quantization_config"})
    except (TypeError, ValueError) as error:
        raise Error(f"{files.CONFIG} does not describe a {kind.__name__}: {error}") from error
    finally:
        torch.set_default_dtype(default)
