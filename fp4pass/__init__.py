"""Run FP4 and FP8 checkpoints packed, on the right kernel for the GPU at hand."""

from fp4pass.decoder import Decoder
from fp4pass.graph import explain, rewrite
from fp4pass.kernels.errors import Error
from fp4pass.loading import load
from fp4pass.lowering.formats import QuantWeight
from fp4pass.modules import QuantExperts, QuantLinear
from fp4pass.packing import prepack
from fp4pass.quantization import quantize
from fp4pass.report import Report
from fp4pass.tensorrt.engine import load_tensorrt
from fp4pass.tensorrt.export import export_tensorrt

__all__ = [
    "Decoder",
    "Error",
    "QuantExperts",
    "QuantLinear",
    "QuantWeight",
    "Report",
    "explain",
    "export_tensorrt",
    "load",
    "load_tensorrt",
    "prepack",
    "quantize",
    "rewrite",
]
