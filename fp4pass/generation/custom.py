"""`model.generate(..., custom_generate=fp4pass.generate)`: transformers' call, on our graphs.

transformers turns the generation config into logits processors and stopping criteria. Those run as
they are, between the replays of the model, while the GPU is busy with the last step.
"""

import gc
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.utils import GenerateDecoderOnlyOutput

from fp4pass.generation.caching import cache_keyword
from fp4pass.generation.engine import Engine, checked_prompt
from fp4pass.generation.runner import download
from fp4pass.kernels.errors import Error
from fp4pass.kernels.launchers.arguments import next_power_of_2

_LEAST_LENGTH = 1024
_engines: weakref.WeakKeyDictionary[Any, Engine] = weakref.WeakKeyDictionary()


def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """A decoding method for transformers' `generate` to call, greedy or sampling.

    The cache and the compiled model are kept for later calls, until the model is gone.
    """
    caller = _arguments_of_generate()
    streamer = model_kwargs.pop("streamer", None) or caller.get("streamer")
    try:
        _check_settings(generation_config, caller.get("assistant_model"))
        prompts = _prompts(model, input_ids, model_kwargs)
        loop = _Loop(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
        return loop.run(_engine_for(model, prompts, loop.count, generation_config), prompts)
    finally:
        if streamer is not None:  # also after an error, or its reader would wait for ever
            streamer.end()


def _arguments_of_generate() -> dict[str, Any]:
    """transformers sends the prompt to the streamer, but passes no streamer to a custom method."""
    code, frame = inspect.unwrap(GenerationMixin.generate).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


def _cannot(what: str) -> Error:
    return Error(f"fp4pass.generate does not support {what}; leave out custom_generate for that")


def _check_settings(config: Any, assistant: Any) -> None:
    mode = config.get_generation_mode(assistant)
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        raise _cannot(mode.value.replace("_", " "))
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name):
            raise _cannot(name)
    if config.cache_implementation not in (None, "dynamic", "static", "hybrid"):
        raise _cannot(f"cache_implementation={config.cache_implementation!r}")


def _prompts(model: Any, input_ids: Tensor, model_kwargs: dict[str, Any]) -> list[Tensor]:
    """Each row without its padding."""
    inputs = {name: given for name, given in model_kwargs.items() if given is not None}
    mask = inputs.pop("attention_mask", torch.ones_like(input_ids)).cpu().bool()
    positions, cache = inputs.pop("position_ids", None), inputs.pop(cache_keyword(model), None)
    if others := sorted(inputs.keys() - {"use_cache", "logits_to_keep"}):
        raise _cannot(", ".join(others))
    if getattr(cache, "_is_user_defined", False):
        raise _cannot(f"{cache_keyword(model)}, as it keeps the last conversation's cache itself")
    if mask.shape != input_ids.shape:
        raise Error(f"attention_mask is {list(mask.shape)}, but input_ids {list(input_ids.shape)}")
    if positions is not None and ((positions.cpu() != mask.cumsum(1) - 1) & mask).any():
        raise _cannot("position_ids that do not count the tokens")
    return [
        checked_prompt(row[real], model) for row, real in zip(input_ids.cpu(), mask, strict=True)
    ]


def _engine_for(model: Any, prompts: list[Tensor], count: int, config: Any) -> Engine:
    """The model's last one if it is large enough. It grows in powers of two, so that is rare."""
    length, batch = max(map(len, prompts)) + count, len(prompts)
    options: dict[str, Any] | None = None if config.disable_compile else {}
    engine = _engines.get(model)
    if (
        not engine
        or length > engine.max_length
        or batch > engine.max_batch
        or options != engine.options
    ):
        del engine
        _engines.pop(model, None)
        gc.collect()  # so that the old cache is gone before the new one is made
        length = next_power_of_2(max(length, _LEAST_LENGTH))
        engine = _engines[model] = Engine(model, length, next_power_of_2(batch), options)
    for prompt in prompts:
        engine.check_lengths(len(prompt), count)
    return engine


class _Loop:
    """One call's state, in the terms of transformers' own loop: rows are padded and in step."""

    def __init__(
        self, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
    ) -> None:
        self.ids, self.processors, self.criteria = input_ids, processors, criteria
        self.config, self.streamer = config, streamer
        self.count = config.max_length - input_ids.shape[1]
        self.unfinished = input_ids.new_ones(len(input_ids), dtype=torch.bool)
        wanted = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if wanted and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if wanted and config.output_logits else None
        # Without an end-of-sequence token, transformers lets a row that has stopped go on.
        self.pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)

    def run(self, engine: Engine, prompts: list[Tensor]) -> Any:
        answer, rows = engine.begin(), list(range(len(prompts)))
        with engine.turn(answer) as runner:
            if len(prompts) > runner.max_batch:
                raise _cannot(f"batches for this model ({engine.whole_because})")
            runner.start(prompts)
        for remaining in reversed(range(self.count)):
            with engine.turn(answer):
                tokens = self._extend(runner.logits[: len(prompts)])
                arriving = download(torch.stack((tokens, self.unfinished)))
                if remaining:
                    runner.append(tokens.to(runner.device))
                    runner.step(rows)
            arrived, unfinished = arriving()
            if self.streamer is not None:
                self.streamer.put(torch.tensor(arrived, device="cpu"))
            if not any(unfinished):
                break
            if self.pads and self.scores is None and self.logits is None:
                rows = [row for row in rows if unfinished[row]]
        if not self.config.return_dict_in_generate:
            return self.ids
        outputs: dict[str, Any] = {
            "sequences": self.ids,
            "scores": self.scores,
            "logits": self.logits,
        }
        return GenerateDecoderOnlyOutput(**outputs)

    def _extend(self, logits: Tensor) -> Tensor:
        """Picks a token for each row, and asks the stopping criteria."""
        logits = logits.to(self.ids.device, torch.float32, copy=True)
        scores = self.processors(self.ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if self.config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0]
        else:
            tokens = scores.argmax(-1)
        if self.pads:
            tokens = tokens.where(self.unfinished, self.config._pad_token_tensor)
        self.ids = torch.cat((self.ids, tokens[:, None]), 1)
        self.unfinished = self.unfinished & ~self.criteria(self.ids, self.scores)
        return tokens
