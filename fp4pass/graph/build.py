"""Adding ATen nodes to a graph, each with the traced value that later steps expect of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fp4pass import torch_private
from fp4pass.graph.nodes import dtype_of, has_shape, shape_of, value, value_key

aten = torch.ops.aten
Size = int | Node


class Builder:
    """Inserts calls just before `anchor`, and attributes them to the module that made `origin`."""

    def __init__(self, anchor: Node, origin: Node) -> None:
        self.anchor = anchor
        self.exported = "val" in anchor.meta
        kept = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn", "custom")
        self.meta = {key: origin.meta[key] for key in kept if key in origin.meta}

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        traced_args, traced_kwargs = fx.map_arg((args, kwargs), value)
        with torch_private.mode_of(value(self.anchor)), torch.no_grad():
            return self._add(op, args, kwargs, op(*traced_args, **traced_kwargs))

    def _add(self, op: Any, args: Any, kwargs: Any, traced: Any) -> Node:
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(op, args, kwargs)
        node.meta.update(self.meta, **{value_key(self.anchor): traced})
        return node

    def inner(self, holder: Node, name: str) -> Node:
        """Read a tensor that is held inside a tensor subclass."""
        op = torch_private.inner_tensor_op() if self.exported else getattr
        return self._add(op, (holder, name), {}, getattr(value(holder), name))

    def shape_of(self, node: Node, sources: Sequence[Node], rank: int | None = None) -> list[Size]:
        """The shape of a node that is going away, with dynamic sizes asked of `sources`."""
        shape: list[Size] = []
        for size in value(node).shape[:rank]:
            found = find_size(size, sources)
            assert found is not None
            shape.append(found if isinstance(found, int) else self(aten.sym_size.int, *found))
        return shape

    def full(self, shape: Sequence[Size], fill: float) -> Node:
        device = value(self.anchor).device
        return self(aten.full.default, list(shape), fill, dtype=torch.float32, device=device)

    # The rest add nothing where nothing would change.

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if dtype_of(x) == dtype else self(aten.to.dtype, x, dtype)

    def bitcast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if dtype_of(x) == dtype else self(aten.view.dtype, x, dtype)

    def reshape(self, x: Node, *shape: Size) -> Node:
        old = value(x).shape
        same = len(old) == len(shape) and all(
            new == -1 or (isinstance(size, int) and size == new)
            for size, new in zip(old, shape, strict=True)
        )
        return x if same else self(aten.reshape.default, x, list(shape))

    def reshape_like(self, x: Node, old: Node) -> Node:
        """Unless the two have one shape already, `old` must have at most one dynamic size."""
        shape = value(old).shape
        if has_shape(x, shape):
            return x
        sizes = [-1 if torch_private.symbols(size) else torch_private.hint(size) for size in shape]
        return self(aten.reshape.default, x, sizes)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        return x if list(order) == sorted(order) else self(aten.permute.default, x, list(order))

    def contiguous(self, x: Node) -> Node:
        return x if is_row_major(value(x)) else self(aten.contiguous.default, x)

    def rows(self, x: Node, axis: int, start: int, count: int, step: int) -> Node:
        if shape_of(x)[axis] == count:
            return x
        return self(aten.slice.Tensor, x, axis, start, start + (count - 1) * step + 1, step)

    def like(self, x: Node, old: Node) -> Node:
        """Give `x` the dtype and the strides of `old`, on which a later `view` may rely."""
        x, traced = self.cast(x, dtype_of(old)), value(old)
        order = list(range(traced.dim())) if is_row_major(traced) else memory_order(traced)
        x = self.contiguous(self.permute(x, order))
        return self.permute(x, [order.index(axis) for axis in range(len(order))])


def find_size(size: Any, sources: Sequence[Node]) -> int | tuple[Node, int] | None:
    """A static size itself; for a dynamic one, a tensor and an axis that have it."""
    if not torch_private.symbols(size):
        return torch_private.hint(size)
    axes = ((node, a, s) for node in sources for a, s in enumerate(value(node).shape))
    return next(((node, a) for node, a, s in axes if statically_known_true(s == size)), None)


def memory_order(traced: Tensor) -> list[int]:
    """The axes from the longest stride to the shortest."""
    return sorted(range(traced.dim()), key=lambda axis: -torch_private.hint(traced.stride(axis)))


def is_row_major(traced: Tensor, order: Sequence[int] | None = None) -> bool:
    """`is_contiguous`, optionally after a permutation, without a guard on dynamic sizes."""
    expected = 1
    for axis in reversed(range(traced.dim()) if order is None else order):
        size = torch_private.hint(traced.size(axis))
        if size != 1 and torch_private.hint(traced.stride(axis)) != expected:
            return False
        expected *= size
    return True
