"""What the TensorRT tests share."""

import contextlib
import ctypes
import importlib.util
import math
import re
from types import SimpleNamespace

import pytest
import torch

from fp4pass.lowering.targets import arch_named
from fp4pass.preferences import Preferences
from fp4pass.tensorrt import compat, compiler, engine, export, program
from fp4pass.tensorrt.definition import Definition
from tests.support import tensorrt_evaluator as evaluator

needs_tensorrt = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("tensorrt_rtx", "torch_tensorrt"))),
    reason="needs the extra tensorrt-rtx",
)


def define(model, args, target, dynamic_shapes=None, activations=None):
    """The network that an export would hand to the builder."""
    traced = program.trace(model, args, dynamic_shapes)
    arch, preferences = arch_named(target), Preferences(activations)
    return Definition(program.prepare(traced, program.Names(), arch, compat.RTX, preferences))


def evaluation(definition, *inputs):
    return evaluator.Evaluation(compat.tensorrt(), definition.network, *inputs)


def evaluate(definition, *inputs):
    return evaluation(definition, *inputs).outputs


def record_builds(monkeypatch):
    """From now on, the bytes of each engine that is built, with the definition it came from."""
    built, build = [], Definition.build

    def recording(definition, *args):
        plan = build(definition, *args)
        built.append((bytes(plan), definition))
        return plan

    monkeypatch.setattr(Definition, "build", recording)
    return built


class LikeReal:
    """Passes on only the calls that a class of TensorRT's bindings declares, with their types."""

    def __init__(self, real, **methods):
        self._real, self._methods = real, methods

    def __getattr__(self, name):
        kinds = {
            "str": str,
            "SupportsInt": int,
            "Buffer": (bytes, memoryview),
            "tuple": tuple,
            "IRuntimeConfig": LikeReal,
            "IRuntimeCache": LikeReal,
        }
        signatures = re.findall(
            rf"{name}\(self: [\w.]+(.*)\) ->", getattr(self._real, name).__doc__
        )
        overloads = [re.findall(r", \w+: (?:[\w.:]+[.:])?(\w+)( = )?", s) for s in signatures]

        def fits(args, parameters):
            given, left = parameters[: len(args)], parameters[len(args) :]
            types = [kinds.get(kind, ()) for kind, _ in given]
            is_complete = len(given) == len(args) and all(default for _, default in left)
            return is_complete and all(map(isinstance, args, types))

        def call(*args):
            assert any(fits(args, o) for o in overloads), f"{name}{args} fits none of {signatures}"
            return self._methods[name](*args)

        return call


def _context(trt, definition):
    """An execution context that reads and writes raw addresses, by evaluating the definition."""
    inputs, outputs = definition.program.inputs, definition.program.outputs
    shapes, addresses = {}, {}

    def memory(binding, shape):
        address, size = addresses[binding.name], math.prod(shape) * binding.dtype.itemsize
        assert address, "TensorRT takes no null pointer, even for an empty tensor"
        if size == 0:
            return torch.empty(shape, dtype=binding.dtype)
        buffer = (ctypes.c_uint8 * size).from_address(address)
        return torch.frombuffer(buffer, dtype=binding.dtype).view(shape)

    def output_shape(name):
        if name not in shapes:
            ones = (torch.ones(shapes[b.name], dtype=b.dtype) for b in inputs)
            for binding, result in zip(outputs, evaluate(definition, *ones), strict=True):
                shapes[binding.name] = tuple(result.shape)
        return trt.Dims(shapes[name])

    def set_shape(name, shape):
        for binding in outputs:
            shapes.pop(binding.name, None)
        shapes[name] = shape
        return True

    def execute(stream):
        assert all(addresses[b.name] == addresses[b.alias] for b in outputs if b.alias)
        results = evaluate(definition, *(memory(b, shapes[b.name]) for b in inputs))
        for binding, result in zip(outputs, results, strict=True):
            memory(binding, result.shape).copy_(result)
        return True

    return LikeReal(
        trt.IExecutionContext,
        set_input_shape=set_shape,
        get_tensor_shape=output_shape,
        set_tensor_address=lambda name, address: addresses.update({name: address}) or True,
        execute_async_v3=execute,
    )


def _engine(trt, definition):
    """A context compiles kernels, and counts that on the definition, unless its cache has them."""
    kernels = bytearray()

    def new_context(config):
        if kernels != b"kernels":
            definition.compilations = getattr(definition, "compilations", 0) + 1
            kernels[:] = b"kernels"
        return _context(trt, definition)

    cache = LikeReal(
        trt.IRuntimeCache,
        serialize=lambda: memoryview(bytes(kernels)),
        deserialize=lambda blob: kernels.extend(blob) or True,
    )
    config = LikeReal(
        trt.IRuntimeConfig,
        create_runtime_cache=lambda: cache,
        set_runtime_cache=lambda given: given is cache,
    )
    return LikeReal(
        trt.ICudaEngine, create_runtime_config=lambda: config, create_execution_context=new_context
    )


def pretend_the_cpu_is(target, monkeypatch):
    """Engines are really built, and the evaluator stands in for TensorRT's runtime.

    That tests the code around an engine. It says nothing of the kernels in one.
    """
    compat.torch_tensorrt()
    trt, arch, built = compat.tensorrt(), arch_named(target), record_builds(monkeypatch)
    real_runtime = trt.Runtime

    def deserialize(plan):
        return _engine(trt, next(d for content, d in reversed(built) if content == bytes(plan)))

    stream = SimpleNamespace(cuda_stream=1, wait_stream=lambda other: None)
    monkeypatch.setattr(
        trt, "Runtime", lambda log: LikeReal(real_runtime, deserialize_cuda_engine=deserialize)
    )
    monkeypatch.setattr(engine, "_gpu_for", lambda target, device: torch.device("cpu"))
    monkeypatch.setattr(engine, "_ALIGNMENT", 64)  # of torch's tensors on the CPU
    monkeypatch.setattr(compiler, "arch_of", lambda device: arch)
    monkeypatch.setattr(export, "current_gpu", lambda: arch)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: target)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    return built
