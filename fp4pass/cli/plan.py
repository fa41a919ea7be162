"""`fp4pass plan`."""

import json
from typing import Annotated

import typer

from fp4pass.cli.terminal import Activations, AllowedBackends, show
from fp4pass.options import Options


def plan(
    model: Annotated[str, typer.Argument(help="A folder or a Hub id. A config is enough.")],
    target: Annotated[
        str | None,
        typer.Option(help="Such as sm90, h100, thor or cpu. By default, this machine."),
    ] = None,
    allowed_backends: AllowedBackends = None,
    activations: Activations = None,
    assume_installed: Annotated[
        bool,
        typer.Option("--assume-installed", help="Plan as if every provider were installed."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show which kernel would serve each layer, and why. Needs neither weights nor a GPU."""
    options = Options.parse(
        {
            "target": target,
            "allowed_backends": allowed_backends,
            "activations": activations,
            "assume_installed": assume_installed,
        }
    )

    from fp4pass.loading import model as loader

    report = loader.plan(model, options)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        show(report)
