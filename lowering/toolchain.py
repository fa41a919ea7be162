"""The compilers that this machine has, which limit the architectures that it can build for."""

import functools
import importlib.util
from dataclasses import dataclass

from fp4pass.kernels import nvrtc

Version = tuple[int, int]


@dataclass(frozen=True)
class Toolchain:
    """Versions of the tools; None for one that is missing."""

    triton: Version | None
    ptxas: Version | None  # the newest that Triton assembles with
    nvrtc: Version | None


CURRENT = Toolchain(triton=(3, 9), ptxas=(13, 4), nvrtc=(13, 4))


def parse_version(text: str) -> Version:
    major, minor = text.split(".")[:2]
    return int(major), int(minor)


def show(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


@functools.cache
def installed_toolchain() -> Toolchain:
    if importlib.util.find_spec("triton") is None:
        return Toolchain(None, None, nvrtc.version())
    import triton

    ptxas = triton.knobs.nvidia.ptxas_blackwell.version
    return Toolchain(parse_version(triton.__version__), parse_version(ptxas), nvrtc.version())
