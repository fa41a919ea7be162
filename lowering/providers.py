"""The optional libraries: finding them without importing them, and loading them when chosen."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fp4pass.kernels.errors import Error

# vLLM pins torch, but its op libraries use torch's stable interface and need nothing else of it.
# Their signatures change from release to release.
VLLM = "0.35"
_GET_VLLM = f"pip install --no-deps 'vllm=={VLLM}.*' (which keeps your torch)"
_GET_FLASHINFER = "pip install --upgrade flashinfer-python"
_GET_NVCC = "install the CUDA toolkit, or point CUDA_HOME at it"
_MARLIN_LIBRARIES = ("_C_stable_libtorch.abi3.so", "_moe_C_stable_libtorch.abi3.so")


def _version(distribution: str) -> str | None:
    found = next(iter(importlib.metadata.distributions(name=distribution)), None)
    return None if found is None else found.version


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def _folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _nvcc() -> Path:
    """The nvcc that FlashInfer and DeepGEMM run. Neither looks further if it is not there."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if not home and (on_path := shutil.which("nvcc")):
        home = str(Path(on_path).parent.parent)
    return Path(home or "/usr/local/cuda", "bin/nvcc")


@functools.cache
def _nvcc_release(nvcc: Path) -> tuple[int, int] | None:
    """None if it is missing or does not run."""
    try:
        output = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    found = re.search(r"release (\d+)\.(\d+)", output)
    return (int(found[1]), int(found[2])) if found else None


def _deepgemm_folder() -> Path | None:
    """Where DeepGEMM is. vLLM's copy comes first: unlike the package, it loads under any torch."""
    vllm = _folder("vllm")
    bundled = vllm and vllm / "third_party/deep_gemm"
    return bundled if bundled and any(bundled.glob("_C_extension*.so")) else _folder("deep_gemm")


def _marlin_fault() -> str | None:
    version, folder = _version("vllm"), _folder("vllm")
    if version is None or folder is None:
        return f"vLLM is not installed; {_GET_VLLM}"
    if _release(version) != _release(VLLM):
        return f"vLLM is {version}, but we call the kernels of {VLLM}; {_GET_VLLM}"
    if not all((folder / name).exists() for name in _MARLIN_LIBRARIES):
        return f"this vLLM has no CUDA kernels; {_GET_VLLM}"
    return None


def _cutlass_fault() -> str | None:
    if (version := _version("flashinfer-python")) is None:
        return f"FlashInfer is not installed; {_GET_FLASHINFER}"
    if _release(version) < (0, 7):
        return f"FlashInfer {version} is older than 0.7; {_GET_FLASHINFER}"
    if _version("flashinfer-jit-cache"):
        return None
    if _nvcc_release(_nvcc()) is None:
        return f"FlashInfer builds its kernels with {_nvcc()}, which does not run; {_GET_NVCC}"
    if shutil.which("ninja") is None:
        return (
            "FlashInfer builds its kernels with ninja, which is not on PATH; "
            "activate the virtual environment, or pip install ninja"
        )
    return None


def _deepgemm_fault() -> str | None:
    if (folder := _deepgemm_folder()) is None:
        return f"DeepGEMM is not installed; vLLM brings one: {_GET_VLLM}"
    named = os.environ.get("DG_JIT_NVCC_COMPILER") or os.environ.get("DJ_JIT_NVCC_COMPILER")
    nvcc = Path(named) if named else _nvcc()
    if (release := _nvcc_release(nvcc)) is None:
        return f"DeepGEMM builds its kernels with {nvcc}, which does not run; {_GET_NVCC}"
    if release < (12, 9) and folder != _folder("deep_gemm"):
        return (
            f"vLLM's DeepGEMM needs nvcc 12.9, but {nvcc} is {release[0]}.{release[1]}; "
            "point CUDA_HOME at a newer CUDA toolkit"
        )
    return None


def faults() -> dict[str, str]:
    """For each backend whose provider is unfit, why, and the command that mends it."""
    found = {"marlin": _marlin_fault(), "cutlass": _cutlass_fault(), "deepgemm": _deepgemm_fault()}
    return {backend: fault for backend, fault in found.items() if fault}


def marlin_ptx() -> tuple[int, int]:
    """The CUDA version that a driver needs to compile the PTX in this vLLM."""
    build = (_version("vllm") or "").partition("+")[2]
    if cuda := re.search(r"cu(\d+)(\d)", build):
        return int(cuda[1]), int(cuda[2])
    return (0, 0) if build else (13, 2)  # a local build is made for the GPU at hand


def flashinfer_nvcc() -> tuple[int, int] | None:
    """The release of the nvcc that FlashInfer would build its kernels with, if it builds any."""
    builds = _version("flashinfer-python") and not _version("flashinfer-jit-cache")
    return _nvcc_release(_nvcc()) if builds else None


def deepgemm_has_sm120() -> bool:
    folder = _deepgemm_folder()
    return folder is not None and any(folder.glob("include/deep_gemm/impls/sm120_*"))


def _load_marlin() -> Any:
    for name in _MARLIN_LIBRARIES:
        torch.ops.load_library(f"{_folder('vllm')}/{name}")
    return torch.ops


def _load_deepgemm() -> ModuleType:
    folder = _deepgemm_folder()
    if "deep_gemm" in sys.modules or folder == _folder("deep_gemm"):
        return importlib.import_module("deep_gemm")
    # By its path, as importing vLLM itself needs all of vLLM's dependencies.
    spec = importlib.util.spec_from_file_location("fp4pass_deep_gemm", f"{folder}/__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_LOADERS = {
    "marlin": (_load_marlin, _GET_VLLM),
    "cutlass": (lambda: importlib.import_module("flashinfer"), _GET_FLASHINFER),
    "deepgemm": (_load_deepgemm, _GET_VLLM),
}
NAMES = tuple(_LOADERS)  # of the backends that have a provider
# For one that loads, and then fails on the GPU.
TRIAL_REMEDIES = {
    "marlin": f"update the driver, or install a vLLM {VLLM} that was built for this GPU",
    "cutlass": "check the toolkit in CUDA_HOME, or set MAX_JOBS=2 if its build ran out of memory",
    "deepgemm": "check the toolkit in CUDA_HOME, which builds its kernels",
}


@functools.cache
def _attempt(backend: str) -> tuple[Any, str | None]:
    if fault := faults().get(backend):
        return None, fault
    loader, remedy = _LOADERS[backend]
    try:
        return loader(), None
    except Exception as error:  # a binary built for another torch or driver can raise anything
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        if runtime := re.search(r"libcudart\.so\.(\d+): cannot open", cause):
            remedy = f"it was built for CUDA {runtime[1]}, so install torch for that CUDA"
        return None, f"its library does not load ({cause}); {remedy}"


def load_fault(backend: str) -> str | None:
    """Loads the backend's provider, if it has one. Returns why that failed, or None."""
    return _attempt(backend)[1] if backend in _LOADERS else None


def library(backend: str) -> Any:
    loaded, fault = _attempt(backend)
    if fault:
        raise Error(f"the {backend} backend cannot run: {fault}")
    return loaded
