"""A choice as the text that an emitted op carries, such as "1:direct/16bit 17:triton/16bit".

The op branches on the token count itself, so a new length never recompiles. Being an argument, the
plan is part of every cache key. Exported programs store it, so its grammar may only grow.
"""

import functools
import re

from fp4pass.kernels.errors import Error
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import Choice
from fp4pass.lowering.problem import Backend


def encode(choice: Choice) -> str:
    return " ".join(f"{step.min_tokens}:{step.backend}/{step.scheme}" for step in choice.steps)


@functools.cache
def _decode(plan: str) -> list[tuple[int, Backend, str]]:
    steps = []
    for text in plan.split():
        step = re.fullmatch(r"(\d+):(\w+)/(\w+)", text)
        if step is None or step[2] not in BACKENDS:
            raise Error(f"cannot read the plan {plan!r}; was it made by a newer fp4pass?")
        steps.append((int(step[1]), BACKENDS[step[2]], step[3]))
    return steps


def select(plan: str, tokens: int) -> tuple[Backend, str]:
    """The backend and input scheme for one token or more."""
    return next((b, scheme) for start, b, scheme in reversed(_decode(plan)) if tokens >= start)
