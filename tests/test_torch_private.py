"""What the project assumes of torch's internals."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.utils.flop_counter import FlopCounterMode

from fp4pass import torch_private

aten = torch.ops.aten
pytestmark = pytest.mark.quick


def test_schemas():
    assert (
        torch_private.operator_name(aten.mul.Tensor)
        == torch_private.operator_name(aten.mul)
        == "aten::mul"
    )
    assert torch_private.operator_name(torch.ops.higher_order.cond) == "higher_order::cond"
    assert torch_private.operator_name(torch.mul) is None
    assert written(aten.add_.Tensor) == {"self"} and written(aten.mul) == {"out"}
    assert written("sort") == {"values", "indices"}  # not TorchScript's sort of a list
    assert torch_private.parameters(aten.t.default)[0].aliased
    assert torch_private.parameters(aten.permute.default)[1].is_list
    assert all(map(torch_private.declares_aliases, torch_private.overloads("sum")))
    assert not torch_private.declares_aliases(aten.type_as.default)
    for op in (aten.native_batch_norm, aten.instance_norm, aten.set_, aten.dropout):
        assert not any(map(torch_private.declares_writes, torch_private.overloads(op)))


def written(op):
    overloads = torch_private.overloads(op)
    return {p.name for each in overloads for p in torch_private.parameters(each) if p.written}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_formula_is_found_as_inductor_decomposes_it(dtype):
    def gated(gate, up):
        return torch.nn.functional.silu(gate) * up

    def look(graph):
        gate, up = graph.find_nodes(op="placeholder")
        (result,) = graph.output_node().all_input_nodes
        found.append(set(torch_private.steps_of(gated, (gate, up), result)))
        found.append({node for node in graph.nodes if node.op == "call_function"})
        found.append(torch_private.steps_of(gated, (up, gate), result))
        found.append(torch_private.steps_of(torch.mul, (gate, up), result))
        raise InterruptedError  # before any code is generated

    found, options = [], {"post_grad_custom_post_pass": look}
    with pytest.raises(Exception, match="InterruptedError"):
        torch.compile(gated, options=options)(*(torch.ones(2, 4, dtype=dtype) for _ in range(2)))
    steps, calls, swapped, other = found
    assert steps == calls and swapped == other == ()


def test_traced_values():
    program = torch.export.export(
        torch.nn.ReLU(), (torch.ones(5, 3),), dynamic_shapes=({0: Dim("m")},)
    )
    x = next(iter(program.graph.nodes)).meta["val"]
    assert torch_private.is_plain(x) and not torch_private.is_plain(torch.ones(1))
    assert torch_private.hint(x.shape[0]) == 5
    assert len(torch_private.symbols(x)) == 1 and not torch_private.symbols(x.shape[1])
    with torch_private.mode_of(x):
        assert torch_private.is_plain(torch.ones(1))
        with torch_private.outside_tracing():
            assert torch.ones(1).item() == 1


def test_dynamic_sizes_can_be_guarded_only_while_dynamo_compiles():
    sizes = []

    def backend(module, inputs):
        sizes.extend(size for size in inputs if isinstance(size, torch.SymInt))
        m, n = sizes
        assert torch_private.marked_dynamic(inputs[-1]) == {1}
        assert torch_private.can_guard(2 * m + 1)
        assert not torch_private.can_guard(m // 2) and not torch_private.can_guard(m * n)
        assert not torch_private.symbols_of_ratio(4 * m + 4, m + 1)
        assert torch_private.symbols_of_ratio(m * n, m) == torch_private.symbols(n)
        return module.forward

    torch._dynamo.mark_dynamic(x := torch.ones(5, 3), 1)
    torch.compile(lambda x: x + 1, backend=backend, dynamic=True)(x)
    assert not torch_private.can_guard(sizes[0])


def test_tracing_turns_writes_into_values():
    def write(x):
        y = x.clone()
        y.type_as(y)[::2] = 0
        return y

    module = torch_private.trace_to_aten(write, [((4,), (1,), torch.float32)])
    assert not any(written(node.target) for node in module.graph.nodes)
    assert module(torch.ones(4)).tolist() == [0, 1, 0, 1]


def test_writes_and_assertions():
    x = torch.ones(2)
    before = torch_private.write_count(x)
    x[0] = 0
    assert torch_private.write_count(x) > before
    with pytest.raises(RuntimeError, match="broken"):
        torch_private.ASSERT_OP(x.all(), "broken")
    assert "access_subclass_inner_tensor" in torch_private.operator_name(
        torch_private.inner_tensor_op()
    )


def skips(*tensors):
    return torch_private.can_skip_dispatcher(tensors)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_ordinary_tensors_need_no_dispatcher(mode):
    with mode():
        assert skips(torch.ones(2), None, torch.nn.Parameter(torch.ones(2), requires_grad=False))
        assert skips(torch.nn.Parameter(torch.ones(2))) != torch.is_grad_enabled()


def test_other_tensors_need_the_dispatcher():
    x = torch.ones(2)
    subclass = type("Subclass", (torch.Tensor,), {})
    others = x.to("meta"), x.to_sparse(), x.cfloat().conj().imag, x.as_subclass(subclass)
    assert not any(skips(x, other) for other in (*others, FakeTensorMode().from_tensor(x)))


@pytest.mark.parametrize(
    "observer",
    [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu"), torch.profiler.profile],
)
def test_observers_need_the_dispatcher(observer):
    x = torch.ones(2)
    with observer():
        assert not skips(x)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_transforms_need_the_dispatcher(transform):
    seen = []
    transform(lambda x: seen.append(skips(x)) or x + 1)(torch.ones(2))
    assert seen == [False]
