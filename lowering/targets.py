"""What a graph is lowered for: an architecture, and the tools that can build kernels for it.

An architecture is a set of features. A higher SM number promises nothing: SM120 lacks much of what
SM100 has, and SM110 runs no binary built for either.
"""

import functools
import re
import sys
from dataclasses import dataclass, replace

import torch

from fp4pass.kernels.chip import Chip
from fp4pass.kernels.errors import Error
from fp4pass.lowering.toolchain import CURRENT, Toolchain, Version, installed_toolchain, show


@dataclass(frozen=True)
class Arch(Chip):
    min_cuda: Version = (11, 0)  # the first toolkit that knows it


def _arch(sm: int, features: str, shared_kib: int, min_cuda: Version, binary: int) -> Arch:
    return Arch(f"sm{sm}", frozenset(features.split()), shared_kib << 10, f"sm_{binary}", min_cuda)


CPU = Arch("cpu")
GPUS = (
    _arch(75, "fp16", 64, (10, 0), 75),
    _arch(80, "fp16 bf16", 163, (11, 0), 80),
    _arch(86, "fp16 bf16", 99, (11, 1), 86),
    _arch(87, "fp16 bf16", 163, (11, 4), 87),
    _arch(89, "fp16 bf16 fp8", 99, (11, 8), 89),
    _arch(90, "fp16 bf16 fp8 pdl wgmma", 227, (11, 8), 90),
    _arch(100, "fp16 bf16 fp8 fp4 pdl tcgen05", 227, (12, 8), 100),
    _arch(103, "fp16 bf16 fp8 fp4 pdl tcgen05", 227, (12, 9), 100),
    _arch(107, "fp16 bf16 fp8 fp4 pdl tcgen05", 327, (13, 4), 100),
    _arch(110, "fp16 bf16 fp8 fp4 pdl tcgen05", 227, (13, 0), 110),
    _arch(120, "fp16 bf16 fp8 fp4 pdl", 99, (12, 8), 120),
    _arch(121, "fp16 bf16 fp8 fp4 pdl", 99, (12, 9), 120),
)
# A GPU newer than this table gets what has run on every GPU since Ampere: PTX that the driver
# compiles, within the smallest shared memory of any of them.
PORTABLE = Arch("portable", frozenset({"fp16", "bf16"}), 99 << 10, "compute_80")
_BEFORE_TURING = tuple(Arch(f"sm{sm}") for sm in (50, 52, 53, 60, 61, 62, 70, 72))
ARCHS = {arch.name: arch for arch in (CPU, *_BEFORE_TURING, *GPUS)}
ARCHS["sm101"] = ARCHS["sm110"]  # Thor's number before CUDA 13

_PRODUCTS = {
    "sm75": "t4 rtx20[0-9]0(ti|super)? turing",
    "sm80": "a100 a800 a30",
    "sm86": "a10g? a40 (rtx)?a[456]000 rtx30[0-9]0(ti)?",
    "sm87": "(jetson)?orin",
    "sm89": "l4 l20 l40s? rtx40[0-9]0(ti)?(super)? (rtx6000)?ada",
    "sm90": "h20 h100 h200 h800 gh200 hopper",
    "sm100": "b100 g?b200",
    "sm103": "g?b300",
    "sm107": "rubin",
    "sm110": "(jetson)?thor",
    "sm120": "rtx50[0-9]0(ti)? rtxpro[0-9]{4}(blackwell)?",
    "sm121": "(dgx)?spark gb10",
}


def product_key(text: str) -> str:
    """A name such as "NVIDIA GeForce RTX 4090" as the tables have it: "rtx4090"."""
    return re.sub(r"nvidia|geforce|[\s_-]", "", text.lower())


@functools.cache
def arch_named(text: str) -> Arch:
    """Parse "sm90", "SM_90a", "9.0", a product such as "RTX 4090", or "cpu"."""
    key = product_key(text)
    for name, products in _PRODUCTS.items():
        if re.fullmatch(products.replace(" ", "|"), key):
            return ARCHS[name]
    if key == "cpu":
        return CPU
    if number := re.fullmatch(r"(?:sm|compute)?([1-9][0-9]?)\.?([0-9])[af]?", key):
        name = f"sm{number[1]}{number[2]}"
        return ARCHS.get(name) or replace(PORTABLE, name=name)
    raise Error(
        f"unknown target {text!r}; give an architecture such as sm90, a product such as h100, "
        "rtx4090 or thor, or cpu"
    )


@functools.cache
def arch_of(device: torch.device) -> Arch:
    """A device's architecture.

    Nothing else asks the device, so any choice can be tested anywhere.
    """
    if device.type == "cpu":
        return CPU
    if device.type != "cuda" or not torch.cuda.is_available() or torch.version.hip:
        raise Error(
            f"tensors on {device} are on neither the CPU nor an NVIDIA GPU; "
            "to plan for one, pass a target such as 'sm90'"
        )
    if sys.platform != "linux":
        raise Error(
            "fp4pass's GPU kernels run only on Linux; on Windows, use WSL 2, or hide the GPU "
            "with CUDA_VISIBLE_DEVICES=-1 to run on the CPU"
        )
    major, minor = torch.cuda.get_device_capability(device)
    return arch_named(f"sm{major}{minor}")


@dataclass(frozen=True)
class Target:
    arch: Arch
    toolchain: Toolchain = CURRENT
    is_here: bool = False  # whether its providers can be tried out before they are relied on
    device: torch.device | None = None  # where the tensors are, if that is known

    @staticmethod
    def of(
        arch: Arch, assume_installed: bool = False, device: torch.device | None = None
    ) -> "Target":
        """`arch` with the tools of this machine, or with every tool at its current version."""
        if assume_installed or arch == CPU:
            return Target(arch)
        tools = installed_toolchain()
        return Target(arch, tools, is_here=tools.driver is not None, device=device)

    def refuse_nvrtc(self) -> str | None:
        """Why our CUDA kernels cannot be built for it."""
        arch, nvrtc = self.arch, self.toolchain.nvrtc
        if nvrtc is None:
            return "NVRTC was not found; install a CUDA build of torch"
        if nvrtc < (needed := arch_named(arch.binary).min_cuda):
            return (
                f"NVRTC {show(nvrtc)} cannot build for {arch.name}; "
                f"install torch for CUDA {show(needed)} or later"
            )
        return None

    def gpu(self) -> torch.device | None:
        """This machine's GPU of this architecture: the tensors', or else the one most in use."""
        every = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        gpus = [gpu for gpu in every if arch_of(gpu) == self.arch]
        if self.device in gpus:
            return self.device

        def use(gpu: torch.device) -> tuple[int, bool]:
            return torch.cuda.memory_reserved(gpu), gpu.index == torch.cuda.current_device()

        return max(gpus, key=use, default=None)
