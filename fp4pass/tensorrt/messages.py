"""TensorRT's logger and progress monitor. Their base classes exist only once it is loaded."""

import functools
import logging
from collections.abc import Callable
from typing import Any

log = logging.getLogger("fp4pass")


@functools.cache
def logger(trt: Any) -> Any:
    """The logger that collects TensorRT's errors. A failed call itself returns only None or False.

    TensorRT keeps the first logger that it is given, so there is one for the process.
    """

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity.name in ("INTERNAL_ERROR", "ERROR"):
                self.errors.append(message)
            level = logging.WARNING if severity.name == "WARNING" else logging.DEBUG
            log.log(level, "TensorRT: %s", message)

        def take_errors(self) -> str:
            errors, self.errors = self.errors, []
            return "; ".join(dict.fromkeys(errors))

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
