"""From a module to a graph that TensorRT can take whole, or an error that says why it cannot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from fp4pass import ops, torch_private
from fp4pass.graph.inputs import ProgramInputs
from fp4pass.graph.nodes import value
from fp4pass.integrations import linear_attention
from fp4pass.kernels.errors import Error
from fp4pass.lowering.targets import Arch
from fp4pass.preferences import Preferences
from fp4pass.recognise import recognise
from fp4pass.report import Layer, Report
from fp4pass.tensorrt import compat, converters, decompositions, layer_ops, spelling, support
from fp4pass.tensorrt.manifest import Binding
from fp4pass.tensorrt.network import TYPE_NAMES


@dataclass(frozen=True)
class Names:
    """What to call an engine's inputs, outputs and sizes, where the trace's names will not do."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    sizes: Sequence[Mapping[int, str]] = ()  # for each input, by axis
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # that sizes must span
    hints: Sequence[str] = ()  # for the report, on how the model was traced


@dataclass(frozen=True)
class Program:
    """A graph with constant weights, from a flat list of tensors to another."""

    module: fx.GraphModule
    inputs: list[Binding]
    outputs: list[Binding]
    usual_shapes: list[tuple[int, ...]]  # the example's, which TensorRT tunes for
    report: Report
    has_float32_gemm: bool  # on its target


def trace(model: nn.Module, args: Sequence[Any], dynamic_shapes: Any) -> ExportedProgram:
    try:
        with torch.no_grad(), linear_attention.bound(model):
            return torch.export.export(model, tuple(args), dynamic_shapes=dynamic_shapes)
    except Error:
        raise
    except Exception as error:
        raise Error(f"the model could not be traced on these arguments: {error}") from error


def prepare(
    exported: ExportedProgram, names: Names, arch: Arch, flavour: str, preferences: Preferences
) -> Program:
    converters.register()
    skipped = _recognise(exported)
    exported = decompositions.decompose(exported)
    for spec in exported.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise Error(
                f"the model changes {spec.target} in place, but an engine keeps no state; "
                "take the old value as an input and return the new one"
            )
    module = _tensors_only(exported.module(check_guards=False))
    module = compat.simplify(module)
    spelling.multiply_outer_products(module.graph)
    spelling.name_fixed_sizes(module.graph)
    spelling.attend_to_whole_caches(module.graph)
    quantized = [node for node in module.graph.nodes if node.target in ops.CANONICAL]
    layers = [_settle(node, arch, flavour, preferences) for node in quantized]
    _check_convertible(module)
    report = Report(arch.name, list(dict.fromkeys(layers)), skipped, _remarks=list(names.hints))
    inputs, outputs, usual = _bindings(module, names, exported.range_constraints)
    outputs = _with_aliases(module.graph, inputs, outputs)
    return Program(module, inputs, outputs, usual, report, support.has_float32_gemm(arch, flavour))


class _FrozenInputs(ProgramInputs):
    def require_same(self, node: fx.Node, build: Any) -> None:
        """An engine's look-up tables are constants, and need no check that they stay the same."""


def _recognise(exported: ExportedProgram) -> list[tuple[str, str]]:
    """Rewrite quantized layers to canonical ops.

    This must come first: constant folding would expand a weight that plain torch dequantizes.
    """
    inputs, skipped = _FrozenInputs(exported), []
    for module in exported.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            skipped += recognise(module, inputs)
            spelling.spell_out_bound_ops(module)
            module.recompile()
    inputs.finish()
    return list(dict.fromkeys(skipped))


def _tensors_only(module: fx.GraphModule) -> fx.GraphModule:
    """Drop the arguments that tracing made into constants, and the results that are None."""
    graph = module.graph
    graph.set_codegen(fx.graph.CodeGen())
    for node in graph.find_nodes(op="placeholder"):
        if not isinstance(node.meta.get("val"), Tensor):
            if node.users:
                raise Error(
                    f"an engine takes only tensors, but {node.name} is a number that varies"
                )
            graph.erase_node(node)
    output = graph.output_node()
    results = [result for result in torch_private.leaves(output.args) if result is not None]
    tensors = [r for r in results if isinstance(r, fx.Node) and isinstance(r.meta["val"], Tensor)]
    if not results or tensors != results:
        raise Error("an engine returns one tensor or more and nothing else, but the model does not")
    output.args = (tuple(results),)
    module.recompile()
    return module


