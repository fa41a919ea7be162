"""transformers' `num_parameters`, which would pass over packed weights as they are buffers."""

import functools
from typing import Any

from transformers import PreTrainedModel

from fp4pass.loading.stand_ins import QuantEmbedding
from fp4pass.state import PackedWeight


def install() -> None:
    theirs = PreTrainedModel.num_parameters
    if hasattr(theirs, "counts_packed_weights"):
        return

    @functools.wraps(theirs)
    def num_parameters(
        self: Any, only_trainable: bool = False, exclude_embeddings: bool = False
    ) -> int:
        count = theirs(self, only_trainable, exclude_embeddings)
        return count if only_trainable else count + _packed_weights(self, exclude_embeddings)

    num_parameters.counts_packed_weights = True  # type: ignore[attr-defined]
    PreTrainedModel.num_parameters = num_parameters  # type: ignore[method-assign]


def _packed_weights(model: Any, exclude_embeddings: bool) -> int:
    tables = {m.table for m in model.modules() if isinstance(m, QuantEmbedding)}
    counts = {}  # by tensor, as layers may share one
    for module in model.modules():
        if isinstance(module, PackedWeight) and not (exclude_embeddings and module in tables):
            experts = len(module.weight) if module.weight.dim() == 3 else 1
            counts[id(module.weight)] = experts * module.out_features * module.in_features
    return sum(counts.values())
