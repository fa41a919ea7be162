"""Every spelling of a call reads alike."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from fp4pass.graph.nodes import argument, arguments, axes, operands, swaps_last_axes

aten = torch.ops.aten
pytestmark = pytest.mark.quick
GRAPH = fx.Graph()
X, Y, N = map(GRAPH.placeholder, "xyn")
X.meta["val"] = Y.meta["val"] = torch.empty(2, 3, 3)


def call(target, /, *args, **kwargs):
    """A string is a method."""
    node = GRAPH.create_node(
        "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
    )
    node.meta["val"] = X.meta["val"]
    return node


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (call(operator.add, X, Y), (X, Y)),
        (call("add", X, other=Y, alpha=1), (X, Y)),
        (call(torch.add, other=Y, input=X, out=None), (X, Y)),
        (call(torch.add, x1=X, x2=Y), (X, Y)),
        (call(aten.add, self=X, other=Y), (X, Y)),
        (call(aten.add.Tensor, X, Y, alpha=2), (X, Y, 2)),
        (call(torch.mean, X, keepdims=True, axis=1), (X, 1, True)),
        (call(torch.clamp, X, max=3), (X, None, 3)),
        (call("view", X, 6, N), (X, [6, N])),
        (call("view", X, size=[6, N]), (X, [6, N])),
        (call("flip", X, 0), (X, [0])),
        (call(F.silu, input=X, inplace=False), (X,)),
        (call(F.linear, weight=Y, input=X), (X, Y)),
        (call(torch.einsum, "ij,jk", X, Y), ("ij,jk", [X, Y])),
        (call(aten.einsum, equation="ij,jk", tensors=[X, Y]), ("ij,jk", [X, Y])),
        (call(lambda *args, **kwargs: None, X, key=Y), (X, Y)),
    ],
)
def test_arguments_come_in_the_order_of_the_parameters(node, expected):
    assert arguments(node) == expected


def test_an_argument_by_name_or_its_default():
    assert argument(call(F.scaled_dot_product_attention, X, X, X, Y), "attn_mask") is Y
    assert argument(call(F.gelu, X), "approximate") == "none"
    assert argument(call(aten.sort.stable, X, stable=True, descending=True), "descending")
    assert argument(call(torch.mul, X, X, out=Y), "out") is Y
    assert argument(call(torch.mul, X, X), "dim") is None


def test_axes_count_from_the_front():
    assert axes(call("sum", X, -2), "dim") == axes(call(torch.sum, X, axis=[1]), "dim") == [1]
    assert axes(call("sum", X), "dim") is None and axes(call("sum", X, N), "dim") is None


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (call(torch.transpose, input=X, dim0=-1, dim1=1), True),
        (call("permute", X, 0, -1, -2), True),
        (call(aten.permute, dims=[0, 2, 1], self=X), True),
        (call(getattr, X, "mT"), True),
        (call(getattr, X, "T"), False),
        (call("transpose", X, 1, N), False),
        (None, False),
    ],
)
def test_transposes(node, expected):
    assert swaps_last_axes(node) == expected


def test_operands_are_the_inputs_whose_values_are_read():
    assert operands(call(aten.type_as, other=Y, self=X)) == [X]
    assert operands(call(torch.full_like, fill_value=Y, input=X)) == [Y]
