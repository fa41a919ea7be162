"""The layered runner's cache and attention, behind the interfaces that transformers' layers call.

Layers of one kind can share a graph only if nothing in it depends on which layer runs. A layer
finds its cache by its `layer_idx`, so in the shadow model that attribute is a `Slot`: not a number,
but the layer's own state. A layer that computes with its index fails on one, and is noticed.

There is no mask. The model is handed a `Window` in its place, and lengths stay on the device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from fp4pass import torch_private
from fp4pass.integrations.linear_attention import Continued, HeldState
from fp4pass.kernels.errors import Error
from fp4pass.lowering.problem import Sizes
from fp4pass.ops import cached_attention

ATTENTION = "fp4pass"  # the name of the attention implementation
_POSITIONS = ("position_ids", "cache_position")  # tensors that attention is handed and never needs


@dataclass(eq=False)
class Batch:
    """What all slots share: the sizes of the cache, and the sequences that are being run."""

    max_batch: int
    max_length: int
    preferences: str
    # Each [B], as the op `cached_attention` describes them.
    rows: Tensor = field(init=False)
    starts: Tensor = field(init=False)
    counts: Tensor = field(init=False)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """[max_batch, *shape]. Its sizes are dynamic, so that compiled code serves any cache."""
        tensor = torch.zeros((self.max_batch, *shape), dtype=dtype, device=device)
        torch_private.allow_dynamic(tensor, 0)
        return tensor


class State(HeldState):
    """A convolution's last inputs or a recurrence's state, for every row."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.preferences = batch, batch.preferences
        self.held: Tensor | None = None

    @property
    def rows(self) -> Tensor:  # type: ignore[override]
        return self.batch.rows

    @property
    def counts(self) -> Tensor:  # type: ignore[override]
        return self.batch.counts

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.held is None:
            self.held = self.batch.allocate(shape, dtype, device)
        return self.held


class Slot:
    """One layer's part of the cache. Each tensor is made when the layer first shows its shape."""

    record_past = False

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.keys: Tensor | None = None
        self.values: Tensor | None = None
        self.conv_states, self.recurrent_states = [State(batch)], [State(batch)]
        self.audit: Audit | None = None

    def states(self) -> list[Tensor]:
        """Those that a new sequence must find at zero."""
        both = (*self.conv_states, *self.recurrent_states)
        return [state.held for state in both if state.held is not None]

    def __eq__(self, other: object) -> bool:
        if self.audit is not None:
            raise Error("a layer depends on its own index")
        return self is other

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = object.__hash__


@dataclass
class Audit:
    """Follows a slot through one trial pass: it must attend once, to just what it was given."""

    given: tuple[Tensor, Tensor] | None = None
    problem: Sizes | None = None  # of its attention, once that has run

    def update(self, key: Tensor, value: Tensor) -> None:
        if self.given is not None:
            raise Error("a layer writes to its cache twice")
        self.given = key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        if self.problem or not self.given or self.given[0] is not key or self.given[1] is not value:
            raise Error("a layer attends to something other than the keys and values it cached")
        heads_last = [x.transpose(1, 2) for x in (query, key, value)]
        self.problem = cached_attention.sizes(*heads_last)

    def finish(self) -> None:
        if self.given and not self.problem:
            raise Error("a layer does not attend through transformers' attention interface")


class _Layers:
    def __getitem__(self, slot: Slot) -> Slot:
        return slot


class SlotCache:
    """What the model is given as its cache. All state is in the slots.

    It lacks on purpose what would need a length on the host, such as `get_seq_length`.
    """

    is_compileable = True
    layers = _Layers()

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length

    def get_query_offset(self, layer_idx: object = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: object) -> tuple[int, int]:
        return self._max_length, 0

    def update(
        self, key: Tensor, value: Tensor, slot: Slot, *args: Any, **unused: Any
    ) -> tuple[Tensor, Tensor]:
        """Writes nothing: attention does, once it has read what a ring would lose."""
        if slot.audit is not None:
            slot.audit.update(key, value)
        return key, value

    def has_previous_state(self, layer_idx: object = None, state_idx: object = None) -> bool:
        return True  # at first, one of zeros

    def is_recording_past(self, slot: Slot) -> bool:
        return slot.record_past

    def get_recurrent_states_to_keep(self, slot: Slot) -> int:
        return 0

    def increase_count(self, slot: Slot, state_idx: int) -> None:
        """The runner counts each sequence's tokens."""

    def get_conv_state(self, slot: Slot, state_idx: int = 0) -> State:
        return slot.conv_states[state_idx]

    def get_recurrent_state(self, slot: Slot, state_idx: int = 0) -> State:
        return slot.recurrent_states[state_idx]

    def update_conv_state(
        self, x: Tensor, slot: Slot, state_idx: int = 0, **unused: Any
    ) -> Continued:
        return Continued(x, slot.conv_states[state_idx])

    def update_recurrent_state(self, state: object, slot: Slot) -> None:
        if state is not slot.recurrent_states[0]:
            raise Error("a layer has a recurrence that is not the gated delta rule")


@dataclass(frozen=True)
class Window:
    """Stands for a causal mask in which a token sees this many positions; zero is all."""

    size: int


def _window(
    mask_function: Callable[..., Tensor],
    kv_length: int,
    local_size: int | None = None,
    **unused: Any,
) -> Window | None:
    """Tries the model's mask on all keys, for queries from first to last.

    Any other kind of mask gives None, which is no fault until a layer uses it.
    """
    size = local_size if local_size and local_size < kv_length else 0
    key = torch.arange(kv_length, device="cpu")
    query = key[[0, 1, size, kv_length // 2, -1], None]
    expected = (key <= query) & (query - key < (size or kv_length))
    is_window = torch.equal(mask_function(key[0], key[0], query, key), expected)
    return Window(size) if is_window else None


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [B, heads, T, D] to [B, T, heads, D], as transformers' attention functions do."""
    slot: Slot = module.layer_idx
    batch = slot.batch
    if not isinstance(attention_mask, Window):
        raise Error("a mask is neither causal nor a sliding window")
    if slot.audit is not None:
        slot.audit.attend(query, key, value)
        tensors = [k for k, v in others.items() if isinstance(v, Tensor) and k not in _POSITIONS]
        if tensors:
            raise Error(f"its attention takes {', '.join(tensors)}")
    if slot.keys is None or slot.values is None:
        slots = attention_mask.size or batch.max_length
        shapes = ((x.shape[1], slots, x.shape[3]) for x in (key, value))
        slot.keys, slot.values = (batch.allocate(s, key.dtype, key.device) for s in shapes)
        for cache in (slot.keys, slot.values):
            torch_private.allow_dynamic(cache, 2)
    out = torch.ops.fp4pass.cached_attention.default(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        *(slot.keys, slot.values, batch.rows, batch.starts, batch.counts, s_aux),
        query.shape[3] ** -0.5 if scaling is None else scaling,
        *(softcap or 0.0, attention_mask.size, batch.preferences),
    )
    return out, None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _window)
