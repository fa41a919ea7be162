"""`torch.compile(..., options={"compiler": "tensorrt"})`: Dynamo's graphs as engines.

Dynamo passes weights as arguments and reuses a graph for many modules, while an engine holds its
weights and takes a bounded range of sizes. So engines are built when the graph is called: one for
each set of weights, and another when those change or an input outgrows it.
"""

import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from fp4pass import torch_private
from fp4pass.graph.nodes import value
from fp4pass.kernels.errors import Error
from fp4pass.lowering.targets import arch_of
from fp4pass.options import Options
from fp4pass.tensorrt import compat, export, program, support
from fp4pass.tensorrt.engine import Engine

log = logging.getLogger("fp4pass")

_LEAST_BOUND = 64  # a size that varies gets room for the next power of two, and at least this


@dataclass(frozen=True)
class _Roles:
    """The positions of a Dynamo graph's arguments, by what each becomes in the engine."""

    weights: list[int]  # constants of the engine
    inputs: list[int]
    varying: list[list[int]]  # for each input, the axes that Dynamo left symbolic
    written: list[int]  # the inputs that the graph changes; the engine returns their new values
    sizes: dict[int, tuple[int, int]]  # numbers that are an input's size: its position and axis
    numbers: list[int]  # any others, whose values are built in

    @staticmethod
    def of(module: fx.GraphModule) -> "_Roles":
        nodes = module.graph.find_nodes(op="placeholder")
        values = [value(node) for node in nodes]
        tensors = [i for i, v in enumerate(values) if isinstance(v, Tensor) and not _is_float(v)]
        weights = [i for i in tensors if torch_private.is_module_state(nodes[i])]
        inputs = [i for i in tensors if i not in weights]
        axes = {
            i: [axis for axis, size in enumerate(values[i].shape) if not isinstance(size, int)]
            for i in inputs
        }
        places = {str(values[i].shape[axis]): (i, axis) for i in inputs for axis in axes[i]}
        rest = [i for i, node in enumerate(nodes) if i not in tensors and node.users]
        sizes = {i: places[str(values[i])] for i in rest if str(values[i]) in places}
        written = [i for i in inputs if torch_private.is_mutated(nodes[i])]
        numbers = [i for i in rest if i not in sizes]
        return _Roles(weights, inputs, list(axes.values()), written, sizes, numbers)


def _is_float(value: Any) -> bool:
    """Whether this is the scalar tensor that Dynamo passes for a Python float that may vary."""
    if not isinstance(value, Tensor):
        return False
    return (value.dim(), value.dtype, value.device.type) == (0, torch.float64, "cpu")


class _Closed(nn.Module):
    """A graph with one call's weights and numbers in place, as a pure function of its inputs."""

    def __init__(self, module: fx.GraphModule, roles: _Roles, args: Sequence[Any]) -> None:
        super().__init__()
        self.fp4pass_root, self._roles, self._count = module, roles, len(args)
        self._numbers = {
            i: args[i].item() if _is_float(args[i]) else args[i] for i in roles.numbers
        }
        for index in roles.weights:
            self.register_buffer(f"weight_{index}", args[index].detach())

    def forward(self, *inputs: Tensor) -> list[Any]:
        roles = self._roles
        args: dict[int, Any] = dict(zip(roles.inputs, inputs, strict=True))
        args |= {index: args[index].clone() for index in roles.written}
        args |= {index: args[at].shape[axis] for index, (at, axis) in roles.sizes.items()}
        args |= {index: self.get_buffer(f"weight_{index}") for index in roles.weights}
        for index, number in self._numbers.items():
            wrapped = isinstance(number, float)
            args[index] = torch.tensor(number, dtype=torch.float64) if wrapped else number
        results = self.fp4pass_root(*(args.get(index) for index in range(self._count)))
        if not all(isinstance(result, Tensor) for result in results):
            raise Error("a graph break left a number among the results, which no engine returns")
        return [*results, *(args[index] for index in roles.written)]


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        choosing = options.preferences.allowed_backends or options.assume_installed
        if choosing or options.inductor or options.fusions:
            raise Error(
                "compiler='tensorrt' takes only the options target and activations: TensorRT "
                "chooses its own kernels, and Inductor does not run"
            )
        compat.installed_flavour()
        self._module, self._options, self._roles = module, options, _Roles.of(module)
        # By the weights' identity: how often each had been written, the numbers, and the engine.
        self._engines: dict[tuple[int, ...], tuple[list[Any], Engine]] = {}

    def __call__(self, *args: Any) -> list[Tensor]:
        roles = self._roles
        inputs = [args[index] for index in roles.inputs]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            raise Error("an engine has no backward pass; call the model under torch.no_grad()")
        results = self._engine_for(args, inputs)(*inputs)
        results = [results] if isinstance(results, Tensor) else list(results)
        for index in reversed(roles.written):
            args[index].copy_(results.pop())
        return results

    def _engine_for(self, args: Sequence[Any], inputs: Sequence[Tensor]) -> Engine:
        weights = [args[index] for index in self._roles.weights]
        key = tuple(map(id, weights))
        state = [(weight.data_ptr(), torch_private.write_count(weight)) for weight in weights]
        state += [args[index] for index in self._roles.numbers]
        built_for, engine = self._engines.get(key, (None, None))
        if engine is None:
            for weight in weights:  # an id is unique only while its tensor lives
                weakref.finalize(weight, self._engines.pop, key, None)
        elif built_for == state and all(
            binding.admits(x.shape) for binding, x in zip(engine.inputs, inputs, strict=True)
        ):
            return engine
        else:
            log.warning("fp4pass: rebuilding an engine, as its weights, numbers or sizes changed")
        engine = self._build(args, inputs, engine)
        self._engines[key] = state, engine
        return engine

    def _build(self, args: Sequence[Any], inputs: Sequence[Tensor], old: Engine | None) -> Engine:
        tensors = [*inputs, *(args[index] for index in self._roles.weights)]
        device = next((t.device for t in tensors if t.is_cuda), torch.device("cpu"))
        arch = arch_of(device)
        if arch.name == "cpu" or self._options.arch not in (None, arch):
            raise Error(
                f"compiler='tensorrt' runs engines on the tensors' own GPU, but they are on "
                f"{arch.name}; fp4pass.export_tensorrt builds an engine for another machine"
            )
        support.check_target(arch, compat.installed_flavour(), arch)
        shapes = []
        for index, (tensor, axes) in enumerate(zip(inputs, self._roles.varying, strict=True)):
            sizes = (
                tensor.shape if old is None else map(max, tensor.shape, old.inputs[index].max_shape)
            )
            bounds = [max(_LEAST_BOUND, 1 << (size - 1).bit_length()) for size in sizes]
            shapes.append({axis: Dim.AUTO(max=bounds[axis]) for axis in axes})
        closed = _Closed(self._module, self._roles, args)
        exported = program.trace(closed, inputs, (tuple(shapes),) if shapes else None)
        with torch.cuda.device(device):
            plan, about, report = export.build(
                exported, program.Names(), arch, self._options.preferences
            )
        log.info("%s", report)
        return Engine(plan, about, device)
