"""The settings under which programs are generated and checked."""

import contextlib
import functools
import gc
import io
import logging
import traceback
import warnings
from unittest import mock

import torch

from tests.search import stand_ins


@contextlib.contextmanager
def searching():
    """No gradients, the stand-ins, and less of tracing's overhead. Costly to enter for each seed."""
    with contextlib.ExitStack() as stack:
        enter, undo = stack.enter_context, stack.callback
        enter(torch.no_grad())
        enter(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for log in map(logging.getLogger, ("torch", "torch._dynamo", "torch._subclasses")):
            undo(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        enter(stand_ins.installed())
        undo(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        undo(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(50_000)
        undo(gc.unfreeze)
        gc.freeze()
        enter(torch._dynamo.config.patch(_DYNAMO_SETTINGS))
        for target, replacement in _SHORT_CUTS.items():
            enter(mock.patch(target, replacement, create=True))
        yield


@contextlib.contextmanager
def quiet():
    """torch and ModelOpt print, most of all about programs that do not trace."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


_DYNAMO_SETTINGS = dict.fromkeys(
    ("log_compilation_metrics", "record_runtime_overhead", "run_gc_after_compile"), False
)


def _bypass_cache(*_):
    raise torch._subclasses.fake_tensor._BypassDispatchCache("symbolic")


_SHORT_CUTS = {
    # An op on dynamic sizes is cached for one trace only, at more cost than it saves here.
    "torch._subclasses._fake_tensor_utils._CacheKeyState.convert_sym_int": _bypass_cache,
    # Dynamo flushes the CPU's caches to time its guards, which is a third of a small compilation.
    "torch._dynamo.guards.profile_guard_manager": lambda *_: 0.0,
    # Stack traces and settings are recorded only for logs.
    "torch.utils._traceback.CapturedTraceback.summary": lambda _: traceback.StackSummary(),
    "torch._dynamo.utils._get_dynamo_config_for_logging": lambda: None,
    "torch._dynamo.utils._scrubbed_inductor_config_for_logging": lambda: None,
    # Every fake tensor asks, and with ModelOpt imported each answer loads a library.
    "torch.cuda.is_available": functools.cache(torch.cuda.is_available),
}
