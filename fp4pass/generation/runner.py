"""What the decode loop needs of a model: to read a prompt, and to take a step."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4pass.backend import backend

Action = Callable[[], None]


class Runner:
    """Holds a cache with a row for each sequence. All that changes stays on the device.

    Row r has read `tokens[r, :lengths[r]]`, and `logits[r]` are for the next token. Once that
    is chosen and put in `tokens`, `step` reads it. One spare row at the end stands for padding.
    """

    logits: Tensor  # from the first pass on

    def __init__(self, max_batch: int, max_length: int, device: torch.device) -> None:
        self.max_batch, self.max_length, self.device = max_batch, max_length, device
        self.lengths = torch.zeros(max_batch + 1, dtype=torch.int64, device=device)
        self.tokens = self.lengths.new_zeros((max_batch + 1, max_length + 1))

    def start(self, prompts: Sequence[Tensor]) -> None:
        """Reads a prompt into each of the first rows. They are on the CPU."""
        raise NotImplementedError

    def step(self, rows: Sequence[int]) -> None:
        raise NotImplementedError

    def is_stale(self) -> bool:
        """Whether it cannot follow the adapters that the model has switched to."""
        return False

    def refresh(self) -> None:
        """Takes up the model's active adapters, for the prompts that follow."""

    def forget(self) -> None:
        """After this, no prompt relies on what the cache holds."""

    def repeatable(self, action: Action, generator: torch.Generator | None = None) -> Action:
        """`action`, or the replay of a CUDA graph of it. Making that runs it once.

        `generator` is the one that it draws from, if not torch's default.
        """
        return action

    def append(self, tokens: Tensor) -> None:
        """Gives each of the first rows the token for its next step."""
        rows = len(tokens)
        self.tokens[:rows].scatter_(1, self.lengths[:rows, None], tokens[:, None])

    def _store(self, rows: Tensor, logits: Tensor) -> None:
        logits = logits.to(self.device)
        if not hasattr(self, "logits"):
            self.logits = logits.new_zeros((self.max_batch + 1, logits.shape[1]))
        self.logits.index_copy_(0, rows, logits)


def compiled(function: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    """Dynamo limits the graphs of one code object, so each use gets a copy of the function."""
    own = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(own, backend=backend, dynamic=False, options=dict(options))


def upload(target: Tensor, values: Tensor) -> None:
    """Copies from the CPU without waiting for what is queued."""
    target.copy_(values.pin_memory() if target.is_cuda else values, non_blocking=True)


def download(values: Tensor) -> Callable[[], list[Any]]:
    """Starts a copy to the CPU. The result waits for it alone, and not for what is queued later."""
    if not values.is_cuda:
        return values.clone().tolist
    copy = values.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def wait() -> list[Any]:
        copied.synchronize()
        return copy.tolist()

    return wait
