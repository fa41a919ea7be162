"""Has Hopper run the code that another GPU would get. docs/support.md marks these runs.

Our CUDA goes to the driver as that GPU's PTX. Triton generates that GPU's instructions, and
assembles them for Hopper. Neither says anything of that GPU's own assembler, limits or speed.
"""

import contextlib
import dataclasses
import importlib
import pkgutil
import sys
from typing import NamedTuple
from unittest import mock

from fp4pass.kernels import chip
from fp4pass.lowering import targets
from fp4pass.lowering.formats import FORMATS


class Run(NamedTuple):
    backend: str
    arch: str
    multiprocessors: int
    formats: tuple[str, ...]


RUNS = (
    Run("direct", "sm80", 108, tuple(FORMATS)),
    Run("direct", "sm89", 48, tuple(FORMATS)),
    Run("direct", "sm130", 20, ("nvfp4", "fp8_block")),  # a GPU that we do not know
    Run("direct", "sm130", 170, ("nvfp4", "mxfp4")),
    Run("triton", "sm75", 40, ("nvfp4", "fp8_block")),
    Run("triton", "sm89", 48, ("nvfp4", "fp8_block")),
    Run("triton", "sm120", 170, ("nvfp4", "fp8_block")),
)


def runs_offer(format, scheme):
    """Hopper lacks the instructions for block-scaled products."""
    return scheme == "16bit" or format.startswith("fp8")


def _forget_kernels():
    import triton

    from fp4pass.kernels import triton as package

    targets.arch_of.cache_clear()
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for value in vars(importlib.import_module(found.name)).values():
            if isinstance(value, triton.JITFunction):
                value.device_caches.clear()


@contextlib.contextmanager
def standing_in(run):
    """Meanwhile this GPU passes for that of `run`."""
    import triton

    arch = targets.arch_named(run.arch)
    arch = dataclasses.replace(arch, binary=arch.binary.replace("sm_", "compute_"))
    real = chip.multiprocessors
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_kernels)
        _forget_kernels()
        stack.enter_context(mock.patch.object(targets, "arch_named", lambda text: arch))
        for name, module in list(sys.modules.items()):
            if name.startswith("fp4pass.") and vars(module).get("multiprocessors") is real:
                count = mock.patch.object(module, "multiprocessors", lambda _: run.multiprocessors)
                stack.enter_context(count)
        if run.backend == "triton":
            stack.enter_context(triton.knobs.runtime.scope())
            triton.knobs.runtime.override_arch = run.arch
        yield
