"""The compilers, driver and libraries of a machine, which limit the kernels that it can run."""

import functools
import importlib.util
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from fp4pass.kernels.runtime import driver, nvrtc
from fp4pass.lowering import providers

if TYPE_CHECKING:
    from fp4pass.lowering.targets import Arch

Version = tuple[int, int]


def show(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


@dataclass(frozen=True)
class Toolchain:
    """The versions of a machine's tools; None if one is missing. By default all are current."""

    torch: Version = (2, 16)
    triton: Version | None = (3, 9)
    ptxas: Version | None = (13, 4)  # the newest that Triton assembles with
    nvrtc: Version | None = (13, 4)
    driver: Version | None = (13, 4)  # the newest CUDA that it supports
    faults: tuple[tuple[str, str], ...] = ()  # backends whose provider is unfit, and why
    marlin_ptx: Version = (13, 2)
    deepgemm_has_sm120: bool = True
    flashinfer_nvcc: Version | None = (13, 4)  # None also if its kernels come prebuilt

    def fault(self, backend: str) -> str | None:
        return dict(self.faults).get(backend)

    def with_fault(self, backend: str, fault: str) -> "Toolchain":
        return replace(self, faults=(*self.faults, (backend, fault)))

    def refuse_triton(self, arch: "Arch") -> str | None:
        if self.ptxas is None:
            return "Triton is not installed; pip install triton"
        if self.ptxas < arch.min_cuda:
            return (
                f"Triton's ptxas {show(self.ptxas)} does not know {arch.name}; upgrade torch, or "
                f"point TRITON_PTXAS_BLACKWELL_PATH at the ptxas of CUDA {show(arch.min_cuda)}"
            )
        return None


CURRENT = Toolchain()


def _parse(text: str) -> Version:
    major, minor = text.split(".")[:2]
    return int(major), int(minor)


@functools.cache
def installed_toolchain() -> Toolchain:
    version = ptxas = None
    if importlib.util.find_spec("triton") is not None:
        import triton

        version = _parse(triton.__version__)
        ptxas = _parse(triton.knobs.nvidia.ptxas_blackwell.version)
    return Toolchain(
        torch=_parse(torch.__version__),
        triton=version,
        ptxas=ptxas,
        nvrtc=nvrtc.version(),
        driver=driver.version(),
        faults=tuple(providers.faults().items()),
        marlin_ptx=providers.marlin_ptx(),
        deepgemm_has_sm120=providers.deepgemm_has_sm120(),
        flashinfer_nvcc=providers.flashinfer_nvcc(),
    )
