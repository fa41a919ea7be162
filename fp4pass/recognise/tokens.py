"""Extending a proof from the traced number of tokens to any number.

A slice is traced and proved at the example's sizes. The proof holds at every size if the slice does
the same to each token, however many there are. The graph's symbolic shapes show that:

- Every dynamic tensor has the same number of elements for each token.
- Every op is elementwise, or moves elements within a token, or repeats a token's rows.
- A position along the dynamic axis, from `arange` or a sort, is used only to pick or place rows.

So `h[:6]`, `arange(tokens) < 6` and `h / tokens` are refused, though they may do nothing at the
traced size.
"""

import math
from collections.abc import Sequence, Set
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import nodes, signatures
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import INDICES, Unproved, argument, arguments, op_name, value
from fp4pass.recognise.slices import Slice


def _names(text: str) -> set[str]:
    return set(text.split())


# These treat tokens alike if the tokens are outermost in row-major order.
_REGROUPING = _names(
    "view _unsafe_view reshape view_as reshape_as flatten unflatten repeat_interleave"
)
_COPYING = nodes.CASTS | _names("clone contiguous squeeze unsqueeze expand expand_as broadcast_to")
_FILLING = _names("empty zeros ones full")
_FILLING |= {spelled for name in _FILLING for spelled in (f"new_{name}", f"{name}_like")}
# These do if they leave the dynamic sizes as they are. So does any op that ATen tags as pointwise.
_WITHIN_TOKENS = _COPYING | _FILLING
_WITHIN_TOKENS |= _names(
    """
    truediv floordiv mod and or xor lshift rshift invert pos floor_divide ldexp where masked_fill
    iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift isfinite rsub
    gelu silu hardtanh copy fill zero double short char byte bool alias detach dropout getattr
    permute transpose t mT numpy_T movedim swapaxes flip repeat tile pad constant_pad_nd
    slice select narrow chunk split split_with_sizes unbind cat concat stack sum mean
    """
)
_MERGING = _names("slice_scatter select_scatter")
_REDUCING = _names("max min amax amin aminmax histc")  # over any axes
_GATHERS = _names("getitem index index_select embedding gather take")
_SCATTERS = _names("setitem index_put index_copy")


def check_any_count(
    flow: Flow, piece: Slice, fixed: Set[Any] = frozenset(), counted: Sequence[Node] = ()
) -> None:
    """Raise `Unproved` unless the slice treats all tokens alike.

    The caller guards the `fixed` symbols, and that the `counted` tensors have as many tokens each.
    """
    if piece.numbers - fixed:
        raise Unproved("it uses a number that can change from call to call")
    checker = _Checker(flow, piece, fixed)
    checker.check_sizes(counted)
    for node in piece.body:
        touches_tokens = any(map(checker.sizes, (node, *nodes.operands(node))))
        if touches_tokens and not checker.treats_tokens_alike(node):
            raise Unproved(f"its {op_name(node)} may not treat every number of tokens alike")


