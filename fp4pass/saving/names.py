"""What a model's layers are called on disk, by transformers' rules for renaming and merging."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming

_USUAL = {"gate_proj": "gate_proj", "up_proj": "up_proj", "down_proj": "down_proj"}
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Names:
    def __init__(self, model: Any) -> None:
        # The rules that transformers reverses when it saves a model that it did not load.
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]
        backwards = [rule.reverse_transform() for rule in reversed(rules)]
        self._renamings = [rule for rule in backwards if isinstance(rule, WeightRenaming)]
        self._rearrangings = [rule for rule in backwards if isinstance(rule, WeightConverter)]

    def on_disk(self, layer: str) -> str:
        key = f"{layer}.weight"
        for rule in self._renamings:
            key, _ = rule.rename_source_key(key)
        return key.removesuffix(".weight")

    def is_rearranged(self, linear: str) -> bool:
        """Whether a linear layer's weight is split, merged or permuted on disk."""
        return bool(self._stored_as(f"{linear}.weight"))

    def has_each_expert(self, experts: str) -> bool:
        """Whether transformers can load a block of experts from one linear layer for each."""
        return "*" in self._stored_as(f"{experts}.down_proj")

    def projections(self, experts: str) -> dict[str, str]:
        """The name on disk of each projection of one expert."""
        return _NUMBERED if ".w2." in self._stored_as(f"{experts}.down_proj") else _USUAL

    def _stored_as(self, parameter: str) -> str:
        for rule in self._rearrangings:
            key, pattern = rule.rename_source_key(parameter)
            if pattern is not None:
                return str(key)
        return ""
