"""The runner for a model that cannot be cut into layers: one sequence, and the step as one graph.

Prompts are read in eager mode, into transformers' static cache.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from fp4pass.generation.caching import cache_keyword
from fp4pass.generation.checks import Trial
from fp4pass.generation.runner import Runner, compiled, upload


class WholeRunner(Runner):
    def __init__(self, model: Any, max_length: int, options: Mapping[str, Any] | None) -> None:
        """Without `options` nothing is compiled."""
        super().__init__(1, max_length, model.device)
        self._model = weakref.ref(model)  # the engine of a `custom_generate` must not keep it alive
        self._cache = StaticCache(config=model.config, max_cache_len=max_length)
        # A sliding layer counts in Python, making each step a new graph. The mask keeps the window.
        self._cache.layers = [
            StaticLayer(max_length) if type(layer) is StaticSlidingWindowLayer else layer
            for layer in self._cache.layers
        ]
        self._cache_argument = {cache_keyword(model): self._cache}
        self._step = _next_logits if options is None else compiled(_next_logits, options)
        self._training = weakref.WeakSet[nn.Module]()

    def start(self, prompts: Sequence[Tensor]) -> None:
        (prompt,), model = prompts, self._model()
        assert model is not None
        self._training = weakref.WeakSet(module for module in model.modules() if module.training)
        self._cache.reset()
        self.lengths.zero_()
        upload(self.tokens[0, : len(prompt)], prompt)
        self._advance(len(prompt), _next_logits)

    def step(self, rows: Sequence[int]) -> None:
        self._advance(1, self._step)

    def rehearse(self, trial: Trial) -> Iterator[Tensor]:
        """The logits after the trial's first two tokens, and after each of the others."""
        with trial.at([0, 1]):
            self.start([trial.tokens[:2]])
        yield self.logits[0].clone()
        upload(self.tokens[0, : len(trial.tokens)], trial.tokens)
        for position in range(2, len(trial.tokens)):
            with trial.at([position]):
                self._advance(1, _next_logits)
            yield self.logits[0].clone()

    def _advance(self, count: int, forward: Callable[..., Tensor]) -> None:
        positions = self.lengths[:1, None] + torch.arange(count, device=self.device)
        ids = self.tokens[:1].gather(1, positions)
        with _evaluating(list(self._training)):
            logits = forward(self._model(), self._cache_argument, ids, positions)
        self._store(self.lengths.new_zeros(1), logits)
        self.lengths += count


@contextlib.contextmanager
def _evaluating(training: Sequence[nn.Module]) -> Iterator[None]:
    """Turns dropout off. PEFT leaves it on in a new adapter, even in a model in eval mode."""
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _next_logits(model: Any, cache: dict[str, Any], ids: Tensor, positions: Tensor) -> Tensor:
    out = model(input_ids=ids, position_ids=positions, use_cache=True, logits_to_keep=1, **cache)
    logits: Tensor = out.logits[:, -1]
    return logits
