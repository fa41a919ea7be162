"""The pass: recognise the canonical ops, replace each with one that names its kernels, and fuse."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from fp4pass import ops, torch_private
from fp4pass.fusion import fuse
from fp4pass.fusion.matching import Lowered
from fp4pass.graph import nodes, text
from fp4pass.graph.flow import with_stale_shapes
from fp4pass.graph.inputs import CallInputs, Inputs, ProgramInputs
from fp4pass.kernels.errors import Error
from fp4pass.lowering import plan as plans
from fp4pass.options import Options
from fp4pass.preferences import Preferences
from fp4pass.recognise import assert_in_graph, recognise
from fp4pass.report import Fusion, Layer, Report, dequantized

_Entry = TypeVar("_Entry")
_STALE = "one of its tensors is reshaped in place, so it chooses its kernels as in eager mode"


def run_pass(module: fx.GraphModule, options: Options, inputs: Inputs) -> Report:
    """Lower a traced graph and its subgraphs in place."""
    skipped: list[tuple[str, str]] = []
    layers: list[Layer] = []
    targets: list[str] = []
    fused: list[Fusion] = []
    unfused: list[str] = []
    for graph_module in module.modules():
        if not isinstance(graph_module, fx.GraphModule):
            continue
        skipped += recognise(graph_module, inputs)
        calls = [node for node in graph_module.graph.nodes if node.op == "call_function"]
        calls = [node for node in calls if node.target in ops.CANONICAL or node.target in ops.BOUND]
        stale = with_stale_shapes(graph_module) if calls else set()
        skipped += [(torch_private.module_path(node), _STALE) for node in calls if node in stale]
        calls = [node for node in calls if node not in stale]
        for node in calls:
            node.args, node.kwargs = nodes.arguments(node), {}
        lowered = [_lower_node(node, options) for node in calls if node.target in ops.CANONICAL]
        for node, problem, choice, target, _ in lowered:
            name = torch_private.module_path(node)
            layers.append(Layer(name, problem.op, problem.format.name, choice))
            targets.append(target.arch.name)
        allowed = options.preferences.allowed_backends or _allowed_by_all(lowered)
        fused += [_lower_bound_node(node, options) for node in calls if node.target in ops.BOUND]
        if fusions := options.fusions_for([layer.target.arch for layer in lowered]):
            done, refusals = fuse(graph_module, inputs, lowered, fusions, options.target, allowed)
            fused += done
            unfused += refusals if options.fusions else ()
        graph_module.recompile()
    where = ", ".join(dict.fromkeys(targets)) or (options.arch.name if options.arch else "any")
    return Report(where, _once(layers), _once(skipped), _once(fused), unfused, text.show(module))


def _allowed_by_all(layers: Sequence[Lowered]) -> list[str] | None:
    """What `load` or `prepack` left with the layers holds for the ops between them too."""
    lists = [layer.allowed_backends for layer in layers if layer.allowed_backends]
    return [name for name in lists[0] if all(name in each for each in lists)] if lists else None


def _once(entries: list[_Entry]) -> list[_Entry]:
    """A module may be called more than once."""
    return list(dict.fromkeys(entries))


def _lower_node(node: fx.Node, options: Options) -> Lowered:
    op, name = ops.CANONICAL[node.target], torch_private.module_path(node)
    *operands, input_scheme, preferences = fx.map_arg(node.args, nodes.value)
    call = op.parse(operands)
    problem = call.problem(str(input_scheme))
    target = options.target(call.x.device)
    try:
        wanted = options.preferences.over(Preferences.decode(str(preferences)))
        choice = wanted.choose(problem, target)
    except Error as error:
        raise Error(f"{name or node.name}: {error}") from None
    node.target = op.emitted
    node.args = (*node.args[:-2], target.arch.name, plans.encode(choice))
    return Lowered(node, problem, choice, target, wanted.allowed_backends)


def _lower_bound_node(node: fx.Node, options: Options) -> Fusion:
    op = ops.BOUND[node.target]
    *operands, preferences = fx.map_arg(node.args, nodes.value)
    target = options.target(nodes.value(node.args[0]).device)
    wanted = options.preferences.over(Preferences.decode(str(preferences)))
    backend, offer = wanted.choose_backend(op.problem(*operands), target)
    node.target, node.args = op.emitted, (*node.args[:-1], target.arch.name, backend)
    return Fusion((torch_private.module_path(node),), (op.name,), offer.evidence)


def _lower_program(program: ExportedProgram, options: Options) -> Report:
    inputs = ProgramInputs(program)
    report = run_pass(program.graph_module, options, inputs)
    inputs.finish()
    return report


def lower(graph_module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Report:
    """Run the pass alone, in place, on the two arguments that a `torch.compile` backend is given.

    The graph then calls fp4pass's ops, and can be run as it is or handed to any compiler.
    """
    if not isinstance(graph_module, fx.GraphModule):
        raise Error(f"lower takes a torch.fx.GraphModule, not {type(graph_module).__name__}")
    parsed = Options.parse(options)
    if parsed.inductor:
        raise Error(
            f"lower does not run Inductor, so it has no use for {', '.join(parsed.inductor)}"
        )
    placeholders = graph_module.graph.find_nodes(op="placeholder")
    if len(placeholders) != len(example_inputs):
        raise Error(f"the graph has {len(placeholders)} inputs, not {len(example_inputs)}")
    for node, example in zip(placeholders, example_inputs, strict=True):
        if isinstance(example, Tensor) and not nodes.is_tensor(node):
            raise Error(
                f"the graph records no shape for {node.name}; "
                "trace it with torch.compile, torch.export or make_fx"
            )
    inputs = CallInputs(graph_module, example_inputs)
    report = run_pass(graph_module, parsed, inputs)
    assert_in_graph(graph_module, inputs.tables)
    return dataclasses.replace(report, graph=text.show(graph_module)) if inputs.tables else report


def rewrite(program: ExportedProgram, **options: Any) -> tuple[ExportedProgram, Report]:
    """A copy of `program` with its quantized layers lowered, sharing its weights.

    Fusions are made only on request, since a program may later be asked for a gradient.
    """
    if not isinstance(program, ExportedProgram):
        raise Error(f"rewrite takes the result of torch.export, not {type(program).__name__}")
    parsed = Options.parse({"fusions": "none", **options})
    parsed.warn_unused("rewrite", fuses=True)
    weights = (*program.state_dict.values(), *program.constants.values())
    lowered = copy.deepcopy(program, {id(tensor): tensor for tensor in weights})
    for node, original in zip(lowered.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # copying renames one such as `input`, which the signature names
    return lowered, _lower_program(lowered, parsed)


def explain(
    model: nn.Module, *example_args: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """What compiling `model` would do. It only traces, so it works for any target without a GPU.

    `kwargs` are the model's keyword inputs; other keywords are options of the pass.
    """
    parsed = Options.parse(options)
    if not isinstance(kwargs, Mapping | None):
        raise Error(f"kwargs must be a dict of the model's inputs, not {type(kwargs).__name__}")
    try:
        program = torch.export.export(
            _TensorsOnly(model), example_args, dict(kwargs or {}), strict=False
        )
    except Error:
        raise
    except Exception as error:
        raise Error(f"the model could not be traced on these arguments: {error}") from error
    report = _lower_program(program, parsed)
    return dataclasses.replace(report, _skipped=[*report._skipped, *dequantized(model)])


class _TensorsOnly(nn.Module):
    """Drops the outputs that export cannot represent, such as a key/value cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.fp4pass_root = model  # torch_private.module_path drops this name

    def forward(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        outputs = torch_private.leaves(self.fp4pass_root(*args, **kwargs))
        return [output for output in outputs if isinstance(output, Tensor)]
