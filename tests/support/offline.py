"""Compiles the Triton kernels that some code would launch, for any architecture, without a GPU."""

import contextlib
import re
import subprocess
import tempfile
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget


class _Driver:
    def __init__(self, sm):
        self.sm = sm

    def get_current_device(self):
        return f"sm{self.sm}"  # Triton keeps one cache for each

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.sm, 32)


@contextlib.contextmanager
def compiling_for(arch):
    """Yields a list that fills with a compiled kernel for each launch. Nothing runs."""
    kernels, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    driver = _Driver(int(arch.name.removeprefix("sm")))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(triton.runtime.driver, "_active", driver),
    ):
        yield kernels


def descriptors_from_unset_registers(kernel):
    """The instructions that add to a uniform register which nothing has written yet.

    That is what is left when ptxas 12.8 loses the base address of a `wgmma` descriptor.
    """
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(kernel.asm["cubin"])
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, file.name], text=True)
    written, found = set(), []
    for match in re.finditer(r"(\S+) (?:U?P\w+, )?UR(\d+)\b([^;]*);", code):
        opcode, first, sources = match[1], int(match[2]), re.findall(r"UR(\d+)", match[3])
        if opcode.startswith("UIADD3") and not written.issuperset(map(int, sources)):
            found.append(match[0])
        written |= {first, first + 1} if re.search(r"\.64|WIDE", opcode) else {first}
    return found
