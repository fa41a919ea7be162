"""Evaluates a TensorRT network definition on the CPU, one layer at a time.

It sees only what TensorRT's builder sees: the layers, their attributes and the memory behind their
constants. Each layer follows TensorRT's documentation and rounds to its declared type. Nothing
here comes from fp4pass, so the two cannot share a mistake.
"""

import torch

from tests.support.tensorrt_layers import DTYPES, LAYERS, memory_of

CLASSES = {kind: name for kind, (name, _) in LAYERS.items()} | {
    "CONDITION": "Condition",
    "CONDITIONAL_OUTPUT": "IfConditionalOutput",
    "ITERATOR": "Iterator",
    "LOOP_OUTPUT": "LoopOutput",
    "RECURRENCE": "Recurrence",
    "TRIP_LIMIT": "TripLimit",
}


def layers(trt, network):
    """Each layer's type, and the layer as its own class."""
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        kind = trt.ILayer.type.fget(layer).name  # an activation has a `type` of its own
        layer.__class__ = getattr(trt, f"I{CLASSES[kind]}Layer")
        yield kind, layer


class Evaluation:
    """One run, on torch tensors in the order of the inputs. Only what an output needs is computed."""

    def __init__(self, trt, network, *inputs):
        self._layers, self._makers = list(layers(trt, network)), {}
        for kind, layer in self._layers:
            for index in range(layer.num_outputs):
                assert layer.get_output(index).name not in self._makers
                self._makers[layer.get_output(index).name] = kind, layer
        self.ran = []  # the type of each layer that ran
        self.weight_bytes = 0  # read from constants of two axes or more
        values = {}
        assert len(inputs) == network.num_inputs
        for index, value in enumerate(inputs):
            assert value.dtype == DTYPES[network.get_input(index).dtype.name]
            _define(values, network.get_input(index), value)
        wanted = (network.get_output(index) for index in range(network.num_outputs))
        self.outputs = [self._value(tensor, values) for tensor in wanted]

    def _value(self, wanted, values):
        stack = [wanted]  # a model is deeper than Python's own
        while stack:
            if stack[-1].name in values:
                stack.pop()
                continue
            kind, layer = self._makers[stack[-1].name]
            sources = [layer.get_input(index) for index in range(layer.num_inputs)]
            if kind == "CONDITIONAL_OUTPUT":
                self._branch(layer, values)
            elif kind == "LOOP_OUTPUT":
                self._loop(layer, values)
            elif missing := [s for s in sources if s is not None and s.name not in values]:
                stack += missing
            else:
                self._run(kind, layer, sources, values)
        return values[wanted.name]

    def _run(self, kind, layer, sources, values):
        result = LAYERS[kind][1](layer, *(s and values[s.name] for s in sources))
        for index, value in enumerate(result if isinstance(result, tuple) else (result,)):
            _define(values, layer.get_output(index), value)
        self.ran.append(kind)
        for index, source in enumerate(sources):
            if source is not None and self._is_weight(source):
                whole = memory_of(self._makers[source.name][1]).nbytes
                is_part = kind == "GATHER" and index == 0
                self.weight_bytes += result.nbytes if is_part else whole

    def _is_weight(self, tensor):
        kind, _ = self._makers.get(tensor.name, (None, None))
        return kind == "CONSTANT" and len(tensor.shape) > 1

    def _parts(self, wanted, attribute, member):
        """The layers of one type that belong to the same loop or conditional as `member`."""
        found = (layer for kind, layer in self._layers if kind == wanted)
        name = getattr(member, attribute).name
        return [layer for layer in found if getattr(layer, attribute).name == name]

    def _branch(self, output, values):
        (condition,) = self._parts("CONDITION", "conditional", output)
        taken = output.get_input(0 if self._value(condition.get_input(0), values) else 1)
        _define(values, output.get_output(0), self._value(taken, values))

    def _loop(self, output, values):
        kinds = ("TRIP_LIMIT", "RECURRENCE", "ITERATOR", "LOOP_OUTPUT")
        (limit,), carried, iterators, results = (self._parts(k, "loop", output) for k in kinds)
        assert limit.kind.name == "COUNT" and not any(layer.reverse for layer in iterators)
        count = int(self._value(limit.get_input(0), values))
        states = [self._value(layer.get_input(0), values) for layer in carried]
        slices = [self._value(i.get_input(0), values).unbind(i.axis) for i in iterators]
        trips = []
        for trip in range(count + 1):  # the last one only holds the final states
            trips.append(inside := dict(values))
            for layer, state in zip(carried, states, strict=True):
                _define(inside, layer.get_output(0), state)
            if trip < count:
                for layer, parts in zip(iterators, slices, strict=True):
                    _define(inside, layer.get_output(0), parts[trip])
                states = [self._value(layer.get_input(1), inside) for layer in carried]
        for layer in results:
            if layer.kind.name == "LAST_VALUE":
                value = trips[-1][layer.get_input(0).name]
            else:
                assert layer.kind.name == "CONCATENATE"
                assert self._value(layer.get_input(1), values) == count
                parts = [self._value(layer.get_input(0), inside) for inside in trips[:-1]]
                value = torch.stack(parts, layer.axis)
            _define(values, layer.get_output(0), value)


def _define(values, tensor, value):
    declared = tuple(tensor.shape)
    assert len(declared) == value.dim(), tensor.name
    assert all(a in (-1, b) for a, b in zip(declared, value.shape, strict=True)), tensor.name
    values[tensor.name] = value.to(DTYPES[tensor.dtype.name])
