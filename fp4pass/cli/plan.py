"""`fp4pass plan`."""

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fp4pass.cli.terminal import Activations, AllowedBackends, show
from fp4pass.kernels.errors import Error
from fp4pass.loading import planning
from fp4pass.lowering import cards
from fp4pass.lowering.formats import FORMATS
from fp4pass.options import Options

if TYPE_CHECKING:
    from fp4pass.planner import Rank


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
    quantize: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help=f"Plan a 16-bit model as {', '.join(FORMATS)}."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show each layer's kernel and why, and whether the model fits. Needs no weights and no GPU."""
    options = Options.parse(
        {
            "target": target,
            "allowed_backends": allowed_backends,
            "activations": activations,
            "assume_installed": assume_installed,
        }
    )

    from fp4pass import planner
    from fp4pass.loading import spreading
    from fp4pass.planner import memory

    ranks = list(planner.ranks(model, options, world_size or 1, quantize and quantize.lower()))
    rows = [_summary(index, rank) for index, rank in enumerate(ranks)]
    report, fullest = ranks[0].report, ranks[max(rows, key=lambda row: row["weight_bytes"])["rank"]]
    card = cards.of(spreading.checked(None)) if target is None else cards.named(target)
    try:
        cache = memory.cache_of(fullest.model)
    except Error as unknown:
        cache, report = None, dataclasses.replace(report, _remarks=[str(unknown)])
    fit, read = memory.summary(fullest.model, cache, card), memory.bytes_read(fullest.model)
    bandwidth = card.bandwidth if card and fullest.model.can_generate() else None
    bound = round(bandwidth / read, 1) if bandwidth else None
    if as_json:
        speed = {"weight_bytes_per_token": read, "max_tokens_per_second": bound}
        more = {"memory": fit, "speed": speed} | ({"ranks": rows} if world_size else {})
        print(json.dumps(report.to_dict() | more, indent=2))
        return
    show(report)
    print("\nMemory" + (" of the fullest rank" if world_size else ""))
    for label, text in _memory_rows(fit, read, bound):
        print(f"{label:<9}{text}")
    if world_size:
        print(f"\n{'rank':>4}  {'weights':>14}  {'of which packed':>15}  backends")
        for row in rows:
            weights, packed = _size(row["weight_bytes"]), _size(row["packed_bytes"])
            print(f"{row['rank']:>4}  {weights:>14}  {packed:>15}  {', '.join(row['backends'])}")


def _memory_rows(fit: dict[str, Any], read: int, bound: float | None) -> Iterator[tuple[str, str]]:
    yield "weights", f"{_size(fit['weight_bytes'])}, of which a token reads {_size(read)}"
    if (per_token := fit["cache_bytes_per_token"]) is not None:
        yield "cache", f"{per_token / 1024:,.1f} KiB a token"
    if fit["fits"] is None:
        yield "card", "give --target a card, such as rtx5090, to see whether the model fits"
    elif not fit["fits"]:
        advice = "split it with --world-size, or offload with device_map"
        yield "card", f"the model does not fit in {_size(fit['card_bytes'])}; {advice}"
    else:
        context = (
            f", with a context of up to {fit['max_context']:,} tokens" if fit["max_context"] else ""
        )
        yield "card", f"the model fits in {_size(fit['card_bytes'])}{context}"
        if bound:
            yield "decode", f"at most {bound:,.0f} tokens/s for one sequence, by memory bandwidth"


def _summary(index: int, rank: "Rank") -> dict[str, Any]:
    layers = rank.report.to_dict()["layers"]
    return {
        "rank": index,
        "weight_bytes": planning.weight_bytes(rank.model),
        "packed_bytes": planning.packed_bytes(rank.model),
        "backends": sorted({choice["backend"] for layer in layers for choice in layer["choices"]}),
    }


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
