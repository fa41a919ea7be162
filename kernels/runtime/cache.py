"""Compiled kernels on disk. An entry starts with its own digest, so damage is noticed."""

import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path

log = logging.getLogger("fp4pass")

_DIGEST_BYTES = hashlib.sha256().digest_size


def _folder() -> Path:
    if folder := os.environ.get("FP4PASS_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fp4pass")


def entry(name: str, key: object) -> Path:
    return _folder() / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


def read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:  # a miss, whatever the cause: writing the entry will report a bad folder
        return None
    digest, image = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return image if hashlib.sha256(image).digest() == digest else None


def write(path: Path, image: bytes) -> None:
    """Write and rename, so that other processes see the whole entry or none."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="partial-") as folder:
            partial = Path(folder, path.name)
            partial.write_bytes(hashlib.sha256(image).digest() + image)
            partial.replace(path)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)


@functools.cache
def _warn_unwritable(folder: Path, cause: str | None) -> None:
    log.warning(
        "cannot write to %s (%s), so kernels will be rebuilt by every process; "
        "set FP4PASS_CACHE_DIR to a writable folder",
        folder,
        cause,
    )
