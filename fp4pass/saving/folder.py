"""Writes a checkpoint's files. An earlier save is replaced only when all of them are written."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils.hub import convert_file_size_to_int

from fp4pass.kernels.errors import Error

SHARD_SIZE = "2GB"  # a shard is held in memory until it is written
_CONFIG, _WEIGHTS, _INDEX = "config.json", "{}.safetensors", "{}.safetensors.index.json"
# Files of an earlier checkpoint that a reader would mix with the new ones.
_STALE = (_WEIGHTS, _INDEX, "{}-*-of-*.safetensors", "hf_quant_config.json")


@contextlib.contextmanager
def staged(destination: str | os.PathLike[str], stem: str = "model") -> Iterator[Path]:
    """An empty folder, whose files move to `destination` if the block ends without an error.

    `stem` is how the names of the weights' files begin.
    """
    folder = Path(destination).expanduser()
    is_new = not os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            yield Path(staging)
            _replace(folder, Path(staging), stem)
    except (OSError, SafetensorError) as error:
        raise Error(f"cannot save to {folder}: {error}") from error
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # it is empty only if nothing was saved
                folder.rmdir()


def _replace(folder: Path, staging: Path, stem: str) -> None:
    """Swap the files by renaming. Meanwhile there is no config, so a mix of them never loads."""
    for path in staging.rglob("*"):
        if path.is_file():
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
    new = sorted(os.listdir(staging), key=lambda name: name == _CONFIG)
    stale = [path.name for pattern in _STALE for path in folder.glob(pattern.format(stem))]
    old = [name for name in dict.fromkeys([*new[::-1], *stale]) if os.path.lexists(folder / name)]
    earlier = Path(tempfile.mkdtemp(prefix=".earlier-", dir=folder))
    moves = [(folder / name, earlier / name) for name in old]
    moves += [(staging / name, folder / name) for name in new]
    with contextlib.ExitStack() as undo:
        undo.callback(earlier.rmdir)
        for source, target in moves:
            os.replace(source, target)
            undo.callback(os.replace, target, source)
        undo.pop_all()
    shutil.rmtree(earlier)


def write_shards(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int | str, stem: str = "model"
) -> None:
    """Write tensors as they come, in files of up to `limit` bytes, with an index if several."""
    (folder / "0").touch()
    mode = (folder / "0").stat().st_mode  # safetensors would make files that only we can read
    parts, total = [], 0
    for number, shard in enumerate(_shards(tensors, _bytes(limit))):
        save_file(shard, folder / str(number), metadata={"format": "pt"})
        (folder / str(number)).chmod(mode)
        parts.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    files = [f"{stem}-{i + 1:05}-of-{len(parts):05}.safetensors" for i in range(len(parts))]
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / (file if len(files) > 1 else _WEIGHTS.format(stem)))
    if len(files) > 1:
        places = {key: file for file, keys in zip(files, parts, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / _INDEX.format(stem)).write_text(
            json.dumps(index, indent=2, sort_keys=True) + "\n"
        )


def _shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """One dict, emptied and filled again, so that the last shard is freed before the next."""
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard.clear()
            size = 0
        # A copy, as safetensors refuses tensors that share memory.
        shard[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard


def _bytes(size: int | str) -> int:
    with contextlib.suppress(ValueError, AttributeError):
        if (count := convert_file_size_to_int(size)) > 0:
            return int(count)
    raise Error(f"the size of a shard must be such as 500MB or 2GB, not {size!r}")
