"""Joins and selects the rows of quantized weights, without rounding them again."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp4pass.loading.layouts import Projection, UnpackableError
from fp4pass.lowering.formats import FORMATS, QuantWeight


def select(projection: Projection, rows: Tensor) -> Projection:
    """The projection that gives the outputs `rows`, of a matrix or of each expert."""
    w = projection.weight
    axis, block = len(w.shape) - 2, FORMATS[w.format].block_n

    def take(tensor: Tensor, index: Tensor = rows) -> Tensor:
        return tensor.index_select(axis, index.to(tensor.device))

    scale = w.scale
    if block:
        tiles = rows[::block] // block
        if not torch.equal(tiles.repeat_interleave(block)[: len(rows)], rows // block):
            raise UnpackableError(f"the model cuts its scale blocks of {block} rows")
        scale = take(scale, tiles)
    factor = w.global_scale
    if factor is not None and factor.dim() > axis:
        factor = take(factor)
    weight = QuantWeight(
        take(w.data), scale, w.format, factor, w.input_scale, input_scheme=w.input_scheme
    )
    return Projection(weight, None if projection.bias is None else take(projection.bias))


def join(parts: Sequence[Projection]) -> Projection:
    """One matrix with the rows of all. What each part has a single scale for gets one a row."""
    weights, first = [part.weight for part in parts], parts[0].weight
    if len(parts) == 1:
        return parts[0]
    if len({(w.format, w.input_scheme, w.input_scale is None) for w in weights}) > 1:
        raise UnpackableError("the model joins weights that are not quantized alike")
    block = FORMATS[first.format].block_n
    if block and any(w.shape[0] % block for w in weights[:-1]):
        raise UnpackableError(f"the model joins weights inside a scale block of {block} rows")

    def by_row(factor: Callable[[QuantWeight], Tensor | None]) -> Tensor | None:
        return _cat([None if (f := factor(w)) is None else f.expand(w.shape[0]) for w in weights])

    # The parts have one input, so their input scales are the same unless calibration was noisy.
    input_scales = [w.input_scale for w in weights if w.input_scale is not None]
    scale = _cat([w.scale for w in weights]) if block else by_row(lambda w: w.scale)
    assert scale is not None
    weight = QuantWeight(
        torch.cat([w.data for w in weights]),
        scale,
        first.format if block else "fp8_channel",
        by_row(lambda w: w.global_scale),
        torch.stack(input_scales).max() if input_scales else None,
        input_scheme=first.input_scheme,
    )
    return Projection(weight, _cat([part.bias for part in parts]))


def moved(projection: Projection, device: torch.device) -> Projection:
    w, bias = projection
    data, scale = w.data.to(device), w.scale.to(device)
    weight = QuantWeight(
        data, scale, w.format, w.global_scale, w.input_scale, input_scheme=w.input_scheme
    )
    return Projection(weight, None if bias is None else bias.to(device))


def _cat(tensors: Sequence[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.cat(present) if present else None
