"""A second tree of modules on a model's own tensors, to be changed while the model is not."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from fp4pass import torch_private


def shadow_of(model: Any, attention: str | None = None) -> Any:
    """`attention` names the implementation that the copy is to use, if not the model's."""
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
        for name, child in torch_private.children(module).items():
            if child is not None:
                torch_private.children(twin)[name] = _copy(child, copies, configs)
    return copies[module]


class Snapshot:
    """Notices when a model's modules, hooks or tensors are not the ones that it had.

    It runs before each prompt, so it keeps flat lists and does not walk the model again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._tables = [t for module in model.modules() for t in torch_private.tables(module)]
        self._entries = list(self._current_entries())
        self._tensors = [entry for entry in self._entries if isinstance(entry, Tensor)]
        self._identities, self._writes = self._current_identities(), self._current_writes()

    def is_stale(self) -> bool:
        """Whether anything was replaced or moved, which a CUDA graph would not follow."""
        return self._identities != self._current_identities()

    def was_written(self) -> bool:
        """Whether a tensor was changed in place since this was last asked."""
        before, self._writes = self._writes, self._current_writes()
        return before != self._writes

    def _current_entries(self) -> Iterator[Any]:
        return (entry for table in self._tables if table for entry in table.values())

    def _current_identities(self) -> tuple[list[int], list[int]]:
        return list(map(id, self._current_entries())), list(map(Tensor.data_ptr, self._tensors))

    def _current_writes(self) -> int:
        return sum(map(torch_private.write_count, self._tensors))
