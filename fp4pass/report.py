"""What the pass decided for each layer, and why."""

import io
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text
from torch import nn

from fp4pass.lowering.choice import Choice, Step
from fp4pass.lowering.problem import Evidence

_EVIDENCE: dict[Evidence, str] = {
    "executed": "fp4pass's tests have run this kernel on this architecture and checked its results",
    "compiled": "the tests build this kernel for this architecture, but have not run it there",
    "declared": "this kernel is meant to work on this architecture, but is untested there",
}

DEQUANTIZED = "fp4pass_dequantized"  # the attribute of a module that says why `load` unpacked it


def dequantized(model: nn.Module) -> list[tuple[str, str]]:
    """The name of each such module, with its reason."""
    modules = model.named_modules()
    return [(name, vars(m)[DEQUANTIZED]) for name, m in modules if DEQUANTIZED in vars(m)]


@dataclass(frozen=True)
class Layer:
    name: str
    op: str
    format: str
    choice: Choice


@dataclass(frozen=True)
class Fusion:
    layers: tuple[str, ...]
    fusions: tuple[str, ...]
    evidence: Evidence | None  # for its kernel, if that is ours


@dataclass
class Report:
    """`str(report)` is a table, and `report.to_dict()` is the same as data."""

    target: str
    _layers: list[Layer] = field(default_factory=list)
    _skipped: list[tuple[str, str]] = field(default_factory=list)  # name and reason
    _fused: list[Fusion] = field(default_factory=list)
    _remarks: list[str] = field(default_factory=list)  # hints about no single layer
    graph: str = field(default="", repr=False)  # as the pass left it; empty if nothing was traced

    def to_dict(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "layers": [_layer_dict(layer) for layer in self._layers],
            "skipped": [{"name": name, "reason": reason} for name, reason in self._skipped],
            "hints": self._hints(),
            "fused": [
                {"layers": list(f.layers), "fusions": list(f.fusions), "evidence": f.evidence}
                for f in self._fused
            ],
        }

    def _hints(self) -> list[str]:
        hints = [hint for layer in self._layers for hint in layer.choice.hints]
        return list(dict.fromkeys([*hints, *self._remarks]))

    def __str__(self) -> str:
        text = io.StringIO()
        width = max(100, shutil.get_terminal_size().columns)
        Console(file=text, width=width, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __rich__(self) -> Group:
        count = len(self._layers)
        title = f"{count} quantized layer{'' if count == 1 else 's'} on {self.target}"
        return Group(
            Text(title, style="bold"),
            *([self._table()] if self._layers else []),
            *_section("Fused", _fold(list(map(_fusion_row, self._fused)))),
            *_section("Evidence", self._legend()),
            *_section("Not used", self._rejections()),
            *_section("Left as they were", _fold(self._skipped)),
            *_section("Hints", [(hint,) for hint in self._hints()]),
        )

    def _legend(self) -> list[tuple[str, str]]:
        """What each mark of evidence in this report means."""
        shown = {step.evidence for layer in self._layers for step in layer.choice.steps}
        shown |= {fusion.evidence for fusion in self._fused if fusion.evidence}
        return [(mark, meaning) for mark, meaning in _EVIDENCE.items() if mark in shown]

    def _rejections(self) -> list[tuple[str, str]]:
        """Each reason once, with the kinds of layer that it holds for unless that is all."""
        kinds: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for layer in self._layers:
            for rejection in layer.choice.rejected:
                kinds[rejection][f"{layer.format} {layer.op}"] = None
        every = len({(layer.format, layer.op) for layer in self._layers})
        return [
            (backend, reason if len(which) == every else f"{', '.join(which)}: {reason}")
            for (backend, reason), which in sorted(kinds.items())
        ]

    def _table(self) -> Table:
        table = Table(box=None, pad_edge=False)
        for heading in ("layer", "op", "format", "tokens", "kernel", "activations", "evidence"):
            table.add_column(heading, overflow="fold")
        rows = [
            (layer.name, (layer.op, layer.format, layer.choice.steps)) for layer in self._layers
        ]
        for name, (op, format, steps) in _fold(rows):
            lines = list(_kernels(steps))
            ends = [f"-{first - 1}" for first, *_ in lines[1:]] + ["+"]
            table.add_row(
                _plain(name),
                op,
                format,
                "\n".join(f"{line[0]}{end}" for line, end in zip(lines, ends, strict=True)),
                "\n".join(kernel for _, kernel, _ in lines),
                "\n".join(step.precision for *_, step in lines),
                "\n".join(step.evidence for *_, step in lines),
            )
        return table


def _kernels(steps: Sequence[Step]) -> Iterator[tuple[int, str, Step]]:
    """Each kernel's first token count and name, such as `direct.stream`, with its step."""
    ends = [*(later.min_tokens for later in steps[1:]), math.inf]
    for step, end in zip(steps, ends, strict=True):
        names = {step.min_tokens: step.backend}
        for first, name in step.kernels:
            if first < end:
                names[max(first, step.min_tokens)] = f"{step.backend}.{name}"
        yield from ((first, name, step) for first, name in names.items())


def _layer_dict(layer: Layer) -> dict[str, Any]:
    return {
        "name": layer.name,
        "op": layer.op,
        "format": layer.format,
        "choices": [
            {
                "min_tokens": step.min_tokens,
                "backend": step.backend,
                "activations": step.precision,
                "evidence": step.evidence,
            }
            for step in layer.choice.steps
        ],
        "kernels": [
            {"min_tokens": first, "name": name} for first, name, _ in _kernels(layer.choice.steps)
        ],
        "rejected": dict(layer.choice.rejected),
    }


def _fusion_row(fusion: Fusion) -> tuple[str, str]:
    first, *others = fusion.layers
    names = ", ".join((first, *(name.rpartition(".")[2] for name in others)))
    evidence = f" ({fusion.evidence})" if fusion.evidence else ""
    return names, ", ".join(fusion.fusions) + evidence


def _fold(rows: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """One row for layers that differ only in their numbers, as `layers.*.proj (x30)`."""
    groups: dict[tuple[str, Any], list[str]] = defaultdict(list)
    for name, value in rows:
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), value].append(name)
    return [
        (f"{pattern} (x{len(names)})" if len(names) > 1 else names[0] or "(root)", value)
        for (pattern, value), names in groups.items()
    ]


def _section(title: str, rows: Sequence[tuple[str, ...]]) -> list[Text | Table]:
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*map(_plain, row))
    return [Text(f"\n{title}", style="bold"), grid] if rows else []


def _plain(text: str) -> Text:
    """Names come from checkpoints, and must be neither markup nor terminal commands."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), overflow="fold")
