"""Picks a runner for a model, keeps it fit for the model, and lets one answer at a time use it."""

import contextlib
import inspect
import logging
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from fp4pass import torch_private
from fp4pass.generation import adapters
from fp4pass.generation.caching import cache_keyword
from fp4pass.generation.checks import TRIAL_TOKENS, Limit, Trial
from fp4pass.generation.cuda_graphs import Recorder
from fp4pass.generation.layered import LayeredRunner
from fp4pass.generation.runner import Runner
from fp4pass.generation.sampling import Sampler, Sampling
from fp4pass.generation.shadow import Snapshot
from fp4pass.generation.whole import WholeRunner
from fp4pass.kernels.errors import Error
from fp4pass.loading.towers import refuse_media
from fp4pass.options import Options
from fp4pass.preferences import Preferences
from fp4pass.state import QuantLayer

log = logging.getLogger("fp4pass")

_MOST_SAMPLERS = 16


class UnfitError(Error):
    """No runner computes what this model does."""


class Engine:
    """It holds its model weakly. `options` are those of the backend; None compiles nothing."""

    runner: Runner
    _samplers: dict[tuple[int, Sampling, bool], Sampler]

    def __init__(
        self, model: Any, max_length: int, max_batch: int, options: Mapping[str, Any] | None
    ) -> None:
        _check_interface(model)
        adapters.check(model)
        self.max_length, self.max_batch = max_length, max_batch
        self._model, self.options = weakref.ref(model), options
        self._lock = threading.RLock()
        self._answer: object = None  # the one that the cache belongs to
        with _inferring():
            self._build(model)

    def check_lengths(self, prompt: int, new: int) -> None:
        request = f"a prompt of {prompt} tokens and {new} new ones"
        if prompt + new > self.max_length:
            raise Error(f"{request} exceed this decoder's max_length of {self.max_length}")
        limit, name = self._limit, type(self._model()).__name__
        if limit is None or prompt + new - 1 <= limit.position:  # the last token is never read
            return
        if limit.stops:
            raise Error(f"{request} exceed the {limit.position} positions that {name} has")
        if prompt <= limit.position:
            raise Error(
                f"{request} cross position {limit.position}, where {name} starts to encode all "
                "positions differently, so its cache would be stale; stop there, and go on with "
                "all the tokens as a new prompt"
            )

    def begin(self) -> object:
        """Ends any other answer. Returns what the new one is to show for each of its turns."""
        with self._lock, _inferring():
            adapters.check(self._model())
            is_stale = self._snapshot.is_stale() or self.runner.is_stale()
            if is_stale or self._autocast != _autocast(self.runner.device):
                self._build(self._model())
            elif self._snapshot.was_written():
                self.runner.forget()
            self.runner.refresh()
            self._answer = object()
            return self._answer

    @contextlib.contextmanager
    def turn(self, answer: object) -> Iterator[Runner]:
        with self._lock, _inferring(), torch.cuda.device_of(self.runner.tokens):
            if self._answer is not answer:
                raise Error("this decoder has begun another answer; it holds one at a time")
            try:
                yield self.runner
            except BaseException:  # some layers may have taken a step that others have not
                self.runner.forget()
                raise

    def sampler(self, rows: int, sampling: Sampling, seed: int | None) -> Sampler:
        """For a turn. Each is a CUDA graph, so the last few are kept."""
        key = rows, sampling, seed is not None
        sampler = self._samplers.pop(key, None) or Sampler(self.runner, *key)
        self._samplers = dict([*self._samplers.items(), (key, sampler)][-_MOST_SAMPLERS:])
        if sampler.generator is not None and seed is not None:
            sampler.generator.manual_seed(seed)
        return sampler

    def _build(self, model: Any) -> None:
        self._answer, name = None, type(model).__name__
        self._samplers = {}
        length = max(self.max_length, TRIAL_TOKENS)
        options = self.options
        if options is not None and model.device.type == "cuda":
            options = {"mode": "reduce-overhead", **options}
        try:
            self.runner, self._limit = self._layered(model, length, options)
        except Exception as error:  # from the model's own code, which may raise anything
            self.whole_because = _cause(error)
        else:
            self.whole_because = ""
        if self.whole_because:
            log.warning(
                "fp4pass: %s is decoded as a whole, one sequence at a time and with prompts in "
                "eager mode: %s",
                name,
                self.whole_because,
            )
            try:
                self.runner, self._limit = _whole(model, length, options)
            except Exception as error:
                raise UnfitError(
                    f"Decoder cannot run {name}: {_cause(error)}; use its generate()"
                ) from error
        self._snapshot, self._autocast = Snapshot(model), _autocast(model.device)

    def _layered(
        self, model: Any, length: int, options: Mapping[str, Any] | None
    ) -> tuple[Runner, Limit | None]:
        _check_separable(model)
        parsed, recorder = Options.parse(options or {}), None
        if options is not None:
            if parsed.inductor.get("triton.cudagraphs") and model.device.type == "cuda":
                recorder = Recorder(model.device)
            options = {**options, "triton.cudagraphs": False}
        preferences = parsed.preferences.over(_kept_preferences(model))
        runner = LayeredRunner(model, self.max_batch, length, preferences, options, recorder)
        with torch.cuda.device_of(runner.tokens):
            if runner.device.type == "cuda":
                runner.build_kernels()
            trial = Trial(model, "eager")  # others may leave out a soft cap
            limit = trial.limit(length)
            if limit and not limit.stops:
                raise Error(
                    f"it encodes all positions differently from position {limit.position} on"
                )
            trial.check(runner.rehearse(trial))
        return runner, limit


