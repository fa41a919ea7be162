"""A choice as the text that an emitted op carries.

"1:direct/16bit 17:cutlass/nvfp4/tiled" has two steps, each with its first token count, backend and
input scheme, and the layout if the backend needs one.

The op branches on the token count itself, so a new length never recompiles. Being an argument, the
plan is part of every cache key. Exported programs store it, so its grammar may only grow.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Projection
from fp4pass.lowering import layouts
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import Choice
from fp4pass.lowering.problem import Backend


class Kernel(NamedTuple):
    backend: Backend
    scheme: str
    layout: str | None


def encode(choice: Choice) -> str:
    return " ".join(
        f"{step.min_tokens}:{step.backend}/{step.scheme}{f'/{step.layout}' if step.layout else ''}"
        for step in choice.steps
    )


@functools.cache
def _decode(plan: str) -> list[tuple[int, Kernel]]:
    steps = []
    for text in plan.split():
        step = re.fullmatch(r"(\d+):(\w+)/(\w+)(?:/(\w+))?", text)
        if step is None or step[2] not in BACKENDS:
            raise Error(f"cannot read the plan {plan!r}; was it made by a newer fp4pass?")
        steps.append((int(step[1]), Kernel(BACKENDS[step[2]], step[3], step[4])))
    return steps


def select(
    plan: str, tokens: int, weights: Sequence[Projection]
) -> tuple[Backend, str, list[Projection]]:
    """For one token or more: the backend, the input scheme, and `weights` as it reads them."""
    backend, scheme, layout = next(k for start, k in reversed(_decode(plan)) if tokens >= start)
    return (
        backend,
        scheme,
        layouts.convert(weights, layout) if layout else layouts.readable(weights),
    )
