"""FlashInfer's first call for a shape: building its kernels, and tuning their tiles.

Tuning takes the layer's real operands, since its results are keyed by what only a call knows, such
as the experts per token. Nothing is tuned during a CUDA graph capture.
"""

import contextlib
import contextvars
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4pass.kernels.errors import Error
from fp4pass.kernels.runtime import aside, cache
from fp4pass.lowering import providers

log = logging.getLogger("fp4pass")

_MOST_TOKENS = 8192  # that are tuned for; FlashInfer's own limit for experts
_is_tuning_wanted = contextvars.ContextVar("is_tuning_wanted", default=True)
_ready: set[Hashable] = set()
_postponed: dict[int, dict[Hashable, Callable[[], object]]] = {}  # by the thread that will tune
_ONE_AT_A_TIME = threading.Lock()


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """For calls on samples, whose shapes are not worth tuning."""
    token = _is_tuning_wanted.set(False)
    try:
        yield
    finally:
        _is_tuning_wanted.reset(token)


@contextlib.contextmanager
def tuning_afterwards() -> Iterator[None]:
    """Postpone the tuning of every thread's calls in here, and do it at the end.

    The tuner captures CUDA graphs in the global mode, in which another thread's allocation fails.
    """
    with _ONE_AT_A_TIME:
        _postponed[threading.get_ident()] = {}
    try:
        yield
    finally:
        with _ONE_AT_A_TIME:
            calls = _postponed.pop(threading.get_ident())
    for again in calls.values():
        again()


def call(kernel: Callable[[], Tensor], shape: Hashable, x: Tensor) -> Tensor:
    """`kernel()` on the device of `x`, once it is built and tuned for layers of this `shape`."""
    tunes = _is_tuning_wanted.get() and os.environ.get("FP4PASS_TUNE") != "0"
    key = shape, x.device, tunes
    with torch.cuda.device_of(x):  # mm_fp4 launches on the current device, wherever its input is
        if key not in _ready and not aside.is_capturing(x.device):
            with _ONE_AT_A_TIME:
                if tunes and _postponed:
                    _build(kernel, x.device)
                    next(iter(_postponed.values()))[key] = lambda: call(kernel, shape, x)
                elif key not in _ready:
                    _build(kernel, x.device)
                    if tunes:
                        _tune(kernel, shape, x.device)
                    _ready.add(key)
        return kernel()


def _build(kernel: Callable[[], object], device: torch.device) -> None:
    """Call the kernel, with a progress bar for each module that this makes FlashInfer compile."""
    from tqdm.auto import tqdm  # type: ignore[import-untyped]

    registry = providers.library("cutlass").jit.jit_spec_registry
    earlier = set(registry.get_all_specs())  # among them any whose build has failed
    bars: dict[str, Any] = {}

    def show() -> None:
        for name, module in registry.get_all_specs().items():
            is_building = getattr(module, "is_ninja_generated", False) and not module.is_compiled
            if is_building and name not in (*earlier, *bars):
                log.warning(
                    "fp4pass: FlashInfer is compiling %s, which takes minutes and is kept for "
                    "later runs; if memory runs out, set MAX_JOBS to limit its compilers",
                    name,
                )
                bars[name] = tqdm(desc=name, total=len(module.sources), unit="file", disable=None)
            if name in bars:
                bars[name].update(sum(map(Path.exists, module.get_object_paths())) - bars[name].n)

    try:
        aside.run(kernel, device, show)
        show()
    finally:
        for bar in bars.values():
            bar.close()


def _tune(kernel: Callable[[], object], shape: Hashable, device: torch.device) -> None:
    """Time FlashInfer's tiles for each number of tokens, unless an earlier process has."""
    library = providers.library("cutlass")
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    entry = cache.entry("flashinfer", (shape, card, library.__version__, torch.__version__))

    def tune() -> None:
        counts = library.fused_moe.utils.get_hybrid_num_tokens_buckets(_MOST_TOKENS)
        # Two files, as FlashInfer would not replace one that was made with other libraries.
        with tempfile.TemporaryDirectory() as folder:
            old, new = Path(folder, "old.json"), Path(folder, "new.json")
            if stored := cache.read(entry):
                old.write_bytes(stored)
            with (
                torch.random.fork_rng([device] if device.type == "cuda" else []),
                library.autotune(False, cache=str(old)),
                library.autotune(True, cache=str(new), tuning_buckets=counts),
            ):
                kernel()
            if new.exists():
                cache.write(entry, new.read_bytes())

    try:
        aside.run(tune, device)
    except Exception as error:  # the kernel has just run with its default tiles, and still can
        if fault := aside.context_fault(device):
            raise Error(
                f"tuning FlashInfer left {device} unusable for this process ({fault}); "
                "run again with FP4PASS_TUNE=0"
            ) from error
        log.warning("fp4pass: FlashInfer keeps its default tiles, as tuning failed: %r", error)
