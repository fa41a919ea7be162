"""Block-scaled weights in another order than ModelOpt's, which is the one that fp4pass keeps.

Names, types and usually shapes are the same in every order, and a wrong one gives noise. So it is
never inferred from the tensors.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp4pass.kernels import operands, tiling
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Format
from fp4pass.loading import layouts
from fp4pass.loading.grouping import Leaves

_PADDING = 32  # producers pad N and K with zeros, to a multiple of this at most


@dataclass(frozen=True)
class _Order:
    high_nibble_first: bool
    tiled: tuple[Format, ...]  # the formats whose scales are in tiles of 128 x 4
    description: str


_ORDERS = {
    "modelopt": _Order(False, (), "low nibble first, scales row by row"),
    "modelopt_swizzled": _Order(False, (operands.NVFP4,), "low nibble first, tiled scales"),
    "comfyui": _Order(
        True, (operands.NVFP4, operands.MXFP4, operands.MXFP8), "high nibble first, tiled scales"
    ),
}
_CHOICES = ", ".join(f"{name!r} ({order.description})" for name, order in _ORDERS.items())


def check(name: str | None) -> None:
    if name is not None and (not isinstance(name, str) or name not in _ORDERS):
        raise Error(f"byte_order must be one of {_CHOICES}, not {name!r}")


def block_format(leaves: Leaves) -> Format | None:
    """The format of a matrix that has a scale of one byte for each block of a row."""
    if "weight" not in leaves or "weight_scale" not in leaves:
        return None
    codes, scale = leaves["weight"], leaves["weight_scale"]
    if scale.dtype.itemsize != 1:
        return None
    if codes.dtype == torch.uint8:
        return operands.NVFP4 if scale.dtype == torch.float8_e4m3fn else operands.MXFP4
    return operands.MXFP8


def reordered(leaves: Leaves, name: str | None) -> Leaves:
    """A weight's tensors, which are stored in the order `name`, in ModelOpt's."""
    if (format := block_format(leaves)) is None:
        return leaves
    if name is None:
        raise Error(
            f"the file does not say in which order it stores {format.name}, and a wrong one gives "
            f"noise. Pass byte_order, as one of {_CHOICES}"
        )
    order, codes, scale = _ORDERS[name], leaves["weight"], leaves["weight_scale"]
    if len(codes.shape) != 2:
        if name != "modelopt":
            raise Error(f"byte_order={name!r} is for matrices, not for {list(codes.shape)}")
        return leaves
    n, blocks = codes.shape[0], _blocks(layouts.shape_of(codes)[1], format)
    is_tiled = format in order.tiled
    needed = (_round_up(n, 128), _round_up(blocks, 4)) if is_tiled else (n, blocks)
    if scale.shape not in (needed, (needed[0], _round_up(blocks, 16))):  # ModelOpt's "row_col"
        raise Error(
            f"weight_scale has shape {list(scale.shape)}, but in the byte order {name!r} "
            f"({order.description}) it would be {list(needed)}"
        )
    if is_tiled:
        tiles = scale.viewed(tiling.tiled_shape(*scale.shape))
        scale = tiles.map(lambda tensor: tiling.untile_scales(tensor, n, blocks))
    if order.high_nibble_first and format.bits == 4:
        codes = codes.map(lambda tensor: tensor << 4 | tensor >> 4)
    return {**leaves, "weight": codes, "weight_scale": scale.narrow(1, range(blocks))}


def unpadded(leaves: Leaves, n: int, k: int) -> Leaves:
    """Without the zeros that a producer added to a weight of [n, k], but in whole blocks."""
    format, shape = block_format(leaves), layouts.shape_of(layouts.codes(leaves))
    if format is None or len(shape) != 2 or shape == (n, k):
        return leaves
    if not (n <= shape[0] <= _round_up(n, _PADDING) and k <= shape[1] <= _round_up(k, _PADDING)):
        return leaves  # it is another weight, which `layouts` will say
    blocks = _blocks(k, format)

    def crop(codes: Tensor) -> Tensor:
        magnitudes = codes.view(torch.uint8) & (0x77 if format.bits == 4 else 0x7F)
        beyond = magnitudes[n:], magnitudes[:, -(-k // format.per_byte) :]
        if not codes.is_meta and any(part.any() for part in beyond):
            raise Error(f"the weight has shape {list(shape)}, but the model needs {[n, k]}")
        return codes[:n, : blocks * (format.block_k or 1) // format.per_byte].clone()

    scale = leaves["weight_scale"].narrow(0, range(n)).narrow(1, range(blocks))
    return {**leaves, "weight": leaves["weight"].map(crop), "weight_scale": scale}


def _blocks(k: int, format: Format) -> int:
    return format.scale_shape(1, k)[1]


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
