"""A program as a TensorRT network definition, and that as an engine."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from fp4pass import torch_private
from fp4pass.kernels.errors import Error
from fp4pass.lowering.targets import Arch
from fp4pass.tensorrt import compat, messages
from fp4pass.tensorrt.network import TYPE_NAMES, Network, Value
from fp4pass.tensorrt.program import Program


class Definition(fx.Interpreter):
    """Runs a program's graph with Torch-TensorRT's converters in place of its ops.

    Torch-TensorRT's own interpreter loads the engine that it builds, which needs the target GPU.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program.module)
        self.extra_traceback = False
        self.program = program
        self._trt = trt = compat.tensorrt()
        self._log = messages.logger(trt)
        self._builder = trt.Builder(self._log)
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
        self._log.errors.clear()
        try:
            value = converter(self._context, n.target, args, kwargs, f"{where}/{n.name}")
        except Exception as error:
            cause = self._log.take_errors() or repr(error)
            raise Error(
                f"{where or n.name}: TensorRT cannot express {n.target}: {cause}"
            ) from error
        return value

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
        self._log.errors.clear()
        engine = self._builder.build_serialized_network(self.network, config)
        del monitor  # TensorRT does not keep it alive
        if engine is None:
            raise Error(f"TensorRT could not build for {arch.name}: {self._log.take_errors()}")
        return memoryview(engine)
