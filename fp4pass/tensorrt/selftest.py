"""Builds, runs and checks a small engine on this machine's GPU, for `fp4pass doctor`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.export import Dim

from fp4pass.kernels import codec
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import FP8_CHANNEL, NVFP4, Format
from fp4pass.lowering.formats import QuantWeight
from fp4pass.lowering.targets import Arch
from fp4pass.modules import QuantExperts, QuantLinear
from fp4pass.tensorrt import export, support
from fp4pass.tensorrt.engine import load_tensorrt

_WIDTH, _EXPERTS, _TOKENS = 256, 4, 33
# Float16 rounding gives under 1e-3, and FP4 inputs that round the other way at a tie up to 1e-2.
# A wrong scale or nibble order gives about 1.
_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "skipped"]
    detail: str


class _Layers(nn.Module):
    """A weight-only linear, one with quantized inputs, and experts.

    They run side by side, so that their errors do not add up.
    """

    def __init__(self, format: Format, arch: Arch) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(0)
        scheme = "nvfp4" if arch.has("fp4") else "16bit"
        self.plain = QuantLinear(self._weight(format))
        self.rounding = QuantLinear(self._weight(format, scheme=scheme))
        self.fp8 = QuantLinear(self._weight(FP8_CHANNEL))
        gate, up, down = (self._weight(format, _EXPERTS) for _ in range(3))
        self.experts = QuantExperts(gate, up, down)
        self.rounding.preferences = "activations=checkpoint"

    def _weight(self, format: Format, *stack: int, scheme: str = "16bit") -> QuantWeight:
        shape = (*stack, _WIDTH, _WIDTH)
        values = torch.randn(shape, generator=self._random).flatten(0, -2) * _WIDTH**-0.5
        w = codec.quantize(values, format)
        data, scale = (t.unflatten(0, shape[:-1]) for t in (w.data, w.scale))
        input_scale = None if scheme == "16bit" else 2.0**-9
        return QuantWeight(data, scale, format.name, w.global_scale, input_scale)

    def example(self, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        weights, ids = torch.rand(tokens, _EXPERTS, generator=self._random).topk(2)
        return torch.randn(tokens, _WIDTH, generator=self._random).half(), ids, weights

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return self.plain(x), self.rounding(x), self.fp8(x), self.experts(x, ids, weights)


def self_test() -> Outcome:
    """Build, run and check an engine. Skips, with the reason, if TensorRT cannot serve this GPU."""
    if export.current_gpu() is None:
        return Outcome("skipped", "there is no GPU to run an engine on")
    try:
        arch = export.checked_target(None)
    except Error as reason:
        return Outcome("skipped", str(reason))
    model = _Layers(NVFP4 if support.holds_4_bits(arch) else FP8_CHANNEL, arch)
    errors = []
    try:
        with tempfile.TemporaryDirectory() as folder:
            path, tokens = Path(folder, "check.engine"), {0: Dim("tokens", min=1, max=_TOKENS)}
            example = model.example(_TOKENS)
            export.export_tensorrt(model, example, path, arch.name, [tokens] * 3, progress=False)
            engine = load_tensorrt(path)
        for args in (model.example(1), example):
            results = engine(*(tensor.to(engine.device) for tensor in args))
            for actual, expected in zip(results, model(*args), strict=True):
                errors.append((actual.cpu().float() - expected).norm() / expected.float().norm())
    except Exception as failure:  # any failure is a result to report
        return Outcome("failed", f"{type(failure).__name__}: {failure}")
    worst = float(torch.stack(errors).max())
    detail = f"an {arch.name} engine differs from the reference by {worst:.1e}"
    return Outcome("passed" if worst < _TOLERANCE else "failed", detail)
