"""A transformers causal language model as a pure function, with the KV cache passed in and out."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from fp4pass.generation.caching import cache_keyword
from fp4pass.integrations import linear_attention
from fp4pass.kernels.errors import Error
from fp4pass.tensorrt import compat
from fp4pass.tensorrt.program import Names, trace

_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
_RECURRENT_LAYERS = ("linear_attention",)
_OTHERWISE = "torch.compile without TensorRT runs this model"


@dataclass(frozen=True)
class Limits:
    """The largest inputs that the engine takes. TensorRT sets memory aside for them."""

    max_batch: int = 4
    max_tokens: int = 512  # in one call
    max_cache: int = 4096  # tokens already in the cache

    @property
    def max_length(self) -> int:
        return self.max_cache + self.max_tokens

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 2 if name == "max_cache" else 1
            if type(value) is not int or value < least:
                raise Error(f"{name} must be an integer of at least {least}, not {value!r}")

    @staticmethod
    def of(example_args: Sequence[Any], dynamic_shapes: Any, given: Mapping[str, int]) -> "Limits":
        """Each limit from `given`, else from the maxima of `input_ids`' Dims, else the default.

        A default grows to fit the example.
        """
        found = {}
        ids = example_args[0] if example_args else torch.empty(1, 1)
        if not isinstance(ids, Tensor) or ids.dim() != 2:
            raise Error("a language model's first example argument is input_ids [batch, tokens]")
        if isinstance(dynamic_shapes, Mapping):
            dims = dynamic_shapes.get("input_ids")
        else:
            dims = dynamic_shapes[0] if dynamic_shapes else None
        by_axis = dims if isinstance(dims, Mapping) else dict(enumerate(dims or ()))
        for axis, name in enumerate(("max_batch", "max_tokens")):
            bound = getattr(by_axis.get(axis), "max", None)
            default = max(getattr(Limits, name), ids.shape[axis])
            found[name] = bound if isinstance(bound, int) else default
        return Limits(**{**found, **given})


def is_causal_lm(model: nn.Module) -> bool:
    generates = getattr(model, "can_generate", None)
    return callable(generates) and generates() and not model.config.is_encoder_decoder  # type: ignore[union-attr]


class _Slot(NamedTuple):
    """Where a tensor lies in a transformers cache."""

    layer: int
    attribute: str
    entry: int | None = None  # a recurrent layer holds its states, of fixed size, in dictionaries

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.attribute.removesuffix('s')}{self.entry or ''}"

    @property
    def grows(self) -> bool:
        return self.entry is None

    def get(self, cache: Any) -> Tensor:
        held = getattr(cache.layers[self.layer], self.attribute)
        return held if self.entry is None else held[self.entry]  # type: ignore[no-any-return]

    def put(self, cache: Any, tensor: Tensor) -> None:
        layer = cache.layers[self.layer]
        value: Any = tensor
        if self.entry is not None:  # the model overwrites these
            value = getattr(layer, self.attribute) | {self.entry: tensor.clone()}
        setattr(layer, self.attribute, value)


def _slots(cache: Any) -> Iterator[_Slot]:
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            yield from (_Slot(number, "keys"), _Slot(number, "values"))
        for attribute in ("conv_states", "recurrent_states"):
            states = getattr(layer, attribute, {})
            yield from (_Slot(number, attribute, i) for i in states if states[i] is not None)


class _Step(nn.Module):
    """One call of the model on flat tensors. An eager call beforehand finds its cache's tensors."""

    def __init__(self, model: Any, ids: Tensor, in_place: bool) -> None:
        from transformers import DynamicCache, DynamicLayer

        super().__init__()
        self.fp4pass_root = model  # torch_private.module_path drops this name
        self.cache: Any = DynamicCache(config=model.config)
        for number, layer in enumerate(self.cache.layers):
            if getattr(layer, "is_sliding", False):  # keep all of the past; the mask has the window
                self.cache.layers[number] = DynamicLayer()
        self.keyword, self.in_place = cache_keyword(model), in_place
        model(input_ids=ids, use_cache=True, **{self.keyword: self.cache})
        self.slots = list(_slots(self.cache))
        if not any(slot.attribute == "keys" for slot in self.slots):
            raise Error(f"{type(model).__name__} fills no key/value cache; {_OTHERWISE}")

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, past: list[Tensor]
    ) -> list[Tensor]:
        from fp4pass.tensorrt.attention import InPlaceLayer

        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        keys = {slot.layer: x for slot, x in zip(self.slots, past, strict=True) if slot.grows}
        if self.in_place:
            cached = mask.shape[1] - ids.shape[1]
            torch._check(cached >= 0)
            for number in keys:
                cache.layers[number] = InPlaceLayer(cached)
        else:
            cached = next(iter(keys.values())).shape[2]
            # The mask's length is the sum of two others, which a Dim cannot say.
            mask = mask.index_select(1, torch.arange(cached + ids.shape[1], device=mask.device))
        for layer in cache.layers:
            if hasattr(layer, "cumulative_length_linear"):  # a recurrent layer's count of tokens
                layer.cumulative_length_linear = ids.new_full((), cached)
        for slot, tensor in zip(self.slots, past, strict=True):
            slot.put(cache, tensor)
        output = self.fp4pass_root(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            use_cache=True,
            return_dict=True,
            **{self.keyword: cache},
        )
        return [output.logits, *(slot.get(cache) for slot in self.slots)]