class _Checker:
    def __init__(self, flow: Flow, piece: Slice, fixed: Set[Any]) -> None:
        self.flow, self.piece, self.fixed = flow, piece, fixed
        self.positions: dict[Node, Fraction] = {}  # with the traced length that they range over

    def sizes(self, node: Any) -> list[Any]:
        """The dynamic sizes of a node's first tensor."""
        tensors = _tensors(node)
        return self._dynamic(tensors[0]) if tensors else []

    def check_sizes(self, counted: Sequence[Node]) -> None:
        tensors = (t for node in (*self.piece.leaves, *self.piece.body) for t in _tensors(node))
        dynamic = list(filter(None, map(self._dynamic, tensors)))
        counts = [math.prod(s) for s in map(self.sizes, counted) if s]
        counts = counts or list(map(math.prod, dynamic[:1]))
        for sizes in dynamic:
            ratios = (torch_private.symbols_of_ratio(math.prod(sizes), count) for count in counts)
            if not any(symbols <= self.fixed for symbols in ratios):
                raise Unproved("it has a dynamic size that is no multiple of the number of tokens")
            if min(map(torch_private.hint, sizes)) < 2:
                raise Unproved("one of its dynamic sizes was traced at less than 2")

    def treats_tokens_alike(self, node: Node) -> bool:
        name, source = op_name(node).removeprefix("__").rstrip("_"), argument(node, 0)
        operands = list(filter(nodes.is_tensor, nodes.operands(node)))
        if name == "getitem" and not nodes.is_tensor(source):
            if op_name(source) == "sort" and argument(node, 1) == 1:
                self._count(node)
            return True
        if name in ("arange", "argsort"):  # `Slice.numbers` has any other arange
            self._count(node)
            return value(node).dim() == 1 and nodes.dtype_of(node) in INDICES
        if name == "sort":
            return _tensors(node)[0].dim() == 1
        if name in _GATHERS | _SCATTERS:
            return self._indexes_alike(node, name)
        if any(operand in self.positions for operand in operands) and not self._moves(node, name):
            return False
        if name in _REGROUPING:
            return len(operands) == 1 and self._leads(source) and self._leads(node)
        if name in _MERGING:
            return all(self._keeps_sizes(node, operand) for operand in operands)
        ops = signatures.overloads(node.target, op_name(node))
        if name in _WITHIN_TOKENS or any(torch.Tag.pointwise in op.tags for op in ops):
            return all(self._keeps_sizes(node, each) for each in operands if self.sizes(each))
        return name in _REDUCING

    def _count(self, node: Node) -> None:
        self.positions[node] = Fraction(nodes.numel(node))

    def _moves(self, node: Node, name: str) -> bool:
        """Whether the result holds positions again: the same ones, or those of coarser rows."""
        source, *rest = arguments(node)
        holds_indices = nodes.is_tensor(node) and nodes.dtype_of(node) in INDICES
        if not (holds_indices and isinstance(source, Node) and source in self.positions):
            return False
        floors = name in ("floordiv", "floor_divide") or (name, rest[1:]) == ("div", ["floor"])
        if floors and not self.flow.writers(node):
            divisor = value(rest[0]) if isinstance(rest[0], Node) else rest[0]
            if not isinstance(divisor, int | torch.SymInt) or torch_private.hint(divisor) < 1:
                return False
            self.positions[node] = self.positions[source] / torch_private.hint(divisor)
        elif name in _REGROUPING | _COPYING:
            self.positions[node] = self.positions[source]
        return node in self.positions

    def _indexes_alike(self, node: Node, name: str) -> bool:
        source, index, rows = _indexing_parts(node, name)
        choosers = list(filter(nodes.is_tensor, torch_private.leaves(index)))
        if not any(map(self.sizes, choosers)):
            if source in self.positions or rows in self.positions:
                return False
            if name in _GATHERS:
                return self._keeps_sizes(node, source)
            return not choosers and self._spares_tokens(index, source)
        if len(choosers) > 1:
            return False
        if choosers[0] not in self.positions:  # expert ids, or `x[mask] = number`
            is_mask = name in _SCATTERS and nodes.dtype_of(choosers[0]) == torch.bool
            return not self.sizes(rows) if is_mask else not self.sizes(source)
        if list(map(torch_private.hint, self.sizes(source))) != [self.positions[choosers[0]]]:
            return False
        moved = source if name in _GATHERS else rows
        if moved in self.positions:
            written = [other for other in self.piece.body if node in self.flow.writers(other)]
            self.positions.update(dict.fromkeys((node, *written), self.positions[moved]))
        return self._leads(source)

    def _spares_tokens(self, index: Any, source: Node) -> bool:
        """Whether a Python index takes the whole of each dynamic axis."""
        items = [i for i in (index if isinstance(index, tuple) else [index]) if i is not None]
        shape, at = value(source).shape, [*items, ...].index(...)
        before, after = items[:at], items[at + 1 :]
        items = [*before, *[slice(None)] * (len(shape) - len(before) - len(after)), *after]
        pairs = zip(items, shape, strict=False)
        whole = all(item == slice(None) for item, size in pairs if self._varies(size))
        return whole and len(items) == len(shape) and bool(self.sizes(source))

    def _keeps_sizes(self, node: Node, source: Node) -> bool:
        spelled = list(map(str, self.sizes(source)))
        return all(list(map(str, self._dynamic(t))) == spelled for t in _tensors(node))

    def _leads(self, node: Node) -> bool:
        long = [size for size in value(node).shape if torch_private.hint(size) != 1]
        return all(map(self._varies, long[: len(self.sizes(node))]))

    def _dynamic(self, traced: Tensor) -> list[Any]:
        return list(filter(self._varies, traced.shape))

    def _varies(self, size: Any) -> bool:
        return not isinstance(size, int) and bool(torch_private.symbols(size) - self.fixed)


def _indexing_parts(node: Node, name: str) -> tuple[Node, Any, Any]:
    """The tensor that is indexed, the index, and what a scatter writes."""
    if name == "embedding":  # whose order differs between Python and ATen
        weight = argument(node, "weight")
        return weight, [other for other in nodes.operands(node) if other is not weight], None
    position = 2 if name in ("index_select", "gather", "index_copy") else 1
    rows = argument(node, position + 1) if name in _SCATTERS else None
    return argument(node, 0), argument(node, position), rows


def _tensors(node: Any) -> list[Tensor]:
    traced = value(node)
    parts = traced if isinstance(traced, list | tuple) else [traced]
    return [part for part in parts if isinstance(part, Tensor)]
