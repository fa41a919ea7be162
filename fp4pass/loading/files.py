"""Finds a checkpoint's files, on disk or on the Hub, and reads its JSON.

A checkpoint is untrusted, so only safetensors and JSON of bounded size are read.
"""

import glob
import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from fp4pass.kernels.errors import Error
from fp4pass.loading import stored
from fp4pass.loading.stored import Stored

log = logging.getLogger("fp4pass")

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
GENERATION_CONFIG = "generation_config.json"
_WEIGHTS, _DIFFUSERS_WEIGHTS = "model.safetensors", "diffusion_pytorch_model.safetensors"
_INDEXES = [f"{name}.index.json" for name in (_WEIGHTS, _DIFFUSERS_WEIGHTS)]

_MAX_CONFIG_BYTES = 16 << 20
_MAX_INDEX_BYTES = 256 << 20
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Hub:
    """The arguments of `from_pretrained` that say where a checkpoint's files come from."""

    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    subfolder: str = ""
    local_files_only: bool = False
    force_download: bool = False


class Folder:
    """A local folder, or the local copy of a Hub repository, whose weights download on demand."""

    def __init__(
        self, source: str | os.PathLike[str], revision: str | None = None, hub: Hub | None = None
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise Error(f"expected a folder or a Hub model id, not {type(source).__name__}")
        self.source, self._hub = os.fspath(source), hub or Hub()
        if not isinstance(self._hub.subfolder, str):
            raise Error(f"subfolder must be a string, not {self._hub.subfolder!r}")
        root = Path(os.path.expanduser(self.source))
        self.is_local = os.path.isdir(root)
        if self.is_local:
            if revision is not None:
                raise Error(f"revision is for Hub models, but {self.source} is a local folder")
        elif os.path.exists(root):
            raise Error(f"{self.source} is a file; give the folder that holds {CONFIG}")
        elif isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
            names = [CONFIG, MODELOPT_CONFIG, GENERATION_CONFIG, *_INDEXES]
            root = self._download(names, revision, quiet=True)
        else:
            raise Error(f"there is no folder {self.source!r}")
        self.path, self._commit = root / self._hub.subfolder, root.name
        if not self.has(CONFIG):
            is_pipeline = self.has("model_index.json")
            advice = "; it is a pipeline, so give subfolder='transformer'" if is_pipeline else ""
            raise Error(
                f"{self.source} has no {PurePosixPath(self._hub.subfolder, CONFIG)}{advice}"
            )

    def is_diffusers(self) -> bool:
        return {"_class_name", "_diffusers_version"} <= self.json(CONFIG).keys()

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)

    def has_weights(self) -> bool:
        return self.is_local and any(self.path.glob("*.safetensors"))

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file; empty if there is no such file."""
        limit = _MAX_INDEX_BYTES if name in _INDEXES else _MAX_CONFIG_BYTES
        return read_json(self.path / name, limit) if self.has(name) else {}

    def tensors(self) -> dict[str, Stored]:
        """Every tensor's header, by name."""
        whole = _DIFFUSERS_WEIGHTS if self.is_diffusers() else _WEIGHTS
        listing = f"{whole}.index.json"
        index = {} if self.has(whole) else self._index(listing)
        shards = sorted(set(index.values())) or [whole]
        if not self.is_local and (self._hub.force_download or not all(map(self.has, shards))):
            self._download(shards, self._commit)  # the one that the config is from
        if not index and not self.has(whole):
            raise Error(
                f"{self.source} has neither {whole} nor {listing}; only safetensors are read"
            )
        tensors: dict[str, Stored] = {}
        for shard in shards:
            if not self.has(shard):
                raise Error(f"the shard {shard} is missing from {self.source}")
            for tensor in stored.headers(self.path / shard):
                if tensor.name not in index and tensor.name in tensors:
                    raise Error(f"{shard} holds {tensor.name}, and so does another shard")
                if index.get(tensor.name, shard) == shard:
                    tensors[tensor.name] = tensor
        for name, shard in index.items():
            if name not in tensors:
                raise Error(f"{listing} puts {name!r} in {shard}, which does not hold it")
        return tensors

    def _index(self, listing: str) -> dict[str, str]:
        if not self.has(listing):
            return {}
        index = self.json(listing).get("weight_map")
        if not index or not isinstance(index, dict) or {*map(type, index.values())} != {str}:
            raise Error(f"{listing} needs a weight_map from tensor names to file names")
        for shard in set(index.values()):
            path = PureWindowsPath(shard)  # knows both separators, and drives
            if path.anchor or ".." in path.parts or not shard.isprintable():
                raise Error(f"{listing} names {shard!r}, which is outside the checkpoint's folder")
            if path.suffix != ".safetensors":
                raise Error(f"{listing} names {shard!r}; only safetensors are read")
        return index

    def _download(self, names: Sequence[str], revision: str | None, quiet: bool = False) -> Path:
        """Fetch those of `names` that the repository has, and return the folder of its commit."""
        from huggingface_hub import is_offline_mode, snapshot_download, try_to_load_from_cache
        from huggingface_hub.utils.tqdm import tqdm

        class Silent(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        hub = self._hub
        paths = [str(PurePosixPath(hub.subfolder, name)) for name in names]
        cache = None if hub.cache_dir is None else os.fspath(hub.cache_dir)

        def fetch(offline: bool) -> Path:
            folder = snapshot_download(
                self.source,
                revision=revision,
                allow_patterns=[glob.escape(path) for path in paths],
                tqdm_class=Silent if quiet else None,
                local_files_only=offline,
                force_download=hub.force_download,
                token=hub.token,
                cache_dir=cache,
            )
            return Path(folder)

        try:
            return fetch(offline=hub.local_files_only or is_offline_mode())
        except Exception as error:  # the Hub's own errors, its HTTP client's, and the disk's
            cause = " ".join(str(error).split())
            # The library turns to its cache for a branch, but insists on a listing of a commit.
            is_pinned = re.fullmatch(r"[0-9a-f]{40}", revision or "") and not hub.force_download
            needed = paths[:1] if names[0] == CONFIG else paths
            cached = (try_to_load_from_cache(self.source, p, cache, revision) for p in needed)
            if is_pinned and all(isinstance(path, str) for path in cached):
                log.warning("fp4pass: using the cached %s, as the Hub failed: %s", revision, cause)
                return fetch(offline=True)
            raise Error(
                f"{self.source!r} is not a folder, and could not be fetched from the Hub: {cause}"
            ) from error


def read_json(path: Path, limit: int = _MAX_CONFIG_BYTES) -> dict[str, Any]:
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
