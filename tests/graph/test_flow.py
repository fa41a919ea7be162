"""Aliases and writes, as both tracers record them."""

import pytest
import torch
import torch.nn.functional as F

from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import op_name
from tests.support.tracing import Module, both_tracers


@torch.library.custom_op("flow_test::step", mutates_args=["state"])
def step(x: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    state.add_(x)
    return x + 1


step.register_fake(lambda x, state: torch.empty_like(x))


def is_written(function, tracer):
    """Whether `Flow` sees a write to the function's argument."""

    def forward(m, x):
        function(y := x.sin())
        return y

    graphs, x = [], torch.ones(2, 4)
    if tracer == "export":
        graphs.append(torch.export.export(Module(forward), (x,)).graph_module)
    else:
        torch.compile(forward, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)(None, x)
    (node,) = (node for node in graphs[0].graph.nodes if op_name(node) == "sin")
    return bool(Flow(graphs[0]).writers(node))


WRITES = {
    "dropout": lambda x: F.dropout(x, 0.1, training=False).add_(1),
    "type_as": lambda x: x.type_as(x).add_(1),
    "einsum": lambda x: torch.einsum("ij->ji", x).zero_(),
    "broadcast_tensors": lambda x: torch.broadcast_tensors(x.cos(), x)[1].zero_(),
    "chunk": lambda x: x.chunk(2)[1].zero_(),
    "batch_norm": lambda x: F.batch_norm(x.cos(), x[0], x[1], training=True),
    "instance_norm": lambda x: F.instance_norm(x.cos().t()[None], x[0], x[1]),
    "embedding": lambda x: F.embedding(torch.tensor([0]), x, max_norm=0.5),
    "inplace": lambda x: F.hardtanh(x, -1.0, 1.0, True),
    "out": lambda x: torch.neg(input=x.cos(), out=x),
    "two outputs": lambda x: torch.max(x.cos(), 0, out=(x[0], torch.empty(4, dtype=torch.int64))),
    "foreach": lambda x: torch._foreach_mul_([x.cos(), x], 2),
    "keywords": lambda x: torch.ops.aten.add_.Scalar(other=1, self=x),
    "a custom op's state": lambda x: step(x.cos(), state=x),
}
READS = {
    "dropout": lambda x: F.dropout(x, 0.1, training=False) + 1,
    "a cast": lambda x: x.half().add_(1),
    "a copy": lambda x: x.to(torch.float32, copy=True).add_(1),
    "a gather": lambda x: x[torch.tensor([1, 0])].add_(1),
    "a product": lambda x: torch.einsum("ij,kj->ik", x, x).zero_(),
    "a sort": lambda x: x.sort()[0].zero_(),
    "functions": lambda x: F.pad(F.softmax(F.silu(x), -1), (0, 1)).mul_(2),
    "embedding": lambda x: F.embedding(torch.tensor([0]), x).mul_(2),
    "a custom op's input": lambda x: step(x, x.cos()).mul_(2),
}


@both_tracers
@pytest.mark.parametrize("name", WRITES)
def test_writes_are_seen(name, tracer):
    assert is_written(WRITES[name], tracer)


@both_tracers
@pytest.mark.parametrize("name", READS)
def test_reads_are_not_taken_for_writes(name, tracer):
    assert not is_written(READS[name], tracer)


def test_an_unknown_function_writes_to_its_inputs_and_may_return_them():
    graph = torch.fx.Graph()
    x, y = graph.placeholder("x"), graph.placeholder("y")
    unknown = graph.call_function(lambda x: x, (x,))
    write = graph.call_method("zero_", (unknown,))
    graph.output(y)
    flow = Flow(torch.fx.GraphModule({}, graph))
    assert (flow.writers(x), flow.writers(y)) == ([unknown, write], [])
