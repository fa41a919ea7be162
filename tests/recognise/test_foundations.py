"""The index arithmetic against brute force, and what recognition assumes of torch's internals."""

import itertools
import random

import pytest
import torch
from torch.export import Dim

from fp4pass.recognise import private
from fp4pass.recognise.indices import box, cases, ravel, unravel

aten = torch.ops.aten
pytestmark = pytest.mark.quick


def values(*indices):
    digits = sorted({digit for index in indices for digit, _ in index.steps})
    for point in itertools.product(*(range(digit.size) for digit in digits)):
        at = dict(zip(digits, point, strict=True))
        yield tuple(i.base + sum(step * at[digit] for digit, step in i.steps) for i in indices)


@pytest.mark.parametrize("seed", range(40))
def test_cases_cover_every_position_once_and_rightly(seed):
    rng = random.Random(seed)
    n, k, m = (rng.randint(1, 20) for _ in range(3))
    a, b, base, bound = (rng.randint(-9, 20) for _ in range(4))

    def question(row, column):
        index = row * a + column * b + base
        return index.is_below(bound), (row, column, *divmod(index, m))

    found = [(*v, below) for below, indices in cases(box(n, k), question) for v in values(*indices)]
    points = [(r, c, r * a + c * b + base) for r in range(n) for c in range(k)]
    assert sorted(found) == [(r, c, *divmod(i, m), i < bound) for r, c, i in points]


def test_the_number_of_cases_does_not_depend_on_the_size():
    def regroup(row, column):
        return unravel(ravel((row, column), (10**6, 10**6)), (10**12 // 32, 16, 2))[2].constant()

    assert sorted(cases(box(10**6, 32 * 10**4), regroup)) == [0, 1]


def test_schemas():
    assert private.operator_name(aten.mul.Tensor) == private.operator_name(aten.mul) == "aten::mul"
    assert private.operator_name(torch.ops.higher_order.cond) == "higher_order::cond"
    assert private.operator_name(torch.mul) is None
    assert private.written_arguments(aten.add_.Tensor) == {(0, "self")}
    assert (2, "out") in private.written_arguments(aten.mul)
    assert private.may_return_alias(aten.t.default) and not private.may_return_alias(
        aten.mm.default
    )


def test_traced_values():
    program = torch.export.export(
        torch.nn.ReLU(), (torch.ones(5, 3),), dynamic_shapes=({0: Dim("m")},)
    )
    x = next(iter(program.graph.nodes)).meta["val"]
    assert private.is_plain(x) and not private.is_plain(torch.ones(1))
    assert private.hint(x.shape[0]) == 5
    assert len(private.symbols(x)) == 1 and not private.symbols(x.shape[1])
    with private.mode_of(x):
        assert private.is_plain(torch.ones(1))
        with private.outside_tracing():
            assert torch.ones(1).item() == 1


def test_tracing_turns_writes_into_values():
    def write(x):
        y = x.clone()
        y[::2] = 0
        return y

    module = private.trace_to_aten(write, [((4,), (1,), torch.float32)])
    assert not any(private.written_arguments(node.target) for node in module.graph.nodes)
    assert module(torch.ones(4)).tolist() == [0, 1, 0, 1]


def test_writes_and_assertions():
    x = torch.ones(2)
    before = private.write_count(x)
    x[0] = 0
    assert private.write_count(x) > before
    with pytest.raises(RuntimeError, match="broken"):
        private.ASSERT_OP(x.all(), "broken")
    assert "access_subclass_inner_tensor" in private.operator_name(private.inner_tensor_op())
