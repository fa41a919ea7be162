"""Weights that plain torch code dequantizes, identified by what the code computes.

The term for element (e, n, k) is split into factors. Those made of stored bytes are evaluated for
every code byte with every scale byte, and must come to code * scale. Each of the others must be a
stored float: a block scale or a global one. Then the positions that all of them are read from must
be a format's. No stored value is consulted, except a look-up table's.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph import nodes
from fp4pass.graph.build import Builder
from fp4pass.graph.flow import MATMULS, Flow, is_stored
from fp4pass.graph.inputs import Inputs, guard
from fp4pass.graph.nodes import FLOATS, INDICES, Unproved, dtype_of, op_name, shape_of, show
from fp4pass.kernels import codec
from fp4pass.kernels.operands import FP8_BLOCK, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Format
from fp4pass.recognise import answers, reader, slices, terms, tokens
from fp4pass.recognise.indices import Index, box, cases, ravel
from fp4pass.recognise.layouts import Point, Window, storage_order
from fp4pass.recognise.matmuls import Matmul
from fp4pass.recognise.terms import Apply, Load, Term
from fp4pass.recognise.weights import Factor, Parts, Weight, check_frozen, check_private

_CLAMPS = {"clamp", "clamp_min", "clamp_max", "minimum", "maximum", "hardtanh"}
_NOT_A_PRODUCT = (
    "its weight is not a product of codes and scales, because of its {}; "
    "a zero point, a clamp or a merged adapter does that"
)


@dataclass(frozen=True)
class Meaning:
    """What a slice computes. Leaves are named by their positions, so it serves every such slice."""

    format: Format
    experts: int
    data: tuple[int, Window]
    scale: tuple[int, Window] | None
    factors: tuple[tuple[int, Window, int], ...]  # with their powers
    gain: float
    ids: int | None
    high_nibble_first: bool


def read_weight(matmul: Matmul, flow: Flow, inputs: Inputs) -> Weight:
    piece = slices.cut(flow, [(matmul.weight, matmul.node)], lambda node: _is_leaf(node, flow))
    check_private(flow, piece.body, matmul)
    table_leaves = answers.get(("tables", piece.key), lambda: reader.table_leaves(piece.traced()))
    literals = [i for i, leaf in enumerate(piece.leaves) if leaf in inputs.literals]
    known = {
        i: t
        for i in (*table_leaves, *literals)
        if (t := inputs.small_value(piece.leaves[i])) is not None
    }
    contents = tuple((i, repr(table.tolist())) for i, table in known.items())
    product = matmul.weight_axes, matmul.k, matmul.n, matmul.offsets is None
    scalars = tuple(map(nodes.is_scalar, piece.leaves))
    key = ("weight", piece.key, product, dtype_of(matmul.weight), scalars, contents)
    meaning = answers.get(key, lambda: _Proof(piece.traced(), piece, matmul, known).meaning())

    ids = None if meaning.ids is None else piece.leaves[meaning.ids]
    stored = tuple(leaf for leaf in piece.leaves if leaf is not ids)
    sizes = [size for leaf in stored for size in nodes.value(leaf).shape]
    if torch_private.symbols(sizes) - (fixed := inputs.guardable(sizes)):
        raise Unproved("its weight has a dynamic shape")
    tokens.check_any_count(flow, piece, fixed)
    check_frozen(flow, stored, matmul.node)
    stored = tuple(leaf for leaf in stored if piece.leaves.index(leaf) not in known)
    stacked = meaning.experts > 0

    def parts(build: Builder) -> Parts:
        guard(sizes)
        for position in known:
            inputs.require_same(piece.leaves[position], build)

        def view(role: tuple[int, Window], dtype: torch.dtype) -> Node:
            node = role[1].view(build, piece.leaves[role[0]], stacked)
            return build.bitcast(node, dtype) if dtype.itemsize == 1 else build.cast(node, dtype)

        def factor(leaf: int, window: Window, power: int) -> Factor:
            node = piece.leaves[leaf]
            sources = filter(nodes.is_tensor, nodes.nearby(node, slices.MAX_NODES))
            is_given = flow.follows_matmul(node) or any(map(inputs.is_argument, sources))
            if nodes.numel(node) not in (1, meaning.experts) or window.shape[1] > 1:
                node = window.view(build, node, stacked, with_columns=False)
            return Factor(node, power, per_row=window.shape[1] > 1, is_given=is_given)

        data = view(meaning.data, meaning.format.data_dtype)
        scale = meaning.scale and view(meaning.scale, meaning.format.scale_dtype)
        return Parts(data, scale, tuple(factor(*f) for f in meaning.factors), meaning.gain)

    return Weight(
        meaning.format,
        matmul.weight_size(matmul.n),
        matmul.weight_size(matmul.k),
        parts,
        stored,
        piece.body,
        meaning.experts,
        ids,
        has_global_scale=bool(meaning.factors),
        high_nibble_first=meaning.high_nibble_first,
    )


def _is_leaf(node: Node, flow: Flow) -> bool:
    """Whether the slice stops here. Expert ids and scalars are leaves, however they were made."""
    if is_stored(node) or op_name(node) in MATMULS:
        return True
    if flow.is_packed(node) or flow.is_constant(node) or not nodes.is_tensor(node):
        return False
    return dtype_of(node) in INDICES or nodes.is_scalar(node) or flow.follows_matmul(node)


class _Proof:
    def __init__(
        self,
        module: fx.GraphModule,
        piece: slices.Slice,
        matmul: Matmul,
        tables: Mapping[int, Tensor],
    ) -> None:
        self.module, self.leaves, self.matmul, self.tables = module, piece.leaves, matmul, tables
        self.grouped = matmul.offsets is not None
        self.experts = matmul.row_shape[0] if self.grouped else 0
        self.ids: int | None = None
        origin = self._element(Index(), Index(), Index())  # finds the gather, if there is one
        if matmul.rows and not self.experts:
            raise Unproved("its weight is a stack of matrices that no expert ids select from")
        self.shape = (self.experts or 1, matmul.weight_size(matmul.n), matmul.weight_size(matmul.k))
        rows = () if self.grouped else matmul.row_shape
        self.cases: list[tuple[Point, Term]] = cases(
            box(*self.shape, *rows),
            lambda e, n, k, *row: ((e, n, k), self._element(e, n, k, *row)),
        )
        self.powers = _powers(origin)
        self.reads: dict[int, list[tuple[Point, Index]]] = {}
        for point, term in self.cases:
            used = sorted(load.leaf for load in terms.loads(term))
            if _powers(term) != self.powers or used != _leaves_of(origin):
                raise Unproved("its elements are not all computed in the same way")
            for load in terms.loads(term):
                self.reads.setdefault(load.leaf, []).append((point, load.position))

    def _element(self, e: Index, n: Index, k: Index, *row: Index) -> Term:
        matmul = self.matmul
        row = (e,) if self.grouped else row or (Index(),) * len(matmul.rows)

        def route(term: Term, count: int) -> Index:
            term = terms.uncast(term)
            if isinstance(term, Load) and term.dtype in INDICES and not self.grouped:
                self.ids, self.experts = (term.leaf, count) if self.ids is None else self._routing
                whole = nodes.numel(self.leaves[term.leaf]) == math.prod(matmul.row_shape)
                in_order = whole and term.position == ravel(row, matmul.row_shape)
                if in_order and self._routing == (term.leaf, count):
                    return e
            raise Unproved("its weight is indexed by something other than one expert id per row")

        at = dict(zip(matmul.rows + matmul.n + matmul.k, (*row, n, k), strict=True))
        position = ravel([at[axis] for axis in matmul.weight_axes], shape_of(matmul.weight))
        (output,) = reader.outputs(self.module)
        return reader.Reader(self.module, route, self.tables).at(output, position)

    @property
    def _routing(self) -> tuple[int | None, int]:
        return self.ids, self.experts

    def meaning(self) -> Meaning:
        in_bytes = [leaf for leaf in self.reads if leaf not in self.powers]
        found = [(leaf, w) for leaf in in_bytes if (w := self._fit(leaf, (1, 1, 2), (1, 1, 1)))]
        if len(found) != 1 or len(in_bytes) > 2:
            raise Unproved("its codes are not stored row by row, one or two to a byte, in order")
        data, bits = found[0], 8 // found[0][1].block[2]
        floats = {leaf: self._fit_float(leaf) for leaf in self.powers}
        blocked = [(leaf, w) for leaf, w in floats.items() if w.block[1:] == (128, 128)]

        scale: tuple[int, Window] | None = None
        in_bytes.remove(data[0])
        # The global scale of a 128 x 128 weight looks like the scale of its one block.
        if in_bytes and all(window.shape[1:] == (1, 1) for _, window in blocked):
            format, scale = self._fit_scale(in_bytes[0], (NVFP4, MXFP4) if bits == 4 else (MXFP8,))
        elif bits == 8 and not in_bytes and [self.powers[b[0]] for b in blocked] in ([], [1]):
            format, scale = (FP8_BLOCK, blocked[0]) if blocked else (FP8_TENSOR, None)
        else:
            raise Unproved(f"its {bits}-bit codes do not have the block scales of any format")
        if scale and scale[1].tiled and self.experts:
            raise Unproved("experts cannot have tiled scales")

        gain, swapped = _check_values(
            self.cases, format, data[0], in_bytes, dtype_of(self.matmul.weight)
        )
        factors = tuple((i, w, self.powers[i]) for i, w in floats.items() if (i, w) != scale)
        return Meaning(format, self.experts, data, scale, factors, gain, self.ids, swapped)

    def _fit_scale(self, leaf: int, formats: Iterable[Format]) -> tuple[Format, tuple[int, Window]]:
        for format in formats:
            assert format.block_k is not None
            window = self._fit(leaf, (1, 1, format.block_k))
            if window and self.shape[2] % format.block_k == 0:
                return format, (leaf, window)
        blocks = " or ".join(str(format.block_k) for format in formats)
        raise Unproved(f"its scales are not one for each {blocks} columns, by rows or in tiles")

    def _fit_float(self, leaf: int) -> Window:
        e, n, k = self.shape
        blocks = [(1, n, k), (1, 1, k), (1, 128, 128)]
        window = self._fit(leaf, *[(e, n, k)] * nodes.is_scalar(self.leaves[leaf]), *blocks)
        if window is None or window.tiled:
            raise Unproved(
                f"it has a {show(dtype_of(self.leaves[leaf]))} factor that is not one for each "
                "tensor, expert, row or 128 x 128 block"
            )
        return window

    def _fit(self, leaf: int, *blocks: tuple[int, int, int]) -> Window | None:
        """Find the window, with one of these block sizes, through which the weight reads a leaf.

        Two elements suggest where the rows start and how far apart they are. All must then agree.
        """
        node = self.leaves[leaf]
        for block in blocks:
            whole = Window(storage_order(node), shape_of(node), self.shape, block)
            first, second = (
                self._stored_row(leaf, whole, row)
                for row in (0, block[1] if whole.shape[1] > 1 else 0)
            )
            rows = dataclasses.replace(whole, start=first, step=(second - first) or 1)
            for window in (rows, dataclasses.replace(whole, tiled=block[2] in (16, 32))):
                if window.explains(self.reads[leaf]):
                    return window
        return None

    def _stored_row(self, leaf: int, window: Window, row: int) -> int:
        used = terms.loads(self._element(Index(), Index(row), Index()))
        (position,) = (load.position for load in used if load.leaf == leaf)
        return window.in_memory(position).base // window.shape[2]


def _leaves_of(term: Term) -> list[int]:
    leaves = sorted(load.leaf for load in terms.loads(term))
    if len(set(leaves)) < len(leaves):
        raise Unproved("each of its elements is computed from several places in one tensor")
    return leaves


def _powers(term: Term) -> dict[int, int]:
    """The power of each stored float in a term. All else in it must be made of bytes."""
    powers: dict[int, int] = {}
    for factor, power in terms.factors(term):
        wide = [load for load in terms.loads(factor) if load.dtype.itemsize > 1]
        if odd := [load.dtype for load in wide if load.dtype not in FLOATS]:
            raise Unproved(f"it is stored as {show(odd[0])}, not as FP4 or FP8 bytes")
        if isinstance(factor, Apply) and (wide or (factor.name in _CLAMPS and factor.loads)):
            raise Unproved(_NOT_A_PRODUCT.format(factor.name))
        for load in wide:
            powers[load.leaf] = powers.get(load.leaf, 0) + power
    return powers


def _check_values(
    elements: list[tuple[Point, Term]],
    format: Format,
    data: int,
    scales: list[int],
    dtype: torch.dtype,
) -> tuple[float, bool]:
    """Compare the source's value for every pair of code and scale bytes with the format's.

    Returns the literal factor between them, and whether even columns are in the high nibble.
    """
    byte = torch.arange(256, dtype=torch.uint8)
    codes = codec.decode_e2m1(byte[:, None]) if format.bits == 4 else _read_on(format.data_dtype)
    scale = _read_on(format.scale_dtype) if scales else torch.ones(1)
    expected = codes.double().reshape(256, 1, -1) * scale.double()[:, None]  # [code, scale, nibble]
    is_nan = (codes.abs() > codec.E4M3_MAX).reshape(256, 1, -1).any(-1)
    is_nan = is_nan | (scale.abs() > (2.0**127 if format.is_mx else codec.E4M3_MAX))
    one = int((expected == 1).all(-1).flatten().nonzero()[0])  # some pair of bytes that means 1

    actual = []
    for (_, _, k), term in elements:
        given = {
            load: (byte[:, None] if load.leaf == data else byte[None]).view(load.dtype)
            for load in terms.loads(term)
            if load.dtype.itemsize == 1
        }
        product = torch.ones(expected.shape[:2], dtype=torch.float64)
        for factor, power in terms.factors(term):
            if terms.loads(factor) <= given.keys():
                product = product * terms.evaluate(factor, given).double() ** power
        actual += [(nibble, product) for nibble in _parities(k, format.per_byte)]

    gain = float(actual[0][1].flatten()[one])
    # The extremes of E8M0 overflow or vanish in the source's own arithmetic.
    limits = torch.finfo(torch.float16 if dtype == torch.float16 else torch.float32)
    slack = codec.E4M3_MAX * limits.tiny * limits.eps if format.is_mx else 0.0
    slack = max(slack, 2.0**-110)

    def matches(values: Tensor, wanted: Tensor) -> bool:
        close = torch.isclose(values / gain, wanted, rtol=1e-6, atol=slack)
        beyond = (wanted.abs() > limits.max) | (scale.abs() > limits.max)
        return bool((close | ((beyond | is_nan) & ~values.isfinite())).all())

    for swapped in (False, True)[: format.per_byte]:
        if all(matches(values, expected[..., nibble ^ swapped]) for nibble, values in actual):
            return gain, swapped
    element = "E2M1" if format.bits == 4 else "E4M3"
    raise Unproved(f"its codes and scales do not decode as {format.name}'s {element} values do")


def _read_on(dtype: torch.dtype) -> Tensor:
    """The value of each E4M3 or E8M0 byte, with NaN's bytes read as the next number in line.

    A decoder gives that or a non-finite value. Anything else cleans NaN up, as the ops do not.
    """
    values = codec.decode_scale(torch.arange(256, dtype=torch.uint8).view(dtype)).double()
    if dtype == torch.float8_e4m3fn:
        values[0x7F], values[0xFF] = 480, -480
    else:
        values[0xFF] = 2.0**128
    return values


def _parities(k: Index, per_byte: int) -> set[int]:
    return set(cases([k], lambda k: divmod(k, per_byte)[1].constant()))
