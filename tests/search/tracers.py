"""The pass under each tracer, without Inductor. Each gives a callable, and appends its reports."""

import contextlib
import logging
from unittest import mock

import torch
from torch.export import Dim

import fp4pass
from tests.search.program import arguments


def _dynamic_parts(module):
    """For each argument, the axes that vary with n, or for an integer whether it does."""
    first, second = (arguments(module, 0, n) for n in (module.SIZES[0], module.SIZES[0] + 1))
    return [
        [axis for axis in range(a.dim()) if a.shape[axis] != b.shape[axis]]
        if isinstance(a, torch.Tensor)
        else a != b
        for a, b in zip(first, second, strict=True)
    ]


class _Collector(logging.Handler):
    def __init__(self, reports):
        super().__init__()
        self.reports = reports

    def emit(self, record):
        self.reports += [arg for arg in record.args if isinstance(arg, fp4pass.Report)]


@contextlib.contextmanager
def dynamo(module, model, reports, with_pass):
    backend = (
        {"backend": "fp4pass", "options": module.OPTIONS} if with_pass else {"backend": "eager"}
    )
    compiled = torch.compile(model.forward, fullgraph=True, **backend)
    parts = _dynamic_parts(module)
    names = model.forward.__code__.co_varnames[1:]
    integers = ",".join(f"L['{name}']" for name, part in zip(names, parts) if part is True)  # noqa: B905

    def run(*args):
        for arg, axes in zip(args, parts, strict=True):
            if isinstance(arg, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(arg, axes)
        return compiled(*args)

    log = logging.getLogger("fp4pass")
    level = log.level
    log.setLevel(logging.INFO)
    try:
        with (
            mock.patch.object(log, "handlers", [_Collector(reports)]),
            mock.patch.object(log, "propagate", False),
            mock.patch(
                "torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph.forward
            ),
            torch.compiler.config.patch(dynamic_sources=integers),
        ):
            yield run
    finally:
        log.setLevel(level)
        torch.compiler.reset()


@contextlib.contextmanager
def export(module, model, reports, with_pass):
    shapes = [
        dict.fromkeys(part, Dim.AUTO) if isinstance(part, list) else Dim.AUTO if part else None
        for part in _dynamic_parts(module)
    ]
    example = tuple(arguments(module, 0, module.SIZES[0]))
    with (
        module.mtq.utils.export_torch_mode() if hasattr(module, "mtq") else contextlib.nullcontext()
    ):
        program = torch.export.export(
            model, example, dynamic_shapes=shapes if any(shapes) else None
        )
    if with_pass:
        program, report = fp4pass.rewrite(program, **module.OPTIONS)
        program.validate()
        reports.append(report)
    yield program.module()


TRACERS = {"dynamo": dynamo, "export": export}
