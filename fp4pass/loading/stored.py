"""Tensors that are still on disk, which are read whole or in part when they are needed.

A file is open only while it is read, so the number of shards is not bounded by `ulimit -n`. Nothing
is memory-mapped, as that would count a second time in the process's memory.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp4pass.kernels.errors import Error

CPU, META = torch.device("cpu"), torch.device("meta")
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


@dataclass(frozen=True)
class Stored:
    """A tensor's header. transformers takes one in place of a safetensors slice."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self, device: torch.device) -> Tensor:
        if device.type == "meta":
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return self._fetch().to(device)

    def narrow(self, dim: int, part: range) -> "Stored":
        if part.stop > self.shape[dim]:
            raise Error(f"{self.name} has shape {list(self.shape)}, too small for the model")
        return self._narrow(dim, part)

    def viewed(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "Stored":
        """The same bytes in another shape, or as another type of the same size."""
        return self.map(lambda tensor: tensor.reshape(shape).view(dtype or self.dtype))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Stored":
        """What `function` makes of this tensor."""
        return derive(self.name, lambda device: function(self.read(device)))

    def __getitem__(self, index: Any) -> Tensor:
        return self._fetch()[index]

    def get_dtype(self) -> str:
        return next(name for name, dtype in _DTYPES.items() if dtype == self.dtype)

    def _narrow(self, dim: int, part: range) -> "Stored":
        return self.map(lambda tensor: tensor.narrow(dim, part.start, len(part)).clone())

    def _fetch(self) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class _Derived(Stored):
    compute: Callable[[torch.device], Tensor]

    def _fetch(self) -> Tensor:
        return self.compute(CPU)


def derive(name: str, compute: Callable[[torch.device], Tensor]) -> Stored:
    """A tensor that is computed from stored ones. Its header is taken from a run on `META`."""
    header = compute(META)
    return _Derived(name, header.dtype, tuple(header.shape), compute)


@dataclass(frozen=True)
class InFile(Stored):
    """A tensor of a safetensors file, or a slice of one: `runs` of bytes that are `stride` apart.

    safetensors' own slicing would read the whole tensor.
    """

    path: Path
    metadata: Mapping[str, str]  # the file's
    offset: int  # of its first byte
    runs: int = 1
    stride: int = 0

    def viewed(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Stored:
        if math.prod(shape) != math.prod(self.shape):
            raise Error(f"{self.name} has shape {list(self.shape)}, but needs {list(shape)}")
        return replace(self, shape=tuple(shape), dtype=dtype or self.dtype)

    def _narrow(self, dim: int, part: range) -> Stored:
        if self.runs > 1:
            return super()._narrow(dim, part)
        step = math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize
        return replace(
            self,
            shape=(*self.shape[:dim], len(part), *self.shape[dim + 1 :]),
            offset=self.offset + part.start * step,
            runs=math.prod(self.shape[:dim]),
            stride=self.shape[dim] * step,
        )

    def _fetch(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device=CPU)
        runs = tensor.view(self.runs, -1).view(torch.uint8).numpy() if tensor.numel() else ()
        try:
            with open(self.path, "rb", buffering=0) as file:
                for index, run in enumerate(runs):
                    file.seek(self.offset + index * self.stride)
                    rest = run.data
                    while rest:
                        if not (count := file.readinto(rest)):
                            raise Error(f"{self.path} ends inside {self.name}")
                        rest = rest[count:]
        except OSError as error:
            raise Error(f"{self.name} cannot be read: {error}") from error
        return tensor


def headers(path: Path) -> list[InFile]:
    """The tensors of a safetensors file."""
    try:
        with safe_open(path, "pt", backend="pread") as file:
            metadata = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            kinds = {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise Error(
            f"{path} is truncated, unreadable or not a safetensors file ({error})"
        ) from None
    # safetensors has checked that the tensors fill the rest of the file, with no gaps.
    offset, tensors = path.stat().st_size, []
    for name, (code, shape) in reversed(kinds.items()):
        if not name.isprintable():
            raise Error(f"{path.name} has a tensor with control characters in its name: {name!r}")
        if code not in _DTYPES:
            raise Error(f"{name} in {path.name} is {code}, which is not supported")
        offset -= math.prod(shape) * _DTYPES[code].itemsize
        tensors.append(InFile(name, _DTYPES[code], shape, path, metadata, offset))
    return tensors[::-1]


def read_stack(tensors: Sequence[Stored], device: torch.device) -> Tensor:
    """Stack tensors of one shape along a new first axis, holding only one extra at a time."""
    _check_alike(tensors, first_axis=0)
    stack = torch.empty((len(tensors), *tensors[0].shape), dtype=tensors[0].dtype, device=device)
    return _fill(stack, [1] * len(tensors), tensors)


def read_rows(tensors: Sequence[Stored], device: torch.device) -> Tensor:
    """Concatenate matrices of one width, holding only one extra at a time."""
    _check_alike(tensors, first_axis=1)
    rows, first = [tensor.shape[0] for tensor in tensors], tensors[0]
    whole = torch.empty((sum(rows), *first.shape[1:]), dtype=first.dtype, device=device)
    return _fill(whole, rows, tensors)


def _fill(whole: Tensor, rows: list[int], tensors: Sequence[Stored]) -> Tensor:
    if not whole.is_meta:
        for part, tensor in zip(whole.split(rows), tensors, strict=True):
            part.copy_(tensor.read(CPU))
    return whole


def _check_alike(tensors: Sequence[Stored], first_axis: int) -> None:
    first = tensors[0]
    for other in tensors:
        if (other.dtype, other.shape[first_axis:]) != (first.dtype, first.shape[first_axis:]):
            raise Error(
                f"{other.name} is {other.dtype} of shape {list(other.shape)}, "
                f"but {first.name} is {first.dtype} of shape {list(first.shape)}"
            )
