"""From a runner's logits to its next tokens, on the device, with transformers' own processors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from fp4pass.generation.runner import Runner
from fp4pass.kernels.errors import Error


def check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise Error(f"{name} must be a whole number from 1 up, not {value!r}")


def _check_number(name: str, value: Any, wanted: str, fits: Callable[[float], bool]) -> None:
    if not isinstance(value, int | float) or not math.isfinite(value) or not fits(value):
        raise Error(f"{name} must be {wanted}, not {value!r}")


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float

    def __post_init__(self) -> None:
        _check_number("temperature", self.temperature, "a number from 0 up", lambda t: t >= 0)
        _check_number("repetition_penalty", self.repetition_penalty, "above 0", lambda p: p > 0)
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        if self.top_p is not None:
            _check_number("top_p", self.top_p, "above 0 and at most 1", lambda p: 0 < p <= 1)
        if self.min_p is not None:
            _check_number("min_p", self.min_p, "from 0 to 1", lambda p: 0 <= p <= 1)
        if self.temperature == 0 and self._filters():
            raise Error(
                "top_k, top_p and min_p need a temperature above 0; at 0 the answer is greedy"
            )

    def _filters(self) -> list[Any]:
        kinds: tuple[tuple[Any, float | None], ...] = (
            (transformers.TopKLogitsWarper, self.top_k),
            (transformers.TopPLogitsWarper, self.top_p),
            (transformers.MinPLogitsWarper, self.min_p),
        )
        return [kind(setting) for kind, setting in kinds if setting is not None]

    def pick(self, runner: Runner, rows: int, generator: torch.Generator | None) -> Tensor:
        """The next token of each of the first rows."""
        scores = runner.logits[:rows]
        if self.repetition_penalty != 1:
            tokens, lengths = runner.tokens[:rows], runner.lengths[:rows, None]
            is_read = torch.arange(tokens.shape[1], device=runner.device) < lengths
            penalise: Any = transformers.RepetitionPenaltyLogitsProcessor(
                float(self.repetition_penalty)
            )
            scores = penalise(tokens.where(is_read, tokens[:, :1]), scores.float())
        if self.temperature == 0:
            return scores.argmax(-1)
        scores = scores.float() / self.temperature
        for keep in self._filters():
            scores = keep(None, scores)
        return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0]


class Sampler:
    """Picks and appends the next tokens of a runner's first rows, from a CUDA graph if it can."""

    def __init__(self, runner: Runner, rows: int, sampling: Sampling, seeded: bool) -> None:
        self.generator = torch.Generator(runner.device) if seeded else None
        self._tokens = tokens = runner.lengths.new_zeros(rows)
        generator = self.generator

        def pick() -> None:
            runner.append(tokens.copy_(sampling.pick(runner, rows, generator)))

        self._pick = runner.repeatable(pick, generator)

    def __call__(self) -> Tensor:
        self._pick()
        return self._tokens
