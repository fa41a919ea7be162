"""Torch-TensorRT's decompositions, and ours for the spellings that its converters get wrong."""

import warnings
from typing import Any, cast

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fp4pass.tensorrt import compat

aten = torch.ops.aten


def _cat(tensors: list[Tensor], dim: int = 0) -> Any:
    """Decompose `cat` without the empty tensor that a transformers cache starts from.

    Torch-TensorRT's converter refuses that tensor.
    """
    kept = [tensor for tensor in tensors if tensor.dim() == max(t.dim() for t in tensors)]
    return NotImplemented if len(kept) == len(tensors) else torch.cat(kept, dim)


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Decompose a static KV cache's write to `scatter`: the `index_put` converter mixes up axes."""
    along = [-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())]
    return x.scatter(dim, index.reshape(along).expand(source.shape), source)


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Decompose `copy` without its first operand, which may be an `empty` that has no converter."""
    return source.to(x.dtype).expand(x.shape)


def _div(*operands: Any) -> Any:
    """The converter would divide integers as integers. Either operand may be a number."""
    if any(isinstance(x, Tensor) and x.is_floating_point() for x in operands):
        return NotImplemented
    real = torch.get_default_dtype()
    return aten.div.Tensor(*(x.to(real) if isinstance(x, Tensor) else x for x in operands))


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """Count a start from the front. The converter misreads a negative one where sizes vary."""
    if start is None or not statically_known_true(start < 0):
        return NotImplemented
    start = x.shape[dim] + start
    start = start if statically_known_true(start >= 0) else torch.sym_max(start, 0)
    return aten.slice(x, dim, start, end, step)


def _slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    """Torch-TensorRT's rule, and the converter of later releases, fail on sizes that vary."""
    if statically_known_true(x.shape[dim] == source.shape[dim]):
        return source.clone()
    index = aten.slice(torch.arange(x.shape[dim], device=x.device), 0, start, end, step)
    return _index_copy(x, dim, index, source)


def decompose(exported: ExportedProgram) -> ExportedProgram:
    """Apply Torch-TensorRT's decompositions, but for those that put a result on the current GPU."""
    table = compat.torch_tensorrt().lowering.get_decompositions(decompose_attention=True)
    on_gpu = (aten.empty_permuted.default, aten.empty_strided.default)
    table = {op: rule for op, rule in table.items() if op not in on_gpu}
    table |= {
        aten.cat.default: _cat,
        aten.copy.default: _copy,
        aten.div.Tensor: _div,
        aten.index_copy.default: _index_copy,
        aten.slice.Tensor: _slice,
        aten.slice_scatter.default: _slice_scatter,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch, about itself
        return cast(ExportedProgram, exported.run_decompositions(table))
