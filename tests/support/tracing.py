"""Running the pass under torch.compile and torch.export, without the cost of Inductor."""

import re
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import fp4pass
from fp4pass import backend, torch_private
from fp4pass.graph.nodes import op_name
from tests.support.helpers import relative_error

both_tracers = pytest.mark.parametrize("tracer", ["compile", "export"])
# One rounding to bf16 is at most 2^-8. The sources round the weight, the product and the bias.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}


@dataclass
class Lowered:
    run: object
    graphs: list
    reports: list

    @property
    def layers(self):
        return [(x["op"], x["format"]) for r in self.reports for x in r.to_dict()["layers"]]

    @property
    def reasons(self):
        return " ".join(x["reason"] for r in self.reports for x in r.to_dict()["skipped"])

    @property
    def ops(self):
        calls = [n for g in self.graphs for n in g.graph.nodes if n.op.startswith("call")]
        return [op_name(n).removeprefix("fp4pass::") for n in calls]

    @property
    def text(self):
        return "\n".join(map(golden, self.reports))


def lower(model, *args, tracer="compile", dynamic=None, **options):
    """`dynamic` is torch.compile's flag or torch.export's shapes."""
    if tracer == "export":
        program = torch.export.export(model, args, dynamic_shapes=dynamic)
        program, report = fp4pass.rewrite(program, **options)
        program.validate()
        return Lowered(program.module(), [program.graph_module], [report])

    def keep(module, inputs, settings):
        found.graphs.append(module)
        return module.forward

    def record(*args, lower=backend.run_pass):
        found.reports.append(lower(*args))
        return found.reports[-1]

    def run(*args):
        with (
            mock.patch.object(torch_private, "compile_with_inductor", keep),
            mock.patch.object(backend, "run_pass", record),
        ):
            return compiled(*args)

    compiled = torch.compile(
        model, backend=backend.backend, fullgraph=True, dynamic=dynamic, options=options
    )
    found = Lowered(run, [], [])
    run(*args)
    return found


def check(model, *args, expected=None, **options):
    """Lower the model, and compare it with itself in eager mode."""
    with torch.no_grad():
        expected = model(*args) if expected is None else expected
        found = lower(model, *args, **options)
        actual = found.run(*args)
    for ours, theirs in zip(
        torch_private.leaves(actual), torch_private.leaves(expected), strict=True
    ):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, theirs) < TOLERANCE[theirs.dtype]
    return found


def golden(report):
    """`report.graph`, with the first input called x however the model and the tracer name it."""
    return re.sub(r"\b(args_0|input|input_1)\b", "x", report.graph)


class Module(torch.nn.Module):
    """`function(self, *args)` over the given buffers."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, *args):
        return self.function(self, *args)
