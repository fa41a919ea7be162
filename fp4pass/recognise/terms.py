"""Terms: the formula for one element of a tensor, in the elements of a slice's leaves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fp4pass.graph.nodes import FLOATS, INDICES, Unproved
from fp4pass.recognise.indices import Index

aten = torch.ops.aten


@dataclass(frozen=True)
class Load:
    leaf: int
    position: Index  # row-major
    dtype: torch.dtype


@dataclass(frozen=True)
class Constant:
    value: Any
    dtype: torch.dtype
    rank: int = 1  # a tensor of rank 0 counts for less in type promotion


@dataclass(frozen=True)
class Position:
    """An integer that is a known function of the position, as in `arange`."""

    index: Index
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Apply:
    """An elementwise op. Its arguments are terms and Python values."""

    op: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return str(self.op.__name__).partition(".")[0]

    @cached_property
    def loads(self) -> frozenset[Load]:
        return frozenset().union(*map(loads, self.args))


Term = Load | Constant | Position | Apply


def loads(term: Any) -> frozenset[Load]:
    if isinstance(term, Apply):
        return term.loads
    return frozenset([term] if isinstance(term, Load) else [])


def uncast(term: Any) -> Any:
    """Look through casts that change a value by no more than rounding it to 16 bits."""
    while isinstance(term, Apply) and term.name == "_to_copy":
        dtypes = {term.dtype, term.args[0].dtype}
        if not (dtypes <= set(FLOATS) or dtypes <= set(INDICES)):
            break
        term = term.args[0]
    return term


def factors(term: Any, power: int = 1) -> Iterator[tuple[Term, int]]:
    """A floating-point term as a product of powers."""
    term = uncast(term)
    if isinstance(term, int | float):
        yield Constant(term, torch.float64), power
    elif isinstance(term, Apply) and term.dtype in FLOATS and _is_product(term):
        signs = {"mul": (1, 1), "div": (1, -1), "reciprocal": (-1,)}[term.name]
        for arg, sign in zip(term.args, signs, strict=True):
            yield from factors(arg, power * sign)
    else:
        yield term, power


def _is_product(term: Apply) -> bool:
    return term.name in ("mul", "div", "reciprocal") and not term.kwargs.get("rounding_mode")


def evaluate(term: Term, given: Mapping[Any, Tensor], rounded: bool = True) -> Tensor:
    """The term's values for `given` values of its parts; all in float64 unless `rounded`."""
    known = dict(given)

    def visit(term: Any) -> Any:
        if not isinstance(term, Term):
            return term
        if term not in known or isinstance(term, Constant):  # 0.0 and -0.0 are one key
            known[term] = compute(term)
        return known[term]

    def compute(term: Term) -> Tensor:
        dtype = term.dtype if rounded or term.dtype not in FLOATS else torch.float64
        if isinstance(term, Constant):
            return torch.tensor(term.value, dtype=dtype).reshape((1,) * term.rank)
        if isinstance(term, Position):
            return torch.tensor([term.index.constant()], dtype=dtype)
        if isinstance(term, Load):
            raise Unproved("it depends on a tensor that has no part in a quantized layer")
        args = [visit(arg) for arg in term.args]
        if term.name == "ldexp":  # it warns when its first argument is the smaller
            args = list(torch.broadcast_tensors(*args))
        try:
            result: Tensor = args[0] if term.name == "_to_copy" else term.op(*args, **term.kwargs)
        except (RuntimeError, IndexError) as error:
            raise Unproved(f"its {term.name} fails for some values: {error}") from error
        return result.to(dtype)

    result: Tensor = visit(term)
    return result
