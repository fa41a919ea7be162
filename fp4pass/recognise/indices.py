"""Exact arithmetic on all the positions of a tensor at once.

An `Index` is `base + sum(step * digit)`, where each digit runs over `range(size)`. Sums and
multiples of such are of the same form. A quotient or a comparison may not be, and then it raises
`Split`: `cases` refines the digit and starts again. With k in range(64), `k // 16` asks for
k = 16a + b and is then just a; `k % 2 == 0` ends in one case for even k and one for odd.
So the work depends on how intricate the indexing is, and not on the size of the tensor.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from fp4pass.graph.nodes import Unproved

MAX_ATTEMPTS = 1000
T = TypeVar("T")


class Digit(NamedTuple):
    name: str
    size: int


class Split(Exception):
    """A digit, and what to put in its place in each of the cases that together cover it."""

    def __init__(self, digit: Digit, *parts: "Index") -> None:
        self.digit, self.parts = digit, parts

    @staticmethod
    def at(digit: Digit, point: int) -> "Split":
        name, size = digit
        return Split(digit, Index.over(name, point), Index.over(name, size - point) + point)

    @staticmethod
    def every(digit: Digit, period: int) -> "Split":
        name, size = digit
        if size % period:
            return Split.at(digit, size - size % period)
        high, low = Index.over(name + "/", size // period), Index.over(name + "%", period)
        return Split(digit, high * period + low)


@dataclass(frozen=True)
class Index:
    base: int = 0
    steps: tuple[tuple[Digit, int], ...] = ()

    @staticmethod
    def of(base: int, steps: Iterable[tuple[Digit, int]]) -> "Index":
        total: dict[Digit, int] = {}
        for digit, step in steps:
            total[digit] = total.get(digit, 0) + step
        return Index(base, tuple(sorted((d, s) for d, s in total.items() if s and d.size > 1)))

    @staticmethod
    def over(name: str, size: int) -> "Index":
        return Index.of(0, [(Digit(name, size), 1)])

    @property
    def least(self) -> int:
        return self.base + sum(min(0, step * (digit.size - 1)) for digit, step in self.steps)

    @property
    def greatest(self) -> int:
        return self.base + sum(max(0, step * (digit.size - 1)) for digit, step in self.steps)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.base + other, self.steps)
        return Index.of(self.base + other.base, self.steps + other.steps)

    def __mul__(self, factor: int) -> "Index":
        return Index.of(self.base * factor, ((d, step * factor) for d, step in self.steps))

    def __divmod__(self, m: int) -> tuple["Index", "Index"]:
        # Steps are divided towards zero, so that a reversed axis keeps its small negative step.
        rest = Index.of(self.base, ((d, s - _toward_zero(s, m) * m) for d, s in self.steps))
        carry = rest.least // m
        if rest.greatest // m == carry:
            whole = Index.of(carry, ((d, _toward_zero(s, m)) for d, s in self.steps))
            return whole, rest + -carry * m
        for digit, step in rest.steps:
            if digit.size > (period := m // math.gcd(m, step)):
                raise Split.every(digit, period)
        raise rest._split_towards((carry + 1) * m)

    def __floordiv__(self, m: int) -> "Index":
        return divmod(self, m)[0]

    def is_below(self, bound: int) -> bool:
        if self.least < bound <= self.greatest:
            raise self._split_towards(bound)
        return self.greatest < bound

    def constant(self) -> int:
        """Its value, which takes a case for each."""
        self.is_below((self.least + self.greatest + 1) // 2)
        return self.base

    def _split_towards(self, bound: int) -> Split:
        digit, step = max(self.steps, key=lambda pair: abs(pair[1]))
        point = min(max((bound - self.least) // abs(step), 1), digit.size - 1)
        return Split.at(digit, point if step > 0 else digit.size - point)

    def substitute(self, digit: Digit, part: "Index") -> "Index":
        others = Index(self.base, tuple(pair for pair in self.steps if pair[0] != digit))
        return others + part * dict(self.steps).get(digit, 0)


def _toward_zero(a: int, m: int) -> int:
    return a // m if a >= 0 else -(-a // m)


def box(*sizes: int) -> tuple[Index, ...]:
    """Coordinates that run over a whole tensor of this shape."""
    return tuple(Index.over(f"{axis}:", size) for axis, size in enumerate(sizes))


def cases(indices: Sequence[Index], question: Callable[..., T]) -> list[T]:
    """The answers to `question(*indices)` in cases that together cover every value of them."""
    pending, answers = [tuple(indices)], []
    for _ in range(MAX_ATTEMPTS):
        case = pending.pop()
        try:
            answers.append(question(*case))
        except Split as split:
            pending += [tuple(i.substitute(split.digit, p) for i in case) for p in split.parts]
        if not pending:
            return answers
    raise Unproved("its elements are rearranged too irregularly to follow")


def ravel(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major position."""
    position = Index()
    for coordinate, size in zip(coordinates, shape, strict=True):
        position = position * size + coordinate
    return position


def unravel(position: Index, shape: Sequence[int]) -> list[Index]:
    coordinates = []
    for size in reversed(shape):
        position, coordinate = divmod(position, size)
        coordinates.append(coordinate)
    return coordinates[::-1]
