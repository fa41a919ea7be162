"""One matmul on a recognised weight, as one canonical op."""

from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Epilogue:
    """The casts, scales and bias that follow a matmul and belong in the op."""

    end: Node
    bias: Node | None
    factors: tuple[Factor, ...] = ()
    covered: tuple[Node, ...] = ()


def read_epilogue(
    flow: Flow, start: Node, weight: Weight, bias: Node | None, needed: list[Node]
) -> Epilogue:
    """Find the longest epilogue after the matmul `start` that the op can compute.

    The op rounds its result to the matmul's dtype, so the epilogue must end where the source has
    that precision or less. The op runs at that end, so `needed` must not change on the way.
    """
    best = found = Epilogue(start, bias)
    needed = [*needed, *filter(None, [bias])]
    while len(users := nodes.readers(found.end)) == 1 and not flow.writers(found.end):
        (user,) = users
        if not all(flow.is_unchanged(node, start, user) for node in needed):
            break
        if not nodes.is_tensor(user) or dtype_of(user) not in DTYPES or flow.is_restrided(user):
            break
        if (longer := _extended(flow, found, user, weight)) is None:
            break
        needed += [node for node in nodes.operands(user) if node is not found.end]
        found = replace(longer, end=user, covered=(*found.covered, found.end))
        if dtype_of(start) in (dtype_of(user), torch.float32):
            best = found
    return best


def _extended(flow: Flow, found: Epilogue, user: Node, weight: Weight) -> Epilogue | None:
    """Add the scale or the bias that `user` applies. None if it is neither, nor a cast."""
    if nodes.is_cast(user):
        return found
    name, given = op_name(user), nodes.arguments(user)
    others = [arg for arg in given if arg is not found.end]
    if len(given) != 2 or len(others) != 1 or found.bias is not None:
        return None
    (operand,) = others
    if not _is_row_vector(flow, operand, weight, found.end):
        return None
    if name == "add" and shape_of(operand) == (weight.n,):
        return replace(found, bias=operand)
    divides = name in ("div", "truediv") and given[0] is found.end
    scalable = weight.format in (NVFP4, FP8_TENSOR) and not weight.has_global_scale
    if not (scalable and (name == "mul" or divides)) or flow.needs_gradient(operand, user):
        return None
    factor = Factor(operand, -1 if divides else 1, not nodes.is_scalar(operand), is_late=True)
    return replace(found, factors=(*found.factors, factor))


def _is_row_vector(flow: Flow, node: Node, weight: Weight, product: Node) -> bool:
    """Whether it is one value, or one for each output, and keeps the product's shape."""
    if not nodes.is_float(node) or not torch_private.is_plain(traced := nodes.value(node)):
        return False
    guarded = (torch_private.symbols(nodes.value(each)) for each in weight.stored)
    if torch_private.symbols(traced).difference(*guarded) or flow.is_restrided(node):
        return False
    if traced.device != nodes.value(product).device or traced.dim() > len(shape_of(product)):
        return False
    per_output = shape_of(node)[-1:] == (weight.n,) and nodes.numel(node) == weight.n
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
    if not nodes.is_cast(x):
        return x
    source: Node = argument(x, 0)
    if (dtype_of(source), dtype_of(x)) != (dtype, torch.float32):
        return x
    return source if flow.is_unchanged(source, x, end) and not flow.writers(x) else x


def dense(flow: Flow, matmul: Matmul, weight: Weight) -> Rewrite:
    """Rewrite a matmul on one weight, with its epilogue, as `fp4pass::linear`."""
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
    """Rewrite a matmul in which each row has its own expert as a one-projection experts op."""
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
    """Wrap negative ids, which indexing counts from the end and the ops would ignore."""
    source = before_copies(flow, ids)
    natural = False
    if op_name(source) == "getitem":
        maker, index = nodes.arguments(source)
        natural = op_name(maker) in ("topk", "sort", "max") and not nodes.is_tensor(maker)
        natural &= index == 1
    elif op_name(source) == "clamp":
        low, high = argument(source, "min"), argument(source, "max")
        natural = all(isinstance(bound, int) and bound >= 0 for bound in (low, high or 0))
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
    """Swap pairs of x's columns if the weight has the high nibble first. A pair shares a scale."""
    if not weight.high_nibble_first:
        return x
    pairs = build(aten.unflatten.int, x, -1, [weight.k // 2, 2])
    return build(aten.flatten.using_ints, build(aten.flip.default, pairs, [-1]), -2)