def trace_decoder(model: Any, limits: Limits, in_place: bool) -> tuple[ExportedProgram, Names]:
    from fp4pass.tensorrt import attention  # which imports transformers

    if in_place and not compat.has_attention_layers():
        raise Error(
            "static_cache needs a TensorRT with the KV cache layer, such as TensorRT-RTX 1.5"
        )
    with linear_attention.bound(model), torch.no_grad():
        _check_layers(model, limits)
        try:
            attention.check_served(model)
            with attention.implemented_by(attention.NAME, model):
                return _trace(model, limits, in_place)
        except attention.UnservedError as reason:
            hint = f"attention is plain matmuls, not TensorRT's attention layer: {reason}"
        with attention.implemented_by("eager", model):
            exported, names = _trace(model, limits, in_place)
    return exported, replace(names, hints=[hint])


def _trace(model: Any, limits: Limits, in_place: bool) -> tuple[ExportedProgram, Names]:
    total = "cached + tokens" if limits.max_tokens > 1 else "cached + 1"
    ranges = {
        "batch": (1, limits.max_batch),
        "tokens": (1, limits.max_tokens),
        "cached": (0, limits.max_cache),
        total: (1, limits.max_length),
    }
    dims = {
        name: Dim(f"size_{number}", min=low, max=high) if low < high else Dim.STATIC
        for number, (name, (low, high)) in enumerate(ranges.items())
    }
    # In these cases torch guards on strides in terms that it cannot prove.
    if in_place:
        dims[total] = Dim.DYNAMIC(max=limits.max_length)
    elif limits.max_tokens == 1:
        dims["cached"] = Dim.DYNAMIC(max=limits.max_cache + 1)
    # Tracing takes a size of 0 or 1 for a constant.
    batch, tokens, cached = min(2, limits.max_batch), min(3, limits.max_tokens), 2

    def ones(length: int) -> Tensor:
        return torch.ones(batch, length, dtype=torch.int64, device=model.device)

    step = _Step(model, ones(cached), in_place)
    past, axes = [], [{0: "batch", 1: name} for name in ("tokens", total, "tokens")]
    for slot in step.slots:
        tensor = slot.get(step.cache)
        if slot.grows and in_place:
            tensor = F.pad(tensor, (0, 0, 0, limits.max_length - cached))
        past.append(tensor.contiguous().clone())
        axes.append({0: "batch", 2: "cached"} if slot.grows and not in_place else {0: "batch"})
    shapes = [{axis: dims[name] for axis, name in names.items()} for names in axes]
    args = (ones(tokens), ones(cached + tokens), ones(tokens), past)
    exported = trace(step, args, (*shapes[:3], shapes[3:]))
    inputs = ["input_ids", "attention_mask", "position_ids"]
    inputs += [f"past_key_values.{slot.name}" for slot in step.slots]
    outputs = ["logits", *(f"present.{slot.name}" for slot in step.slots)]
    return exported, Names(inputs, outputs, axes, ranges)


def _check_layers(model: Any, limits: Limits) -> None:
    is_delta_rule = any(map(linear_attention.is_bound, model.modules()))
    for number, kind in enumerate(getattr(model.config.get_text_config(), "layer_types", ()) or ()):
        if kind not in (*_ATTENTION_LAYERS, *_RECURRENT_LAYERS):
            raise Error(f"layer {number} is {kind}, whose cache no engine can carry; {_OTHERWISE}")
        if kind in _RECURRENT_LAYERS and limits.max_tokens > 1 and not is_delta_rule:
            raise Error(
                f"layer {number} is {kind} but not the gated delta rule, so its loop over the "
                "tokens has no converter; max_tokens=1 (--max-tokens 1) needs no loop"
            )
