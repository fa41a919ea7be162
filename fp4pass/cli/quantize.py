"""`fp4pass quantize`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import DownloadColumn, Progress

from fp4pass.cli.terminal import printable
from fp4pass.lowering.formats import FORMATS


def quantize(
    model: Annotated[str, typer.Argument(help="A folder or a Hub id, of a 16-bit model.")],
    format: Annotated[str, typer.Option(help=f"One of {', '.join(FORMATS)}.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    rounding: Annotated[
        str, typer.Option(help="search, for each block's scale of least error, or nearest.")
    ] = "search",
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave these layers as they are. May be repeated."),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    max_shard_size: Annotated[str, typer.Option(help="Of each file of weights.")] = "2GB",
) -> None:
    """Quantize a checkpoint a layer at a time, and save it as compressed-tensors."""
    from fp4pass.loading.files import Folder
    from fp4pass.weights import conversion

    source, output = Folder(model, revision), output.expanduser()
    columns = *Progress.get_default_columns(), DownloadColumn()
    bar = Progress(*columns, console=Console(stderr=True))
    task = bar.add_task("Quantizing", total=None)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # only now, so that it follows the download's

    try:
        before = conversion.convert(
            source, output, format.lower(), rounding, ignore or (), max_shard_size, advance
        )
    finally:
        if bar.live.is_started:
            bar.stop()
    after = sum(path.stat().st_size for path in output.glob("model*.safetensors"))
    print(printable(f"Wrote {output}: {decimal(after)} of weights, from {decimal(before)}"))
