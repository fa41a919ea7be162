"""Running the pass under torch.compile and torch.export, without the cost of Inductor."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import fx

import fp4pass
from fp4pass import backend, internals
from fp4pass.recognise.nodes import is_cast, is_reshape, op_name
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
        return "\n".join(map(show, self.graphs))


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

    def record(*args, lower=backend.lower):
        found.reports.append(lower(*args))
        return found.reports[-1]

    def run(*args):
        with (
            mock.patch.object(internals, "compile_with_inductor", keep),
            mock.patch.object(backend, "lower", record),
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
    for ours, theirs in zip(internals.leaves(actual), internals.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, theirs) < TOLERANCE[theirs.dtype]
    return found


def show(module, reshapes=True):
    """A line for each call. Inputs have their own names whichever tracer named them."""
    names, lines = {}, []

    def text(arg):
        if isinstance(arg, list | tuple):
            return f"[{', '.join(map(text, arg))}]"
        return names[arg] if isinstance(arg, fx.Node) else str(arg).removeprefix("torch.")

    for node in module.graph.nodes:
        name = op_name(node).rpartition("::")[2]
        if name == "detach":  # torch 2.11's name for the alias that follows a traced bit cast
            name = "alias"
        if node.op == "placeholder":
            name = node.name.lower().removesuffix("_").replace("weight__", "weight.")
            name = name[2:] if name[:2] in ("l_", "b_", "p_") else name
            for part in ("self_", "modules_", "buffers_", "parameters_", "fn_"):
                name = name.replace(part, "")
            names[node] = {"args_0": "x", "input": "x", "input_1": "x"}.get(name, name)
        elif name in ("getattr", "access_subclass_inner_tensor"):
            names[node] = f"{text(node.args[0])}.{node.args[1]}"
        elif not reshapes and (is_reshape(node) or is_cast(node)):
            names[node] = text(node.args[0])
        elif node.op.startswith("call") and name != "_assert_tensor_metadata":
            names[node] = f"%{len(lines)}"
            args = text(node.args)[1:-1]
            if name in ("view", "reshape"):  # Python also takes the sizes one by one
                args = args.replace("[", "").replace("]", "")
            lines.append(f"{names[node]} = {name}({args})")
    return "\n".join(lines)


class Module(torch.nn.Module):
    """`function(self, *args)` over the given buffers."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, *args):
        return self.function(self, *args)
