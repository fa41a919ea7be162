"""Whether a packed, weightless model would fit a card, and how fast its weights can be read."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from fp4pass import torch_private
from fp4pass.kernels.errors import Error
from fp4pass.loading import experts, planning
from fp4pass.loading.stand_ins import QuantEmbedding
from fp4pass.lowering.cards import USABLE, Card
from fp4pass.modules import QuantExperts
from fp4pass.parallel.collectives import lifted

_ENDLESS = 1 << 40  # tokens
_STEP = 128  # tokens, after which every known cache has grown by a whole number of entries


@dataclass(frozen=True)
class _LayerCache:
    fixed: int  # bytes
    per_token: int
    window: int | None  # where it stops growing

    def size(self, tokens: int) -> int:
        return self.fixed + self.per_token * min(tokens, self.window or tokens)


@dataclass(frozen=True)
class Cache:
    """The KV cache and the recurrent states of one sequence."""

    layers: Sequence[_LayerCache]

    @property
    def per_token(self) -> int:
        """In the layers that never stop growing."""
        return sum(layer.per_token for layer in self.layers if layer.window is None)

    def size(self, tokens: int) -> int:
        return sum(layer.size(tokens) for layer in self.layers)

    def longest(self, room: int, limit: int) -> int:
        """The most tokens, up to `limit`, whose cache takes no more than `room` bytes."""
        return bisect.bisect_right(range(1, limit + 1), room, key=self.size)


def cache_of(model: Any) -> Cache:
    """Measure the cache that the model itself fills, on prompts of two lengths."""
    if not model.can_generate():
        return Cache([])
    short, long = _filled(model, _STEP), _filled(model, 2 * _STEP)
    found = []
    for first, second in zip(short, long, strict=True):
        growth = _bytes(second) - _bytes(first)
        window = getattr(first, "sliding_window", 0)  # a shorter one is full in both
        fixed, per_token = _bytes(first) - growth, growth // _STEP
        found.append(_LayerCache(fixed, per_token, window if window > _STEP else None))
    return Cache(found)


def summary(model: Any, cache: Cache | None, card: Card | None) -> dict[str, Any]:
    weights = planning.weight_bytes(model)
    fits = longest = None
    if card is not None:
        room = int(card.memory * USABLE) - weights
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if cache is not None:
            longest = cache.longest(room, limit if limit and limit > 0 else _ENDLESS)
        fits = room >= 0 and longest != 0
    return {
        "weight_bytes": weights,
        "cache_bytes_per_token": None if cache is None else cache.per_token,
        "card_bytes": None if card is None else card.memory,
        "fits": fits,
        "max_context": None if longest == _ENDLESS else longest,
    }


def bytes_read(model: Any) -> int:
    """The weights that one token passes through: no towers, no tables and only its own experts."""
    head = model.get_output_embeddings()
    used = {*model.get_decoder().modules(), *(head.modules() if head else ())}
    total = 0.0
    for name, module in model.named_modules():
        if module not in used:
            continue
        if isinstance(module, nn.Embedding | QuantEmbedding):
            used -= set(module.modules())
        elif isinstance(module, QuantExperts) or experts.has_stacks(module):
            share = planning.top_k(model, name) / planning.expert_count(module)
            total += planning.weight_bytes(module) * share
            used -= set(module.modules())
        else:
            total += sum(t.nbytes for t in (*module.parameters(False), *module.buffers(False)))
    return round(total)


def _filled(model: Any, tokens: int) -> list[Any]:
    """The layers of the cache after a prompt."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its advice on faster kernels is beside the point
    try:
        with torch.no_grad(), lifted(model):
            ids = torch.zeros((1, tokens), dtype=torch.long, device="meta")
            out = model.get_decoder()(input_ids=ids, use_cache=True)
    except Exception as error:  # model code can fail in any way without values
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise Error(
            f"the cache's size is unknown, as the model needs weights to run ({cause})"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
    cache = out.get("past_key_values") or out.get("cache_params")
    cache = getattr(cache, "self_attention_cache", cache)
    if not hasattr(cache, "layers"):
        raise Error("the cache's size is unknown, as the model keeps none of transformers' caches")
    return list(cache.layers)


def _bytes(layer: Any) -> int:
    leaves: Iterable[Any] = torch_private.leaves(vars(layer))
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim())
