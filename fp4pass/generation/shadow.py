"""A second tree of modules on a model's own tensors, to be changed while the model is not."""

import copy
from itertools import chain
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from fp4pass import torch_private


def shadow_of(model: Any, attention: str | None = None) -> Any:
    """A copy in eval mode. `attention` names its implementation, if that is not the model's."""
    configs: dict[int, Any] = {}
    shadow = _copy(model, {}, configs)
    if attention is not None:
        for config in configs.values():
            if isinstance(config, PreTrainedConfig):
                config._attn_implementation = attention
    return shadow


def _copy(module: nn.Module, copies: dict[nn.Module, Any], configs: dict[int, Any]) -> Any:
    if module not in copies:
        twin = copies[module] = object.__new__(type(module))
        for name, held in vars(module).items():
            if isinstance(held, PreTrainedConfig):
                held = copy.deepcopy(held, configs)
            vars(twin)[name] = copy.copy(held) if isinstance(held, dict | set) else held
        twin.training = False
        for name, child in torch_private.children(module).items():
            if child is not None:
                torch_private.children(twin)[name] = _copy(child, copies, configs)
    return copies[module]


class Snapshot:
    """Notices when a model's modules, hooks or tensors are not the ones that it had.

    It runs before each prompt, so it keeps live views of the model's dicts and walks no tree.
    """

    def __init__(self, model: nn.Module) -> None:
        tables = (table for module in model.modules() for table in torch_private.tables(module))
        self._views = [table.values() for table in tables]
        self._entries = list(chain.from_iterable(self._views))  # so that no id is used again
        self._tensors = [entry for entry in self._entries if isinstance(entry, Tensor)]
        self._current_writes = torch_private.write_counter(self._tensors)
        self._identities, self._writes = self._current_identities(), self._current_writes()

    def is_stale(self) -> bool:
        """Whether anything was replaced or moved, which a CUDA graph would not follow."""
        return self._identities != self._current_identities()

    def was_written(self) -> bool:
        """Whether a tensor was changed in place since this was last asked."""
        before, self._writes = self._writes, self._current_writes()
        return before != self._writes

    def _current_identities(self) -> tuple[list[int], list[int]]:
        entries = chain.from_iterable(self._views)
        return list(map(id, entries)), list(map(Tensor.data_ptr, self._tensors))
