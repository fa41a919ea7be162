"""A TensorRT engine as a module. It needs TensorRT's runtime, but not Torch-TensorRT."""

import logging
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass.kernels.errors import Error
from fp4pass.kernels.runtime import cache
from fp4pass.lowering.targets import arch_of
from fp4pass.tensorrt import compat, manifest, messages
from fp4pass.tensorrt.manifest import Binding, Manifest

log = logging.getLogger("fp4pass")

_ALIGNMENT = 256  # bytes, of every address that TensorRT is given


def load_tensorrt(
    path: str | os.PathLike[str], device: torch.device | str | int | None = None
) -> "Engine":
    """An engine from `export_tensorrt`, as a callable module on `device` or the current GPU."""
    return Engine(*manifest.load(Path(path)), device)


class Engine(nn.Module):
    """Takes the tensors in `inputs`, by position or name, and returns those in `outputs`.

    Several outputs come as a tuple, and a single one as itself. An output with an `alias` is that
    input, updated in place.
    """

    def __init__(
        self, plan: bytes | memoryview, about: Manifest, device: torch.device | str | int | None
    ) -> None:
        super().__init__()
        self.inputs, self.outputs = tuple(about.inputs), tuple(about.outputs)
        self.device = _gpu_for(about.target, device)
        trt = compat.tensorrt(about.runtime)
        self._lock = threading.Lock()  # a context serves one call at a time
        with torch.cuda.device(self.device):
            with messages.collecting() as errors:
                self._runtime = trt.Runtime(messages.logger(trt))
                self._engine = self._runtime.deserialize_cuda_engine(plan)
            _require(
                self._engine is not None,
                errors,
                f"load this engine with {about.runtime} {trt.__version__}; it was built by "
                f"{about.versions.get(about.runtime)}, so install that or export it again",
            )
            if about.runtime == compat.RTX:
                key = (len(plan), about, trt.__version__, torch.cuda.get_device_name(self.device))
                self._context = self._context_with_kept_kernels(cache.entry("tensorrt", key))
            else:
                self._context = self._new_context()
            self._stream = torch.cuda.Stream()  # TensorRT synchronizes on the default one
        # An empty tensor has no address, and TensorRT wants one.
        self._nowhere = torch.empty(_ALIGNMENT, dtype=torch.uint8, device=self.device)

    def _new_context(self, *config: Any) -> Any:
        with messages.collecting() as errors:
            context = self._engine.create_execution_context(*config)
        _require(context is not None, errors, "prepare the engine to run")
        return context

    def _context_with_kept_kernels(self, path: Path) -> Any:
        """TensorRT-RTX compiles kernels now, and more for the shapes that it meets later."""
        self._config = self._engine.create_runtime_config()
        kernels = self._config.create_runtime_cache()
        if (kept := cache.read(path)) and not kernels.deserialize(kept):
            log.info("fp4pass: %s does not suit this driver, so its kernels are rebuilt", path)
        with messages.collecting() as errors:
            _require(self._config.set_runtime_cache(kernels), errors, "use its cache of kernels")
        context = self._new_context(self._config)
        _keep(kernels, path, self.device)
        weakref.finalize(self, _keep, kernels, path, self.device)
        return context

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        given = zip(self.inputs, _bind(self.inputs, args, kwargs, self.device), strict=True)
        written = {binding.alias for binding in self.outputs}
        tensors = {b.name: _addressable(t, b.name, b.name in written) for b, t in given}
        context = self._context
        with self._lock, torch.cuda.device(self.device), messages.collecting() as errors:
            for name, tensor in tensors.items():
                accepted = context.set_input_shape(name, tuple(tensor.shape))
                _require(accepted, errors, f"take {name} of shape {list(tensor.shape)}")
            for b in self.outputs:
                tensors[b.name] = tensors[b.alias] if b.alias else self._empty(b, errors)
            for name, tensor in tensors.items():
                address = (tensor if tensor.numel() else self._nowhere).data_ptr()
                _require(context.set_tensor_address(name, address), errors, f"bind {name}")
            caller = torch.cuda.current_stream()
            self._stream.wait_stream(caller)
            launched = context.execute_async_v3(self._stream.cuda_stream)
            caller.wait_stream(self._stream)
            _require(launched, errors, "run the engine")
        results = tuple(tensors[binding.name] for binding in self.outputs)
        return results[0] if len(results) == 1 else results

    def _empty(self, output: Binding, errors: messages.Errors) -> Tensor:
        shape = self._context.get_tensor_shape(output.name)
        # Dims that failed have a negative length, which len() would refuse.
        known = shape.__len__() >= 0 and all(size >= 0 for size in shape)
        _require(known, errors, f"work out the shape of {output.name}")
        return torch.empty(tuple(shape), dtype=output.dtype, device=self.device)


