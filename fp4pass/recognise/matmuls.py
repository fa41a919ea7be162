"""Every way of writing a matrix product, as an einsum."""

from dataclasses import dataclass

from torch.fx import Node

from fp4pass.graph.flow import GROUPED
from fp4pass.graph.nodes import Unproved, argument, arguments, is_tensor, op_name, shape_of

_BATCH = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


@dataclass(frozen=True)
class Matmul:
    """`einsum(f"{x_axes},{weight_axes}->{out_axes}", x, weight) + bias`.

    With `offsets`, the weight's first axis is the expert, and they say which rows are whose.
    """

    node: Node
    x: Node
    weight: Node
    x_axes: str
    weight_axes: str
    out_axes: str
    bias: Node | None = None
    offsets: Node | None = None

    def swapped(self) -> "Matmul":
        return Matmul(
            self.node, self.weight, self.x, self.weight_axes, self.x_axes, self.out_axes, self.bias
        )

    @property
    def k(self) -> str:
        """The axis that is summed over."""
        summed = set(self.x_axes + self.weight_axes) - set(self.out_axes)
        if self.offsets is not None:
            summed = {"k"}
        repeats = any(len(set(axes)) < len(axes) for axes in (self.x_axes, self.weight_axes))
        if len(summed) != 1 or repeats or not summed <= set(self.x_axes) & set(self.weight_axes):
            raise Unproved("its product does not sum over exactly one shared axis")
        (k,) = summed
        if shape_of(self.x)[self.x_axes.index(k)] != self.weight_size(k):
            raise Unproved("its product broadcasts the axis that it sums over")
        return k

    @property
    def n(self) -> str:
        free = self.weight_axes.replace(self.k, "")
        if not free or free[-1] in self.x_axes:
            raise Unproved("its weight is not a matrix")
        return free[-1]

    @property
    def rows(self) -> str:
        """The axes along which the weight is a stack of matrices."""
        return self.weight_axes.replace(self.k, "")[:-1]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(map(self.weight_size, self.rows))

    def weight_size(self, axis: str) -> int:
        return shape_of(self.weight)[self.weight_axes.index(axis)]

    def check_row_wise(self) -> None:
        """Require that each matrix of the stack meets one row of x, and gives one of the result."""

        def long(axes: str, node: Node) -> str:
            return "".join(a for a, size in zip(axes, shape_of(node), strict=True) if size != 1)

        rows = "".join(axis for axis in self.rows if self.weight_size(axis) != 1)
        x_axes = long(self.x_axes, self.x)
        in_order = x_axes == "".join(axis for axis in rows + self.k if axis in x_axes)
        if not in_order or long(self.out_axes, self.node) != rows + self.n:
            raise Unproved("its gathered matrices do not each multiply one row of the input")


def read_matmul(node: Node) -> Matmul | None:
    """Read a plain product of two tensors, taking the right-hand one as the weight. Else None."""
    name = op_name(node)
    if argument(node, "out") is not None or not is_tensor(node):
        return None
    if name == "einsum":
        return _einsum(node)
    bias, first = None, 0
    if name == "addmm":
        if len(arguments(node)) > 3:  # alpha or beta
            return None
        bias, first = argument(node, 0), 1
    x, weight = argument(node, first), argument(node, first + 1)
    if not (is_tensor(x) and is_tensor(weight)):
        return None
    x_rank, weight_rank = len(shape_of(x)), len(shape_of(weight))
    if name == "linear" and weight_rank == 2:
        rows = _BATCH[: x_rank - 1]
        return Matmul(node, x, weight, rows + "k", "nk", rows + "n", argument(node, "bias"))
    if name in GROUPED and (x_rank, weight_rank) == (2, 3) and argument(node, "bias") is None:
        return Matmul(node, x, weight, "mk", "ekn", "mn", None, argument(node, "offs"))
    if name not in ("matmul", "mm", "addmm", "bmm", "mv"):
        return None
    batch = _BATCH[: max(x_rank, weight_rank, 2) - 2]
    out = batch + "m" * (x_rank > 1) + "n" * (weight_rank > 1)
    weight_axes = (batch + "kn")[-weight_rank:] if weight_rank > 1 else "k"
    return Matmul(node, x, weight, (batch + "mk")[-x_rank:], weight_axes, out, bias)


def _einsum(node: Node) -> Matmul | None:
    equation, tensors = argument(node, 0), argument(node, 1)
    if not isinstance(equation, str) or len(tensors) != 2:
        return None
    x, weight = tensors
    assert isinstance(x, Node) and isinstance(weight, Node)
    inputs, arrow, out = equation.replace(" ", "").partition("->")
    if not arrow:
        out = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))

    def spelled(axes: str, tensor: Node) -> str:
        count = len(shape_of(tensor)) - len(axes.replace("...", ""))
        return axes.replace("...", "0123456789"[:count][::-1])

    left, right = inputs.split(",")
    return Matmul(node, x, weight, spelled(left, x), spelled(right, weight), spelled(out, node))
