"""Parses each producer's quantization config into a `Scheme` for each layer.

The tensors decide which layers are quantized. Only the config says how activations are quantized,
and it is all that a plan can go by when there are no weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from fp4pass.kernels.errors import Error
from fp4pass.loading.patterns import Patterns

T = TypeVar("T")
Kind = Literal["linear", "head", "experts"]


@dataclass(frozen=True)
class Scheme:
    format: str
    input_scheme: str = "16bit"
    static: bool = False  # the input's scale is stored beside the weight


@dataclass(frozen=True)
class Declaration:
    """A parsed config. `scheme` takes all of a layer's names, and gives None if it is 16-bit."""

    method: str
    scheme: Callable[[Sequence[str], Kind], Scheme | None]


class _Fields:
    """A JSON object whose values are checked as they are read. Letter case is not significant."""

    def __init__(self, fields: object, where: str) -> None:
        if not isinstance(fields, Mapping):
            raise Error(f"{where} must be an object, not {fields!r:.80}")
        self.values = {key.lower(): value for key, value in fields.items() if value is not None}
        self.where = where

    def get(self, key: str, default: T) -> T:
        value = self.values.get(key, default)
        if not isinstance(value, type(default)):
            kind = type(default).__name__
            raise Error(f"{key} in {self.where} must be of type {kind}, not {value!r:.80}")
        return value

    def word(self, key: str, default: str = "") -> str:
        return self.get(key, default).strip().lower()

    def child(self, key: str) -> "_Fields":
        return _Fields(self.values.get(key, {}), f"{self.where}: {key}")

    def patterns(self, *keys: str, exact: bool = False) -> Patterns:
        return Patterns((entry for key in keys for entry in self.get(key, list[Any]())), exact)


def declaration(config: Mapping[str, Any], modelopt_file: Mapping[str, Any]) -> Declaration:
    """Read `config.json` and `hf_quant_config.json`. A scheme that we cannot run is an error."""
    root = _Fields(config, "config.json")
    places = (
        holder.child(key)
        for holder in (root, root.child("text_config"))
        for key in ("quantization_config", "compression_config")
    )
    fields = next((place for place in places if place.values), root.child("quantization_config"))
    method = fields.word("quant_method").replace("_", "-")
    looks_like_modelopt = modelopt_file or fields.values.keys() & {"quant_algo", "quantization"}
    if method.startswith("modelopt") or (not method and looks_like_modelopt):
        return _modelopt(fields, _Fields(modelopt_file, "hf_quant_config.json"))
    if method == "compressed-tensors":
        return _compressed_tensors(fields)
    if method in ("fp8", "mxfp8"):
        return _fine_grained(fields, root.word("expert_dtype", "fp8"))
    if method == "mxfp4":
        return _mxfp4_experts(fields)
    if fields.values:
        raise Error(
            f"the quant_method {fields.word('quant_method')!r:.80} is not supported; "
            "fp4pass reads modelopt, compressed-tensors, fp8, mxfp8 and mxfp4"
        )
    return Declaration("unquantized", lambda names, kind: None)


_MODELOPT = {
    "NVFP4": Scheme("nvfp4", "nvfp4", static=True),
    "W4A16_NVFP4": Scheme("nvfp4"),
    "MXFP4": Scheme("mxfp4", "mxfp4"),
    "W4A16_MXFP4": Scheme("mxfp4"),
    "MXFP8": Scheme("mxfp8", "mxfp8"),
    "FP8": Scheme("fp8_tensor", "fp8_tensor", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_channel", "fp8_token"),
    "FP8_PB_WO": Scheme("fp8_block"),
}
_GROUP_SIZES = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "fp8_block": 128}


def _modelopt(*files: _Fields) -> Declaration:
    """Parse ModelOpt's config.

    Its `config_groups` is ignored: that is derived from `quant_algo`, and is sometimes wrong.
    """
    files = tuple(f.child("quantization") if "quantization" in f.values else f for f in files)
    algorithms = sorted({file.word("quant_algo") for file in files} - {""})
    if len(algorithms) > 1:
        both = " and ".join(f"{name.upper()!r:.80}" for name in algorithms)
        raise Error(f"config.json and hf_quant_config.json disagree on quant_algo: {both}")
    fields = _Fields({k: v for f in files for k, v in f.values.items()}, "the ModelOpt config")
    if not algorithms and not fields.values.keys() & {"kv_cache_quant_algo", "kv_cache_scheme"}:
        raise Error("the ModelOpt config has no quant_algo")
    excluded = fields.patterns("exclude_modules", "ignore")
    if algorithms != ["mixed_precision"]:
        scheme = _modelopt_scheme(fields) if algorithms else None
        return Declaration("modelopt", lambda names, kind: None if excluded.find(names) else scheme)

    layers = {
        name: _modelopt_scheme(_Fields(entry, f"quantized_layers: {name!r:.200}"))
        for name, entry in fields.get("quantized_layers", dict[str, Any]()).items()
    }
    if not layers:
        raise Error("the ModelOpt config says MIXED_PRECISION, but has no quantized_layers")
    return Declaration(
        "modelopt", lambda names, kind: next((layers[n] for n in names if n in layers), None)
    )


