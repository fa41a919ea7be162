"""Run FP4 and FP8 checkpoints packed, on the right kernel for the GPU at hand."""

import importlib
from typing import TYPE_CHECKING, Any

from fp4pass.kernels.errors import Error
from fp4pass.lowering.formats import QuantWeight
from fp4pass.modules import QuantExperts, QuantLinear

if TYPE_CHECKING:
    from fp4pass.generation.custom import generate
    from fp4pass.generation.decoder import Decoder
    from fp4pass.loading import load
    from fp4pass.loading.diffusion.single_file import load_into
    from fp4pass.loading.registration import register
    from fp4pass.pipeline import explain, lower, rewrite
    from fp4pass.report import Report
    from fp4pass.tensorrt.engine import load_tensorrt
    from fp4pass.tensorrt.export import export_tensorrt
    from fp4pass.weights.packing import prepack
    from fp4pass.weights.quantization import quantize

# The layers and their ops need none of these, so each is imported when it is first asked for.
_HOMES = {
    "Decoder": "generation.decoder",
    "Report": "report",
    "explain": "pipeline",
    "export_tensorrt": "tensorrt.export",
    "generate": "generation.custom",
    "load": "loading",
    "load_into": "loading.diffusion.single_file",
    "load_tensorrt": "tensorrt.engine",
    "lower": "pipeline",
    "prepack": "weights.packing",
    "quantize": "weights.quantization",
    "register": "loading.registration",
    "rewrite": "pipeline",
}

__all__ = [
    "Decoder",
    "Error",
    "QuantExperts",
    "QuantLinear",
    "QuantWeight",
    "Report",
    "explain",
    "export_tensorrt",
    "generate",
    "load",
    "load_into",
    "load_tensorrt",
    "lower",
    "prepack",
    "quantize",
    "register",
    "rewrite",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fp4pass' has no attribute {name!r}")
    found = globals()[name] = getattr(importlib.import_module(f"fp4pass.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
