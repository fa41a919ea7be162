"""Which input scheme a hand-written activation quantizer implements.

A quantizer takes maxima, and no two round alike in the last bit, so this one question is settled
by running it: at its traced shape, from tiny inputs to infinity, and on NaN.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torch.fx import Node

from fp4pass.graph import nodes
from fp4pass.graph.flow import MATMULS, Flow, is_stored
from fp4pass.graph.nodes import Unproved, argument, is_float, is_scalar, numel, op_name
from fp4pass.kernels import codec
from fp4pass.kernels.operands import NVFP4, Format
from fp4pass.ops.decode_input import decode_input
from fp4pass.recognise import answers, slices, tokens

_SCHEMES = {
    "fp8_tensor": ("fp8_tensor",),
    "fp8_channel": ("fp8_token",),
    "fp8_block": ("fp8_group",),  # the ue8m0 scheme also vouches for the weight's scales
    "mxfp8": ("mxfp8", "mxfp8_floor"),
    "mxfp4": ("mxfp4", "mxfp4_ceil", "mxfp4_floor"),
    "nvfp4": ("nvfp4",),
}
_MAGNITUDES = (2, -6, -2, 6, 10, 24, 60, 110)  # log2, of which float16 can hold the first five
_STATIC_MAGNITUDES = (0, -11, -6, 6, 11)  # log2, for the scalars that it is given
_NON_FINITE = (math.nan, math.inf, -math.inf)
_ELEMENTS = 4096  # the least to try at each magnitude
_CANDIDATES = 8
_ROUNDING = {"mul", "div", "reciprocal", "add", "sub", "pow", "exp2", "log2", "ldexp", "_to_copy"}


@dataclass(frozen=True)
class Quantizer:
    x: Node
    scheme: str
    scale: Node | None  # the static input scale is this to the power below; None for dynamic or 1
    power: int
    covered: tuple[Node, ...]


@dataclass(frozen=True)
class _Guess:
    scheme: str
    scalar: int | None = None  # which of the slice's outputs gives the input scale
    power: int = 1


def read_quantizer(
    flow: Flow, matmul: Node, data: Node, scale: Node, format: Format
) -> Quantizer | None:
    """Find the tensor and the input scheme that `data` and `scale` come from, if there are any."""
    size = numel(data) * format.per_byte
    for x in _sources(flow, data, scale, size)[:_CANDIDATES]:

        def is_leaf(node: Node, x: Node = x) -> bool:
            earlier = flow.order[node] < flow.order[x] and not flow.is_constant(node)
            large = earlier and nodes.is_tensor(node) and not is_scalar(node)
            return node is x or large or is_stored(node) or op_name(node) in MATMULS

        try:
            outputs = [(data, matmul), (scale, matmul)]
            piece = slices.cut(flow, outputs, is_leaf)
            if x not in piece.leaves or nodes.dtype_of(x) == torch.float64:
                continue
            if not all(is_float(n) and (n is x or is_scalar(n)) for n in piece.leaves):
                continue
            scalars = [n for n in (*piece.leaves, *piece.body) if is_float(n) and is_scalar(n)]
            scalars = [n for n in scalars if format == NVFP4 and not flow.writers(n)]
            piece = slices.cut(flow, outputs + [(n, matmul) for n in scalars], is_leaf)
            tokens.check_any_count(flow, piece)
            guess = _identify(piece, piece.leaves.index(x), format)
        except Unproved:
            continue  # the source's quantizer stays, which is right whatever it does
        if guess is not None:
            static = None if guess.scalar is None else piece.outputs[guess.scalar][0]
            return Quantizer(x, guess.scheme, static, guess.power, piece.body)
    return None


def _sources(flow: Flow, data: Node, scale: Node, size: int) -> list[Node]:
    """Candidates for the unquantized input, latest first: what the scale comes from or divides."""
    before_scale = set(nodes.nearby(scale, slices.MAX_NODES // 4))
    whole = [
        n for n in nodes.nearby(data, slices.MAX_NODES // 2) if is_float(n) and numel(n) == size
    ]
    scaled = [n for n in whole if op_name(n) in ("mul", "div", "truediv")][:1]
    found = (
        [n for n in scaled[0].all_input_nodes if n in whole] if scaled and is_scalar(scale) else []
    )
    found += sorted(before_scale.intersection(whole), key=flow.order.__getitem__, reverse=True)
    return [x for x in dict.fromkeys(found) if not is_scalar(x)]


def _identify(piece: slices.Slice, x: int, format: Format) -> _Guess | None:
    guesses = [_Guess(scheme) for scheme in _SCHEMES[format.name]]
    if format.name == "fp8_tensor":
        guesses.append(_Guess("fp8_tensor", 1))
    if format == NVFP4:
        guesses += [_Guess("nvfp4", i, p) for i in range(2, len(piece.outputs)) for p in (1, -1)]

    def find() -> _Guess | None:
        left, module = guesses, piece.traced()
        everything = list(module.graph.nodes)
        codes = nodes.nodes_in(module.graph.output_node().args)[0]
        # A static scale is taken as it is, so it must be the very one that the codes came from.
        static, dynamic = map(_rounding_error, (nodes.nearby(codes, len(everything)), everything))
        errors = {guess: dynamic if guess.scalar is None else static for guess in guesses}
        for values, outputs in _trials(module, piece, x):
            decoded = decode_input(outputs[0], outputs[1], format.name, torch.float32)
            values = values.float().reshape(decoded.shape)
            left = [g for g in left if _agrees(g, values, decoded, outputs, errors[g])]
            if not left:
                return None
        return left[0]

    return answers.get(("quantizer", piece.key, x, format), find)


def _rounding_error(arithmetic: Iterable[Node]) -> tuple[float, float]:
    """The relative and absolute error that a quantizer's own arithmetic may add to a value.

    That is four roundings in its narrowest dtype, one of them of a scale that may be subnormal.
    """
    rounded = [n for n in arithmetic if op_name(n) in _ROUNDING and is_float(n)]
    limits = [torch.finfo(dtype) for dtype in {torch.float32, *map(nodes.dtype_of, rounded)}]
    relative = max(2.0**-19, *(2 * each.eps for each in limits))
    return relative, max(codec.E4M3_MAX * each.tiny * each.eps for each in limits)


def _trials(
    module: fx.GraphModule, piece: slices.Slice, x: int
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    generator = torch.Generator().manual_seed(0)
    layouts = piece.layouts
    shape, strides, dtype = layouts[x]
    count = torch.Size(shape).numel()
    if any(size > 1 and step == 0 for size, step in zip(shape, strides, strict=True)):
        raise Unproved("its input repeats elements, so its quantizer cannot be tried on others")

    def spread(*shape: int) -> Tensor:
        return torch.exp2(4 * torch.rand(shape, generator=generator) - 2)

    magnitudes = _MAGNITUDES[:5] if dtype == torch.float16 else _MAGNITUDES
    repeats = -(-_ELEMENTS // count)
    finite = zip(magnitudes * repeats, itertools.cycle(_STATIC_MAGNITUDES))
    trials = [(magnitude, static, 0.0, 1) for magnitude, static in finite]
    # Infinity spoils a dynamic scale, so only the largest finite values show a clamp beside it.
    largest = torch.finfo(dtype).max / (1 if dtype == torch.float16 else 2)
    trials += [(0, 11, odd, 1) for odd in (largest, -largest)]
    # One such element shows how it spreads. A full tensor at a large scale shows any clamp.
    trials += [(0, -6, odd, 1) for odd in _NON_FINITE] + [
        (0, 11, odd, count) for odd in _NON_FINITE
    ]
    for magnitude, static, odd, length in trials:
        leaves = [torch.empty_strided(*layout[:2], dtype=layout[2]) for layout in layouts]
        for leaf in leaves:
            leaf.copy_(spread(*leaf.shape) * 2.0**static)
        groups = spread(-(-count // 16)).repeat_interleave(16)[:count].view(shape)
        values = torch.randn(shape, generator=generator) * groups * 2.0**magnitude
        values.view(-1)[-length:] = odd
        leaves[x].copy_(values)
        try:
            yield values.to(dtype), module(*leaves)
        except (RuntimeError, NotImplementedError) as error:
            raise Unproved(f"its input's quantizer does not run on the CPU: {error}") from error


def _agrees(
    guess: _Guess, x: Tensor, theirs: Tensor, outputs: list[Tensor], error: tuple[float, float]
) -> bool:
    """Whether the source rounds x as the scheme does, up to its own rounding error.

    Both must be equally far from x, and finite in the same places.
    """
    scale = (
        None if guess.scalar is None else outputs[guess.scalar].float().reshape(()) ** guess.power
    )
    relative, floor = error[0], torch.tensor(error[1])
    if guess.scheme == "nvfp4":
        scale = torch.ones(()) if scale is None else scale
        # The global scale is applied after the matmul. Some keep block scales above 2^-6.
        theirs, floor = theirs * scale, floor + scale * 2.0**-6
    ours = codec.round_input(x, guess.scheme, scale)
    if guess.scheme == "fp8_tensor" and scale is not None:
        # A cast without a clamp gives NaN where the scheme saturates.
        theirs = torch.where(theirs.isnan() & (x.abs() > codec.E4M3_MAX * scale), ours, theirs)
    if not torch.equal(finite := ours.isfinite(), theirs.isfinite()):
        return False
    x, ours, theirs = (t.where(finite, 0) for t in (x.where(x.isfinite(), ours), ours, theirs))
    gap = ((theirs - x).abs() - (ours - x).abs()).abs()
    slack = x.abs() * relative + floor.where(finite, 0)
    if guess.scheme != "nvfp4":
        return bool((gap <= slack).all())
    # A block's own scale is rounded as well, and a tie can fall either way.
    step = ours.abs().view(-1, 16).amax(1).repeat_interleave(16).view_as(x) / 4
    return bool((gap <= slack + step).all() and (gap > slack).float().mean() < 0.02)


def before_reshapes(flow: Flow, x: Node, end: Node) -> list[Node]:
    """The path from `x` back to the tensor that it is only a reshaped or widened copy of."""
    path = [x]
    while (nodes.is_reshape(x) or nodes.is_cast(x)) and not flow.writers(x):
        source = argument(x, 0)
        lossless = nodes.dtype_of(x) in (nodes.dtype_of(source), torch.float32)
        if not lossless or nodes.dtype_of(source) == torch.float64:
            break
        if not flow.is_unchanged(source, x, end):
            break
        path.append(x := source)
    return path
