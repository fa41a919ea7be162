"""What the commands share: their common options, and safe output."""

from typing import Annotated

import typer
from rich.console import Console

from fp4pass.report import Report

Activations = Annotated[
    str | None,
    typer.Option(metavar="MODE", help="auto (the default), checkpoint, 16bit or fp8."),
]
AllowedBackends = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="Use only these backends, in order of preference."),
]


def printable(text: str) -> str:
    """Text from a checkpoint or a model, with terminal commands spelled out."""
    return "".join(c if c.isprintable() or c in "\n\t\u200d\xa0" else repr(c)[1:-1] for c in text)


def show(report: Report) -> None:
    console = Console()
    if console.is_terminal:
        console.print(report)
    else:
        print(report, flush=True)  # wide enough for whole names
