"""The 128x4 tiling of block scales, which Blackwell's tensor cores read and torchao stores.

Scales [N, B] are padded to tiles of 128 rows by 4 blocks, 512 bytes each. Within a tile, row r's
four scales are at 16 * (r % 32) + 4 * (r // 32). A tiled tensor has the shape that says so,
[ceil(N / 128), ceil(B / 4), 32, 4, 4], and that shape is how the kernels tell the two apart.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def tiled_shape(n: int, blocks: int) -> tuple[int, ...]:
    """Block scales in tiles of 128 rows by 4 blocks, in which row 32a + b is at [b, a]."""
    return -(-n // 128), -(-blocks // 4), 32, 4, 4


def tile_scales(scale: Tensor) -> Tensor:
    *experts, n, blocks = scale.shape
    padded = F.pad(scale.view(torch.uint8), (0, -blocks % 4, 0, -n % 128))
    tiles = padded.reshape(*experts, -1, 4, 32, padded.shape[-1] // 4, 4)
    return tiles.transpose(-4, -2).contiguous().view(scale.dtype)


def untile_scales(tiled: Tensor, n: int, blocks: int) -> Tensor:
    rows = tiled.view(torch.uint8).transpose(-4, -2).flatten(-5, -3).flatten(-2)
    return rows[..., :n, :blocks].contiguous().view(tiled.dtype)
