"""One module for each producer of checkpoints, whose `parse` turns its config into schemes."""

from collections.abc import Callable, Mapping
from typing import Any

from fp4pass.loading.producers import (
    compressed_tensors,
    fbgemm,
    fine_grained,
    modelopt,
    mxfp4,
    own,
    quark,
    torchao,
)
from fp4pass.loading.schemes import Declaration, Fields, Unsupported

UNQUANTIZED = Declaration("unquantized", lambda names, kind: None)


def settings(config: Mapping[str, Any]) -> Fields:
    """The part of `config.json` that is about quantization; it is empty if there is none."""
    root = Fields(config, "config.json")
    places = (
        holder.child(key)
        for holder in (root, root.child("text_config"))
        for key in ("quantization_config", "compression_config")
    )
    return next((place for place in places if place.values), root.child("quantization_config"))


def declaration(config: Mapping[str, Any], modelopt_file: Mapping[str, Any]) -> Declaration:
    """Read `config.json` and `hf_quant_config.json`."""
    root, fields = Fields(config, "config.json"), settings(config)
    method = fields.word("quant_method").replace("_", "-")
    looks_like_modelopt = modelopt_file or fields.values.keys() & {"quant_algo", "quantization"}
    if method.startswith("modelopt") or (not method and looks_like_modelopt):
        method = "modelopt"
    parsers: dict[str, Callable[[], Declaration]] = {
        "modelopt": lambda: modelopt.parse(fields, Fields(modelopt_file, "hf_quant_config.json")),
        "compressed-tensors": lambda: compressed_tensors.parse(fields),
        "fp8": lambda: fine_grained.parse(fields, root),
        "mxfp8": lambda: fine_grained.parse(fields, root),
        "mxfp4": lambda: mxfp4.parse(fields),
        "quark": lambda: quark.parse(fields),
        "fbgemm-fp8": lambda: fbgemm.parse(fields),
        "torchao": lambda: torchao.parse(fields),
        "fp4pass": lambda: own.parse(fields),
    }
    if method in parsers:
        return parsers[method]()
    if fields.values:
        raise Unsupported(
            f"the quant_method {fields.word('quant_method')!r:.80} is not supported; "
            f"fp4pass reads {', '.join(parsers)}"
        )
    return UNQUANTIZED
