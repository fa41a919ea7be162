"""AMD's Quark."""

from collections.abc import Mapping, Sequence
from typing import Any

from fp4pass.loading.patterns import Patterns
from fp4pass.loading.schemes import Declaration, Entries, Fields, Kind, Scheme, Unsupported

_NVFP4 = "fp4 per_group 16, fp8_e4m3 per_tensor"  # the second stage quantizes the first's scales
_WEIGHTS = {
    _NVFP4: "nvfp4",
    "fp4 per_group 32": "mxfp4",
    "fp8_e4m3 per_group 32": "mxfp8",
    "fp8_e4m3 per_tensor": "fp8_tensor",
    "fp8_e4m3 per_channel": "fp8_channel",
    "fp8_e4m3 per_block [128, 128]": "fp8_block",
}
_INPUTS = {
    "": "16bit",
    _NVFP4: "nvfp4",
    "fp4 per_group 32": "mxfp4",
    "fp8_e4m3 per_group 32": "mxfp8",
    "fp8_e4m3 per_tensor": "fp8_tensor",
    "fp8_e4m3 per_channel": "fp8_token",
    "fp8_e4m3 per_group 128": "fp8_group",
}
_EVERY_LAYER = ""


def parse(fields: Fields) -> Declaration:
    stored = fields.child("export").word("weight_format", "real_quantized")
    if stored != "real_quantized":
        raise Unsupported(f"Quark's weight_format {stored!r:.80} is not supported")
    for algorithm in _objects(fields, "algo_config"):
        if any(algorithm.values.get(key) for key in ("r3", "r4", "online_r1_rotation")):
            raise Unsupported("Quark's rotations that run at inference are not supported")
    of_linears = fields.child("layer_type_quant_config").child("linear")
    default = of_linears if of_linears.values else fields.child("global_quant_config")
    layers = fields.children("layer_quant_config")
    schemes = Entries({_EVERY_LAYER: default, **layers}, _scheme)
    listed, excluded = Patterns(layers), fields.patterns("exclude")

    def find(names: Sequence[str], kind: Kind) -> Scheme | None:
        return None if excluded.find(names) else schemes.get(listed.find(names) or _EVERY_LAYER)

    return Declaration("quark", find)


def _scheme(fields: Fields) -> Scheme | None:
    if not fields.values.get("weight"):
        return None
    if fields.values.get("bias"):
        raise Unsupported(f"{fields.where} quantizes biases, which is not supported")
    format = _look_up(fields, "weight", _WEIGHTS)
    input_scheme = _look_up(fields, "input_tensors", _INPUTS)
    has_scale = input_scheme in ("nvfp4", "fp8_tensor")
    static = has_scale and not _objects(fields, "input_tensors")[-1].get("is_dynamic", False)
    return Scheme(format, input_scheme, static)


def _look_up(fields: Fields, key: str, table: Mapping[str, str]) -> str:
    text = ", ".join(map(_describe, _objects(fields, key)))
    if text not in table:
        raise Unsupported(
            f"{fields.where}: {key} is {text!r:.80}, which is not supported; "
            f"fp4pass reads {', '.join(table.values())}"
        )
    return table[text]


def _describe(stage: Fields) -> str:
    scheme = stage.word("qscheme")
    size = {"per_group": "group_size", "per_block": "block_size"}.get(scheme)
    return f"{stage.word('dtype')} {scheme}" + (f" {stage.values.get(size)}" if size else "")


def _objects(fields: Fields, key: str) -> list[Fields]:
    """The value of `key`, which is one object or a list of them."""
    value: Any = fields.values.get(key) or []
    items = value if isinstance(value, list) else [value]
    return [Fields(item, f"{fields.where}: {key}") for item in items]
