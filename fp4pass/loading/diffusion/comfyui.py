"""ComfyUI's files, which mark each quantized layer with its format.

The marks are JSON: all together in the header, or each in a tensor beside the layer's weight. Older
files have a tensor named `scaled_fp8` instead, and other names for the scales.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from fp4pass.kernels.errors import Error
from fp4pass.loading.schemes import Fields, Scheme, Tensors, Unsupported
from fp4pass.loading.stored import CPU, Stored

_HEADER, _MARK, _OLD_MARK = "_quantization_metadata", ".comfy_quant", "scaled_fp8"
_OLD_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}
# Each with the scheme of an input that has a stored scale.
_FORMATS = {
    "nvfp4": Scheme("nvfp4", "nvfp4", static=True),
    "mxfp8": Scheme("mxfp8"),
    "float8_e4m3fn": Scheme("fp8_tensor", "fp8_tensor", static=True),
}
_WEIGHT_ONLY = "full_precision_matrix_mult"
# Any other field may change what the codes mean, as a rotation does.
_KNOWN = {"format", _WEIGHT_ONLY, "group_size", "orig_dtype", "orig_shape"}
# A file may hold FP8 as plain bytes.
_FP8_PART = {"nvfp4": "weight_scale", "mxfp8": "weight", "fp8_tensor": "weight"}


def read(
    tensors: Tensors, header: Mapping[str, str], prefix: str
) -> tuple[dict[str, Stored], dict[str, Scheme]]:
    """The tensors without marks and under ModelOpt's names, and the scheme of each marked layer.

    `prefix` has been taken off the tensors' names. The header's may or may not have it.
    """
    found = {name: tensor for name, tensor in tensors.items() if not name.endswith(_MARK)}
    marks = {
        name.removesuffix(_MARK): Fields.parse(
            tensor.read(CPU).view(torch.uint8).numpy().tobytes(), name
        )
        for name, tensor in tensors.items()
        if name.endswith(_MARK)
    }
    if _HEADER in header:
        listed = Fields.parse(header[_HEADER], _HEADER).children("layers")
        marks |= {name.removeprefix(prefix): mark for name, mark in listed.items()}
    schemes = {
        layer: _scheme(layer, mark, has_input_scale=f"{layer}.input_scale" in found)
        for layer, mark in marks.items()
        if f"{layer}.weight" in found
    }
    for layer, scheme in schemes.items():
        name = f"{layer}.{_FP8_PART[scheme.format]}"
        for needed in (name, f"{layer}.weight_scale"):
            if needed not in found:
                raise Error(f"{layer} is marked as {scheme.format}, but {needed} is missing")
        if found[name].dtype == torch.uint8:
            found[name] = found[name].viewed(found[name].shape, torch.float8_e4m3fn)
    return _from_scaled_fp8(found), schemes


def _scheme(layer: str, mark: Fields, has_input_scale: bool) -> Scheme:
    name = mark.word("format")
    if name not in _FORMATS:
        raise Unsupported(
            f"{layer} has ComfyUI's format {name!r:.80}; fp4pass reads {', '.join(_FORMATS)}"
        )
    if unknown := [key for key, value in mark.values.items() if value and key not in _KNOWN]:
        raise Unsupported(f"{layer} is marked with {unknown[0]!r:.80}, which is not supported")
    if has_input_scale and not mark.get(_WEIGHT_ONLY, False):
        return _FORMATS[name]
    return replace(_FORMATS[name], input_scheme="16bit", static=False)


def _from_scaled_fp8(tensors: Tensors) -> dict[str, Stored]:
    """A mark of two elements means weight-only, and an input scale of one was never calibrated."""
    is_weight_only = _OLD_MARK in tensors and tensors[_OLD_MARK].shape == (2,)
    renamed = {}
    for name, tensor in tensors.items():
        layer, _, leaf = name.rpartition(".")
        if leaf == "scale_input" and (is_weight_only or (tensor.read(CPU).float() == 1).all()):
            continue
        if name != _OLD_MARK:
            renamed[f"{layer}.{_OLD_NAMES[leaf]}" if leaf in _OLD_NAMES else name] = tensor
    return renamed
