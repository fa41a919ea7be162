"""TensorRT's attention and KV cache layers, behind the interfaces that transformers calls."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicLayer
from transformers.masking_utils import eager_mask

from fp4pass.kernels.errors import Error
from fp4pass.tensorrt import compat, layer_ops

NAME = "fp4pass_tensorrt"
_POSITIONS = ("position_ids", "cache_position")  # tensors that attention is handed and never needs


class UnservedError(Error):
    """TensorRT's attention layer does not compute this model's attention."""


class InPlaceLayer(DynamicLayer):
    """Appends to keys and values of a fixed capacity, of which `length` positions are filled."""

    def __init__(self, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.length, self.is_initialized = length, True

    def get_seq_length(self) -> int:
        return self.length

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.keys = layer_ops.written(self.keys, key_states, self.length)
        self.values = layer_ops.written(self.values, value_states, self.length)
        self.length = self.length + key_states.shape[2]
        return layer_ops.prefix(self.keys, self.length), layer_ops.prefix(self.values, self.length)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [B, heads, T, D] to [B, T, heads, D]. The mask holds any window."""
    tensors = [k for k, v in others.items() if isinstance(v, Tensor) and k not in _POSITIONS]
    if extras := tensors + [name for name in ("softcap", "dropout") if others.get(name)]:
        raise UnservedError(f"it takes {', '.join(extras)}")
    if attention_mask is None or attention_mask.dtype != query.dtype:
        raise UnservedError("it has no mask to add to the scores")
    query = query * (query.shape[3] ** -0.5 if scaling is None else scaling)
    out = layer_ops.attention(query, key, value, attention_mask)
    return out.transpose(1, 2).contiguous(), None  # some callers take a view of it


def check_served(model: Any) -> None:
    """Other reasons show only when the model is called."""
    if not compat.has_attention_layers():
        raise UnservedError("this TensorRT is too old")
    if not (model.is_backend_compatible() or model._supports_sdpa):
        raise UnservedError("the model has only its own")


@contextlib.contextmanager
def implemented_by(name: str, model: Any) -> Iterator[None]:
    before = model.config._attn_implementation
    model.set_attn_implementation(name)
    try:
        if name == NAME and model.config.get_text_config()._attn_implementation != NAME:
            raise UnservedError("the model has only its own")
        yield
    finally:
        model.set_attn_implementation(before)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, eager_mask)  # it is finite, so padded rows give no NaN
