"""A decode loop that keeps the GPU busy: a step is queued before the last tokens are read."""

import operator
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from fp4pass.generation import adapters
from fp4pass.generation.engine import Engine, checked_prompt
from fp4pass.generation.runner import download
from fp4pass.generation.sampling import Sampling, check_count
from fp4pass.kernels.errors import Error
from fp4pass.options import Options

Prompt = Tensor | Sequence[int]


class Decoder:
    """Generates with a causal language model of transformers, which may have LoRA adapters.

    It holds a KV cache for `max_batch` sequences of `max_length` tokens, and the compiled model, so
    that later prompts neither allocate nor compile. `options` are those of
    `torch.compile(backend="fp4pass")`. The model is not changed.
    """

    def __init__(
        self,
        model: Any,
        max_length: int,
        *,
        max_batch: int = 1,
        compile: bool = True,
        **options: Any,
    ) -> None:
        check_count("max_length", max_length)
        check_count("max_batch", max_batch)
        if options and not compile:
            raise Error(f"{', '.join(options)} can only be given when the step is compiled")
        Options.parse(options)
        self._model = adapters.unwrapped(model)
        self._engine = Engine(self._model, max_length, max_batch, options if compile else None)

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Collection[int] | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The tokens that follow `prompt`, up to and including a stop token.

        It is greedy at temperature 0, and by default stops at the model's end-of-sequence tokens.
        """
        sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
        pairs = self._start([prompt], max_new_tokens, sampling, stop_tokens, seed)
        return (token for _, token in pairs)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Collection[int] | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[tuple[int, int]]:
        """Pairs of a prompt's index and its next token. Each answer stops on its own.

        The prompts may have any lengths. They run `max_batch` at a time.
        """
        listed = list(prompts) if isinstance(prompts, Iterable) else [0]
        if any(isinstance(p, int) or getattr(p, "ndim", 1) == 0 for p in listed):
            raise Error("prompts must be a list of prompts, each a sequence of token ids")
        sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
        return self._start(listed, max_new_tokens, sampling, stop_tokens, seed)

    def _start(
        self,
        prompts: Sequence[Prompt],
        count: int,
        sampling: Sampling,
        stop_tokens: Collection[int] | None,
        seed: int | None,
    ) -> Iterator[tuple[int, int]]:
        """Checks the whole request before anything runs."""
        check_count("max_new_tokens", count)
        checked = []
        for index, prompt in enumerate(prompts):
            try:
                checked.append(checked_prompt(prompt, self._model))
                self._engine.check_lengths(len(checked[-1]), count)
            except Error as error:
                raise Error(f"prompt {index}: {error}") if len(prompts) > 1 else error from None
        if not isinstance(seed, int | None):
            raise Error(f"seed must be a whole number, not {seed!r}")
        if stop_tokens is None:
            stop_tokens = self._model.generation_config.eos_token_id
        return self._tokens(checked, count, sampling, _token_set(stop_tokens), seed)

    def _tokens(
        self,
        prompts: Sequence[Tensor],
        count: int,
        sampling: Sampling,
        stops: set[int],
        seed: int | None,
    ) -> Iterator[tuple[int, int]]:
        engine, seeds = self._engine, None if seed is None else random.Random(seed)
        answer, size = engine.begin(), engine.runner.max_batch
        for first in range(0, len(prompts), size):
            group = prompts[first : first + size]
            with engine.turn(answer) as runner:
                own_seed = None if seeds is None else seeds.getrandbits(63)
                pick = engine.sampler(len(group), sampling, own_seed)
                runner.start(group)
            active = list(range(len(group)))
            for remaining in reversed(range(count)):
                with engine.turn(answer):
                    arriving = download(pick())
                    if remaining:
                        runner.step(active)
                tokens = arriving()
                yield from ((first + row, tokens[row]) for row in active)
                if not (active := [row for row in active if tokens[row] not in stops]):
                    break


def _token_set(tokens: Any) -> set[int]:
    """From none, one or several."""
    if tokens is None or isinstance(tokens, int):
        return set() if tokens is None else {tokens}
    try:
        return set(map(operator.index, tokens.flatten() if isinstance(tokens, Tensor) else tokens))
    except TypeError as error:
        raise Error(f"stop_tokens must be token ids, not {tokens!r}") from error
