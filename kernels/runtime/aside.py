"""Runs one-off GPU work, such as a trial call or tuning, apart from whatever the caller is doing.

A caller may be tracing with fake tensors, under autocast, on a side stream, or allocating from a
CUDA graph's pool. All of that belongs to its thread, so the work gets a new one. So does CUDA's
last error: a launch that failed there is not reported to the caller's next one.
"""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import torch

_Result = TypeVar("_Result")


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, which waiting for the GPU would break."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def wait(device: torch.device) -> None:
    """Wait for the current stream. Waiting for the device would break another thread's capture."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def context_fault(device: torch.device) -> str | None:
    """The error that has left the GPU unusable for this process, if there is one.

    A kernel that faults does that, as with an illegal address or instruction. One that is never
    launched does not, as with no kernel image for the GPU, PTX that is too new or a failed build.
    """
    try:
        wait(device)
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def run(
    function: Callable[[], _Result],
    device: torch.device,
    each_second: Callable[[], None] = lambda: None,
) -> _Result:
    """Call `function` in a new thread, after the caller's work on the GPU, and wait for its own."""
    outcome: futures.Future[_Result] = futures.Future()

    def work() -> None:
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1), torch.no_grad():
                wait(device)  # which also gives this thread the device's context
                result = function()
                wait(device)
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    wait(device)
    thread = threading.Thread(target=work, daemon=True)  # a daemon, so Ctrl-C ends a long build
    thread.start()
    while not futures.wait([outcome], timeout=1).done:
        each_second()
    thread.join()  # until then it holds the caller's tensors, which a CUDA graph's pool may own
    return outcome.result()
