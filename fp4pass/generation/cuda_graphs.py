"""CUDA graphs of our own. Unlike Inductor's, a replay checks no inputs and so spares the host."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

import torch

_ONE_AT_A_TIME = threading.Lock()  # a capture waits for the whole device, which would break another


class Recorder:
    """Its graphs share scratch memory, so each must leave its results in its caller's tensors."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph

    def record(
        self,
        action: Callable[[], None],
        generator: torch.Generator | None,
        warm_up: Callable[[], None] | None = None,
    ) -> Callable[[], None]:
        """Runs `action` once, which builds its kernels, and returns the replay of a second run.

        `warm_up` takes the place of the first run, if it builds the same kernels for less.
        """
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        if generator is not None:
            graph.register_generator_state(generator)
        with _ONE_AT_A_TIME:
            self._stream.wait_stream(caller)
            with torch.cuda.stream(self._stream), torch.random.fork_rng([self._stream.device]):
                (warm_up or action)()
            caller.wait_stream(self._stream)
            with (
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
                _no_collection(),
            ):
                action()
        self._first = self._first or graph
        return graph.replay


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might free some other graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
