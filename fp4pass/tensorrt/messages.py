"""TensorRT's logger and progress monitor. Their base classes exist only once it is loaded."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

log = logging.getLogger("fp4pass")


class Errors(list[str]):
    def __str__(self) -> str:
        return "; ".join(dict.fromkeys(self))


_collectors: dict[int, Errors] = {}


@contextlib.contextmanager
def collecting() -> Iterator[Errors]:
    """The errors that TensorRT logs meanwhile, on any thread, since it has workers of its own.

    A failed call returns only None or False, and a kernel that fails to compile not even that.
    """
    errors = Errors()
    _collectors[id(errors)] = errors
    try:
        yield errors
    finally:
        del _collectors[id(errors)]


@functools.cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one for the process."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if severity.name in ("INTERNAL_ERROR", "ERROR"):
                for errors in list(_collectors.values()):
                    errors.append(message)
            level = logging.WARNING if severity.name == "WARNING" else logging.DEBUG
            log.log(level, "TensorRT: %s", message)

    return Logger()


def monitor(trt: Any, on_phase: Callable[[str], None]) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            on_phase(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            return True

        def phase_finish(self, phase_name: str) -> None:
            pass

    return Monitor()
