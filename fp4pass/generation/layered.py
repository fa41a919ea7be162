"""The fast runner: each kind of layer is compiled once, and whole passes replay from CUDA graphs.

The model's own code runs, in a shadow whose layers call compiled graphs and whose cache is ours.
A pass takes B sequences of T tokens, and finds out on the device which those are:

    prefill   B = 1, and T is one of a few bucket sizes. One dynamic compilation serves them all
    decode    T = 1, and B is a power of two. Each is compiled on first use, as fusions need a count
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass import torch_private
from fp4pass.fusion.matching import MOST_TOKENS
from fp4pass.generation import layer_cache
from fp4pass.generation.adapters import Adapters
from fp4pass.generation.building import dry_run, once_for_each_kind
from fp4pass.generation.caching import cache_keyword
from fp4pass.generation.checks import TRIAL_TOKENS, Trial, never_waiting
from fp4pass.generation.cuda_graphs import Recorder
from fp4pass.generation.head import Code, Head, head_forward
from fp4pass.generation.layer_cache import Audit, Batch, Slot, SlotCache
from fp4pass.generation.runner import Action, Runner, compiled, upload
from fp4pass.generation.shadow import shadow_of
from fp4pass.integrations import linear_attention
from fp4pass.kernels.errors import Error
from fp4pass.kernels.launchers.arguments import next_power_of_2
from fp4pass.lowering.choice import first_offer
from fp4pass.lowering.problem import Refusal
from fp4pass.lowering.targets import Target, arch_of
from fp4pass.options import Options
from fp4pass.preferences import Preferences
from fp4pass.state import QuantLayer

BUCKETS = (128, 512, 2048, 8192)
_USUAL_CHUNK = 2048
_CPU_CHUNK = MOST_TOKENS + 4  # a count that the fusions take would get a guard
_PASS_COST = 128  # in tokens: what one more pass over the weights is worth
_BYTES_FOR_A_TOKEN = 4 << 20  # of a card's memory, for each token of the largest bucket


class LayeredRunner(Runner):
    def __init__(
        self,
        model: Any,
        max_batch: int,
        max_length: int,
        preferences: Preferences,
        options: Mapping[str, Any] | None,
        recorder: Recorder | None,
    ) -> None:
        """Without `options` nothing is compiled, and without a `recorder` nothing is padded."""
        super().__init__(max_batch, max_length, model.device)
        self._options, self._recorder, self._preferences = options, recorder, preferences
        self._buckets = _buckets(max_length, self.device)
        self._batch = Batch(max_batch, max_length, preferences.encode())
        self._cache = {cache_keyword(model): SlotCache(max_length)}
        self._model = shadow_of(model, layer_cache.ATTENTION)
        self._adapters = Adapters(model, self._model)
        linear_attention.bind(self._model)
        self._slots = _give_slots(self._model, self._batch)
        self._layers, self._head = _Layers(self._model), Head()
        self._head_options = _head_options(model, preferences, options)
        self._passes: dict[tuple[int, int], Action] = {}  # by B and T
        self._step_size = 1  # the B for the prompts that were started last
        self._prefill_code: Callable[..., Any] | None = None
        # Each sequence's row and its real tokens, and the same as the device last got it.
        self._selection = self.lengths.new_zeros((2, max_batch))
        self._selected: tuple[Sequence[int], int] | None = None
        self._prompts: dict[int, Tensor] = {}  # the last of each row whose cache can be trusted

    def start(self, prompts: Sequence[Tensor]) -> None:
        self._prepare_prefill()
        self._step_size = min(next_power_of_2(len(prompts)), self.max_batch)
        for row, prompt in enumerate(prompts):
            self._read(row, prompt)

    def _read(self, row: int, prompt: Tensor) -> None:
        kept = self._reusable(row, prompt)
        self._prompts.pop(row, None)
        self._restart(row, kept)
        upload(self.tokens[row, kept : len(prompt)], prompt[kept:])
        remaining = len(prompt) - kept
        for bucket in chunks(remaining, self._buckets):
            count = min(bucket, remaining)
            remaining -= count
            self._select([row], count)
            if self._recorder:
                self._passes[1, bucket]()
            else:
                self._pass(1, max(count, 2), self._prefill_code)  # Dynamo would specialise on 1
        self._prompts[row] = prompt

    def step(self, rows: Sequence[int]) -> None:
        """A batch that shrinks moves to a smaller graph only if that exists already."""
        if (self._step_size, 1) not in self._passes:
            self._add_step(self._step_size)
        size = min(size for size, tokens in self._passes if tokens == 1 and size >= len(rows))
        self._select(rows, 1)
        self._passes[size, 1]()

    def is_stale(self) -> bool:
        return self._adapters.is_stale()

    def refresh(self) -> None:
        if self._adapters.refresh():
            self.forget()

    def forget(self) -> None:
        self._prompts.clear()

    def repeatable(self, action: Action, generator: torch.Generator | None = None) -> Action:
        return self._recorder.record(action, generator) if self._recorder else action

    def build_kernels(self) -> None:
        """Those of the trial, of a step and of prompts, but for buckets that need much memory."""
        buckets = [size for size in self._buckets if self._recorder and size <= _USUAL_CHUNK]
        self._select([], 0)
        with dry_run():
            for tokens in (*reversed(buckets), TRIAL_TOKENS, 1):
                self._pass(1, tokens, once_for_each_kind(_layer_forward))
        self._layers.code = _layer_forward  # which lets go of the results

    def rehearse(self, trial: Trial) -> Iterator[Tensor]:
        """The logits after the trial's first two tokens, padded to four, and after each other one.

        It raises if the model is not fit for this runner.
        """
        upload(self.tokens[0, : len(trial.tokens)], trial.tokens)
        for positions in ([0, 1, 1, 1], *([at] for at in range(2, len(trial.tokens)))):
            self._select([0], len(set(positions)))
            is_joining = self._head_options is not None and positions == [2]
            joining = self._head.joining(self._model) if is_joining else contextlib.nullcontext()
            with trial.at(positions), self._audited(), joining:
                self._pass(1, len(positions), head=head_forward if len(positions) == 1 else None)
            yield self.logits[0].clone()
        if self._recorder:
            self._select([], 0)
            with never_waiting():
                self._pass(1, TRIAL_TOKENS)
                self._pass(1, 1)

    def _pass(
        self,
        size: int,
        tokens: int,
        code: Callable[..., Any] | None = None,
        head: Code | None = None,
    ) -> None:
        """Runs the selected sequences. Padding repeats a sequence's last token."""
        batch, (rows, counts) = self._batch, self._selection[:, :size]
        batch.rows, batch.counts, batch.starts = rows, counts, self.lengths[rows]
        positions = batch.starts[:, None]
        last: Tensor | int = 1
        if tokens > 1:
            last = (counts - 1).clamp(min=0)
            positions = positions + torch.arange(tokens, device=self.device).clamp(max=last)
        self._layers.code, self._head.code = code or _layer_forward, head
        out = self._model(
            input_ids=self.tokens[rows[:, None], positions],
            position_ids=positions,
            use_cache=True,
            logits_to_keep=last,
            **self._cache,
        )
        self._store(rows, out.logits[:, -1])
        self.lengths.index_add_(0, rows, counts)

    def _compiled_layer(self) -> Callable[..., Any]:
        if self._options is None:
            return _layer_forward
        code = compiled(_layer_forward, self._options)
        # Dynamo keeps a graph for each kind of layer, and there may be as many kinds as layers.
        return torch_private.with_recompile_limit(code, 2 * self._layers.count + 8)

    def _compiled_head(self) -> Code | None:
        if self._head_options is None or not self._head.is_joined:
            return None
        return compiled(head_forward, self._head_options)

    def _add_step(self, size: int) -> None:
        code, head = self._compiled_layer(), self._compiled_head()
        self._select([], 0)  # recording runs it, which must change no sequence
        self._passes[size, 1] = self.repeatable(lambda: self._pass(size, 1, code, head))

    def _prepare_prefill(self) -> None:
        """Compiles for any number of tokens and records every bucket, so no later prompt waits."""
        if self._prefill_code is not None:
            return
        code = self._compiled_layer()
        if self._options is not None:
            # An odd count tells the axes of tokens from all others. Inductor tunes for it, too.
            odd = (
                min(self._buckets[-1], _USUAL_CHUNK if self.device.type == "cuda" else _CPU_CHUNK)
                - 1
            )

            def marking(layer: nn.Module, args: Any, kwargs: Any) -> Any:
                for tensor in torch_private.leaves((args, kwargs)):
                    if isinstance(tensor, Tensor) and odd in tensor.shape:
                        torch_private.allow_dynamic(tensor, tensor.shape.index(odd))
                return code(layer, args, kwargs)

            self._select([], 0)
            self._pass(1, odd, marking)
        if self._recorder:
            self._select([], 0)
            for bucket in reversed(self._buckets):  # the largest sizes the pool
                run = functools.partial(self._pass, 1, bucket)
                self._passes[1, bucket] = self._recorder.record(
                    action=functools.partial(run, code),
                    generator=None,
                    warm_up=functools.partial(run, once_for_each_kind(code)),
                )
        self._prefill_code = code

    def _select(self, rows: Sequence[int], count: int) -> None:
        if self._selected != (rows, count):
            padding = self._selection.shape[1] - len(rows)
            columns = [[*rows, *[self.max_batch] * padding], [count] * len(rows) + [0] * padding]
            upload(self._selection, torch.tensor(columns, device="cpu"))
            self._selected = list(rows), count

    def _reusable(self, row: int, prompt: Tensor) -> int:
        """How many tokens of a prompt that extends the row's last one are in the cache already.

        A prompt that is only repeated is read again, so that it gets the same answer bit for bit.
        """
        last = self._prompts.get(row)
        if last is None or len(prompt) <= len(last) or not torch.equal(prompt[: len(last)], last):
            return 0
        held = self.tokens[row, : int(self.lengths[row])].cpu()
        most = min(len(held), len(prompt) - 1)
        common = int((held[:most] == prompt[:most]).cumprod(0).sum())
        # Going back is not possible in a recurrence, nor in a ring that has come full circle.
        one_way = any(
            slot.states() or (slot.keys is not None and slot.keys.shape[2] < len(held))
            for slot in self._slots
        )
        return 0 if one_way and common < len(held) else common

    def _restart(self, row: int, length: int) -> None:
        self.lengths[row].fill_(length)
        if length == 0 and (states := [s[row] for slot in self._slots for s in slot.states()]):
            torch_private.ZERO_EACH(states)

    @contextlib.contextmanager
    def _audited(self) -> Iterator[None]:
        audits = [Audit() for _ in self._slots]
        for slot, audit in zip(self._slots, audits, strict=True):
            slot.audit = audit
        yield
        for slot, audit in zip(self._slots, audits, strict=True):
            slot.audit = None
            audit.finish()
            if audit.problem and self.device.type == "cuda":
                target, allowed = (
                    Target.of(arch_of(self.device)),
                    self._preferences.allowed_backends,
                )
                if isinstance(refusal := first_offer(audit.problem, target, allowed), Refusal):
                    raise Error(f"its attention has no kernel ({refusal})")


