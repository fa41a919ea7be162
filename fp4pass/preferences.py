"""The options that steer the choice of a kernel, which layers keep and ops carry."""

import dataclasses
import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fp4pass import trial
from fp4pass.kernels.errors import Error
from fp4pass.lowering import advice
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import ACTIVATION_MODES, Choice, choose, first_offer
from fp4pass.lowering.layouts import CHECKPOINT
from fp4pass.lowering.problem import Offer, Problem, Refusal, Sizes
from fp4pass.lowering.targets import CPU, Target

log = logging.getLogger("fp4pass")


@dataclass(frozen=True)
class Preferences:
    """The options that steer the choice; None where one was not given.

    A module keeps those given to `load` and hands them to its op as text, so that they hold in
    eager mode and in any later compilation that does not say otherwise.
    """

    activations: str | None = None
    allowed_backends: tuple[str, ...] | None = None
    batch_invariant: bool | None = None

    def __post_init__(self) -> None:
        if self.activations is not None and self.activations not in ACTIVATION_MODES:
            modes = ", ".join(ACTIVATION_MODES)
            raise Error(f"activations must be one of {modes}, not {self.activations!r}")
        if not isinstance(self.batch_invariant, bool | None):
            raise Error(f"batch_invariant must be True or False, not {self.batch_invariant!r}")
        if self.allowed_backends == ():
            raise Error("allowed_backends is empty")
        for name in self.allowed_backends or ():
            if not isinstance(name, str) or name not in BACKENDS:
                raise Error(f"unknown backend {name!r}; the backends are {', '.join(BACKENDS)}")

    @staticmethod
    def take(options: dict[str, Any]) -> "Preferences":
        """Removes its own keys from `options`."""
        return Preferences(
            options.pop("activations", None),
            parse_names("allowed_backends", options.pop("allowed_backends", None)),
            options.pop("batch_invariant", None),
        )

    def _given(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def over(self, other: "Preferences") -> "Preferences":
        return dataclasses.replace(other, **self._given())

    def encode(self) -> str:
        """Such as "activations=16bit allowed_backends=direct,triton"."""
        return " ".join(
            f"{key}={','.join(value) if isinstance(value, tuple) else value}"
            for key, value in self._given().items()
        )

    @staticmethod
    @functools.cache
    def decode(text: str) -> "Preferences":
        pairs = (pair.split("=") for pair in text.split())
        flags = {"True": True, "False": False}
        rest = {key: flags.get(value, value) for key, value in pairs}
        preferences = Preferences.take(rest)
        if rest:
            raise Error(f"cannot read the preferences {text!r}; are they from a newer fp4pass?")
        return preferences

    def choose(self, problem: Problem, target: Target) -> Choice:
        """The kernels for a layer, with a warning when a GPU is left to plain torch unasked."""
        while refused := self._refusing(problem, target):
            target = refused
        choice = advice.advise(*self._question(problem, target))
        unasked = target.arch != CPU and self.allowed_backends is None
        if unasked and choice.steps[0].backend == "reference":
            reasons = "; ".join(f"{name}: {reason}" for name, reason in choice.rejected)
            _warn_once(f"no kernel fits, so {problem.format.name} layers run slowly ({reasons})")
        return choice

    def choose_backend(self, problem: Sizes, target: Target) -> tuple[str, Offer]:
        """For an op without a weight. The reference is the last resort, whatever is allowed."""
        chosen = first_offer(problem, target, self.allowed_backends)
        if isinstance(chosen, Refusal):
            if target.arch != CPU and self.allowed_backends is None:
                _warn_once(f"no kernel fits, so {problem.op} runs slowly ({chosen})")
            chosen = first_offer(problem, target, ["reference"])
        assert not isinstance(chosen, Refusal)
        return chosen

    def layout(self, problems: Iterable[Problem], target: Target) -> str:
        """The layout to pack a layer's weights in: the checkpoint's, if its problems disagree."""
        wanted = {self._best_layout(problem, target) for problem in problems}
        return wanted.pop() if len(wanted) == 1 else CHECKPOINT

    def _best_layout(self, problem: Problem, target: Target) -> str:
        layout = advice.best_layout(*self._question(problem, target))
        refused = self._refusing(dataclasses.replace(problem, layout=layout), target)
        return self._best_layout(problem, refused) if refused else layout

    def _refusing(self, problem: Problem, target: Target) -> Target | None:
        """`target` without the first provider that would be chosen but fails its trial, if any."""
        for step in choose(*self._question(problem, target)).steps:
            if fault := trial.refusal(step, problem, target):
                tools = target.toolchain.with_fault(step.backend, fault)
                return dataclasses.replace(target, toolchain=tools)
        return None

    def _question(
        self, problem: Problem, target: Target
    ) -> tuple[Problem, Target, str, advice.Allowed]:
        problem = dataclasses.replace(problem, batch_invariant=bool(self.batch_invariant))
        return problem, target, self.activations or "auto", self.allowed_backends


def parse_names(option: str, value: object) -> tuple[str, ...] | None:
    """An option that is a list of names, or one string of them with commas."""
    if value is None:
        return None
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(",") if name.strip())
    if isinstance(value, list | tuple):
        return tuple(value)
    raise Error(f"{option} must be a list of names, not {value!r}")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("fp4pass: %s", message)
