"""An engine on disk: TensorRT's own bytes in one file, and a JSON manifest beside it.

Both outlive the release that wrote them. Fields may be added to the manifest, and readers ignore
those that they do not know; any other change takes a new VERSION, and the old ones stay readable.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from fp4pass.kernels.errors import Error
from fp4pass.tensorrt.compat import PLAIN, RTX

VERSION = 2  # which added `alias`. An engine without one is still written as version 1.
_TEMPORARY = re.compile(r"\.fp4pass-[0-9a-f]{32}")


@dataclass(frozen=True)
class Binding:
    """An input or output of an engine."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str, ...]  # a size that varies is named; equal names mean equal sizes
    min_shape: tuple[int, ...] = ()  # inputs only
    max_shape: tuple[int, ...] = ()
    alias: str = ""  # outputs only: the input whose memory this is

    def admits(self, shape: Sequence[int]) -> bool:
        spans = zip(self.min_shape, shape, self.max_shape, strict=False)
        return len(shape) == len(self.shape) and all(a <= size <= b for a, size, b in spans)

    def to_dict(self) -> dict[str, Any]:
        entry = {**vars(self), "dtype": str(self.dtype).removeprefix("torch.")}
        return {
            key: value for key, value in entry.items() if key == "shape" or value not in ((), "")
        }

    @staticmethod
    def from_dict(entry: dict[str, Any]) -> "Binding":
        dtype = getattr(torch, entry["dtype"], None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{entry['dtype']!r} is not a type")
        low, high = (tuple(map(int, entry.get(key, ()))) for key in ("min_shape", "max_shape"))
        return Binding(
            str(entry["name"]), dtype, tuple(entry["shape"]), low, high, str(entry.get("alias", ""))
        )


@dataclass(frozen=True)
class Manifest:
    target: str
    runtime: str  # which TensorRT built the engine, and so can run it
    versions: dict[str, str]
    inputs: Sequence[Binding]
    outputs: Sequence[Binding]


def manifest_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


@contextlib.contextmanager
def _owning(temporary: Path) -> Iterator[tuple[Path, Path]]:
    """Lock the names of an engine and its manifest, and remove their files afterwards.

    The lock ends with its process, which is how a killed export's files are told from a live one's.
    """
    files, lock = (temporary, manifest_path(temporary)), Path(f"{temporary}.lock")
    held = FileLock(lock, blocking=False)
    held.acquire()
    try:
        yield files
    finally:
        held.release()
        for file in (*files, lock):
            file.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[tuple[Path, Path]]:
    """Temporary names beside `path`, for an engine and its manifest."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _owning(path.with_name(f".fp4pass-{uuid.uuid4().hex}")) as files:
            yield files
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


def _remove_leftovers(folder: Path) -> None:
    for name in {
        file.name.removesuffix(".json").removesuffix(".lock") for file in folder.iterdir()
    }:
        if _TEMPORARY.fullmatch(name):
            # Those of a running export, or of another user, are not ours to remove.
            with contextlib.suppress(Timeout, PermissionError), _owning(folder / name):
                pass


def check_writable(path: Path) -> None:
    """Raise now if `path` cannot be written, rather than after a build that may take minutes.

    This also frees the space that killed exports hold in its folder.
    """
    if os.path.isdir(path) or os.path.isdir(manifest_path(path)):
        raise Error(f"cannot write {path}: it, or its manifest, is a folder")
    with _writing(path) as (probe, _):
        _remove_leftovers(path.parent)
        probe.touch()


def save(path: Path, engine: memoryview, manifest: Manifest) -> None:
    """Write the engine and its manifest, each atomically.

    The manifest holds the engine's digest.
    """
    document = {
        "manifest_version": VERSION if any(b.alias for b in manifest.outputs) else 1,
        **{field.name: getattr(manifest, field.name) for field in dataclasses.fields(manifest)},
        "engine": {"bytes": engine.nbytes, "sha256": hashlib.sha256(engine).hexdigest()},
    }
    text = json.dumps(document, indent=1, default=Binding.to_dict) + "\n"
    with _writing(path) as temporaries:
        for temporary, content in zip(
            temporaries, (engine, memoryview(text.encode())), strict=True
        ):
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        temporaries[1].replace(manifest_path(path))
        temporaries[0].replace(path)


def load(path: Path) -> tuple[bytes, Manifest]:
    try:
        engine, text = path.read_bytes(), manifest_path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from error
    try:
        document = json.loads(text)
        if document["manifest_version"] > VERSION:
            raise Error(f"{manifest_path(path)} was written by a newer fp4pass; upgrade to read it")
        if document["runtime"] not in (PLAIN, RTX):
            raise ValueError(f"{document['runtime']!r} is not a TensorRT")
        inputs, outputs = ([*map(Binding.from_dict, document[k])] for k in ("inputs", "outputs"))
        if unknown := {b.alias for b in outputs} - {"", *(b.name for b in inputs)}:
            raise ValueError(f"{unknown.pop()!r} is not an input")
        target, runtime, versions = (document[k] for k in ("target", "runtime", "versions"))
        manifest = Manifest(str(target), runtime, dict(versions), inputs, outputs)
        digest = document["engine"]["sha256"]
    except (ValueError, KeyError, TypeError) as error:
        raise Error(f"{manifest_path(path)} is not an engine's manifest: {error!r}") from error
    if hashlib.sha256(engine).hexdigest() != digest:
        raise Error(f"{path} is damaged, or is not the engine that its manifest describes")
    return engine, manifest
