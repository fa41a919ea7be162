"""A program as a TensorRT network definition, and that as an engine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fp4pass import torch_private
from fp4pass.kernels.errors import Error
from fp4pass.lowering.targets import Arch
from fp4pass.tensorrt import compat, messages
from fp4pass.tensorrt.network import TYPE_NAMES, Network, Value
from fp4pass.tensorrt.program import Program

_GEMMS = ("MATRIX_MULTIPLY", "EINSUM", "ATTENTION_INPUT")


class Definition(fx.Interpreter):
    """Runs a program's graph with Torch-TensorRT's converters in place of its ops.

    Torch-TensorRT's own interpreter loads the engine that it builds, which needs the target GPU.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program.module)
        self.extra_traceback = False
        self.program = program
        self._trt = trt = compat.tensorrt()
        self._builder = trt.Builder(messages.logger(trt))
        typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.network = self._builder.create_network(typed)
        conversion = compat.torch_tensorrt().conversion
        self._context = conversion.ConversionContext(self.network, compat.settings())
        self._add_outputs(self.run(*self._add_inputs(), enable_io_processing=False))

    def _add_inputs(self) -> list[Value]:
        values = []
        for binding in self.program.inputs:
            dtype = getattr(self._trt.DataType, TYPE_NAMES[binding.dtype])
            shape = [-1 if isinstance(size, str) else size for size in binding.shape]
            values.append(self.network.add_input(binding.name, dtype, shape))
            for axis, size in enumerate(binding.shape):
                if isinstance(size, str):
                    values[-1].set_dimension_name(axis, size)
        return values

    def _add_outputs(self, results: tuple[Any, ...]) -> None:
        for binding, result in zip(self.program.outputs, results, strict=True):
            value = compat.as_tensorrt(self._context, result, f"{binding.name}_constant")
            dtype = getattr(self._trt.DataType, TYPE_NAMES[binding.dtype])
            if not binding.shape:  # some converters give a scalar the shape [1]
                value = Network(self._context).reshape(value, ())
            if value.dtype != dtype or value.is_network_input or value.is_network_output:
                value = self.network.add_cast(value, dtype).get_output(0)
            value.name = binding.name
            self.network.mark_output(value)

    def run_node(self, n: fx.Node) -> Any:
        if not n.op.startswith("call_"):
            value = super().run_node(n)
            return value.detach().cpu().contiguous() if isinstance(value, Tensor) else value
        converter, where = compat.converter_for(n), torch_private.module_path(n)
        assert converter is not None
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        first = self.network.num_layers
        with messages.collecting() as errors:
            try:
                value = converter(self._context, n.target, args, kwargs, f"{where}/{n.name}")
            except Exception as error:
                cause = errors or repr(error)
                raise Error(
                    f"{where or n.name}: TensorRT cannot express {n.target}: {cause}"
                ) from error
        if _lost_its_fraction(n, value):
            raise Error(f"{where or n.name}: Torch-TensorRT would compute {n.target} in integers")
        if not self.program.has_float32_gemm and self._added_float32_gemm(n, first):
            raise Error(
                f"{where or n.name}: {n.target} needs a float32 GEMM, which TensorRT-RTX lacks on "
                f"{self.program.report.target}; use float16, and max_tokens=1 for linear attention"
            )
        return value

    def _added_float32_gemm(self, node: fx.Node, first: int) -> bool:
        """A float16 op casts its GEMM's operands too, but only to ask for a float32 sum."""
        results = torch_private.leaves(node.meta.get("val"))
        if not any(getattr(result, "dtype", None) == torch.float32 for result in results):
            return False
        layers = (self.network.get_layer(index) for index in range(first, self.network.num_layers))
        return any(self._trt.ILayer.type.fget(layer).name in _GEMMS for layer in layers)

    def build(self, arch: Arch, flavour: str, on_phase: Callable[[str], None]) -> memoryview:
        """The serialized engine."""
        trt, config = self._trt, self._builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)
        if flavour == compat.RTX:
            config.num_compute_capabilities = 1
            capability = getattr(trt.ComputeCapability, arch.name.upper(), None)
            if capability is None or not config.set_compute_capability(capability, 0):
                raise Error(f"TensorRT-RTX {trt.__version__} cannot build for {arch.name}")
        profile = self._builder.create_optimization_profile()
        for binding, usual in zip(self.program.inputs, self.program.usual_shapes, strict=True):
            profile.set_shape(binding.name, binding.min_shape, usual, binding.max_shape)
        config.add_optimization_profile(profile)
        config.progress_monitor = monitor = messages.monitor(trt, on_phase)
        with messages.collecting() as errors:
            engine = self._builder.build_serialized_network(self.network, config)
        del monitor  # TensorRT does not keep it alive
        if engine is None:
            raise Error(f"TensorRT could not build for {arch.name}: {errors}")
        return memoryview(engine)


def _lost_its_fraction(node: fx.Node, converted: Any) -> bool:
    """A converter that does not know a floating-point type may take it for an integer one."""
    wanted = node.meta.get("val")
    is_real = isinstance(wanted, Tensor) and wanted.is_floating_point()
    return is_real and getattr(converted.dtype, "name", "") in ("INT32", "INT64")
