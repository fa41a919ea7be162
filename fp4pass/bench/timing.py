"""Times calls on the GPU, without the host in the way."""

import functools
import itertools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def time_calls(call: Callable[[int], Tensor], count: int) -> tuple[float, Tensor]:
    """Replay `count` calls from a CUDA graph.

    Returns the median microseconds a call, and call 0's result.
    """
    graph = torch.cuda.CUDAGraph()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream()):
        call(0)  # compiles, and makes any workspace for this stream
        graph.capture_begin()
        try:
            for index in range(count - 1, 0, -1):
                call(index)
            result = call(0)
        finally:
            graph.capture_end()
        result.fill_(torch.nan)
        graph.replay()
        for mark in marks:
            graph.replay()
            mark.record()
    torch.cuda.synchronize()
    times = (start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    return 1e3 * statistics.median(times) / count, result


@functools.cache
def bytes_per_microsecond() -> float:
    """The GPU's memory bandwidth in a large copy, counting both the reads and the writes."""
    source = torch.randn(1 << 27, device="cuda")
    return 2 * source.nbytes / time_calls(lambda _: source * 1, 4)[0]
