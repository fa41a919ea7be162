"""The tensors that a producer stores for one projection, as vLLM's loaders need them declared."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from fp4pass.kernels import codec
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Format
from fp4pass.loading import layouts
from fp4pass.loading.layouts import Projection
from fp4pass.loading.schemes import Scheme
from fp4pass.lowering.formats import FORMATS

# What one element covers. Those of scales are vLLM's words.
Span = Literal["codes", "bias", "group", "block", "channel", "tensor"]

_E8M0_NAN = 0xFF


class Leaf(NamedTuple):
    """One of a projection's tensors."""

    name: str
    span: Span
    dtype: torch.dtype

    def blank(self, shape: tuple[int, ...]) -> Tensor:
        """Storage to load into. A scale starts as NaN, so one that never arrives is noticed."""
        if self.span == "codes":
            return torch.empty(shape, dtype=self.dtype)
        nan = _E8M0_NAN if self.dtype == torch.uint8 else math.nan
        return torch.full(shape, nan, dtype=self.dtype)

    def mark(self, parameter: nn.Parameter) -> nn.Parameter:
        """Keep `--load-format dummy` from drawing negative scales."""
        if self.span != "codes" and self.dtype.is_floating_point:
            vars(parameter)["dummy_weight_value"] = 1 / 64
        return parameter

    def conformed(self, loaded: Tensor) -> Tensor:
        """A checkpoint's tensor in the type and shape that vLLM's loaders take.

        They copy with `copy_`, which would round a tensor of any type.
        """
        if self.dtype == torch.uint8 and loaded.dtype == torch.float8_e8m0fnu:
            loaded = loaded.view(torch.uint8)
        elif self.span == "block" and loaded.dtype == torch.uint8:
            loaded = codec.decode_scale(loaded)
        elif self.dtype.itemsize > 1 and loaded.is_floating_point():
            loaded = loaded.to(self.dtype)
        if loaded.dtype != self.dtype:
            raise Error(f"the config makes {self.name} {self.dtype}, but it is {loaded.dtype}")
        if self.span == "block" and loaded.dim() == 4:  # ModelOpt's [N / 128, 1, K / 128, 1]
            return loaded.squeeze((1, 3))
        return loaded.reshape(-1, 1) if self.span == "channel" else loaded


@dataclass(frozen=True)
class Storage:
    """How the producer `method` stores a projection of this scheme."""

    method: str
    scheme: Scheme

    @property
    def format(self) -> Format:
        return FORMATS[self.scheme.format]

    def leaves(self) -> list[Leaf]:
        """The input scale is always among them, as weight-only checkpoints may have kept theirs."""
        format = self.format
        codes, scale, factor, of_input = "weight", "weight_scale", "weight_scale_2", "input_scale"
        if self.method == "compressed-tensors" and format.bits == 4:
            codes, factor, of_input = "weight_packed", "weight_global_scale", "input_global_scale"
        elif self.method == "fp8" and format.name == "fp8_block":
            scale = "weight_scale_inv"
        spans: dict[str, Span] = {
            "fp8_tensor": "tensor",
            "fp8_channel": "channel",
            "fp8_block": "block",
        }
        return [
            Leaf(codes, "codes", format.data_dtype),
            Leaf(scale, spans.get(format.name, "group"), format.scale_dtype),
            *([Leaf(factor, "tensor", torch.float32)] if format.name == "nvfp4" else []),
            Leaf(of_input, "tensor", torch.float32),
        ]

    def shape(self, leaf: Leaf, n: int, k: int) -> tuple[int, ...]:
        """Of a leaf that is a matrix, for a weight of N by K."""
        if leaf.span == "codes":
            return n, k // self.format.per_byte
        return (n, 1) if leaf.span == "channel" else tuple(self.format.scale_shape(n, k))

    def check_cut(self, axis: str, size: int) -> None:
        """Raise unless a piece of `size` rows (N) or columns (K) ends between scale blocks."""
        block = self.format.block_n if axis == "N" else self.format.block_k
        if block and size % block:
            raise Error(
                f"vLLM cuts or merges this layer at {axis}={size}, which is inside a "
                f"{self.format.name} scale block of {block}; if the cut is between ranks, use "
                "fewer of them, or --enable-expert-parallel for experts"
            )

    def decode(self, tensors: Mapping[str, Tensor]) -> Projection:
        """Check what was loaded, and build the weight."""
        unused = set() if self.scheme.static else layouts.INPUT_SCALES
        tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
        for leaf in self.leaves()[1:]:
            if (scale := tensors.get(leaf.name)) is not None and _has_blanks(scale):
                raise Error(f"{leaf.name} is missing from the checkpoint, or holds NaN")
        return layouts.decode(tensors, layouts.shape_of(layouts.codes(tensors)), self.scheme)


def take(layer: nn.Module, name: str) -> Tensor:
    """Remove a parameter from `layer`, so that its memory is freed once it is packed."""
    tensor: Tensor = getattr(layer, name).data
    delattr(layer, name)
    return tensor


def _has_blanks(scale: Tensor) -> bool:
    return bool((scale == _E8M0_NAN if scale.dtype == torch.uint8 else scale.isnan()).any())
