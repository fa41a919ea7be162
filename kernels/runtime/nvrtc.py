"""Builds the CUDA sources with NVRTC, which comes with torch, and keeps the results on disk."""

import functools
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fp4pass.kernels.errors import Error
from fp4pass.kernels.runtime import cache

Macros = Mapping[str, int | str]


def _call(name: str, *args: Any) -> Any:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, name)(*args)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise Error(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def version() -> tuple[int, int] | None:
    """NVRTC's version; None with a torch that is not built for CUDA, and so brings none."""
    if torch.version.cuda is None or importlib.util.find_spec("cuda") is None:
        return None
    major, minor = _call("nvrtcVersion")
    return major, minor


@functools.cache
def _sources() -> dict[str, bytes]:
    files = sorted(Path(__file__).parent.with_name("cuda").glob("*.cu*"))
    return {file.name: file.read_bytes() for file in files}


def _output(program: Any, kind: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{kind}Size", program))
    _call(f"nvrtcGet{kind}", program, buffer)
    return bytes(buffer)


def compile_source(source: str, macros: Macros, binary: str) -> bytes:
    """A cubin if `binary` is like "sm_90", and PTX if it is like "compute_80"."""
    sources = _sources()
    options = [f"--gpu-architecture={binary}", "--std=c++17"]
    main = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    main += f'#include "{source}"\n'
    headers = list(sources.values()), [name.encode() for name in sources]
    program = _call("nvrtcCreateProgram", main.encode(), b"main.cu", len(sources), *headers)
    try:
        _call("nvrtcCompileProgram", program, len(options), [o.encode() for o in options])
        return _output(program, "CUBIN" if binary.startswith("sm_") else "PTX")
    except Error as error:
        messages = _output(program, "ProgramLog").decode(errors="replace").rstrip("\0")
        raise Error(f"NVRTC could not build {source} for {binary}:\n{messages}") from error
    finally:
        _call("nvrtcDestroyProgram", program)


def build(source: str, macros: Macros, binary: str) -> bytes:
    """`compile_source`, cached on disk."""
    key = (source, sorted(macros.items()), binary, version(), _sources())
    path = cache.entry(Path(source).stem, key)
    if image := cache.read(path):
        return image
    image = compile_source(source, macros, binary)
    cache.write(path, image)
    return image
