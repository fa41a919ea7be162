"""Weights in the order of Marlin's tensor-core fragments.

Each step splits the axes into the factors that the order is made of, and permutes them:

    n = 64 tile_n + 16 j + 8 half_n + g        k = 16 tile_k + 8 half_k + 2 t + odd

A lane is (g, t), and one 32-bit word holds its FP4 codes for one j.
"""

import torch
from torch import Tensor

from fp4pass.kernels.operands import NVFP4, Packing, Projection
from fp4pass.lowering.layouts.padding import pad_bytes, padded

_AXES = ("expert", "tile_n", "j", "half_n", "g", "tile_k", "half_k", "t", "odd")
_ORDER = {
    4: ("expert", "tile_k", "tile_n", "g", "t", "j", "odd", "half_n", "half_k"),
    8: ("expert", "tile_k", "tile_n", "g", "t", "j", "half_n", "odd", "half_k"),
}


def _reorder(codes: Tensor, n: int, k: int, source: tuple[str, ...], to: tuple[str, ...]) -> Tensor:
    sizes = dict(zip(_AXES, (-1, n // 64, 4, 2, 8, k // 16, 2, 4, 2), strict=True))
    split = codes.reshape([sizes[axis] for axis in source])
    return split.permute([source.index(axis) for axis in to]).flatten()


def _reorder_bytes(data: Tensor, bits: int, n: int, k: int, packing: bool) -> Tensor:
    orders = (_AXES, _ORDER[bits]) if packing else (_ORDER[bits], _AXES)
    if bits == 8:
        return _reorder(data, n, k, *orders)
    codes = _reorder(torch.stack((data & 15, data >> 4), -1), n, k, *orders)
    return codes[0::2] | codes[1::2] << 4


def order_block_scales(scale: Tensor) -> Tensor:
    """[..., blocks, N], each 64 columns transposed as 8 x 8. It is its own inverse."""
    return scale.reshape(-1, 8, 8).transpose(1, 2).reshape(scale.shape)


def order_row_scales(scale: Tensor) -> Tensor:
    """[..., 1, N], each 32 columns transposed as 4 x 4 pairs."""
    return scale.reshape(-1, 4, 4, 2).transpose(1, 2).reshape(scale.shape)


def _swap_middle(scale: Tensor) -> Tensor:
    """Swap the middle two of every four one-byte scales. It is its own inverse."""
    return scale.reshape(-1, 2, 2).transpose(1, 2).reshape(scale.shape)


# Marlin keeps an NVFP4 scale s as the top bits of the fp16 128 s, which for a normal E4M3 is its
# byte plus 120. With bf16 it reads subnormal ones as zero. So those go, times 8, in a second plane,
# to be multiplied in a second pass: exact, and needed by few layers.
_REBIAS = 120
PLANE_FACTORS = (1.0, 1 / 8)


def _to_planes(scale: Tensor) -> Tensor:
    scale = scale & 0x7F  # -0
    lifted = (scale.view(torch.float8_e4m3fn).float() * 8).to(torch.float8_e4m3fn).view(torch.uint8)
    planes = torch.stack((scale * (scale >= 8), lifted * (scale < 8)))
    return torch.where(planes > 0, planes + _REBIAS, 0)


def _from_planes(planes: Tensor) -> Tensor:
    values = torch.where(planes > 0, planes - _REBIAS, 0).view(torch.float8_e4m3fn).float()
    total = sum(plane * factor for plane, factor in zip(values, PLANE_FACTORS, strict=False))
    return torch.as_tensor(total).to(torch.float8_e4m3fn)


def without_empty_plane(weight: Projection) -> Projection:
    """Drop the second plane of scales if it is empty. This syncs, so it is only for prepacking."""
    if weight.format != NVFP4 or weight.scale.is_meta or weight.scale[1:].any():
        return weight
    return weight._replace(scale=weight.scale[:1].clone())


def pack(weight: Projection) -> Projection:
    """data becomes int32 [(E,) K / 16, N * bits / 2], and byte scales [planes, (E,) blocks, N]."""
    format, n, k, scale = weight.format, padded(weight.n), padded(weight.k), weight.scale
    data = _reorder_bytes(pad_bytes(weight.data, n, k // format.per_byte), format.bits, n, k, True)
    data = data.view(torch.int32).view(*weight.data.shape[:-2], k // 16, -1)
    if scale.itemsize == 1:
        scale = _swap_middle(order_block_scales(pad_bytes(scale, *format.scale_shape(n, k)).mT))
        scale = _to_planes(scale) if format == NVFP4 else scale[None]
    return weight._replace(data=data, scale=scale, packing=Packing("marlin", weight.n, weight.k))


def unpack(weight: Projection) -> Projection:
    format, n, k, scale = weight.format, padded(weight.n), padded(weight.k), weight.scale
    data = _reorder_bytes(weight.data.view(torch.uint8), format.bits, n, k, False)
    data = data.view(*weight.data.shape[:-2], n, -1)[..., : weight.n, : weight.k // format.per_byte]
    if scale.itemsize == 1:
        scale = (_from_planes(scale) if format == NVFP4 else scale[0]).view(torch.uint8)
        rows, blocks = format.scale_shape(weight.n, weight.k)
        scale = order_block_scales(_swap_middle(scale)).mT[..., :rows, :blocks]
        scale = scale.contiguous().view(format.scale_dtype)
    return weight._replace(
        data=data.contiguous().view(format.data_dtype), scale=scale, packing=None
    )
