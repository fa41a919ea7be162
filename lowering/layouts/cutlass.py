"""Experts as FlashInfer's CUTLASS kernel takes them.

Up and gate are one matrix, in that order, each padded on its own; the scales are tiled. `up` holds
that matrix and `gate` holds nothing. Unpacking only takes views.
"""

from collections.abc import Sequence

import torch

from fp4pass.kernels.operands import Packing, Projection
from fp4pass.kernels.tiling import tile_scales
from fp4pass.lowering.layouts.padding import pad_bytes, padded


def _join(weights: Sequence[Projection]) -> list[Projection]:
    first = weights[0]
    format, n, k = first.format, padded(first.n), padded(first.k)
    data = torch.cat([pad_bytes(w.data, n, k // format.per_byte) for w in weights], 1)
    scale = torch.cat([pad_bytes(w.scale, *format.scale_shape(n, k)) for w in weights], 1)
    scale, packing = (
        tile_scales(scale).view(format.scale_dtype),
        Packing("cutlass", first.n, first.k),
    )
    nothing = {"data": data.new_empty(0), "scale": scale.new_empty(0), "packing": packing}
    rest = [weight._replace(**nothing) for weight in weights[1:]]  # type: ignore[arg-type]
    return [first._replace(data=data, scale=scale, packing=packing), *rest]


def _split(weights: Sequence[Projection]) -> list[Projection]:
    joined, count = weights[0], len(weights)
    columns = joined.k // joined.format.per_byte
    parts = zip(weights, joined.data.chunk(count, 1), joined.scale.chunk(count, 1), strict=True)
    return [
        weight._replace(data=data[:, : joined.n, :columns], scale=scale, packing=None)
        for weight, data, scale in parts
    ]


def pack(weights: Sequence[Projection]) -> list[Projection]:
    return _join(weights[:1]) + _join(weights[1:])


def unpack(weights: Sequence[Projection]) -> list[Projection]:
    return _split(weights[:1]) + _split(weights[1:])