def _layer_forward(layer: Any, args: Any, kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _head_options(
    model: Any, preferences: Preferences, options: Mapping[str, Any] | None
) -> dict[str, Any] | None:
    """The head's graph may have no quantized layer to go by, so it is told what the layers get.

    None if there would be nothing to fuse.
    """
    if options is None or preferences.batch_invariant:
        return None
    is_quantized = any(isinstance(module, QuantLayer) for module in model.modules())
    fusions = Options.parse(options).fusions_for([arch_of(model.device)] if is_quantized else [])
    allowed = preferences.allowed_backends
    return {**options, "fusions": fusions, "allowed_backends": allowed} if fusions else None


def _give_slots(model: nn.Module, batch: Batch) -> list[Slot]:
    slots = []
    for module in model.modules():
        if isinstance(vars(module).get("layer_idx"), int):
            slots.append(Slot(batch))
            vars(module)["layer_idx"] = slots[-1]
    return slots


class _Layers:
    """Makes a shadow's layers run `code(layer, args, kwargs)`, which each pass sets.

    The layers are the members of the outermost lists of modules that have slots in them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.code: Callable[..., Any] = _layer_forward
        self.count = 0
        self._redirect(model)

    def _redirect(self, module: nn.Module) -> None:
        indexes = (vars(inner).get("layer_idx") for inner in module.modules())
        if not isinstance(module, nn.ModuleList) or not any(isinstance(i, Slot) for i in indexes):
            for child in module.children():
                self._redirect(child)
            return
        for position, layer in enumerate(list(module)):
            # A stand-in, as a layer that referred to itself would outlive its decoder.
            module[position] = stand_in = copy.copy(layer)
            stand_in.forward = functools.partial(self._run, layer)
            self.count += 1

    def _run(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.code(layer, args, kwargs)


def _buckets(max_length: int, device: torch.device) -> tuple[int, ...]:
    """A chunk's activations take up to a few hundred KiB a token, which small cards do not have."""
    most = _USUAL_CHUNK
    if device.type == "cuda":
        most = torch.cuda.get_device_properties(device).total_memory // _BYTES_FOR_A_TOKEN
    return (BUCKETS[0], *(size for size in BUCKETS[1:] if size <= min(max_length, most)))


def chunks(tokens: int, buckets: Sequence[int]) -> list[int]:
    """The cheapest buckets that hold the tokens. Only the last is partly filled."""
    *smaller, largest = buckets
    whole, rest = divmod(tokens, largest)
    if rest == 0:
        return [largest] * whole
    ways = [[largest], *([chunks(rest, smaller)] if smaller else [])]
    return [largest] * whole + min(ways, key=lambda way: sum(way) + _PASS_COST * len(way))
