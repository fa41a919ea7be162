"""Running a graph whose rewrites rely on what its look-up tables hold.

Dynamo guards a buffer's type and shape but not its values, and uses one graph for every instance
of a class. So each call checks the tables, and one that brings others gets the graph as it was.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fp4pass.recognise import private
from fp4pass.recognise.inputs import TABLE_CHANGED


class TableSwitch:
    def __init__(
        self,
        tables: Mapping[int, Tensor],
        rewritten: Callable[..., Any],
        compile_original: Callable[[], Callable[..., Any]],
    ) -> None:
        self._tables, self._rewritten = dict(tables), rewritten
        self._original = functools.cache(compile_original)
        self._verdicts = {position: WeakIdKeyDictionary() for position in tables}
        by_gpu: dict[torch.device, list[int]] = defaultdict(list)
        for position, table in tables.items():
            if not table.is_cpu:
                by_gpu[table.device].append(position)
        self._on_gpus = [(group, _joined(tables, group)) for group in by_gpu.values()]

    def __call__(self, *args: Any) -> Any:
        if not all(self._is_same(position, args[position]) for position in self._tables):
            return self._original()(*args)
        result = self._rewritten(*args)
        for group, expected in self._on_gpus:  # catches the writes that `write_count` misses
            private.assert_on_device((_joined(args, group) == expected).all(), TABLE_CHANGED)
        return result

    def _is_same(self, position: int, table: Tensor) -> bool:
        """Reading a table on a GPU waits for it, so that is done only after a write."""
        if table.is_cpu:
            return torch.equal(table, self._tables[position])
        state = (table.data_ptr(), private.write_count(table))
        known = self._verdicts[position].get(table)
        if known is None or known[0] != state:
            known = self._verdicts[position][table] = (
                state,
                torch.equal(table, self._tables[position]),
            )
        return bool(known[1])


def _joined(tables: Mapping[int, Tensor] | Sequence[Tensor], positions: list[int]) -> Tensor:
    return torch.cat([tables[position].flatten() for position in positions])