def _whole(
    model: Any, length: int, options: Mapping[str, Any] | None
) -> tuple[Runner, Limit | None]:
    trial = Trial(model)
    runner = WholeRunner(model, length, options)
    trial.check(runner.rehearse(trial))
    return runner, trial.limit(length)


def _check_interface(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, GenerationMixin) or model.config.is_encoder_decoder:  # type: ignore[attr-defined]
        raise UnfitError(f"Decoder takes a causal language model of transformers, not {name}")
    taken = inspect.signature(model.forward).parameters  # type: ignore[attr-defined]
    for argument in ("position_ids", cache_keyword(model), "logits_to_keep"):
        if argument not in taken:
            raise UnfitError(f"{name} takes no {argument}, which Decoder needs; use its generate()")


def _check_separable(model: Any) -> None:
    """What would not hold in a shadow of the model, or be left out by a CUDA graph."""
    if _autocast(model.device):
        raise Error("it runs under autocast")
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        raise Error("it is on several devices")
    for name, module in model.named_modules():
        # transformers' own hooks collect outputs, and do nothing unless those are asked for.
        own = (hook for hook in torch_private.forward_hooks(module) if hook is not refuse_media)
        hooks = (getattr(hook, "__module__", "") for hook in own)
        if "forward" in vars(module) or not all(m.startswith("transformers.") for m in hooks):
            raise Error(f"{name or 'the model'} has a hook, or is split over ranks")


def _kept_preferences(model: nn.Module) -> Preferences:
    """What `load` or `prepack` left with the layers."""
    layers = (module for module in model.modules() if isinstance(module, QuantLayer))
    return Preferences.decode(next((layer.preferences for layer in layers), ""))


def _autocast(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _cause(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def _inferring() -> Iterator[None]:
    """A tensor made under `inference_mode` could not be written to by a later call outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def checked_prompt(prompt: Tensor | Sequence[int], model: Any) -> Tensor:
    """[T] on the CPU. A bad id would otherwise stop the GPU with an assertion."""
    try:
        ids = torch.as_tensor(prompt, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"the prompt must be token ids, not {type(prompt).__name__}") from error
    if ids.numel() == 0:
        raise Error("the prompt is empty")
    if ids.dtype not in (torch.int32, torch.int64) or ids.shape[:-1] not in ((), (1,)):
        raise Error(f"the prompt must be one sequence of ids, not {ids.dtype} {list(ids.shape)}")
    size = len(model.get_input_embeddings().weight)
    if not 0 <= ids.min() <= ids.max() < size:
        raise Error(f"the prompt has a token id outside the model's vocabulary of {size}")
    return ids.flatten().to(torch.int64, copy=True)
