"""A decode loop that keeps the GPU busy: a step is queued before the last token is read."""

import inspect
import math
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4pass.backend import backend
from fp4pass.generation.caching import cache_keyword
from fp4pass.kernels.errors import Error
from fp4pass.options import Options


class Decoder:
    """Generates with a causal language model of transformers, one sequence at a time.

    It holds a key/value cache of `max_length` tokens and the compiled step, so that later prompts
    neither allocate nor compile. `options` are those of `torch.compile(backend="fp4pass")`.
    """

    def __init__(
        self, model: Any, max_length: int, *, compile: bool = True, **options: Any
    ) -> None:
        if refusal := refuse_model(model):
            raise Error(refusal)
        _check_count("max_length", max_length)
        self._model, self._max_length = model, max_length
        self._cache = _static_cache(model.config, max_length)
        self._cache_argument = {cache_keyword(model): self._cache}
        self._answer: object = None  # the one that the cache belongs to
        self._step: Callable[..., Tensor] = _next_logits
        if compile:
            options = {
                "mode": "reduce-overhead" if model.device.type == "cuda" else None,
                **options,
            }
            Options.parse(options)
            # Dynamo limits the graphs of one code object, which all decoders would share.
            step = types.FunctionType(_next_logits.__code__.replace(), globals())
            self._step = torch.compile(step, backend=backend, dynamic=False, options=options)
        elif options:
            raise Error(f"{', '.join(options)} can only be given when the step is compiled")

    def generate(
        self,
        prompt: Tensor | Sequence[int],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Collection[int] | None = None,
    ) -> Iterator[int]:
        """The tokens that follow `prompt`, up to and including a stop token.

        It is greedy at temperature 0, and by default stops at the model's end-of-sequence tokens.
        """
        ids = _prompt_ids(prompt, self._model)
        _check_count("max_new_tokens", max_new_tokens)
        if ids.shape[1] + max_new_tokens > self._max_length:
            raise Error(
                f"a prompt of {ids.shape[1]} tokens and {max_new_tokens} new ones exceed "
                f"this decoder's max_length of {self._max_length}"
            )
        pick = _picker(temperature, top_k, top_p)
        if stop_tokens is None:
            ends = self._model.generation_config.eos_token_id
            stop_tokens = [ends] if isinstance(ends, int) else ends or []
        return self._tokens(ids, max_new_tokens, pick, set(map(int, stop_tokens)))

    @torch.no_grad()
    def _tokens(
        self, ids: Tensor, count: int, pick: Callable[[Tensor], Tensor], stops: set[int]
    ) -> Iterator[int]:
        self._answer = answer = object()
        self._cache.reset()
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        token = pick(_next_logits(self._model, self._cache_argument, ids, positions))
        position, arriving = positions[:, -1:], _to_host(token)
        for _ in range(count - 1):
            position = position + 1
            token = pick(self._step(self._model, self._cache_argument, token, position))
            following = _to_host(token)
            yield (arrived := arriving())
            if arrived in stops:
                return
            if self._answer is not answer:
                raise Error("this decoder has begun another answer; it holds one at a time")
            arriving = following
        yield arriving()


def _next_logits(model: Any, cache: dict[str, Any], ids: Tensor, positions: Tensor) -> Tensor:
    out = model(input_ids=ids, position_ids=positions, use_cache=True, logits_to_keep=1, **cache)
    logits: Tensor = out.logits[:, -1]
    return logits


def _to_host(token: Tensor) -> Callable[[], int]:
    """Starts the copy. The result waits for it alone, and not for what is queued after it."""
    if not token.is_cuda:
        return lambda: int(token)
    copy = token.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(token.device).record_event()

    def wait() -> int:
        copied.synchronize()
        return int(copy)

    return wait


def _picker(
    temperature: float, top_k: int | None, top_p: float | None
) -> Callable[[Tensor], Tensor]:
    """[1, vocabulary] to [1, 1], on the device."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
        raise Error(f"temperature must be a number from 0 up, not {temperature!r}")
    filters: list[Any] = []
    if top_k is not None:
        _check_count("top_k", top_k)
        filters.append(TopKLogitsWarper(top_k))
    if top_p is not None:
        if not isinstance(top_p, int | float) or not 0 < top_p <= 1:
            raise Error(f"top_p must be above 0 and at most 1, not {top_p!r}")
        filters.append(TopPLogitsWarper(top_p))
    if temperature == 0:
        if filters:
            raise Error("top_k and top_p need a temperature above 0; at 0 the answer is greedy")
        return lambda logits: logits.argmax(-1, keepdim=True)

    def sample(logits: Tensor) -> Tensor:
        scores = logits.float() / temperature
        for keep in filters:
            scores = keep(None, scores)
        return torch.multinomial(scores.softmax(-1), 1)

    return sample


def _static_cache(config: Any, max_length: int) -> Any:
    from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

    cache = StaticCache(config=config, max_cache_len=max_length)
    # A sliding layer counts in Python, making each step a new graph. The mask keeps the window.
    cache.layers = [
        StaticLayer(max_length) if type(layer) is StaticSlidingWindowLayer else layer
        for layer in cache.layers
    ]
    return cache


def refuse_model(model: Any) -> str | None:
    """Why a `Decoder` cannot take the model, if it cannot."""
    from transformers import GenerationMixin

    name = type(model).__name__
    if not isinstance(model, GenerationMixin) or model.config.is_encoder_decoder:  # type: ignore[attr-defined]
        return f"Decoder takes a causal language model of transformers, not {name}"
    taken = inspect.signature(model.forward).parameters  # type: ignore[attr-defined]
    for argument in ("position_ids", cache_keyword(model), "logits_to_keep"):
        if argument not in taken:
            return f"{name} takes no {argument}, which Decoder needs; use its generate()"
    return None


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise Error(f"{name} must be a whole number from 1 up, not {value!r}")


def _prompt_ids(prompt: Tensor | Sequence[int], model: Any) -> Tensor:
    """[1, T] on the model's device. A bad id would otherwise stop the GPU with an assertion."""
    try:
        ids = torch.as_tensor(prompt)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"the prompt must be token ids, not {type(prompt).__name__}") from error
    if ids.numel() == 0:
        raise Error("the prompt is empty")
    if ids.dtype not in (torch.int32, torch.int64) or ids.shape[:-1] not in ((), (1,)):
        raise Error(f"the prompt must be one sequence of ids, not {ids.dtype} {list(ids.shape)}")
    size = model.get_input_embeddings().num_embeddings
    if not 0 <= ids.min() <= ids.max() < size:
        raise Error(f"the prompt has a token id outside the model's vocabulary of {size}")
    return ids.reshape(1, -1).to(model.device, torch.int64)
