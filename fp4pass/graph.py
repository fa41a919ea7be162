"""The pass: recognise the canonical ops, replace each with one that names its kernels, and fuse."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from fp4pass import internals, ops
from fp4pass.fusion import Lowered, fuse
from fp4pass.kernels.errors import Error
from fp4pass.lowering import plan as plans
from fp4pass.options import Options, Preferences
from fp4pass.recognise import Inputs, ProgramInputs, recognise
from fp4pass.report import Fusion, Layer, Report

_Entry = TypeVar("_Entry")


def lower(module: fx.GraphModule, options: Options, inputs: Inputs | None = None) -> Report:
    """Lower a traced graph and its subgraphs in place. `inputs` are its real tensors, if known."""
    inputs = inputs or Inputs()
    skipped: list[tuple[str, str]] = []
    layers: list[Layer] = []
    targets: list[str] = []
    fused: list[Fusion] = []
    unfused: list[str] = []
    for graph_module in module.modules():
        if not isinstance(graph_module, fx.GraphModule):
            continue
        skipped += recognise(graph_module, inputs)
        calls = (node for node in graph_module.graph.nodes if node.op == "call_function")
        lowered = [_lower_node(node, options) for node in calls if node.target in ops.CANONICAL]
        for node, problem, choice, arch in lowered:
            name = internals.module_path(node)
            layers.append(Layer(name, problem.op, problem.format.name, choice))
            targets.append(arch.name)
        if fusions := options.fusions_for([layer.arch for layer in lowered]):
            linears = [layer for layer in lowered if layer.problem.op == "linear"]
            done, refusals = fuse(graph_module, inputs, linears, fusions, options)
            fused += done
            unfused += refusals if options.fusions else ()
        graph_module.recompile()
    target = ", ".join(dict.fromkeys(targets)) or (options.arch.name if options.arch else "any")
    return Report(target, _once(layers), _once(skipped), _once(fused), unfused)


def _once(entries: list[_Entry]) -> list[_Entry]:
    """A module may be called more than once."""
    return list(dict.fromkeys(entries))


def _lower_node(node: fx.Node, options: Options) -> Lowered:
    op, name = ops.CANONICAL[node.target], internals.module_path(node)
    *operands, input_scheme, preferences = fx.map_arg(node.args, internals.traced_value)
    call = op.parse(operands)
    problem = call.problem(str(input_scheme))
    target = options.target(call.x.device)
    try:
        wanted = options.preferences.over(Preferences.decode(str(preferences)))
        choice = ops.choose(problem, target, wanted)
    except Error as error:
        raise Error(f"{name or node.name}: {error}") from None
    node.target = op.lowered
    node.args = (*node.args[:-2], target.arch.name, plans.encode(choice))
    return Lowered(node, problem, choice, target.arch)


def _lower_program(program: ExportedProgram, options: Options) -> Report:
    inputs = ProgramInputs(program)
    report = lower(program.graph_module, options, inputs)
    inputs.finish()
    return report


def rewrite(program: ExportedProgram, **options: Any) -> tuple[ExportedProgram, Report]:
    """A copy of `program` with its quantized layers lowered, sharing its weights.

    Fusions are made only on request, since a program may later be asked for a gradient.
    """
    if not isinstance(program, ExportedProgram):
        raise Error(f"rewrite takes the result of torch.export, not {type(program).__name__}")
    parsed = Options.parse({"fusions": "none", **options})
    weights = (*program.state_dict.values(), *program.constants.values())
    lowered = copy.deepcopy(program, {id(tensor): tensor for tensor in weights})
    for node, original in zip(lowered.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # copying renames one such as `input`, which the signature names
    return lowered, _lower_program(lowered, parsed)


def explain(model: nn.Module, *example_args: Any, **options: Any) -> Report:
    """What compiling `model` would do. It only traces, so it works for any target without a GPU."""
    parsed = Options.parse(options)
    try:
        program = torch.export.export(_TensorsOnly(model), example_args, strict=False)
    except Error:
        raise
    except Exception as error:
        raise Error(f"the model could not be traced on these arguments: {error}") from error
    return _lower_program(program, parsed)


class _TensorsOnly(nn.Module):
    """Drops the outputs that export cannot represent, such as a key/value cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.fp4pass_root = model  # internals.module_path drops this name

    def forward(self, *args: Any) -> list[Tensor]:
        outputs = internals.leaves(self.fp4pass_root(*args))
        return [output for output in outputs if isinstance(output, Tensor)]
