"""A TensorRT engine as a module. It needs TensorRT's runtime, but not Torch-TensorRT."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass.kernels.errors import Error
from fp4pass.lowering.targets import arch_of
from fp4pass.tensorrt import compat, manifest, messages
from fp4pass.tensorrt.manifest import Binding, Manifest

_ALIGNMENT = 256  # bytes, of every address that TensorRT is given


def load_tensorrt(
    path: str | os.PathLike[str], device: torch.device | str | int | None = None
) -> "Engine":
    """An engine from `export_tensorrt`, as a callable module on `device` or the current GPU."""
    return Engine(*manifest.load(Path(path)), device)


class Engine(nn.Module):
    """Takes the tensors in `inputs`, by position or name, and returns those in `outputs`.

    Several outputs come as a tuple, and a single one as itself.
    """

    def __init__(
        self, plan: bytes | memoryview, about: Manifest, device: torch.device | str | int | None
    ) -> None:
        super().__init__()
        self.inputs, self.outputs = tuple(about.inputs), tuple(about.outputs)
        self.device = _gpu_for(about.target, device)
        trt = compat.tensorrt(about.runtime)
        self._log = messages.logger(trt)
        self._log.errors.clear()
        self._lock = threading.Lock()  # a context serves one call at a time
        with torch.cuda.device(self.device):
            self._runtime = trt.Runtime(self._log)
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            self._require(
                self._engine is not None,
                f"load this engine with {about.runtime} {trt.__version__}; it was built by "
                f"{about.versions.get(about.runtime)}, so install that or export it again",
            )
            self._context = self._engine.create_execution_context()
            self._require(self._context is not None, "prepare the engine to run")
            self._stream = torch.cuda.Stream()  # TensorRT synchronizes on the default one
        # An empty tensor has no address, and TensorRT wants one.
        self._nowhere = torch.empty(_ALIGNMENT, dtype=torch.uint8, device=self.device)

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise Error(f"TensorRT could not {action} ({self._log.take_errors()})")

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        tensors = [_addressable(t) for t in _bind(self.inputs, args, kwargs, self.device)]
        context = self._context
        with self._lock, torch.cuda.device(self.device):
            for binding, tensor in zip(self.inputs, tensors, strict=True):
                accepted = context.set_input_shape(binding.name, tuple(tensor.shape))
                self._require(accepted, f"take {binding.name} of shape {list(tensor.shape)}")
            results = []
            for binding in self.outputs:
                shape = context.get_tensor_shape(binding.name)
                # Dims that failed have a negative length, which len() would refuse.
                known = shape.__len__() >= 0 and all(size >= 0 for size in shape)
                self._require(known, f"work out the shape of {binding.name}")
                results.append(torch.empty(tuple(shape), dtype=binding.dtype, device=self.device))
            for binding, tensor in zip(self.inputs + self.outputs, tensors + results, strict=True):
                address = (tensor if tensor.numel() else self._nowhere).data_ptr()
                self._require(context.set_tensor_address(binding.name, address), "bind a tensor")
            caller = torch.cuda.current_stream()
            self._stream.wait_stream(caller)
            launched = context.execute_async_v3(self._stream.cuda_stream)
            caller.wait_stream(self._stream)
            self._require(launched, "run the engine")
        return results[0] if len(results) == 1 else tuple(results)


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


def _addressable(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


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
        if None not in terms and (total := sum(filter(None, terms))) != size:
            raise Error(f"an axis of size {label} must be {total} long, not {size}")
    return tensors
