"""Compiles the Triton kernels that some code would launch, for any architecture, without a GPU."""

import contextlib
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
