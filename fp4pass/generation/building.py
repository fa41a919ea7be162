"""Builds a model's kernels side by side, where its first passes would build them one by one.

A kernel is built on its first call, in NVRTC, Triton or a provider, for about a second. So passes
are first run dry: each op of ours returns zeros at once, and each new kind of call is made for real
in a thread. That needs no list of kernels, and cannot disagree with what the passes will launch.
"""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass import ops, torch_private
from fp4pass.lowering import warm_up

_MOST_THREADS = 12  # beyond which they wait for the interpreter's lock


class _DryRun(torch_private.DispatchMode):
    def __init__(self, pool: ThreadPoolExecutor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pool = pool
        self.calls: dict[Hashable, Future[None]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in ops.CANONICAL:
            result = ops.CANONICAL[op].parse(args[:-2]).empty()
        elif op in ops.BOUND:
            result = ops.BOUND[op].empty(*args[:-1])
        else:
            return op(*args, **(kwargs or {}))
        if (kind := (op, *map(kind_of, args))) not in self.calls:
            stream = torch.cuda.current_stream(result.device) if result.is_cuda else None
            self.calls[kind] = self._pool.submit(_call, op, args, stream)
        return result.zero_()


def once_for_each_kind(code: Callable[..., Any]) -> Callable[..., Any]:
    """`code(layer, args, kwargs)`, but a layer like an earlier one gets that one's result."""
    results: dict[Hashable, Any] = {}

    def run(layer: nn.Module, args: Any, kwargs: Any) -> Any:
        held = (value for module in layer.modules() for value in vars(module).values())
        settings = [value for value in held if isinstance(value, int | float | str | None)]
        given = torch_private.leaves((args, kwargs))
        parts = type(layer), *settings, *layer.parameters(), *layer.buffers(), *given
        kind = tuple(map(kind_of, parts))
        if kind not in results:
            results[kind] = code(layer, args, kwargs)
        return results[kind]

    return run


def kind_of(value: Any) -> Hashable:
    """All that a kernel can depend on."""
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else repr(value)


def _call(op: Any, args: Any, stream: torch.cuda.Stream | None) -> None:
    with torch.no_grad(), torch.cuda.stream(stream):
        op(*args)


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Passes in here give nonsense. At the end, all kernels that they need are built."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    with warm_up.tuning_afterwards(), ThreadPoolExecutor(threads) as pool:
        with _DryRun(pool) as mode:
            yield
        for call in mode.calls.values():
            call.result()