def _modelopt_scheme(fields: _Fields) -> Scheme:
    algorithm = fields.word("quant_algo").upper()
    if algorithm not in _MODELOPT:
        raise Error(
            f"ModelOpt's quant_algo {algorithm!r:.80} is not supported; "
            f"fp4pass reads {', '.join(_MODELOPT)} and MIXED_PRECISION"
        )
    for key in ("pre_quant_scale", "has_zero_point"):
        if fields.get(key, False):
            raise Error(f"ModelOpt's {algorithm} with {key} is not supported")
    scheme = _MODELOPT[algorithm]
    size = _GROUP_SIZES.get(scheme.format)
    if size and (given := fields.get("group_size", size)) != size:
        raise Error(f"{algorithm} with group_size {given} is not supported; it must be {size}")
    return scheme


# By bits, strategy and block.
_CT_WEIGHTS = {
    (4, "tensor_group", "16"): "nvfp4",
    (4, "group", "32"): "mxfp4",
    (8, "group", "32"): "mxfp8",
    (8, "tensor", ""): "fp8_tensor",
    (8, "channel", ""): "fp8_channel",
    (8, "block", "128x128"): "fp8_block",
}
_CT_INPUTS = {
    (4, "tensor_group", "16"): "nvfp4",
    (4, "group", "32"): "mxfp4",
    (8, "group", "32"): "mxfp8",
    (8, "tensor", ""): "fp8_tensor",
    (8, "token", ""): "fp8_token",
    (8, "group", "128"): "fp8_group",
}


def _compressed_tensors(fields: _Fields) -> Declaration:
    for key in ("transform_config", "sparsity_config"):
        if fields.values.get(key):
            raise Error(f"compressed-tensors checkpoints with a {key} are not supported")
    schemes: dict[str, Scheme] = {}
    groups = fields.child("config_groups")
    if not groups.values and "kv_cache_scheme" not in fields.values:
        raise Error("the compressed-tensors config has no config_groups")
    for name, entry in groups.values.items():
        group = _Fields(entry, f"compressed-tensors' {name!r:.80}")
        scheme = _group_scheme(group)
        schemes |= {str(target): scheme for target in group.get("targets", list[Any]())}
    # As in that library: a name beats a pattern, which beats a class; patterns go alphabetically.
    targets = Patterns(sorted(schemes), exact=True)
    ignored = fields.patterns("ignore", exact=True)

    def find(names: Sequence[str], kind: Kind) -> Scheme | None:
        return None if ignored.find(names) else schemes.get(targets.find(names) or "Linear")

    return Declaration("compressed-tensors", find)


def _group_scheme(group: _Fields) -> Scheme:
    format = _look_up(group.child("weights"), _CT_WEIGHTS)
    inputs = group.child("input_activations")
    if not inputs.values:
        return Scheme(format)
    input_scheme = _look_up(inputs, _CT_INPUTS)
    dynamic = str(inputs.values.get("dynamic")).lower() == "true"  # "local" keeps a global scale
    return Scheme(format, input_scheme, input_scheme in ("nvfp4", "fp8_tensor") and not dynamic)


def _look_up(fields: _Fields, table: Mapping[tuple[int, str, str], str]) -> str:
    kind, bits, strategy = fields.word("type"), fields.get("num_bits", 0), fields.word("strategy")
    block = ""
    if strategy == "block":
        sizes = fields.values.get("block_structure")
        block = "x".join(map(str, sizes)) if isinstance(sizes, list) else str(sizes)
    elif strategy.endswith("group"):
        block = str(fields.get("group_size", 0))
    symmetric = fields.get("symmetric", True)
    if kind != "float" or not symmetric or (bits, strategy, block) not in table:
        scheme = f"{'' if symmetric else 'asymmetric '}{kind}{bits} per {strategy} {block}".strip()
        raise Error(
            f"{fields.where} are {scheme!r:.80}, which is not supported; "
            f"fp4pass reads {', '.join(table.values())}"
        )
    return table[bits, strategy, block]


def _fine_grained(fields: _Fields, expert_dtype: str) -> Declaration:
    method = fields.word("quant_method")
    if expert_dtype != "fp8":
        raise Error(f"{method} with expert_dtype {expert_dtype!r:.80} is not supported")
    if (element := fields.word("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        raise Error(f"{method} with fmt {element!r:.80} is not supported; it must be e4m3")
    activations = fields.word("activation_scheme", "dynamic")
    block = fields.get("weight_block_size", [1, 32] if method == "mxfp8" else [])
    if activations not in ("dynamic", "static"):
        raise Error(f"activation_scheme must be dynamic or static, not {activations!r:.80}")
    if block == [128, 128]:
        rounded = fields.word("scale_fmt") == "ue8m0"
        scheme = Scheme("fp8_block", "fp8_group_ue8m0" if rounded else "fp8_group")
    elif block == [1, 32]:
        scheme = Scheme("mxfp8", "mxfp8")
    elif not block:
        scheme = Scheme("fp8_tensor", "fp8_token")
    else:
        raise Error(
            f"{method} with weight_block_size {block!r:.80} is not supported; "
            "it must be [128, 128] or [1, 32]"
        )
    if activations == "static":
        scheme = Scheme(scheme.format, "fp8_tensor", static=True)
    skipped = fields.patterns("modules_to_not_convert", "ignored_layers")
    # The output head is left alone under this method, whether or not the list says so.
    return Declaration(
        method, lambda names, kind: None if kind == "head" or skipped.find(names) else scheme
    )


def _mxfp4_experts(fields: _Fields) -> Declaration:
    skipped = fields.patterns("modules_to_not_convert")

    def find(names: Sequence[str], kind: Kind) -> Scheme | None:
        return Scheme("mxfp4") if kind == "experts" and not skipped.find(names) else None

    return Declaration("mxfp4", find)
