"""NVIDIA's ModelOpt.

Its `config_groups` is ignored: that is derived from `quant_algo`, and is sometimes wrong.
"""

import functools
from collections.abc import Sequence

import torch

from fp4pass.kernels.errors import Error
from fp4pass.loading.schemes import Declaration, Entries, Fields, Kind, Scheme, Tensors, Unsupported

_WIDE_NVFP4 = "W4A8_NVFP4_FP8"  # whose scales each cover 32 weights
_SCHEMES = {
    "NVFP4": Scheme("nvfp4", "nvfp4", static=True),
    "NVFP4_AWQ": Scheme("nvfp4", "nvfp4", static=True),
    "W4A16_NVFP4": Scheme("nvfp4"),
    _WIDE_NVFP4: Scheme("nvfp4", "fp8_tensor", static=True),
    "MXFP4": Scheme("mxfp4", "mxfp4"),
    "W4A16_MXFP4": Scheme("mxfp4"),
    "W4A8_MXFP4_FP8": Scheme("mxfp4", "fp8_tensor", static=True),
    "MXFP8": Scheme("mxfp8", "mxfp8"),
    "FP8": Scheme("fp8_tensor", "fp8_tensor", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_channel", "fp8_token"),
    "FP8_PB_WO": Scheme("fp8_block"),
    "FP8_BLOCK_SCALES": Scheme("fp8_block", "fp8_group"),
}
_GROUP_SIZES = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "fp8_block": 128}


def parse(*files: Fields) -> Declaration:
    files = tuple(f.child("quantization") if "quantization" in f.values else f for f in files)
    algorithms = sorted({_algorithm(file) for file in files} - {""})
    if len(algorithms) > 1:
        both = " and ".join(f"{name!r:.80}" for name in algorithms)
        raise Error(f"config.json and hf_quant_config.json disagree on quant_algo: {both}")
    fields = Fields({k: v for f in files for k, v in f.values.items()}, "the ModelOpt config")
    if not algorithms and not fields.values.keys() & {"kv_cache_quant_algo", "kv_cache_scheme"}:
        raise Error("the ModelOpt config has no quant_algo")
    excluded = fields.patterns("exclude_modules", "ignore")
    is_mixed = algorithms == ["MIXED_PRECISION"]
    layers = fields.children("quantized_layers") if is_mixed else {}
    if is_mixed and not layers:
        raise Error("the ModelOpt config says MIXED_PRECISION, but has no quantized_layers")
    schemes = Entries(layers, _scheme)
    only = _scheme(fields) if algorithms and not is_mixed else None

    def find(names: Sequence[str], kind: Kind) -> Scheme | None:
        if is_mixed:
            return schemes.get(next((name for name in names if name in layers), None))
        return None if excluded.find(names) else only

    is_wide = _WIDE_NVFP4 in (*algorithms, *map(_algorithm, layers.values()))
    return Declaration("modelopt", find, _with_scales_of_16 if is_wide else dict)


def _algorithm(fields: Fields) -> str:
    return fields.word("quant_algo").upper()


def _scheme(fields: Fields) -> Scheme:
    algorithm = _algorithm(fields)
    if algorithm not in _SCHEMES:
        raise Unsupported(
            f"ModelOpt's quant_algo {algorithm!r:.80} is not supported; "
            f"fp4pass reads {', '.join(_SCHEMES)} and MIXED_PRECISION"
        )
    if fields.get("has_zero_point", False):
        raise Unsupported(f"ModelOpt's {algorithm} with has_zero_point is not supported")
    scheme = _SCHEMES[algorithm]
    size = 32 if algorithm == _WIDE_NVFP4 else _GROUP_SIZES.get(scheme.format)
    if size and (given := fields.get("group_size", size)) != size:
        raise Unsupported(
            f"{algorithm} with group_size {given} is not supported; it must be {size}"
        )
    return scheme


def _with_scales_of_16(tensors: Tensors) -> Tensors:
    """Repeat each E4M3 scale that covers 32 weights, which makes the same weight in NVFP4."""
    repeated = dict(tensors)
    for name, scale in tensors.items():
        if not name.endswith("weight_scale") or scale.dtype != torch.float8_e4m3fn:
            continue
        of_stack = tensors.get(name.removesuffix("_weight_scale"), scale)
        data = tensors.get(name.removesuffix("_scale"), of_stack)
        for axis, (size, scales) in enumerate(zip(data.shape, scale.shape, strict=False)):
            if size == 16 * scales:  # bytes
                twice = functools.partial(torch.repeat_interleave, repeats=2, dim=axis)
                repeated[name] = scale.map(twice)
    return repeated
