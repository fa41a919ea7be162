"""A choice as the text that an emitted op carries.

"1:direct/16bit 17:cutlass/nvfp4/tiled" has two steps, each with its first token count, backend and
input scheme, and the layout if the backend needs one. A last "@16" means in batches of 16.

The op branches on the token count itself, so a new length never recompiles. Being an argument, the
plan is part of every cache key. Exported programs store it, so its grammar may only grow.
"""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Projection
from fp4pass.lowering import emulation, layouts
from fp4pass.lowering.backend import Backend
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import Choice, Step
from fp4pass.lowering.problem import Offer


class Stage(NamedTuple):
    """One step of a plan, as read back from the text."""

    tokens: range
    backend: Backend
    scheme: str
    layout: str | None
    batch: int | None

    def reading(self, weights: Sequence[Projection]) -> list[Projection]:
        """`weights` in the layout that this step's kernel reads, converted if need be."""
        return layouts.convert(weights, self.layout) if self.layout else layouts.readable(weights)

    def over_batches(self, run: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """`run(*rows)`, in padded batches of one size if the plan asks for that."""
        if self.batch is None:
            return run(*rows)
        tokens = len(rows[0])
        # Integers are expert ids, and -1 is no expert.
        padded = (
            F.pad(t, (0, 0, 0, -tokens % self.batch), value=0 if t.is_floating_point() else -1)
            for t in rows
        )
        batches = zip(*(t.contiguous().split(self.batch) for t in padded), strict=True)
        return torch.cat([run(*batch) for batch in batches])[:tokens]


def encode(choice: Choice) -> str:
    return " ".join(
        f"{step.min_tokens}:{step.backend}/{step.scheme}"
        + (f"/{step.layout}" if step.layout else "")
        + (f"@{step.batch}" if step.batch else "")
        for step in choice.steps
    )


def of_one(backend: str, offer: Offer) -> str:
    """The plan that runs one offer at every token count."""
    return encode(
        Choice((Step(1, backend, emulation.label(offer), offer.evidence, offer.layout),), ())
    )


@functools.cache
def _decode(plan: str) -> list[Stage]:
    stages, end = [], sys.maxsize
    for text in reversed(plan.split()):
        step = re.fullmatch(r"(\d+):(\w+)/(\w+)(?:/(\w+))?(?:@(\d+))?", text)
        if step is None or step[2] not in BACKENDS:
            raise Error(f"cannot read the plan {plan!r}; was it made by a newer fp4pass?")
        start, batch = int(step[1]), int(step[5]) if step[5] else None
        stages.append(Stage(range(start, end), BACKENDS[step[2]], step[3], step[4], batch))
        end = start
    return stages


def select(plan: str, tokens: int) -> Stage:
    """The plan's step for this many tokens, which must be at least one."""
    return next(stage for stage in _decode(plan) if tokens in stage.tokens)
