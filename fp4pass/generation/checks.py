"""Whether a runner computes what the model does. That is found by trying, never from a name."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp4pass import torch_private
from fp4pass.generation.shadow import shadow_of
from fp4pass.kernels.errors import Error

aten = torch.ops.aten
TRIAL_TOKENS = 4  # so few that every pass gets the same kernels, whose activations stay in 16 bits
# For the relative error of the logits. Kernels that round differently stay under a third of it.
_BOUNDS = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 1e-3, torch.float64: 1e-3}


class _Watch(torch_private.DispatchMode):
    """Sees each op of a pass. It notes the branches taken on values, and can fix the routing.

    A near tie between two experts is decided by rounding, and changes every later layer. So passes
    that are compared must all take the experts that the first one took.
    """

    def __init__(
        self, routing: list[tuple[int, Tensor]], positions: Sequence[int] | None, noise: float = 0.0
    ) -> None:
        """Without `positions` it fills `routing`. `noise` disturbs the embeddings by that share."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._routing, self._positions, self._noise = routing, positions, noise
        self._routers = iter(routing)
        self.branches: list[bool] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _check_indices(op, args)
        result = op(*args, **(kwargs or {}))
        if isinstance(result, bool) and torch.Tag.data_dependent_output in op.tags:
            self.branches.append(result)
        elif op is aten.where.self and args[0].dim() == 0:  # a branch, spelled for tracing
            self.branches.append(bool(args[0]))
        elif op is aten.topk.default:
            return self._routed(args[0], result)
        elif op is aten.embedding.default and self._noise:
            signs = torch.arange(result.numel(), device=result.device).square().sin().sign()
            return result * (1 + self._noise * signs.view_as(result)).to(result.dtype)
        return result

    def _routed(self, scores: Tensor, found: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        if self._positions is None:
            self._routing.append((scores.shape[-1], found[1]))
            return found
        width, first = next(self._routers, (0, found[1]))
        by_token = first.numel() * len(self._positions) == found[1].numel() * TRIAL_TOKENS
        if width != scores.shape[-1] or not by_token or first.shape[-1] != found[1].shape[-1]:
            return found  # not a router
        indices = first.reshape(TRIAL_TOKENS, -1)[list(self._positions)].view_as(found[1])
        return scores.gather(-1, indices), indices


def _check_indices(op: Any, args: Sequence[Any]) -> None:
    """A GPU would answer a position beyond a table with an assertion that ends the process."""
    pairs: Iterable[tuple[int, Tensor | None]] = ()
    if op is aten.embedding.default:
        pairs = [(len(args[0]), args[1])]
    elif op in (aten.index_select.default, aten.gather.default) and args[0].dim():
        pairs = [(args[0].shape[args[1]], args[2])]
    elif op is aten.index.Tensor and not any(i is not None and i.itemsize == 1 for i in args[1]):
        pairs = zip(args[0].shape, args[1], strict=False)
    for size, index in pairs:
        if index is not None and index.numel() and int(index.max()) >= size:
            raise IndexError(f"index {int(index.max())} is beyond a table of {size}")


@dataclass(frozen=True)
class Limit:
    """The first position that a model lacks, or from which it treats all positions differently."""

    position: int
    stops: bool


class Trial:
    """A few tokens, and what the model makes of them without a cache."""

    def __init__(self, model: Any, attention: str | None = None) -> None:
        self._model, self._attention = model, attention
        size = len(model.get_input_embeddings().weight)
        self.tokens = torch.arange(2, 2 + TRIAL_TOKENS, device="cpu") * size // 7
        self._routing: list[tuple[int, Tensor]] = []
        self.logits = self._uncached(self.tokens, 0, _Watch(self._routing, None))

    def at(self, positions: Sequence[int]) -> Any:
        """The context for a pass over the tokens at these positions."""
        return _Watch(self._routing, positions)

    def check(self, rehearsed: Iterable[Tensor]) -> None:
        """Takes a runner's logits for the last three tokens.

        A model that quantizes its activations amplifies rounding. It is allowed three times what
        a few roundings of its embeddings do to it.
        """
        error = self._distance(torch.stack(list(rehearsed)))
        if error < _BOUNDS[self._model.dtype]:
            return
        noise = max(4 * torch.finfo(self._model.dtype).eps, 1e-4)
        watch = _Watch(self._routing, range(TRIAL_TOKENS), noise)
        if not error < 3 * self._distance(self._uncached(self.tokens, 0, watch)[1:]):
            raise Error(f"its logits with a cache are {error:.1%} off those without one")

    def limit(self, max_length: int) -> Limit | None:
        """Learned positions end, and some RoPE variants change every frequency past a length."""
        low, high, usual = 1, max_length - 1, self._behaviour(1)
        if (last := self._behaviour(high)) == usual:
            return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._behaviour(middle) == usual else (low, middle)
        return Limit(high, stops=last is None)

    def _behaviour(self, position: int) -> list[bool] | None:
        """The branches that a token at this position takes; None if it is beyond a table."""
        watch = _Watch(self._routing, [0])
        try:
            self._uncached(self.tokens[:1], position, watch)
        except IndexError:
            return None
        return watch.branches

    def _uncached(self, tokens: Tensor, first: int, watch: _Watch) -> Tensor:
        """On a new shadow, since a far position can change a model's buffers.

        From the start, the model numbers the positions itself: some do not begin at zero.
        """
        model = shadow_of(self._model, self._attention)
        ids = tokens[None].to(model.device)
        positions = torch.arange(first, first + len(tokens), device=model.device)[None]
        with watch:
            out = model(input_ids=ids, position_ids=positions if first else None, use_cache=False)
        logits: Tensor = out.logits[0].to(model.device)
        return logits

    def _distance(self, logits: Tensor) -> float:
        """The largest over the tokens. A logit of minus infinity is a token that is ruled out."""
        ours, theirs = (
            x.float().nan_to_num(torch.nan, neginf=0) for x in (logits, self.logits[1:])
        )
        return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)).max())


@contextlib.contextmanager
def never_waiting() -> Iterator[None]:
    """Raises if the host waits for the GPU in here, which a CUDA graph cannot record."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    for warning in caught:
        if "called a synchronizing" in str(warning.message):
            raise Error(f"it waits for the GPU at {warning.filename}:{warning.lineno}")
