"""Builds, runs and checks small engines on this machine's GPU, for `fp4pass doctor`."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim

from fp4pass.kernels import codec
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import FP8_CHANNEL, NVFP4, Format
from fp4pass.lowering.formats import QuantWeight
from fp4pass.lowering.targets import Arch
from fp4pass.modules import QuantExperts, QuantLinear
from fp4pass.tensorrt import compat, export, layer_ops, support
from fp4pass.tensorrt.engine import load_tensorrt
from fp4pass.torch_private import leaves

_WIDTH, _EXPERTS, _HEAD = 256, 4, 64
_TOKENS = 70  # more than a chunk of the delta rule
# Float16 rounding gives under 1e-3, and quantized inputs that round the other way about 1e-2.
# A wrong scale or nibble order gives about 1.
_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "skipped"]
    detail: str


class _Form(nn.Module):
    """What one engine checks. Its layers run side by side, so their errors do not add up."""

    token_axes: Sequence[int | None]  # of each input

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype)

    def example(self, tokens: int) -> tuple[Tensor, ...]:
        raise NotImplementedError


class _Matmuls(_Form):
    """Linears and experts, each weight-only and with quantized inputs."""

    token_axes = (0, 0, 0)

    def __init__(self, arch: Arch) -> None:
        super().__init__()
        format = NVFP4 if support.holds_4_bits(arch) else FP8_CHANNEL
        self.plain = QuantLinear(self._weight(format))
        self.rounding = QuantLinear(self._weight(format, "nvfp4" if arch.has("fp4") else "16bit"))
        self.fp8 = QuantLinear(self._weight(FP8_CHANNEL))
        self.gathered = self._experts(format, "16bit")
        self.every = self._experts(FP8_CHANNEL, "fp8_token" if arch.has("fp8") else "16bit")
        self.rounding.preferences = self.every.preferences = "activations=checkpoint"

    def _experts(self, format: Format, scheme: str) -> QuantExperts:
        gate, up, down = (self._weight(format, scheme, _EXPERTS) for _ in range(3))
        return QuantExperts(gate, up, down)

    def _weight(self, format: Format, scheme: str = "16bit", *stack: int) -> QuantWeight:
        shape = (*stack, _WIDTH, _WIDTH)
        values = self.random(*shape, dtype=torch.float32).flatten(0, -2) * _WIDTH**-0.5
        w = codec.quantize(values, format)
        data, scale = (t.unflatten(0, shape[:-1]) for t in (w.data, w.scale))
        input_scale = 2.0**-9 if scheme == "nvfp4" else None
        return QuantWeight(
            data, scale, format.name, w.global_scale, input_scale, input_scheme=scheme
        )

    def example(self, tokens: int) -> tuple[Tensor, ...]:
        weights, ids = self.random(tokens, _EXPERTS, dtype=torch.float32).softmax(1).topk(2)
        return self.random(tokens, _WIDTH), ids, weights

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        linears = (layer(x) for layer in (self.plain, self.rounding, self.fp8))
        return *linears, self.gathered(x, ids, weights), self.every(x, ids, weights)


class _DeltaRule(_Form):
    token_axes = (None, 2, 2, 2, 2, 2)

    def example(self, tokens: int) -> tuple[Tensor, ...]:
        state = self.random(1, 2, _HEAD, _HEAD, dtype=torch.float32)
        q, k, v, gates = (self.random(1, 2, tokens, _HEAD, dtype=torch.float32) for _ in range(4))
        g, beta = -gates[..., :1].abs() / 16, gates[..., 1:2].sigmoid()
        return state, q, F.normalize(k, dim=3), v, g, beta

    def forward(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
    ) -> Any:
        return layer_ops.scan(state, q, k, v, g, beta)


class _Attention(_Form):
    token_axes = (2, 2, 2)

    def example(self, tokens: int) -> tuple[Tensor, ...]:
        k, v = (self.random(2, 2, tokens, _HEAD) for _ in range(2))
        return self.random(2, 4, tokens, _HEAD) * _HEAD**-0.5, k, v

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return layer_ops.attention(q, k, v, _causal_mask(q.shape[2], 0))


class _StaticCache(_Form):
    token_axes = (2, 2, 2, None, None)
    _CACHED, _CAPACITY = 9, 128

    def example(self, tokens: int) -> tuple[Tensor, ...]:
        caches = (self.random(2, 2, self._CAPACITY, _HEAD) for _ in range(2))
        return *_Attention().example(tokens), *caches

    def forward(self, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Any:
        keys, values = (layer_ops.written(*pair, self._CACHED) for pair in ((keys, k), (values, v)))
        mask = _causal_mask(q.shape[2], self._CACHED)
        return layer_ops.attention(q, keys, values, mask), keys, values


def _causal_mask(tokens: int, cached: int) -> Tensor:
    is_later = torch.arange(cached + tokens) - torch.arange(tokens)[:, None] > cached
    return (is_later.half() * torch.finfo(torch.half).min)[None, None]


def _forms(arch: Arch) -> Iterator[tuple[str, Callable[[], _Form]]]:
    """Those that this GPU and this TensorRT can run."""
    yield "matmuls", lambda: _Matmuls(arch)
    if support.has_float32_gemm(arch, compat.installed_flavour()):
        yield "the delta rule", _DeltaRule
    if compat.has_attention_layers():
        yield "attention", _Attention
        yield "the static cache", _StaticCache


def _worst_error(form: _Form, arch: Arch) -> float:
    tokens, errors = Dim("tokens", min=1, max=_TOKENS), []
    shapes = [None if axis is None else {axis: tokens} for axis in form.token_axes]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.engine")
        export.export_tensorrt(form, form.example(_TOKENS), path, arch.name, shapes, progress=False)
        engine = load_tensorrt(path)
    for args in (form.example(1), form.example(_TOKENS)):
        results = engine(*(tensor.to(engine.device, copy=True) for tensor in args))
        for actual, expected in zip(leaves(results), leaves(form(*args)), strict=True):
            errors.append((actual.cpu().float() - expected).norm() / expected.float().norm())
    return float(torch.stack(errors).max())


def self_test() -> Outcome:
    """Check an engine of each form. Skips, with the reason, if TensorRT cannot serve this GPU."""
    if export.current_gpu() is None:
        return Outcome("skipped", "there is no GPU to run an engine on")
    try:
        arch = export.checked_target(None)
    except Error as reason:
        return Outcome("skipped", str(reason))
    errors = {}
    for name, make in _forms(arch):
        try:
            errors[name] = _worst_error(make(), arch)
        except Exception as failure:  # any failure is a result to report
            return Outcome("failed", f"{name}: {type(failure).__name__}: {failure}")
    listed = ", ".join(f"{error:.1e} in {name}" for name, error in errors.items())
    detail = f"an {arch.name} engine differs from the reference by {listed}"
    return Outcome("passed" if all(e < _TOLERANCE for e in errors.values()) else "failed", detail)
