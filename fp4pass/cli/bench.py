"""`fp4pass bench`."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

from fp4pass.bench import cases, timing
from fp4pass.bench.peers import CONTENDERS
from fp4pass.cli.terminal import Activations
from fp4pass.kernels.errors import Error
from fp4pass.lowering.formats import format_named
from fp4pass.lowering.targets import arch_of
from fp4pass.preferences import Preferences

_PEERS = ("marlin", "humming", "deepgemm")


def bench(
    format: Annotated[list[str] | None, typer.Option(help="Only this format; repeatable.")] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Token counts; repeatable.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON rows, not a table.")] = False,
    activations: Activations = None,
) -> None:
    """Time our kernels beside every installed peer, cuBLAS in bf16 and the memory floor."""
    preferences = Preferences(activations)
    if not torch.cuda.is_available() or not arch_of(torch.device("cuda")).has("bf16"):
        raise Error("bench needs an NVIDIA GPU with bfloat16, which is sm80 or later")
    formats = {format_named(name).name for name in format or ()}
    chosen = [case for case in cases.CASES if not formats or case.format in formats]
    if not chosen:
        raise Error(f"the cases are in {', '.join(dict.fromkeys(c.format for c in cases.CASES))}")
    torch.manual_seed(0)
    with torch.no_grad():
        progress = track(chosen, "Measuring", console=Console(stderr=True), transient=True)
        counts = sorted({*(tokens or cases.TOKENS)})
        rows = [row for case in progress for row in _measure(case, counts, preferences)]
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        Console().print(table(rows))


def _measure(
    case: cases.Case, counts: Sequence[int], preferences: Preferences
) -> Iterator[dict[str, Any]]:
    layers = case.layers()
    for layer in layers:
        layer.preferences = preferences.encode()
    prepared = {
        name: [make(layer, case, counts) for layer in layers] for name, make in CONTENDERS.items()
    }
    for tokens in counts:
        inputs = case.inputs(tokens)
        rows, exact = cases.expected(layers[0], inputs[0])
        floor = cases.weight_bytes(layers[0], inputs[0]) / timing.bytes_per_microsecond()
        for name, copies in prepared.items():
            if not (calls := [call for call in copies if call is not None]):
                continue
            turns = [(call, args) for call in calls for args in inputs]
            repeats = -(-(24 if tokens < 1024 else 2) // len(turns))
            us, result = timing.time_calls(
                lambda i, turns=turns: turns[i % len(turns)][0](*turns[i % len(turns)][1]),  # type: ignore[misc]
                repeats * len(turns),
            )
            error = float((result[rows].float() - exact).norm() / exact.norm())
            # FP8 activations cost about 0.03 a product, and rounding to bf16 a tenth of that.
            in_fp8 = case.format == "fp8_block" or (name, preferences.activations) == (
                "fp4pass",
                "fp8",
            )
            bound = (0.07 if case.experts else 0.05) if in_fp8 else 0.015
            if not (error < bound and result.isfinite().all()):
                raise Error(f"{name} is wrong on {case} at {tokens} tokens: error {error:.3g}")
            where = {"op": case.op, "format": case.format, "shape": case.shape, "tokens": tokens}
            yield {**where, "kernel": name, "us": round(us, 2), "floor_us": round(floor, 2)}


def table(rows: Sequence[dict[str, Any]]) -> Table:
    cells: dict[tuple[Any, ...], dict[str, float]] = {}
    for row in rows:
        key = row["format"], row["shape"], str(row["tokens"])
        cells.setdefault(key, {"floor": row["floor_us"]})[row["kernel"]] = row["us"]
    columns = [
        "floor",
        *(name for name in CONTENDERS if any(row["kernel"] == name for row in rows)),
    ]
    result = Table("format", "shape", "tokens", *columns, "speed-up", box=None)
    result.caption = "Microseconds a call. The speed-up is over the fastest quantized peer."
    for key, times in cells.items():
        peers = [times[name] for name in _PEERS if name in times]
        ratio = f"{min(peers) / times['fp4pass']:.2f}" if peers else ""
        result.add_row(*key, *(f"{times[c]:.1f}" if c in times else "" for c in columns), ratio)
    return result
