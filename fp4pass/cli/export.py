"""`fp4pass export`."""

from pathlib import Path
from typing import Annotated

import typer

import fp4pass
from fp4pass.cli.terminal import Activations, printable, show
from fp4pass.kernels.errors import Error
from fp4pass.tensorrt import decoder, manifest
from fp4pass.tensorrt.decoder import Limits
from fp4pass.tensorrt.export import checked_target


def export(
    model: Annotated[str, typer.Argument(help="A folder or a Hub id.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The engine. Its manifest adds .json to this.")
    ],
    target: Annotated[
        str | None, typer.Option(help="Such as sm120 or rtx4090. By default, this machine's GPU.")
    ] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="Sequences.")] = Limits.max_batch,
    max_tokens: Annotated[int, typer.Option(min=1, help="Tokens per call.")] = Limits.max_tokens,
    max_cache: Annotated[int, typer.Option(min=2, help="Cached tokens.")] = Limits.max_cache,
    dtype: Annotated[
        str | None, typer.Option(help="Of the activations. By default, the checkpoint's.")
    ] = None,
    activations: Activations = None,
    static_cache: Annotated[
        bool, typer.Option("--static-cache", help="Update a KV cache of fixed size in place.")
    ] = False,
) -> None:
    """Build a TensorRT engine that decodes with a key/value cache."""
    arch = checked_target(target)
    manifest.check_writable(output)
    if dtype is None and not arch.has("bf16"):
        dtype = "float16"
    network = fp4pass.load(model, device="cpu", dtype=dtype, activations=activations)
    if not decoder.is_causal_lm(network):
        raise Error(
            f"{type(network).__name__} is not a causal language model; "
            "fp4pass.export_tensorrt takes any module, with example inputs"
        )
    report = fp4pass.export_tensorrt(
        network,
        (),
        output,
        arch.name,
        max_batch=max_batch,
        max_tokens=max_tokens,
        max_cache=max_cache,
        progress=True,
        static_cache=static_cache,
    )
    show(report)
    size, beside = output.stat().st_size / 2**20, manifest.manifest_path(output)
    print(printable(f"\nWrote {output} ({size:,.1f} MiB) and {beside}"))
