"""transformers' own rules for renaming, joining and splitting the tensors of a checkpoint."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
)

from fp4pass.loading.layouts import UnpackableError

_LABEL_WIDTH = 8


@dataclass(frozen=True)
class Conversion:
    """The rule that computes parameters from one tensor, perhaps together with others."""

    rule: Any
    position: int  # of the pattern that the tensor matches
    targets: list[str]

    def joins(self, dim: int) -> bool:
        """Whether it only stacks its tensors, and concatenates them along `dim`."""
        return all(
            isinstance(op, MergeModulelist) or (isinstance(op, Concatenate) and op.dim == dim)
            for op in self.rule.operations
        )

    def transposes(self) -> bool:
        return all(isinstance(op, Transpose) for op in self.rule.operations)

    def rows(self, model: Any, shape: tuple[int, ...]) -> list[Tensor]:
        """For each target, which rows it takes of a tensor of [(1,) N] rows.

        The rule is run on a narrow tensor in which each element is its own position.
        """
        labels = torch.arange(shape[-1] * _LABEL_WIDTH, device="cpu").view(*shape, _LABEL_WIDTH)
        rule = copy.deepcopy(self.rule)
        rule.add_tensor(self.targets[0], "", rule.source_patterns[self.position], labels.clone())
        unpackable = UnpackableError("transformers rearranges it other than by whole rows")
        try:
            made = list(rule.convert(self.targets[0], model=model, config=model.config).values())
        except (RuntimeError, ValueError, IndexError, KeyError) as error:  # it needs the columns
            raise unpackable from error
        taken = []
        for tensor in made:
            if tensor.shape[:-2] != shape[:-1] or tensor.shape[-1] != _LABEL_WIDTH:
                raise unpackable
            taken.append(tensor[..., 0].flatten() // _LABEL_WIDTH)
            if not torch.equal(tensor, labels[..., taken[-1], :]):
                raise unpackable
        return taken


class Conversions:
    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._unrenamings = [rule.reverse_transform() for rule in reversed(self._renamings)]
        self._unconverters = [rule.reverse_transform() for rule in reversed(self._converters)]

    def renamed(self, key: str) -> str:
        """What transformers calls a tensor of the checkpoint, before any joining or splitting."""
        for rule in self._renamings:
            key, _ = rule.rename_source_key(key)
        return key

    def of(self, renamed: str) -> Conversion | None:
        """None if the tensor loads as it is."""
        for rule in self._converters:
            target, pattern = rule.rename_source_key(renamed)
            if pattern is not None:
                targets = [target.replace(rule.target_patterns[0], t) for t in rule.target_patterns]
                return Conversion(rule, rule.source_patterns.index(pattern), targets)
        return None

    def on_disk(self, layer: str) -> list[str]:
        """What a checkpoint calls a layer, and the first that it is joined or split from."""
        keys = [f"{layer}.weight"]
        keys += [rule.rename_source_key(keys[0])[0] for rule in self._unconverters]
        keys = list(dict.fromkeys(keys))
        for rule in self._unrenamings:
            keys = [rule.rename_source_key(key)[0] for key in keys]
        return [key.removesuffix(".weight") for key in keys]
