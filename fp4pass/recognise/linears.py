"""One matmul on a recognised weight, as one canonical op."""

from dataclasses import dataclass, field

import torch
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder, find_size
from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import Unproved, argument, dtype_of, op_name, shape_of, show
from fp4pass.graph.rewrite import Rewrite
from fp4pass.kernels.operands import FP8_TENSOR, NVFP4
from fp4pass.ops.experts import OP as EXPERTS
from fp4pass.ops.linear import OP as LINEAR
from fp4pass.recognise import weights
from fp4pass.recognise.matmuls import Matmul
from fp4pass.recognise.weights import Factor, Weight

aten = torch.ops.aten
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
ABSENT = (None,) * 5


@dataclass
class Epilogue:
    """The casts, scales and bias that follow a matmul and belong in the op."""

    end: Node
    bias: Node | None
    factors: list[Factor] = field(default_factory=list)
    covered: list[Node] = field(default_factory=list)


def read_epilogue(
    flow: Flow, start: Node, weight: Weight, bias: Node | None, needed: list[Node]
) -> Epilogue:
    """`needed` are read at the end instead of at the start, so they must not change in between."""
    found = Epilogue(start, bias)
    scalable = weight.format in (NVFP4, FP8_TENSOR) and not weight.has_global_scale
    needed = [*needed, *filter(None, [bias])]
    while len(users := nodes.readers(found.end)) == 1 and not flow.writers(found.end):
        (user,) = users
        name, other = op_name(user), [arg for arg in user.args if arg is not found.end]
        if not all(flow.is_unchanged(node, start, user) for node in needed):
            break
        if not (nodes.is_cast(user) and user.args[0] is found.end and dtype_of(user) in DTYPES):
            if user.kwargs or len(other) != 1 or found.bias is not None:
                break
            (operand,) = other
            if not isinstance(operand, Node) or not _is_row_vector(operand, weight.n, user, flow):
                break
            divides = name in ("div", "truediv") and user.args[0] is found.end
            if name == "add" and shape_of(operand) == (weight.n,):
                found.bias = operand
            elif scalable and (name == "mul" or divides):
                if flow.needs_gradient(operand, user):
                    break
                per_row = not nodes.is_scalar(operand)
                found.factors.append(Factor(operand, -1 if divides else 1, per_row))
            else:
                break
            needed.append(operand)
        found.covered.append(found.end)
        found.end = user
    return found


def _is_row_vector(node: Node, n: int, result: Node, flow: Flow) -> bool:
    """One value, or one for each output, that leaves the shape of the product as it is."""
    if not nodes.is_float(node) or not torch_private.is_plain(nodes.value(node)):
        return False
    product = next(arg for arg in result.all_input_nodes if arg is not node)
    on_device = nodes.value(node).device == nodes.value(product).device
    if not on_device or len(shape_of(node)) > len(shape_of(product)):
        return False
    per_output = shape_of(node)[-1:] == (n,) and nodes.numel(node) == n
    return nodes.is_scalar(node) or (per_output and not flow.follows_matmul(node))


def check_operands(flow: Flow, matmul: Node, x: Node, weight: Weight) -> None:
    flow.check_ordinary((x, matmul))
    if dtype_of(matmul) not in DTYPES:
        raise Unproved(f"it computes in {show(dtype_of(matmul))}")
    device = nodes.value(matmul).device
    if any(nodes.value(node).device != device for node in weight.stored):
        raise Unproved(f"its weight is not stored on {device}, where it is used")


def unwidened(flow: Flow, x: Node, dtype: torch.dtype, end: Node) -> Node:
    """`y`, if `x` is `y.float()` and `y` has this dtype: the ops accumulate in float32 anyway."""
    source = argument(x, 0)
    if not nodes.is_cast(x) or (dtype_of(source), dtype_of(x)) != (dtype, torch.float32):
        return x
    return source if flow.is_unchanged(source, x, end) and not flow.writers(x) else x


def dense(flow: Flow, matmul: Matmul, weight: Weight) -> Rewrite:
    bias, n, k = matmul.bias, matmul.n, matmul.k
    if bias is not None:
        flow.check_ordinary([bias])
    n_is_last = matmul.out_axes[-1] == n
    fits = bias is None or (n_is_last and shape_of(bias) == (weight.n,))
    tail = Epilogue(matmul.node, bias if fits else None)
    if n_is_last and fits:
        tail = read_epilogue(flow, matmul.node, weight, bias, [matmul.x])
    x = unwidened(flow, matmul.x, dtype_of(tail.end), tail.end)
    dtype = dtype_of(matmul.node if x is matmul.x else x)
    rows = matmul.x_axes.replace(k, "")

    def emit(build: Builder) -> Node:
        inputs = build.permute(build.cast(x, dtype), [matmul.x_axes.index(a) for a in rows + k])
        out = call_linear(build, inputs, weight, tail)
        out = build.permute(out, [(rows + n).index(axis) for axis in matmul.out_axes])
        return out if fits else build(aten.add.Tensor, out, bias)

    return Rewrite.of_one(matmul.node, tail.end, emit, (*weight.covered, *tail.covered, matmul.x))