def _settle(node: fx.Node, arch: Arch, flavour: str, preferences: Preferences) -> Layer:
    """Choose a canonical op's form, and leave the choice in its arguments for the converter."""
    name = torch_private.module_path(node)
    *operands, input_scheme, own = fx.map_arg(node.args, value)
    call = ops.CANONICAL[node.target].parse(operands)
    problem = call.problem(str(input_scheme))
    stored = node.args[1:] if problem.op == "linear" else node.args[3:]
    activations = preferences.over(Preferences.decode(str(own))).activations or "auto"
    try:
        if any(isinstance(arg, fx.Node) and arg.op != "get_attr" for arg in stored):
            raise Error("an engine needs constant weights; hold them in buffers or parameters")
        choice = support.choose(problem, arch, flavour, activations)
    except Error as error:
        raise Error(f"{name or node.name}: {error}") from None
    node.args = (*node.args[:-2], choice.steps[0].scheme, choice.steps[0].backend)
    return Layer(name, problem.op, problem.format.name, choice)


def _check_convertible(module: fx.GraphModule) -> None:
    missing: dict[str, str] = {}
    for node in module.graph.nodes:
        if node.op.startswith("call_") and compat.converter_for(node) is None:
            dtype = getattr(node.meta.get("val"), "dtype", torch.float32)
            op = f"{node.target}" if dtype in TYPE_NAMES else f"{node.target} giving {dtype}"
            missing.setdefault(op, torch_private.module_path(node) or "the top module")
    if missing:
        listed = ", ".join(f"{op} in {where}" for op, where in missing.items())
        raise Error(
            f"TensorRT has no converter for {listed}; export the parts around it, or use "
            "torch.compile without TensorRT, which runs every op"
        )


def _bindings(
    module: fx.GraphModule, names: Names, ranges: Mapping[Any, Any]
) -> tuple[list[Binding], list[Binding], list[tuple[int, ...]]]:
    sources = module.graph.find_nodes(op="placeholder")
    taken = [node.meta["val"] for node in sources]
    given = [value(node) for node in torch_private.leaves(module.graph.output_node().args)]
    input_names = names.inputs or [node.name for node in sources]
    output_names = names.outputs or [f"output_{index}" for index in range(len(given))]

    labels: dict[str, str] = {}  # for each symbolic size
    for index, (name, tensor) in enumerate(zip(input_names, taken, strict=True)):
        named = names.sizes[index] if names.sizes else {}
        for axis, size in enumerate(tensor.shape):
            labels.setdefault(str(size), named.get(axis, f"{name}.{axis}"))

    def binding(
        name: str, tensor: Tensor, low: tuple[int, ...] = (), high: tuple[int, ...] = ()
    ) -> Binding:
        if tensor.dtype not in TYPE_NAMES:
            raise Error(f"{name} is {tensor.dtype}, which an engine can neither take nor return")
        shape = (torch_private.spell_size(size, labels) for size in tensor.shape)
        return Binding(name, tensor.dtype, tuple(shape), low, high)

    inputs, usual = [], []
    for name, tensor in zip(input_names, taken, strict=True):
        spans = [
            _span(f"axis {axis} of {name}", size, ranges, names.ranges.get(labels[str(size)]))
            for axis, size in enumerate(tensor.shape)
        ]
        low, example, high = (tuple(span[i] for span in spans) for i in range(3))
        inputs.append(binding(name, tensor, low, high))
        usual.append(example)
    return inputs, [binding(*pair) for pair in zip(output_names, given, strict=True)], usual


def _with_aliases(graph: fx.Graph, inputs: list[Binding], outputs: list[Binding]) -> list[Binding]:
    """Mark each output that is an input's cache, updated in place."""
    names = dict(zip(graph.find_nodes(op="placeholder"), (b.name for b in inputs), strict=True))
    return [
        replace(output, alias=names[node.args[0]]) if node.target == layer_ops.WRITTEN else output
        for output, node in zip(
            outputs, torch_private.leaves(graph.output_node().args), strict=True
        )
    ]


def _span(
    what: str, size: Any, ranges: Mapping[Any, Any], wanted: tuple[int, int] | None
) -> tuple[int, int, int]:
    """The least, the example's and the greatest value of a size."""
    low, example, high = torch_private.size_range(size, ranges)
    if high is None:
        raise Error(f"TensorRT needs an upper bound for {what}; give its Dim a max")
    if wanted is None or isinstance(size, int):
        return low, example, high
    if low > 2 or high < wanted[1]:  # tracing assumes at least 2 of any size
        raise Error(f"the model's code holds only while {what} is from {low} to {high}")
    return wanted[0], example, wanted[1]
