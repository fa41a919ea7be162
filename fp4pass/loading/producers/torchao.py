"""torchao's tensor subclasses, flattened into safetensors. torchao itself is never imported."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fp4pass.kernels import tiling
from fp4pass.kernels.errors import Error
from fp4pass.loading.patterns import Patterns
from fp4pass.loading.schemes import Declaration, Entries, Fields, Kind, Scheme, Tensors, Unsupported
from fp4pass.loading.stored import InFile, Stored

# What we call each inner tensor of a subclass.
_LEAVES = {
    "qdata": "weight",
    "scale": "weight_scale",
    "per_tensor_scale": "weight_scale_2",
    "act_per_tensor_scale": "input_scale",
    "act_pre_scale": "pre_quant_scale",
}
_INNER = re.compile(rf"(.*)\._(\w+?)_({'|'.join(_LEAVES)})")
_ELEMENTS = {"float8_e4m3fn": "fp8", "float4_e2m1fn_x2": "fp4"}
_FP8_WEIGHTS = {"PerTensor": "fp8_tensor", "PerRow": "fp8_channel", "PerBlock 128x128": "fp8_block"}
_FP8_INPUTS = {"PerTensor": "fp8_tensor", "PerRow": "fp8_token", "PerBlock 1x128": "fp8_group"}
_MX_INPUTS = {
    "fp4 RCEIL": "mxfp4_ceil",
    "fp4 FLOOR": "mxfp4_floor",
    "fp4 EVEN": "mxfp4",
    "fp8 RCEIL": "mxfp8",
    "fp8 FLOOR": "mxfp8_floor",
}
_DEFAULT = "_default"


def parse(fields: Fields) -> Declaration:
    if isinstance(kind := fields.values.get("quant_type"), str):
        raise Unsupported(f"torchao's quant_type {kind!r:.80} is not supported")
    config = fields.child("quant_type").child("default")
    data = config.child("_data")
    layers = data.children("fqn_to_config") or data.children("module_fqn_to_config")
    layers = {name.removesuffix(".weight"): entry for name, entry in layers.items()}
    schemes = Entries(layers or {_DEFAULT: config}, _scheme)
    listed, skipped = Patterns(layers, exact=True), fields.patterns("modules_to_not_convert")
    skips_head = "modules_to_not_convert" not in fields.values

    def find(names: Sequence[str], kind: Kind) -> Scheme | None:
        if (kind == "head" and skips_head) or skipped.find(names):
            return None
        return schemes.get(listed.find(names) or (None if kind == "experts" else _DEFAULT))

    return Declaration("torchao", find, _unflattened)


def _scheme(config: Fields) -> Scheme | None:
    if not config.values:
        return None
    kind, data = config.get("_type", ""), config.child("_data")
    if kind == "NVFP4WeightOnlyConfig":
        return Scheme("nvfp4")
    if kind == "NVFP4DynamicActivationNVFP4WeightConfig":
        # Without a scale that is taken from each input or calibrated, torchao uses none at all.
        dynamic = data.get("use_dynamic_per_tensor_scale", True)
        return Scheme("nvfp4", "nvfp4" if dynamic else "16bit")
    if kind not in _PARSERS:
        raise Unsupported(
            f"torchao's {kind!r:.80} is not supported; fp4pass reads FP8, MX and NVFP4"
        )
    return _PARSERS[kind](data)


def _fp8_weight_only(data: Fields) -> Scheme:
    _look_up(data, "weight_dtype", {"float8_e4m3fn": "fp8"})
    return Scheme(_granularity(data.values.get("granularity"), _FP8_WEIGHTS, "PerRow"))


def _fp8(data: Fields) -> Scheme:
    for key in ("weight_dtype", "activation_dtype"):
        _look_up(data, key, {"float8_e4m3fn": "fp8"})
    given = data.values.get("granularity")
    inputs, weights = given if isinstance(given, list) and len(given) == 2 else (given, given)
    format = _granularity(weights, _FP8_WEIGHTS, "PerTensor")
    if data.values.keys() & {"activation_value_lb", "activation_value_ub"}:
        return Scheme(format)  # no input scheme bounds its scale
    return Scheme(format, _granularity(inputs, _FP8_INPUTS, "PerTensor"))


def _mx(data: Fields) -> Scheme:
    if (size := data.get("block_size", 32)) != 32:
        raise Unsupported(f"torchao's MX with block_size {size} is not supported; it must be 32")
    weights, inputs = (
        _look_up(data, key, _ELEMENTS) for key in ("weight_dtype", "activation_dtype")
    )
    mode = data.child("scaling_mode").get("_data", "RCEIL")
    return Scheme(f"mx{weights}", _MX_INPUTS.get(f"{inputs} {mode}", "16bit"))


_PARSERS = {
    "Float8WeightOnlyConfig": _fp8_weight_only,
    "Float8DynamicActivationFloat8WeightConfig": _fp8,
    "MXDynamicActivationMXWeightConfig": _mx,
}


def _look_up(data: Fields, key: str, table: Mapping[str, str]) -> str:
    if (dtype := data.child(key).word("_data", "float8_e4m3fn")) not in table:
        raise Unsupported(f"torchao's {key} {dtype!r:.80} is not supported")
    return table[dtype]


def _granularity(value: object, table: Mapping[str, str], default: str) -> str:
    fields = Fields(value or {}, "torchao's granularity")
    block = "x".join(map(str, fields.child("_data").get("block_size", list[Any]())))
    if (name := f"{fields.get('_type', default)} {block}".strip()) not in table:
        raise Unsupported(f"torchao's granularity {name!r:.80} is not supported")
    return table[name]


def _unflattened(tensors: Tensors) -> Tensors:
    """Rename tensors such as `q_proj._weight_qdata`, and put tiled scales into rows."""
    renamed = {}
    for name, tensor in tensors.items():
        if not (inner := _INNER.fullmatch(name)):
            renamed[name] = tensor
            continue
        module, parameter, part = inner.groups()
        prefix = f"{module}." if parameter == "weight" else f"{module}.{parameter}_"
        if part == "scale" and (data := tensors.get(f"{module}._{parameter}_qdata")):
            tensor = _in_rows(tensor, data, _settings(tensor, f"{module}.{parameter}"))
            if tensor.dtype == torch.float8_e4m3fn:  # an NVFP4Tensor need not have a global scale
                renamed.setdefault(f"{prefix}weight_scale_2", tensor.map(_one))
        renamed[f"{module}.{parameter}" if part == "qdata" else prefix + _LEAVES[part]] = tensor
    return renamed


def _one(like: torch.Tensor) -> torch.Tensor:
    return torch.ones((), device=like.device)


def _settings(tensor: Stored, key: str) -> Fields:
    """The attributes of a subclass, which are in the header of the file that holds its tensors."""
    where = f"the safetensors metadata of {key}"
    if not isinstance(tensor, InFile) or key not in tensor.metadata:
        raise Error(f"{where} is missing, so the layout of {tensor.name} is unknown")
    return Fields.parse(tensor.metadata[key], where).child("_data")


def _in_rows(scale: Stored, data: Stored, settings: Fields) -> Stored:
    if not settings.get("is_swizzled_scales", False) or len(data.shape) < 2:
        return scale
    *experts, n, width = data.shape
    k = width * (2 if data.dtype == torch.uint8 else 1)
    blocks = math.ceil(k / (16 if scale.dtype == torch.float8_e4m3fn else 32))
    tiled = scale.viewed((*experts, *tiling.tiled_shape(n, blocks)))
    return tiled.map(functools.partial(tiling.untile_scales, n=n, blocks=blocks))
