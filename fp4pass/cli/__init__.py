"""The `fp4pass` command. Each subcommand is a module here, and a line below."""

import sys

import torch
import typer

from fp4pass.cli import bench, doctor, export, plan, quantize, run
from fp4pass.cli.terminal import printable
from fp4pass.kernels.errors import Error

app = typer.Typer(
    help="Run FP4 and FP8 checkpoints packed, on the right kernel for your GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(run.run)
app.command()(plan.plan)
app.command()(doctor.doctor)
app.command()(bench.bench)
app.command()(export.export)
app.command()(quantize.quantize)


def main() -> None:
    try:
        try:
            app(prog_name="fp4pass")
        finally:
            sys.stdout.flush()  # so that a full disk shows here, and not as the interpreter ends
    except (Error, OSError, torch.OutOfMemoryError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        if isinstance(error, OSError):
            # Or the interpreter would try to write the rest, and fail again.
            sys.stdout = sys.stderr
        sys.exit(1)
