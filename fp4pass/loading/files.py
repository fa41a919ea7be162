"""Reads a checkpoint's files, from disk or from the Hub. No other module does.

A checkpoint is untrusted, so only safetensors and JSON of bounded size are read.
"""

import contextlib
import glob
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp4pass.kernels.errors import Error

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
GENERATION_CONFIG = "generation_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"

_MAX_CONFIG_BYTES = 16 << 20
_MAX_INDEX_BYTES = 256 << 20
_MAX_DEPTH = 32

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
    """A tensor that is still on disk."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    shard: Any  # an open safetensors file
    path: Path
    offset: int  # of its first byte in the file

    def read(self, device: torch.device) -> Tensor:
        if device.type == "meta":
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return self._fetch().to(device)

    def lazy(self) -> Any:
        """A handle that transformers reads only when it loads this tensor."""
        return self.shard.get_slice(self.name)

    def narrow(self, dim: int, part: range) -> "Stored":
        if part.stop > self.shape[dim]:
            raise Error(f"{self.name} has shape {list(self.shape)}, too small for the model")
        step = math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize
        shape = (*self.shape[:dim], len(part), *self.shape[dim + 1 :])
        return _Slice(
            *(self.name, self.dtype, shape, self.shard, self.path),
            offset=self.offset + part.start * step,
            runs=math.prod(shape[:dim]),
            stride=self.shape[dim] * step,
        )

    def _fetch(self) -> Tensor:
        tensor: Tensor = self.shard.get_tensor(self.name)
        return tensor


@dataclass(frozen=True)
class _Slice(Stored):
    """A slice of a stored tensor, as equal runs of bytes that are `stride` apart.

    safetensors' own slicing would read the whole tensor.
    """

    runs: int
    stride: int

    def lazy(self) -> Any:
        return self

    def __getitem__(self, index: Any) -> Tensor:
        return self._fetch()[index]

    def get_dtype(self) -> Any:
        return super().lazy().get_dtype()

    def _fetch(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with open(self.path, "rb", buffering=0) as file:
            for index, run in enumerate(tensor.view(self.runs, -1).view(torch.uint8).numpy()):
                file.seek(self.offset + index * self.stride)
                rest = run.data
                while rest:
                    if not (count := file.readinto(rest)):
                        raise Error(f"{self.path} ends inside {self.name}")
                    rest = rest[count:]
        return tensor


def read_stack(tensors: Sequence[Stored], device: torch.device) -> Tensor:
    """Stack tensors of one shape along a new first axis, holding only one extra at a time."""
    first = tensors[0]
    for other in tensors:
        if (other.dtype, other.shape) != (first.dtype, first.shape):
            raise Error(
                f"{other.name} is {other.dtype} of shape {list(other.shape)}, "
                f"but {first.name} is {first.dtype} of shape {list(first.shape)}"
            )
    stack = torch.empty((len(tensors), *first.shape), dtype=first.dtype, device=device)
    if device.type != "meta":
        for index, tensor in enumerate(tensors):
            stack[index] = tensor.read(torch.device("cpu"))
    return stack


class Folder:
    """A local folder, or the local copy of a Hub repository, whose weights download on demand."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise Error(f"expected a folder or a Hub model id, not {type(source).__name__}")
        self.source = os.fspath(source)
        self.path = Path(os.path.expanduser(self.source))
        self.is_local = os.path.isdir(self.path)
        if self.is_local:
            if revision is not None:
                raise Error(f"revision is for Hub models, but {self.source} is a local folder")
        elif os.path.exists(self.path):
            raise Error(f"{self.source} is a file; give the folder that holds {CONFIG}")
        elif isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
            names = [CONFIG, MODELOPT_CONFIG, GENERATION_CONFIG, _INDEX]
            self.path = self._download(names, revision, quiet=True)
        else:
            raise Error(f"there is no folder {self.source!r}")
        if not self.has(CONFIG):
            raise Error(f"{self.source} has no {CONFIG}")

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)

    def has_weights(self) -> bool:
        return self.is_local and any(self.path.glob("*.safetensors"))

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file; empty if there is no such file."""
        limit = _MAX_INDEX_BYTES if name == _INDEX else _MAX_CONFIG_BYTES
        return _read_json(self.path / name, limit) if self.has(name) else {}

    @contextlib.contextmanager
    def tensors(self) -> Iterator[dict[str, Stored]]:
        """Every tensor by name, readable until the block ends."""
        index = {} if self.has(_WEIGHTS) else self._index()
        shards = sorted(set(index.values())) or [_WEIGHTS]
        if not self.is_local and not all(map(self.has, shards)):
            self._download(shards, revision=self.path.name)  # the commit that the config is from
        if not index and not self.has(_WEIGHTS):
            raise Error(
                f"{self.source} has neither {_WEIGHTS} nor {_INDEX}; only safetensors are read"
            )
        tensors: dict[str, Stored] = {}
        with contextlib.ExitStack() as stack:
            for shard in shards:
                for tensor in self._open(shard, stack):
                    if tensor.name not in index and tensor.name in tensors:
                        raise Error(f"{shard} holds {tensor.name}, and so does another shard")
                    if index.get(tensor.name, shard) == shard:
                        tensors[tensor.name] = tensor
            for name, shard in index.items():
                if name not in tensors:
                    raise Error(f"{_INDEX} puts {name!r} in {shard}, which does not hold it")
            yield tensors

    def _index(self) -> dict[str, str]:
        if not self.has(_INDEX):
            return {}
        index = self.json(_INDEX).get("weight_map")
        if not index or not isinstance(index, dict) or {*map(type, index.values())} != {str}:
            raise Error(f"{_INDEX} needs a weight_map from tensor names to file names")
        for shard in set(index.values()):
            path = PureWindowsPath(shard)  # knows both separators, and drives
            if path.anchor or ".." in path.parts or not shard.isprintable():
                raise Error(f"{_INDEX} names {shard!r}, which is outside the checkpoint's folder")
            if path.suffix != ".safetensors":
                raise Error(f"{_INDEX} names {shard!r}; only safetensors are read")
        return index

    def _open(self, shard: str, stack: contextlib.ExitStack) -> list[Stored]:
        if not self.has(shard):
            raise Error(f"the shard {shard} is missing from {self.source}")
        try:
            # A memory map would count a second time in the process's memory.
            file = stack.enter_context(safe_open(self.path / shard, "pt", backend="pread"))
        except (SafetensorError, OSError) as error:
            raise Error(
                f"{self.path / shard} is truncated, unreadable or not a safetensors file ({error})"
            ) from None
        # safetensors has checked that the tensors fill the rest of the file, with no gaps.
        offset, tensors = (self.path / shard).stat().st_size, []
        for name in reversed(file.offset_keys()):
            header = file.get_slice(name)
            if not name.isprintable():
                raise Error(f"{shard} has a tensor with control characters in its name: {name!r}")
            if header.get_dtype() not in _DTYPES:
                raise Error(f"{name} in {shard} is {header.get_dtype()}, which is not supported")
            dtype, shape = _DTYPES[header.get_dtype()], tuple(header.get_shape())
            offset -= math.prod(shape) * dtype.itemsize
            tensors.append(Stored(name, dtype, shape, file, self.path / shard, offset))
        return tensors[::-1]

    def _download(self, names: Sequence[str], revision: str | None, quiet: bool = False) -> Path:
        from huggingface_hub import is_offline_mode, snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Silent(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        patterns = [glob.escape(name) for name in names]
        try:
            return Path(
                snapshot_download(
                    self.source,
                    revision=revision,
                    allow_patterns=patterns,
                    tqdm_class=Silent if quiet else None,
                    local_files_only=is_offline_mode(),  # or it would ask for a commit's listing
                )
            )
        except Exception as error:  # the Hub's own errors, its HTTP client's, and the disk's
            raise Error(
                f"{self.source!r} is not a folder, and could not be fetched from the Hub: "
                + " ".join(str(error).split())
            ) from error


def _read_json(path: Path, limit: int) -> dict[str, Any]:
    too_deep = Error(f"{path} is nested deeper than the limit of {_MAX_DEPTH}")
    try:
        if path.stat().st_size > limit:
            raise Error(f"{path} is larger than the limit of {limit >> 20} MiB")
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        value = json.loads(path.read_bytes(), object_pairs_hook=_json_object)
    except RecursionError:
        raise too_deep from None
    except (OSError, ValueError) as error:
        raise Error(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(value, dict):
        raise Error(f"{path} must hold a JSON object, not {type(value).__name__}")
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return value


def _json_object(pairs: list[tuple[str, Any]]) -> Any:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
    if fields.keys() == {"__float__"}:  # how transformers writes infinity
        return float(str(fields["__float__"]))
    return fields
