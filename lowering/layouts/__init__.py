"""The arrangements that backends want their weights in. Each is lossless, and has an inverse.

A layer's projections are converted together, as [weight] or [down, up, gate], since a layout may
join them. Only `data` and `scale` change.
"""

from collections.abc import Sequence

from fp4pass.kernels.operands import Projection
from fp4pass.kernels.tiling import tile_scales
from fp4pass.lowering.layouts import cutlass, marlin

CHECKPOINT = "checkpoint"
# Our own kernels read these in place too, so few tokens need not go to the backend that wants them.
SHARED = (CHECKPOINT, "tiled", "cutlass")


def name_of(weight: Projection) -> str:
    if weight.packing:
        return weight.packing.layout
    return "tiled" if weight.tiled else CHECKPOINT


def readable(weights: Sequence[Projection]) -> list[Projection]:
    """The weights in a layout that our kernels read: rows of codes, and plain or tiled scales."""
    layout = name_of(weights[0])
    if layout == "marlin":
        return [marlin.unpack(weight) for weight in weights]
    return cutlass.unpack(weights) if layout == "cutlass" else list(weights)


def convert(weights: Sequence[Projection], layout: str) -> list[Projection]:
    if all(name_of(weight) == layout for weight in weights):
        return list(weights)
    plain = [weight.untiled() for weight in readable(weights)]
    if layout == "marlin":
        return [marlin.pack(weight) for weight in plain]
    if layout == "cutlass":
        return cutlass.pack(plain)
    plain = [weight._replace(data=weight.data.contiguous()) for weight in plain]
    if layout == "tiled":
        return [weight._replace(scale=tile_scales(weight.scale)) for weight in plain]
    return plain


def convert_ahead(weights: Sequence[Projection], layout: str) -> list[Projection]:
    """`convert` for prepacking, which may also read the values to drop what is not needed."""
    converted = convert(weights, layout)
    return [marlin.without_empty_plane(w) for w in converted] if layout == "marlin" else converted
