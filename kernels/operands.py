"""What the kernels are given: the storage formats, and weights in them.

A linear layer maps K inputs to N outputs for M tokens. Experts add a leading E to every tensor.
Tensors may be views with any stride from expert to expert and from row to row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fp4pass.kernels.tiling import untile_scales

# Each element type's bits, and the dtype of the tensors that hold it.
_ELEMENTS = {"e2m1": (4, torch.uint8), "e4m3": (8, torch.float8_e4m3fn)}


@dataclass(frozen=True)
class Format:
    """How a weight is stored: its elements, and the blocks of them that share a scale."""

    name: str
    # E2M1 is two to a byte, the even index in the low nibble.
    element: Literal["e2m1", "e4m3", "16bit"]
    scale_dtype: torch.dtype  # uint8 holds E8M0: byte b means 2^(b - 127)
    block_n: int | None  # rows that share a scale; None for all of them
    block_k: int | None  # columns that share a scale; None for all of them

    @property
    def bits(self) -> int:
        return 16 if self.element == "16bit" else _ELEMENTS[self.element][0]

    @property
    def data_dtype(self) -> torch.dtype:
        return _ELEMENTS[self.element][1]

    @property
    def per_byte(self) -> int:
        """The elements in one item of the data."""
        return max(1, 8 // self.bits)

    @property
    def is_mx(self) -> bool:
        return self.scale_dtype == torch.uint8

    def scale_shape(self, n: int, k: int) -> tuple[int, ...]:
        """One scale per block. An axis that a single block spans is left out."""
        axes = ((n, self.block_n), (k, self.block_k))
        return tuple(-(-size // block) for size, block in axes if block)


NVFP4 = Format("nvfp4", "e2m1", torch.float8_e4m3fn, 1, 16)
MXFP4 = Format("mxfp4", "e2m1", torch.uint8, 1, 32)
MXFP8 = Format("mxfp8", "e4m3", torch.uint8, 1, 32)
FP8_TENSOR = Format("fp8_tensor", "e4m3", torch.float32, None, None)
FP8_CHANNEL = Format("fp8_channel", "e4m3", torch.float32, 1, None)
FP8_BLOCK = Format("fp8_block", "e4m3", torch.float32, 128, 128)
# The weight of an ordinary linear, in the activations' type. Only the fused kernels take it.
PLAIN = Format("16bit", "16bit", torch.float32, None, None)


class Packing(NamedTuple):
    """A backend's own layout, and the sizes that its padding hides."""

    layout: str
    n: int
    k: int


class Projection(NamedTuple):
    """The map x -> x @ (data * scale * global_scale).T + bias."""

    format: Format
    data: Tensor  # [(E,) N, K / per_byte]
    scale: Tensor  # [(E,) *format.scale_shape(N, K)], or tiled
    global_scale: Tensor | None = None  # float32 [(E,)] or [(E,) N]
    input_scale: Tensor | None = None  # float32 [(E,)], for schemes with a static input scale
    bias: Tensor | None = None  # [(E,) N]
    packing: Packing | None = None  # if `data` and `scale` are in a backend's own layout instead

    @staticmethod
    def plain(weight: Tensor, bias: Tensor | None = None) -> "Projection":
        return Projection(PLAIN, weight, weight[:0, 0], bias=bias)

    @property
    def n(self) -> int:
        return self.packing.n if self.packing else self.data.shape[-2]

    @property
    def k(self) -> int:
        return self.packing.k if self.packing else self.data.shape[-1] * self.format.per_byte

    @property
    def tiled(self) -> bool:
        """Whether the scales are laid out as tiling.py describes."""
        return not self.packing and self.scale.dim() > self.data.dim()

    def untiled(self) -> "Projection":
        if not self.tiled:
            return self
        shape = self.format.scale_shape(self.n, self.k)
        return self._replace(scale=untile_scales(self.scale, *shape))

    def expert(self, index: int) -> "Projection":
        """One expert of a stack, as a dense projection."""
        optional = (self.global_scale, self.input_scale, self.bias)
        global_scale, input_scale, bias = (None if t is None else t[index] for t in optional)
        data, scale = self.data[index], self.scale[index]
        return Projection(self.format, data, scale, global_scale, input_scale, bias)


class Experts(NamedTuple):
    """For each expert, the map x -> down(activation(gate(x), up(x))).

    An ungated activation has no `gate`. With no `up` either, each expert is just `down`: that is
    the piece from which a block with an activation of its own is built.
    """

    gate: Projection | None
    up: Projection | None
    down: Projection
    activation: str

    @property
    def num_experts(self) -> int:
        return self.down.data.shape[0]

    @property
    def first(self) -> list[Projection]:
        """Those of up and gate that there are, in that order."""
        return [weight for weight in (self.up, self.gate) if weight is not None]

    @property
    def projections(self) -> list[Projection]:
        return [self.down, *self.first]

    def of(self, projections: Sequence[Projection]) -> "Experts":
        """The same block with other `projections`, in the order down, up, gate."""
        down, up, gate, *_ = (*projections, None, None)
        assert down is not None
        return Experts(gate, up, down, self.activation)


class Norm(NamedTuple):
    """RMSNorm: x / sqrt(mean(x^2) + eps) * (offset + weight)."""

    weight: Tensor  # [K], of the activations' type
    eps: float
    offset: float = 0.0


class Fused(NamedTuple):
    """Dense projections of one format that share an input, and what surrounds them.

    Each gives an output, unless there is an `activation`: then they are up and, if it is gated,
    gate. Only a single output takes a `residual`.
    """

    projections: Sequence[Projection]
    norm: Norm | None = None
    activation: str = ""
    residual: Tensor | None = None  # [M, N], of the activations' type
    keeps_input: bool = False  # the norm's result comes before the outputs
    wide: bool = False  # the outputs are float32

    @property
    def widths(self) -> list[int]:
        """The N of each output."""
        return [weight.n for weight in self.projections[: 1 if self.activation else None]]


class Fp8Input(NamedTuple):
    """Activations that are quantized already. Either tensor may have any strides."""

    data: Tensor  # E4M3 [M, K]
    scale: Tensor  # float32 [M, blocks], or [] for all
    scheme: str
    dtype: torch.dtype  # what they were, and what a product is to be


class Groups(NamedTuple):
    """Rows sorted by expert: tile i is rows i * height and on, all of one expert."""

    tiles: Tensor  # int32 [tiles, 2]: the expert, and the rows in use. Empty tiles come last.
    height: int
