"""The options that every entry point takes, checked in one place."""

import dataclasses
import difflib
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fp4pass import internals
from fp4pass.kernels.errors import Error
from fp4pass.lowering import advice
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import ACTIVATION_MODES, Choice
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import CPU, Arch, Target, arch_named, arch_of

FUSIONS = (
    *("shared_input", "activation", "residual", "norm", "quantization"),  # around linears
    *("attention", "kv_heads", "counters"),
)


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
        return Options.parse({key: flags.get(value, value) for key, value in pairs}).preferences

    def choose(self, problem: Problem, target: Target) -> Choice:
        return advice.advise(*self._question(problem, target))

    def layout(self, problem: Problem, target: Target) -> str:
        """The layout to pack a layer's weights in."""
        target = advice.proven(*self._question(problem, target))
        return advice.best_layout(*self._question(problem, target))

    def _question(
        self, problem: Problem, target: Target
    ) -> tuple[Problem, Target, str, advice.Allowed]:
        problem = dataclasses.replace(problem, batch_invariant=bool(self.batch_invariant))
        return problem, target, self.activations or "auto", self.allowed_backends


@dataclass(frozen=True)
class Options:
    arch: Arch | None = None
    assume_installed: bool = False
    preferences: Preferences = Preferences()
    inductor: Mapping[str, Any] = field(default_factory=dict)
    fusions: tuple[str, ...] | None = None  # None leaves them to `fusions_for`

    @staticmethod
    def parse(options: Mapping[str, Any]) -> "Options":
        rest = dict(options)
        target = rest.pop("target", None)
        assume_installed = rest.pop("assume_installed", False)
        if not isinstance(assume_installed, bool):
            raise Error(f"assume_installed must be True or False, not {assume_installed!r}")
        preferences = Preferences(
            rest.pop("activations", None),
            _names("allowed_backends", rest.pop("allowed_backends", None)),
            rest.pop("batch_invariant", None),
        )
        arch = None if target is None else arch_named(str(target))
        fusions = _fusions(rest.pop("fusions", None))
        return Options(arch, assume_installed, preferences, _inductor_settings(rest), fusions)

    def fusions_for(self, archs: Collection[Arch]) -> tuple[str, ...]:
        """`archs` are those of a graph's quantized layers. A graph with none stays as it is."""
        if self.fusions is not None:
            return self.fusions
        return FUSIONS if set(archs) - {CPU} else ()

    def target(self, device: torch.device) -> Target:
        """What to lower for, given where the tensors are."""
        return Target.of(self.arch or arch_of(device), self.assume_installed)


_OWN_KEYS = (
    "target",
    "allowed_backends",
    "activations",
    "batch_invariant",
    "assume_installed",
    "fusions",
    "mode",
)


def _names(option: str, value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(",") if name.strip())
    if isinstance(value, list | tuple):
        return tuple(value)
    raise Error(f"{option} must be a list of names, not {value!r}")


def _fusions(value: object) -> tuple[str, ...] | None:
    if (names := _names("fusions", value)) is None:
        return None
    if names in (("all",), ("none",)):
        return FUSIONS if names == ("all",) else ()
    for name in names:
        if name not in FUSIONS:
            raise Error(f"unknown fusion {name!r}; give all, none or some of {', '.join(FUSIONS)}")
    return names


def _inductor_settings(options: dict[str, Any]) -> dict[str, Any]:
    """The settings that `mode` stands for, then those given one by one."""
    if not options:
        return {}
    mode = options.pop("mode", None) or "default"
    modes = internals.inductor_modes()
    if not isinstance(mode, str) or mode not in modes:
        raise Error(f"mode must be one of {', '.join(modes)}, not {mode!r}")
    settings = {str(key).replace("-", "_"): value for key, value in options.items()}
    known = internals.inductor_keys()
    for key in settings:
        if key not in known:
            close = difflib.get_close_matches(key, [*_OWN_KEYS, *known], n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"ours are {', '.join(_OWN_KEYS)}"
            raise Error(f"{key!r} is an option of neither fp4pass nor Inductor; {advice}")
    return {**modes[mode], **settings}
