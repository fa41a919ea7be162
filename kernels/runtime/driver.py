"""Loads and launches the CUDA kernels, on torch's current stream."""

import contextlib
import ctypes
import functools
import sys
import threading
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fp4pass.kernels.errors import Error
from fp4pass.kernels.runtime import nvrtc


@functools.cache
def _api() -> Any:
    from cuda.bindings import driver

    return driver


def _call(name: str, *args: Any) -> Any:
    status, *results = getattr(_api(), name)(*args)
    if status:
        raise Error(f"{name} failed with {status.name}")
    return results[0] if results else None


def version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports; None without a GPU that we can run kernels on."""
    if sys.platform != "linux" or not torch.cuda.is_available() or torch.version.cuda is None:
        return None
    number = _call("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


@functools.cache
def _context(index: int) -> Any:
    """The device's primary context, which torch uses too."""
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@contextlib.contextmanager
def _current(index: int) -> Iterator[None]:
    """Make the device's context current. The calling thread may have another, or none yet."""
    _call("cuCtxPushCurrent", _context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


@functools.lru_cache(maxsize=4096)
def tensor_map(
    index: int,
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    itemsize: int,
    box: tuple[int, ...],
) -> tuple[int, ...]:
    """The 16 fields of a TMA descriptor, for a tensor of 1- or 2-byte elements on device `index`.

    A row of the box must be 64 or 128 bytes, and is swizzled over that width. What a box covers
    outside the tensor arrives as zeros.
    """
    api = _api()
    with _current(index):
        encoded = _call(
            "cuTensorMapEncodeTiled",
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
            len(shape),
            address,
            [api.cuuint64_t(size) for size in reversed(shape)],
            [api.cuuint64_t(stride * itemsize) for stride in reversed(strides[:-1])],
            [api.cuuint32_t(size) for size in reversed(box)],
            [api.cuuint32_t(1)] * len(shape),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[-1] * itemsize}B"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return tuple(array("Q", ctypes.string_at(encoded.getPtr(), 128)))


@dataclass(frozen=True, eq=False)
class Kernel:
    """The function `name` in cuda/`name`.cu, which takes one struct of 8-byte fields."""

    name: str
    macros: nvrtc.Macros
    binary: str
    threads: int
    shared_memory: int = 0  # dynamic, in bytes
    starts_early: bool = True  # while the kernel before it still runs, if it is built with PDL
    _functions: dict[int, Any] = field(default_factory=dict, repr=False)
    _lock: Any = field(default_factory=threading.Lock, repr=False)

    def build(self) -> bytes:
        return nvrtc.build(f"{self.name}.cu", self.macros, self.binary)

    def launch(self, device: torch.device, blocks: int, fields: Sequence[int]) -> None:
        """Launch on torch's current stream.

        This is the hot path, so it avoids `_current`'s generator.
        """
        index = device.index
        function = self._functions.get(index) or self._load(index)
        config = _config(self, blocks, _raw_stream(index))
        # One buffer: the struct, and after it the list of parameters, which points at its start.
        buffer = array("Q", (*fields, 0))
        buffer[-1] = address = buffer.buffer_info()[0]
        _call("cuCtxPushCurrent", _context(index))
        try:
            _call("cuLaunchKernelEx", config, function, address + 8 * len(fields), 0)
        finally:
            _call("cuCtxPopCurrent")

    def _load(self, index: int) -> Any:
        with self._lock, _current(index):
            if index not in self._functions:
                module = _call("cuModuleLoadData", self.build())
                function = _call("cuModuleGetFunction", module, self.name.encode())
                limit = _api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _call("cuFuncSetAttribute", function, limit, self.shared_memory)
                self._functions[index] = function
            return self._functions[index]


def _raw_stream(index: int) -> int:
    """torch's current stream. The public call builds an object, which costs more than a launch."""
    return torch._C._cuda_getCurrentRawStream(index)


@functools.lru_cache(maxsize=4096)
def _config(kernel: Kernel, blocks: int, stream: int) -> Any:
    """The launch configuration. It is cached and shared by threads, so it must not be changed."""
    api = _api()
    config = api.CUlaunchConfig()
    config.gridDimX, config.blockDimX = blocks, kernel.threads
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes, config.hStream = kernel.shared_memory, stream
    if kernel.macros["PDL"] and kernel.starts_early:
        early = api.CUlaunchAttribute()
        early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
    return config
