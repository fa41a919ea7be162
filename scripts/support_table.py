"""Writes docs/support.md from the backends' own answers. A test fails when the two differ."""

from pathlib import Path

import torch

from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.formats import FORMATS, INPUT_SCHEMES
from fp4pass.lowering.problem import Offer, Problem
from fp4pass.lowering.targets import GPUS, Arch, Target
from tests.support.standing_in import RUNS, runs_offer

PAGE = Path(__file__).resolve().parents[1] / "docs/support.md"
SCHEMES = {"fp8_channel": ["fp8_token"], "fp8_block": ["fp8_group", "fp8_group_ue8m0"]}
MARKS = {"executed": "**E**", "compiled": "C", "declared": "d"}
INTRODUCTION = """\
# Support

Which backend can run what, with every provider installed and current tools. This page is generated
by `python -m scripts.support_table`. [Backends](backends.md) has the limits on shapes and types,
and says which of these is chosen.

| Mark | Evidence |
|---|---|
| **E** | Executed: it has run on this architecture and matched the reference |
| H | Compiled, and this GPU's code has matched the reference on Hopper, though not on this GPU |
| C | Compiled: the tests build it for this GPU, and check its instructions and shared memory |
| d | Declared: only the source says that it works |

`fp4pass doctor` executes all of them on your own card.
"""


def problems(op: str, format: str, arch: Arch) -> list[Problem]:
    dtype = torch.bfloat16 if arch.has("bf16") else torch.float16
    block = {"num_experts": 8, "top_k": 2, "activation": "silu", "gated": True}
    return [
        Problem(
            op, FORMATS[format], 512, 512, dtype, scheme, True, **(block if op == "experts" else {})
        )
        for scheme in SCHEMES.get(format, [format])
    ]


def mark(backend: str, format: str, arch: Arch, offer: Offer) -> str:
    runs = (run for run in RUNS if (run.backend, run.arch) == (backend, arch.name))
    stood_in = any(format in run.formats for run in runs) and runs_offer(format, offer.scheme)
    return "H" if stood_in and offer.evidence == "compiled" else MARKS[offer.evidence]


def table(op: str) -> str:
    lines = [["Backend", "Weights", "Activations", *(arch.name for arch in GPUS)]]
    lines.append(["---"] * len(lines[0]))
    for name, backend in BACKENDS.items():
        formats_by_row: dict[tuple[str, ...], list[str]] = {}
        for format in FORMATS if name != "reference" else ():
            marks: dict[str, dict[Arch, str]] = {}
            for arch in GPUS:
                for problem in problems(op, format, arch):
                    offers = backend.offers(problem, Target(arch))
                    for offer in () if isinstance(offers, str) else offers:
                        if not offer.emulated:
                            precision = INPUT_SCHEMES[offer.scheme]
                            marks.setdefault(precision, {})[arch] = mark(name, format, arch, offer)
            for precision, row in marks.items():
                cells = (precision, *(row.get(arch, "") for arch in GPUS))
                formats_by_row.setdefault(cells, []).append(format)
        for cells, formats in formats_by_row.items():
            weights = "all" if len(formats) == len(FORMATS) else ", ".join(formats)
            lines.append([f"`{name}`", weights, *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page() -> str:
    return f"{INTRODUCTION}\n## Linear\n\n{table('linear')}\n## Experts\n\n{table('experts')}"


if __name__ == "__main__":
    PAGE.write_text(page())
