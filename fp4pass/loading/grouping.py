"""Sorts a checkpoint's tensors into quantized weights, by their names and types alone.

A linear layer's scales are beside its weight: `q_proj.weight` and `q_proj.weight_scale`. A bare
parameter's are named after it: `experts.down_proj` and `experts.down_proj_scale_inv`.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

import torch

from fp4pass.loading import layouts
from fp4pass.loading.stored import Stored

Leaves = Mapping[str, Stored]  # one weight's tensors, under the names that `layouts` knows

CODES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
_SUFFIXES = {
    **{leaf.removeprefix("weight_"): leaf for leaf in layouts.MARKERS},
    **{leaf: leaf for leaf in layouts.MARKERS},
    "blocks": "weight",
    "scales": "weight_scale",
    "bias": "bias",
}


def weights(tensors: Mapping[str, Stored]) -> dict[str, Leaves]:
    """Each quantized weight, by the name that it would have in a 16-bit checkpoint."""
    found = dict(_of_parameters(tensors))
    taken = {tensor.name for leaves in found.values() for tensor in leaves.values()}
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.name not in taken:
            path, _, leaf = name.rpartition(".")
            modules[path][leaf] = tensor
    return found | dict(_of_modules(modules))


def is_stray_input_scale(name: str, tensors: Container[str]) -> bool:
    """Whether a tensor outside any quantized weight is an input scale beside a 16-bit one."""
    path, _, leaf = name.rpartition(".")
    return leaf in layouts.INPUT_SCALES and f"{path}.weight" in tensors


def _of_parameters(tensors: Mapping[str, Stored]) -> Iterator[tuple[str, Leaves]]:
    for name, tensor in tensors.items():
        leaf = name.rpartition(".")[2]
        if tensor.dtype not in CODES or leaf == "weight" or leaf in _SUFFIXES:
            continue
        key = name.removesuffix("_blocks").removesuffix("_packed")
        leaves = {
            leaf: tensors[other]
            for suffix, leaf in _SUFFIXES.items()
            for other in (f"{key}_{suffix}", f"{key}.{suffix}")
            if other in tensors
        }
        if name.endswith("_blocks") and len(tensor.shape) == 4:  # [E, N, K/32, 16]
            leaves["weight"] = tensor.viewed((*tensor.shape[:2], math.prod(tensor.shape[2:])))
        if key != name:
            yield key, leaves
        elif leaves.keys() & layouts.MARKERS:
            yield key, {"weight": tensor, **leaves}


def _of_modules(modules: Mapping[str, dict[str, Stored]]) -> Iterator[tuple[str, Leaves]]:
    shared = set()
    for path, leaves in modules.items():
        parent = path.rpartition(".")[0]
        if _has_codes(leaves) and leaves.keys() == {"weight"}:
            # The shards of a table have one scale, which is beside them.
            if (scales := modules.get(parent, {})).keys() == {"weight_scale"}:
                leaves |= scales
                shared.add(parent)
        elif _has_codes(leaves) and "scale" in leaves and "weight_scale" not in leaves:
            leaves["weight_scale"] = leaves.pop("scale")
    for path, leaves in modules.items():
        # An input scale beside a 16-bit weight is left over from calibration.
        markers = layouts.MARKERS if _has_codes(leaves) else layouts.MARKERS - layouts.OF_INPUT
        if path not in shared and leaves.keys() & markers:
            yield f"{path}.weight", leaves


def _has_codes(leaves: Leaves) -> bool:
    return "weight" in leaves and leaves["weight"].dtype in CODES
