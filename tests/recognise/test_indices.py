"""The index arithmetic against brute force."""

import itertools
import random

import pytest

from fp4pass.recognise.indices import box, cases, ravel, unravel

pytestmark = pytest.mark.quick


def values(*indices):
    digits = sorted({digit for index in indices for digit, _ in index.steps})
    for point in itertools.product(*(range(digit.size) for digit in digits)):
        at = dict(zip(digits, point, strict=True))
        yield tuple(i.base + sum(step * at[digit] for digit, step in i.steps) for i in indices)


@pytest.mark.parametrize("seed", range(40))
def test_cases_cover_every_position_once_and_rightly(seed):
    rng = random.Random(seed)
    n, k, m = (rng.randint(1, 20) for _ in range(3))
    a, b, base, bound = (rng.randint(-9, 20) for _ in range(4))

    def question(row, column):
        index = row * a + column * b + base
        return index.is_below(bound), (row, column, *divmod(index, m))

    found = [(*v, below) for below, indices in cases(box(n, k), question) for v in values(*indices)]
    points = [(r, c, r * a + c * b + base) for r in range(n) for c in range(k)]
    assert sorted(found) == [(r, c, *divmod(i, m), i < bound) for r, c, i in points]


def test_the_number_of_cases_does_not_depend_on_the_size():
    def regroup(row, column):
        return unravel(ravel((row, column), (10**6, 10**6)), (10**12 // 32, 16, 2))[2].constant()

    assert sorted(cases(box(10**6, 32 * 10**4), regroup)) == [0, 1]
