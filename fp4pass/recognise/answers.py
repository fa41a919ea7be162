"""A process-wide cache of what has been proved about slices, refusals included.

The layers of a model repeat the same code, often in graphs of their own. A key must hold all that
its answer depends on, and an answer must not refer to a graph's nodes or tensors.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from fp4pass import torch_private
from fp4pass.graph.nodes import Unproved

MAX_ANSWERS = 1024
T = TypeVar("T")


@dataclass(frozen=True)
class _Question:
    key: Hashable
    find: list[Callable[[], Any]] = field(compare=False)  # emptied, since it holds a whole graph


def get(key: Hashable, find: Callable[[], T]) -> T:
    """The result of `find()`, which runs on real CPU tensors unless the key is in the cache."""
    try:
        answer, refusal = _answer(_Question((key, torch.get_default_dtype()), [find]))
    except RecursionError:  # not cached: it depends on the depth of the caller
        refusal = "it is computed by too long a chain of ops to follow"
    if refusal is not None:
        raise Unproved(refusal)
    result: T = answer
    return result


@functools.lru_cache(MAX_ANSWERS)
def _answer(question: _Question) -> tuple[Any, str | None]:
    try:
        with torch_private.outside_tracing():
            return question.find.pop()(), None
    except Unproved as refusal:
        return None, str(refusal)
