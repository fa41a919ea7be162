"""One program against eager mode, under each tracer."""

import contextlib
import functools
import traceback
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tests.search import oracle
from tests.search.program import calls, load, new_model
from tests.search.tracers import TRACERS

SAMPLES = (2, 12, 64)  # a few clear most results, and only many can condemn one
REFUSAL = "fp4pass: "  # begins the assertions that the pass leaves in a graph


class Failure(NamedTuple):
    tracer: str
    kind: str  # "wrong value", "wrong type", or an exception's name and where it was raised
    detail: str
    call: int


@dataclass
class Verdict:
    tracers: list = field(default_factory=list)  # those that could trace the program
    reports: list = field(default_factory=list)
    failures: list = field(default_factory=list)


def check(source, tracers=tuple(TRACERS)):
    """What also goes wrong without the pass is torch's doing, and is not reported."""
    verdict = Verdict()
    try:
        reference = Reference(load(source))
    except Exception:  # eager mode cannot run it
        return verdict
    for tracer in tracers:
        reports = []
        failure = _first_failure(reference, tracer, reports, with_pass=True)
        torchs = failure and _first_failure(reference, tracer, [], with_pass=False)
        if torchs and torchs.call == 0:
            continue
        verdict.tracers.append(tracer)
        verdict.reports += [report.to_dict() for report in reports]
        if failure and (not torchs or failure.call < torchs.call):
            verdict.failures.append(failure)
    return verdict


def _first_failure(reference, tracer, reports, with_pass):
    module, index = reference.module, 0
    model = new_model(module)
    try:
        with TRACERS[tracer](module, model, reports, with_pass) as run:
            for args in calls(module, model):
                results = _observed(model, args, run(*args))
                if problem := reference.compare(index, results):
                    return Failure(tracer, *problem, index)
                index += 1
    except Exception as error:
        changed = hasattr(model, "change") and index == len(module.SIZES) - 1
        if not (changed and REFUSAL in str(error)):
            return Failure(tracer, *_describe(error), index)
    return None


def _describe(error):
    error = getattr(error, "inner_exception", error)
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame.name for frame in frames if "/fp4pass/" in frame.filename]
    place = f" in {ours[-1]}" if ours else ""
    return type(error).__name__ + place, str(error).strip().partition("\n")[0][:300]


def _observed(model, args, outputs):
    """Every tensor that a caller can see after a call, by name."""
    named = {f"output {i}": output for i, output in enumerate(outputs)}
    named |= {f"argument {i}": arg for i, arg in enumerate(args)}
    named |= vars(model) | dict(model.named_buffers(recurse=False, remove_duplicate=False))
    named |= dict(model.named_parameters(recurse=False))
    return {name: t for name, t in named.items() if type(t) in (torch.Tensor, torch.nn.Parameter)}


class _CheckedAttention(torch.overrides.TorchFunctionMode):
    """torch's formula raises unless each key has a value. Its CPU kernel reads out of bounds."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").startswith("scaled_dot_product_attention"):
            given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            if given["key"].shape[-2] != given["value"].shape[-2]:
                raise ValueError("the keys and the values differ in length")
        return func(*args, **kwargs)


def _checked(model, args):
    with _CheckedAttention():
        return model(*args)


class Reference:
    """What eager mode gives in each call. Shadows are computed only when a result differs."""

    def __init__(self, module):
        self.module, model = module, new_model(module)
        self._eager = [
            {name: t.clone() for name, t in _observed(model, args, _checked(model, args)).items()}
            for args in calls(module, model)
        ]
        self._shadows = functools.cache(self._run_shadows)

    def compare(self, call, results):
        for name, eager in self._eager[call].items():
            actual = results[name]
            if (actual.dtype, actual.shape) != (eager.dtype, eager.shape):
                got, want = (f"{t.dtype} {list(t.shape)}" for t in (actual, eager))
                return "wrong type", f"{name} is {got}, not {want}"
            if torch.equal(actual, eager):
                continue
            for samples in SAMPLES:
                detail = oracle.disagreement(actual, eager, self._shadows(samples)[call][name])
                if not detail:
                    break
            else:
                return "wrong value", f"{name}: {detail}"
        return None

    def _run_shadows(self, samples):
        model, shadows, found = new_model(self.module), oracle.Shadows(samples), []
        if hasattr(model, "change"):
            model.change = _under(shadows, model.change)
        for args in calls(self.module, model):
            results = _observed(model, args, _under(shadows, model)(*args))
            spoilt = torch.nan if shadows.is_undefined else 0
            found.append({name: shadows.of(t) + spoilt for name, t in results.items()})
        return found


def _under(mode, function):
    def run(*args):
        with mode, _unset_memory_as_nan():
            return function(*args)

    return run


@contextlib.contextmanager
def _unset_memory_as_nan():
    """So nothing is asked of a result that the source leaves undefined."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
