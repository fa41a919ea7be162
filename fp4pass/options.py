"""The options of the pass, checked in one place. docs/compiling.md says which call takes which."""

import difflib
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fp4pass import torch_private
from fp4pass.fusion import FUSIONS
from fp4pass.kernels.errors import Error
from fp4pass.lowering.targets import CPU, Arch, Target, arch_named, arch_of
from fp4pass.preferences import Preferences, parse_names

log = logging.getLogger("fp4pass")


@dataclass(frozen=True)
class Options:
    arch: Arch | None = None
    assume_installed: bool = False
    preferences: Preferences = field(default_factory=Preferences)
    inductor: Mapping[str, Any] = field(default_factory=dict)
    fusions: tuple[str, ...] | None = None  # None leaves them to `fusions_for`

    @staticmethod
    def parse(options: Mapping[str, Any]) -> "Options":
        rest = dict(options)
        target = rest.pop("target", None)
        assume_installed = rest.pop("assume_installed", False)
        if not isinstance(assume_installed, bool):
            raise Error(f"assume_installed must be True or False, not {assume_installed!r}")
        preferences = Preferences.take(rest)
        arch = None if target is None else arch_named(str(target))
        fusions = _fusions(rest.pop("fusions", None))
        return Options(arch, assume_installed, preferences, _inductor_settings(rest), fusions)

    def fusions_for(self, archs: Collection[Arch]) -> tuple[str, ...]:
        """`archs` are those of a graph's quantized layers. A graph with none stays as it is."""
        if self.fusions is not None:
            return self.fusions
        return FUSIONS if set(archs) - {CPU} else ()

    def warn_unused(self, caller: str, *, fuses: bool) -> None:
        """For a call that accepts options which it cannot use, so that one set can serve all."""
        unused = [*(["fusions"] if self.fusions and not fuses else []), *self.inductor]
        if unused:
            log.warning(
                "fp4pass: %s has no use for %s; give that to torch.compile",
                caller,
                ", ".join(unused),
            )

    def target(self, device: torch.device) -> Target:
        """What to lower for, given where the tensors are."""
        return Target.of(self.arch or arch_of(device), self.assume_installed, device)


_OWN_KEYS = (
    "target",
    "allowed_backends",
    "activations",
    "batch_invariant",
    "assume_installed",
    "fusions",
    "mode",
)


def _fusions(value: object) -> tuple[str, ...] | None:
    if (names := parse_names("fusions", value)) is None:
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
    modes = torch_private.inductor_modes()
    if not isinstance(mode, str) or mode not in modes:
        raise Error(f"mode must be one of {', '.join(modes)}, not {mode!r}")
    settings = {str(key).replace("-", "_"): value for key, value in options.items()}
    known = torch_private.inductor_keys()
    for key in settings:
        if key not in known:
            close = difflib.get_close_matches(key, [*_OWN_KEYS, *known], n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"ours are {', '.join(_OWN_KEYS)}"
            raise Error(f"{key!r} is an option of neither fp4pass nor Inductor; {advice}")
    return {**modes[mode], **settings}