def _require(succeeded: bool, errors: messages.Errors, action: str) -> None:
    """A call that claims success but logs an error has failed too, and may give wrong numbers."""
    if errors or not succeeded:
        raise Error(f"TensorRT could not {action} ({errors})")


def _keep(kernels: Any, path: Path, device: torch.device) -> None:
    with torch.cuda.device(device):
        cache.write(path, bytes(kernels.serialize()))


def _gpu_for(target: str, device: torch.device | str | int | None) -> torch.device:
    if not torch.cuda.is_available():
        raise Error(f"this engine runs only on an {target} GPU, and this machine has no GPU")
    try:
        place = torch.device("cuda" if device is None else device)
    except RuntimeError as error:
        raise Error(f"{device!r} is not a device: {error}") from None
    index = torch.cuda.current_device() if place.index is None else place.index
    if place.type != "cuda" or index >= torch.cuda.device_count():
        raise Error(f"this engine runs only on an {target} GPU, and {place} is no GPU here")
    place = torch.device("cuda", index)
    if (found := arch_of(place).name) != target:
        raise Error(f"this engine is for {target}, but {place} is {found}; export it for {found}")
    return place


def _addressable(tensor: Tensor, name: str, is_written: bool) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    if is_written:
        raise Error(
            f"{name} is updated in place, so it must be contiguous and start at a multiple of "
            f"{_ALIGNMENT} bytes, as a new tensor does"
        )
    return tensor.clone(memory_format=torch.contiguous_format)


def _bind(
    inputs: Sequence[Binding],
    args: Sequence[Tensor],
    kwargs: Mapping[str, Tensor],
    device: torch.device,
) -> list[Tensor]:
    """Put the arguments in the engine's order, and check that they are what TensorRT expects."""
    names = [binding.name for binding in inputs]
    if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
        by_name = "".join(f" and {name}" for name in kwargs)
        raise Error(f"the engine takes {', '.join(names)}, not {len(args)} arguments{by_name}")
    tensors = [*args, *(kwargs[name] for name in names[len(args) :])]
    sizes: dict[str, int] = {}
    for binding, tensor in zip(inputs, tensors, strict=True):
        if not isinstance(tensor, Tensor):
            raise Error(f"{binding.name} must be a tensor, not {type(tensor).__name__}")
        if (tensor.dtype, tensor.device) != (binding.dtype, device):
            raise Error(
                f"{binding.name} must be {binding.dtype} on {device}, "
                f"not {tensor.dtype} on {tensor.device}"
            )
        if not binding.admits(tensor.shape):
            raise Error(
                f"{binding.name} has shape {list(tensor.shape)}, but the engine was built for "
                f"{list(binding.min_shape)} to {list(binding.max_shape)}"
            )
        for label, size in zip(binding.shape, tensor.shape, strict=True):
            if isinstance(label, str) and sizes.setdefault(label, size) != size:
                raise Error(f"{label} is {size} in {binding.name}, but {sizes[label]} before it")
    for label, size in sizes.items():
        terms = [int(t) if t.isdigit() else sizes.get(t) for t in label.split(" + ")]
        total = sum(filter(None, terms))
        if total > size or (None not in terms and total != size):
            least = "at least " if None in terms else ""
            raise Error(f"an axis of size {label} must be {least}{total} long, not {size}")
    return tensors
