"""`fp4pass plan`."""

import json
from typing import Annotated, Any

import typer

from fp4pass.cli.terminal import Activations, AllowedBackends, show
from fp4pass.loading.planning import Rank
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
    world_size: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Split the model over this many ranks."),
    ] = None,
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

    ranks = loader.plan_ranks(model, options, world_size or 1)
    rows = [_summary(index, rank) for index, rank in enumerate(ranks)]
    if as_json:
        more = {"ranks": rows} if world_size else {}
        print(json.dumps(ranks[0].report.to_dict() | more, indent=2))
        return
    show(ranks[0].report)
    if world_size:
        print(f"\n{'rank':>4}  {'weights':>14}  {'of which packed':>15}  backends")
        for row in rows:
            weights, packed = _size(row["weight_bytes"]), _size(row["packed_bytes"])
            print(f"{row['rank']:>4}  {weights:>14}  {packed:>15}  {', '.join(row['backends'])}")


def _summary(index: int, rank: Rank) -> dict[str, Any]:
    layers = rank.report.to_dict()["layers"]
    return {
        "rank": index,
        "weight_bytes": rank.weight_bytes,
        "packed_bytes": rank.packed_bytes,
        "backends": sorted({choice["backend"] for layer in layers for choice in layer["choices"]}),
    }


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
