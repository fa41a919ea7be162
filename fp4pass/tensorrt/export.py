"""`fp4pass.export_tensorrt`: a model to an engine on disk."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from torch import Tensor, nn
from torch.export import ExportedProgram

from fp4pass.kernels.errors import Error
from fp4pass.lowering.targets import Arch, arch_named, arch_of
from fp4pass.preferences import Preferences
from fp4pass.report import Report
from fp4pass.tensorrt import compat, decoder, manifest, program, support
from fp4pass.tensorrt.definition import Definition
from fp4pass.tensorrt.manifest import Manifest


def export_tensorrt(
    model: nn.Module,
    example_args: Sequence[Any],
    path: str | os.PathLike[str],
    target: str | None = "sm120",
    dynamic_shapes: Any = None,
    *,
    activations: str | None = None,
    max_batch: int | None = None,
    max_tokens: int | None = None,
    max_cache: int | None = None,
    progress: bool | None = None,
    static_cache: bool = False,
) -> Report:
    """Write a TensorRT engine to `path` and its manifest to `path`.json; see docs/tensorrt.md.

    `target` is None for this machine's GPU. `dynamic_shapes` is as for `torch.export`. A
    transformers causal language model gets its key/value cache as inputs and outputs, and takes
    any size up to the three `max_` arguments. With `static_cache`, keys and values have a fixed
    capacity and are updated in place. By default, progress is shown on a terminal.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"export_tensorrt takes a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise Error(f"path must name the file to write, but it is a {type(path).__name__}")
    if isinstance(example_args, Tensor):
        example_args = (example_args,)
    if not isinstance(example_args, tuple | list):
        raise Error(f"example_args must be a tuple, not {type(example_args).__name__}")
    preferences = Preferences(activations)
    arch = checked_target(target)
    sizes = {"max_batch": max_batch, "max_tokens": max_tokens, "max_cache": max_cache}
    given = {name: size for name, size in sizes.items() if size is not None}
    limits = None
    if decoder.is_causal_lm(model):
        limits = decoder.Limits.of(example_args, dynamic_shapes, given)
    elif static_cache:
        raise Error("static_cache: only for causal language models")
    elif given:
        raise Error(f"{', '.join(given)}: only for causal language models; use dynamic_shapes")
    manifest.check_writable(Path(path))

    with _display(progress) as say:
        say("Tracing")
        if limits is None:
            traced = program.trace(model, example_args, dynamic_shapes), program.Names()
        else:
            traced = decoder.trace_decoder(model, limits, static_cache)
        engine, description, report = build(*traced, arch, preferences, say)
        say("Writing")
        manifest.save(Path(path), engine, description)
    return report


def current_gpu() -> Arch | None:
    if not torch.cuda.is_available():
        return None
    return arch_of(torch.device("cuda", torch.cuda.current_device()))


def checked_target(target: str | None) -> Arch:
    """The architecture named, or this machine's, if the installed TensorRT can build for it."""
    gpu = current_gpu()
    arch = gpu if target is None else arch_named(str(target))
    if arch is None:
        raise Error("this machine has no GPU to build for; name a target, such as sm120")
    support.check_target(arch, compat.installed_flavour(), gpu)
    return arch


def build(
    exported: ExportedProgram,
    names: program.Names,
    arch: Arch,
    preferences: Preferences,
    say: Callable[[str], None] = lambda text: None,
) -> tuple[memoryview, Manifest, Report]:
    flavour = compat.installed_flavour()
    say("Checking")
    prepared = program.prepare(exported, names, arch, flavour, preferences)
    say("Converting")
    definition = Definition(prepared)
    title = f"Building for {arch.name}"
    say(title)
    engine = definition.build(arch, flavour, lambda phase: say(f"{title}: {phase}"))
    versions = compat.versions(flavour)
    description = Manifest(arch.name, flavour, versions, prepared.inputs, prepared.outputs)
    return engine, description, prepared.report


@contextlib.contextmanager
def _display(show: bool | None) -> Iterator[Callable[[str], None]]:
    """A line for each stage, with its time. "Stage: detail" rewrites the stage's line."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    hidden = not (console.is_terminal if show is None else show)
    with Progress(*columns, console=console, disable=hidden) as lines:

        def finish() -> None:
            for task in lines.tasks[-1:]:
                lines.update(task.id, completed=1, description=task.description.split(":")[0])

        def say(text: str) -> None:
            if ":" in text:
                lines.update(lines.tasks[-1].id, description=text)
            else:
                finish()
                lines.add_task(text, total=1)

        yield say
        finish()
