"""Tries a provider on a small layer, against the reference, before a plan relies on it.

That a library loads does not show that it has a kernel for this GPU, or can build one. Each kind
of layer is tried on its own, since linears and experts come from different binaries and builds.
"""

import logging
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp4pass import samples
from fp4pass.kernels import reference
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Projection
from fp4pass.kernels.runtime import aside
from fp4pass.lowering import emulation, layouts, providers, warm_up
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import Step
from fp4pass.lowering.formats import INPUT_SCHEMES
from fp4pass.lowering.problem import Problem, Refusal
from fp4pass.lowering.targets import Arch, Target

log = logging.getLogger("fp4pass")

_TOKENS, _WIDTH, _EXPERTS, _TOP_K = 160, 256, 4, 2
# Twice what `doctor` allows experts. A kernel that did not run, or misread a layout, gives about 1.
_BOUNDS = {"16bit": 0.02, "fp8": 0.05, "fp4": 0.16}
_CAPTURING = "it cannot be tried during a CUDA graph capture; call the model once before that"


class _Trial(NamedTuple):
    backend: str
    op: str
    format: str
    scheme: str
    layout: str | None
    dtype: torch.dtype
    activation: str
    gated: bool
    arch: Arch
    device: torch.device


_results: dict[_Trial, Refusal | None] = {}
_ONE_AT_A_TIME = threading.Lock()


def refusal(step: Step, problem: Problem, target: Target) -> Refusal | None:
    """Why a step's provider cannot be relied on. None if it can, or if the step has no provider."""
    if step.backend not in providers.NAMES or not target.is_here:
        return None
    if (fault := providers.load_fault(step.backend)) or (device := target.gpu()) is None:
        return fault
    scheme = "16bit" if emulation.is_weight_only(step.scheme) else step.scheme
    trial = _Trial(
        step.backend,
        problem.op,
        problem.format.name,
        scheme,
        step.layout,
        problem.dtype,
        problem.activation,
        problem.gated,
        target.arch,
        device,
    )
    if trial not in _results:
        if aside.is_capturing(device):
            return _warned(trial, _CAPTURING)
        with _ONE_AT_A_TIME:
            if trial not in _results:
                _results[trial] = _outcome(trial)
    return _results[trial]


def _outcome(trial: _Trial) -> Refusal | None:
    aside.wait(trial.device)  # a fault of the caller's own work is not the provider's
    try:
        error = aside.run(lambda: _error(trial), trial.device)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # a library or its compiler can raise anything
        if fault := aside.context_fault(trial.device):
            raise Error(
                f"a trial call of {trial.backend} left {trial.device} unusable for this process "
                f"({fault}); run again with allowed_backends that leaves it out"
            ) from failure
        log.debug("fp4pass: the trial call of %s failed", trial.backend, exc_info=True)
        what = f"failed ({_gist(failure)})"
    else:
        if error < _BOUNDS[INPUT_SCHEMES[trial.scheme]]:
            return None
        what = f"gave a wrong result (relative error {error:.2g})"
    remedy = providers.TRIAL_REMEDIES[trial.backend]
    return _warned(trial, f"its trial call on {trial.device} {what}; {remedy}")


def _warned(trial: _Trial, reason: Refusal) -> Refusal:
    layers = f"{trial.format} {trial.op} layers"
    log.warning("fp4pass: %s is passed over for %s, as %s", trial.backend, layers, reason)
    return reason


def _gist(failure: Exception) -> str:
    """The first line of a message, and of a build's output the first that reports an error."""
    first, *rest = str(failure).strip().splitlines() or [type(failure).__name__]
    errors = [line for line in rest if re.search(r"error ?:|fatal|Killed|cannot find", line)]
    return " ".join(line.strip()[-200:] for line in (first, *errors[:1]))


def _error(trial: _Trial) -> float:
    """The kernel's relative error. The layer is made, and the reference run, on the CPU."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        x = torch.randn(_TOKENS, _WIDTH, dtype=trial.dtype)
        operands = _linear(trial) if trial.op == "linear" else _experts(trial)
    definition: Callable[..., Tensor] = getattr(reference, trial.op)
    expected = definition(x.float(), *operands, trial.scheme)

    def moved(value: Any) -> Any:
        return value.to(trial.device) if isinstance(value, Tensor) else value

    there: Any = fx.node.map_aggregate((x, *operands), moved)
    *inputs, layer = there
    layout = trial.layout or layouts.CHECKPOINT
    if isinstance(layer, Projection):
        (layer,) = layouts.convert([layer], layout)
    else:
        layer = layer.of(layouts.convert(layer.projections, layout))
    with warm_up.untuned():
        kernel = BACKENDS[trial.backend].kernels[trial.op].run
        actual = kernel(*inputs, layer, trial.scheme, trial.arch)
    return float((actual.float().cpu() - expected).norm() / expected.norm())


def _linear(trial: _Trial) -> tuple[Any, ...]:
    return (samples.random_projection(trial.format, _WIDTH, _WIDTH, scheme=trial.scheme),)


def _experts(trial: _Trial) -> tuple[Any, ...]:
    block = samples.random_block(
        trial.format, _EXPERTS, _WIDTH, _WIDTH, trial.activation, scheme=trial.scheme
    )
    block = block._replace(
        gate=block.gate if trial.gated else None, up=block.up if trial.activation else None
    )
    return *samples.random_routing(_TOKENS, _EXPERTS, _TOP_K), block
