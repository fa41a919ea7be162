"""Runs the CUDA kernels for few tokens on the CPU: their own source, through their own launchers.

Only ptx.cuh is replaced. So this checks a kernel's arithmetic, indexing, barriers, alignment and
bounds, and says nothing about the assembler, the order of memory operations or speed.
"""

import contextlib
import ctypes
import functools
import shutil
import subprocess
import tempfile
from array import array
from pathlib import Path
from unittest import mock

import pytest
import torch

from fp4pass.kernels.runtime import driver, nvrtc

HERE = Path(__file__).parent
needs_gcc = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
_COMPILE = ["g++", "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
_COMPILE += ["-fno-gnu-unique"]  # or all kernels would share a helper's shared memory
_CHECK_ACCESSES = [
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
]
_MAIN = """
__attribute__((weak)) extern char __start_shared_memory[], __stop_shared_memory[];
extern "C" {{
char* shared[] = {{__start_shared_memory, __stop_shared_memory}};
extern const char constant[] = "";
void enter(const Arguments* arguments) {{ {name}(*arguments); }}
}}
"""


class Fault(Exception):
    pass


@functools.cache
def _machine():
    """The folder of the sources, which lasts as long as this result, and the loaded machine."""
    folder = tempfile.TemporaryDirectory()
    for name, text in nvrtc._sources().items():
        Path(folder.name, name).write_bytes(text)
    shutil.copytree(HERE, folder.name, dirs_exist_ok=True)
    library = f"{folder.name}/machine.so"
    subprocess.run([*_COMPILE, "-O2", HERE / "machine.cpp", "-o", library], check=True)
    machine = ctypes.CDLL(library)
    machine.run.restype = ctypes.c_char_p
    return folder, machine


@functools.cache
def build(name, source):
    """`source` defines the kernel `name` and its `Arguments`."""
    folder = _machine()[0].name
    library = f"{folder}/{name}-{build.cache_info().misses}.so"
    command = [*_COMPILE, "-O1", *_CHECK_ACCESSES, "-I", folder, f"{folder}/machine.so"]
    main = source + _MAIN.format(name=name)
    subprocess.run([*command, "-o", library, "-x", "c++", "-"], input=main, text=True, check=True)
    return ctypes.CDLL(library)


def run(library, blocks, threads, fields, tensors):
    """The kernel may touch only the bytes from each tensor's first element to its last."""
    struct = torch.tensor(array("q", array("Q", fields).tobytes()))
    bounds = []
    for tensor in (struct, *tensors):
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        bounds += (tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
    fault = _machine()[1].run(
        *(library.enter, ctypes.c_void_p(struct.data_ptr()), blocks, threads),
        *(library.shared, library.constant, (ctypes.c_uint64 * len(bounds))(*bounds)),
        len(bounds) // 2,
    )
    if fault:
        raise Fault(fault.decode())


@contextlib.contextmanager
def emulating(multiprocessors=4):
    """Launches on CPU tensors run here. Yields the kernels that were launched."""
    launched, pointed_at, data_ptr = [], [], torch.Tensor.data_ptr

    def remember(tensor):
        pointed_at.append(tensor)
        return data_ptr(tensor)

    def launch(kernel, device, blocks, fields):
        source = "".join(f"#define {name} {value}\n" for name, value in kernel.macros.items())
        library = build(kernel.name, f'{source}#include "{kernel.name}.cu"\n')
        operands = [t for t in pointed_at if data_ptr(t) in fields]
        run(library, blocks, kernel.threads, fields, operands)
        pointed_at.clear()
        launched.append(kernel)

    with (
        mock.patch.object(torch.Tensor, "data_ptr", remember),
        mock.patch.object(driver.Kernel, "launch", launch),
        mock.patch("fp4pass.kernels.launchers.stream.multiprocessors", lambda _: multiprocessors),
        mock.patch("fp4pass.kernels.launchers.tiled.multiprocessors", lambda _: multiprocessors),
        mock.patch("fp4pass.kernels.launchers.experts.multiprocessors", lambda _: multiprocessors),
    ):
        yield launched
