"""ModelOpt's simulated quantization: `linear(quantize(x), quantize(weight))` on a 16-bit weight.

In an exported program the weight is known, so it is rounded as the op would round it, once, and
stored packed in its place.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import Flow
from fp4pass.graph.inputs import Inputs, ProgramInputs
from fp4pass.graph.nodes import (
    Unproved,
    argument,
    arguments,
    dtype_of,
    is_cast,
    is_scalar,
    op_name,
    readers,
    shape_of,
    swaps_last_axes,
)
from fp4pass.kernels import codec
from fp4pass.kernels.operands import FP8_TENSOR, NVFP4, Format
from fp4pass.recognise.matmuls import Matmul
from fp4pass.recognise.weights import Factor, Parts, Weight

_STATIC = "tensorrt::quantize_op"
_BLOCKED = "tensorrt::dynamic_block_quantize_op"
_LARGEST = {FP8_TENSOR: codec.E4M3_MAX, NVFP4: codec.E2M1_MAX * codec.E4M3_MAX}


class _Quantization(NamedTuple):
    format: Format
    source: Node
    amax: Node
    covered: tuple[Node, ...]


def is_source(node: Node) -> bool:
    return op_name(_untransposed(node)) in (_STATIC, _BLOCKED)


def _untransposed(node: Node) -> Node:
    """Look through a transpose, which decomposing `linear` into `addmm` leaves."""
    return argument(node, 0) if swaps_last_axes(node) else node


def read_layer(matmul: Matmul, flow: Flow, inputs: Inputs) -> tuple[Matmul, Weight]:
    """Read the weight. The matmul returned has the unquantized input, if a scheme describes it."""
    quantized = _untransposed(matmul.weight)
    found = _read_op(quantized)
    if found is None:
        raise Unproved("ModelOpt quantizes its weight to something other than FP8 or NVFP4")
    format, source, amax, covered = found
    if not isinstance(inputs, ProgramInputs) or any(
        inputs.values.get(node) is None or flow.writers(node) for node in (source, amax)
    ):
        raise Unproved("ModelOpt's weights can be packed only as constants of an exported program")
    axes = matmul.weight_axes if quantized is matmul.weight else matmul.weight_axes[::-1]
    if axes != matmul.n + matmul.k or any(map(flow.writers, (matmul.weight, *covered))):
        raise Unproved("its quantized weight is written to, or is not summed over its last axis")
    if any(len(readers(node)) > 1 for node in (quantized, matmul.weight)):
        raise Unproved("its quantized weight is used again elsewhere")
    (n, k), covered = shape_of(source), (*covered, matmul.weight)
    if format == NVFP4 and k % 16:
        raise Unproved(f"K={k} is not a multiple of nvfp4's scale block of 16")
    per_row = format == FP8_TENSOR and shape_of(amax) == (n, 1)
    if not (per_row or is_scalar(amax)):
        raise Unproved(f"its weight has an amax of shape {list(shape_of(amax))}")
    _check_calibrated(inputs.values[amax])

    scheme, input_amax, given = "16bit", None, _read_op(matmul.x)
    if given and given.format == format and is_scalar(given.amax):
        written = any(map(flow.writers, (given.amax, *given.covered)))
        known = inputs.values.get(given.amax) is not None and not written
        if known and flow.is_unchanged(given.source, matmul.x, matmul.node):
            _check_calibrated(inputs.values[given.amax])
            scheme, input_amax, covered = format.name, given.amax, covered + given.covered
            matmul = dataclasses.replace(matmul, x=given.source)

    def parts(build: Builder) -> Parts:
        def scale_of(amax: Node) -> Tensor:
            scale: Tensor = inputs.values[amax].detach().float() / _LARGEST[format]
            return scale.flatten() if scale.numel() > 1 else scale.reshape(())

        with torch_private.outside_tracing():
            factor = scale_of(amax)
            data, scale = _pack(inputs.values[source].detach().float(), format, factor)
        blocks = None if scale is None else inputs.add_buffer(source, "scale", scale)
        name = "scale" if scale is None else "scale_2"
        factors = (Factor(inputs.add_buffer(source, name, factor), per_row=per_row),)
        input_scale = input_amax and inputs.add_buffer(source, "input_scale", scale_of(input_amax))
        for node in filter(None, (source, amax, input_amax)):
            inputs.retire(node)
        return Parts(inputs.add_buffer(source, "packed", data), blocks, factors, 1.0, input_scale)

    weight = Weight(format, n, k, parts, (), covered, scheme=scheme, has_global_scale=True)
    return matmul, weight


def _read_op(node: Node) -> _Quantization | None:
    """Read a quantize op. Its integer arguments are total bits and exponent bits."""
    given = arguments(node) if op_name(node) in (_STATIC, _BLOCKED) else ()
    if op_name(node) == _STATIC and (argument(node, 2), argument(node, 3)) == (8, 4):
        format, amax = FP8_TENSOR, argument(node, 1)
    elif op_name(node) == _BLOCKED and (given[1], *given[3:7]) == (16, 4, 2, 8, 4):
        format, amax = NVFP4, argument(node, 2)
    else:
        return None
    if amax is None:
        return None
    steps = []
    while op_name(amax) in ("detach", "alias") or (
        is_cast(amax) and dtype_of(amax) == torch.float32
    ):
        steps.append(amax)
        amax = argument(amax, 0)
    return _Quantization(format, argument(node, 0), amax, (node, *steps))


def _check_calibrated(amax: Tensor) -> None:
    if not amax.is_meta and not bool(((amax > 1e-30) & amax.isfinite()).all()):
        raise Unproved("one of its quantizers has an amax of zero, infinity or NaN")


def _pack(weight: Tensor, format: Format, factor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Round a weight to codes and block scales as ModelOpt does: a scale may become zero."""
    if format == FP8_TENSOR:
        return codec.encode_e4m3(weight / factor.reshape(-1, 1)), None
    blocks = weight.unflatten(1, (-1, 16))
    scale = codec.encode_e4m3(blocks.abs().amax(-1) / (codec.E2M1_MAX * factor))
    step = scale.float()[..., None] * factor
    return codec.encode_e2m1(torch.where(step > 0, blocks / step, 0).flatten(1)), scale