def call_linear(build: Builder, x: Node, weight: Weight, tail: Epilogue) -> Node:
    parts = weight.parts(build).times(*tail.factors)
    format, operands = weights.operands(build, weight, parts, tail.bias)
    x = _in_nibble_order(build, x, weight)
    return build(LINEAR.canonical, x, *operands, format.name, weight.scheme, "")


def routed(flow: Flow, matmul: Matmul, weight: Weight) -> Rewrite:
    """A matmul in which each row has its own expert: experts that are a single projection."""
    if matmul.bias is not None:
        raise Unproved("its matmul on experts has a bias")

    def emit(build: Builder) -> Node:
        x = build.cast(matmul.x, dtype_of(matmul.node))
        if matmul.offsets is not None:
            # Rows past the last offset get the id E, and with it zeros.
            device, dtype = nodes.value(x).device, dtype_of(matmul.offsets)
            row = build(aten.arange.default, build.shape_of(x, [x])[0], dtype=dtype, device=device)
            ids = build(aten.searchsorted.Tensor, matmul.offsets, row, right=True)
            return _call_routed(build, x, ids, weight)
        assert weight.ids is not None
        ids = wrapped_ids(build, flow, weight.ids, weight.experts)
        sizes = dict(zip(matmul.x_axes, shape_of(x), strict=True))
        shared = [sizes.get(axis, 1) != matmul.weight_size(axis) for axis in matmul.rows]
        if any(shared):
            rows = build.shape_of(matmul.weight, [weight.ids, matmul.x], len(shared))
            own = [1 if flag else size for flag, size in zip(shared, rows, strict=True)]
            x = build(aten.expand.default, build.reshape(x, *own, weight.k), [*rows, weight.k])
        out = _call_routed(build, build.reshape(x, -1, weight.k), ids, weight)
        return build.reshape(out, *build.shape_of(matmul.node, [weight.ids, matmul.x, out]))

    if matmul.offsets is None:
        matmul.check_row_wise()
        assert weight.ids is not None
        for node, rank in ((matmul.weight, len(matmul.rows)), (matmul.node, None)):
            for size in nodes.value(node).shape[:rank]:
                if find_size(size, [weight.ids, matmul.x, *weight.stored]) is None:
                    raise Unproved("its rows have a dynamic size that neither input has")
    return Rewrite.of_one(matmul.node, matmul.node, emit, weight.covered)


def before_copies(flow: Flow, ids: Node) -> Node:
    """The earliest tensor that holds the same integers in the same order."""
    while (nodes.is_reshape(ids) or nodes.is_cast(ids)) and not flow.writers(ids):
        ids = argument(ids, 0)
    return ids


def wrapped_ids(build: Builder, flow: Flow, ids: Node, count: int) -> Node:
    """Indexing counts a negative id from the end, where the ops would ignore it."""
    source = before_copies(flow, ids)
    maker = argument(source, 0)
    ranked = op_name(source) == "getitem" and op_name(maker) in ("topk", "sort", "max")
    floor = argument(source, 1, "min") if op_name(source) == "clamp" else None
    natural = (ranked and source.args[1] == 1) or (isinstance(floor, int) and floor >= 0)
    if natural and not flow.writers(source):
        return ids
    return build(aten.remainder.Scalar, ids, count)


def _call_routed(build: Builder, x: Node, ids: Node, weight: Weight) -> Node:
    ids = build.reshape(ids, -1, 1)
    ones = build(aten.ones_like.default, ids, dtype=torch.float32)
    format, down = weights.operands(build, weight, weight.parts(build))
    x = _in_nibble_order(build, x, weight)
    arguments = (x, ids, ones, *ABSENT, *ABSENT, *down, "", format.name, weight.scheme, "")
    return build(EXPERTS.canonical, *arguments)


def _in_nibble_order(build: Builder, x: Node, weight: Weight) -> Node:
    """Two columns that share a byte share a scale, so swapping them in x undoes a swap in it."""
    if not weight.high_nibble_first:
        return x
    pairs = build(aten.unflatten.int, x, -1, [weight.k // 2, 2])
    return build(aten.flatten.using_ints, build(aten.flip.default, pairs, [-1]), -2)
