"""Running a graph whose rewrites rely on what its look-up tables hold.

Dynamo guards a buffer's type and shape but not its values, and uses one graph for every instance
of a class. So each call checks the tables, and one that brings others gets the graph as it was.
"""

import functools
from collections.abc import Callable, Mapping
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
        self._on_gpu = [position for position, table in tables.items() if not table.is_cpu]
        self._expected = _joined([tables[position] for position in self._on_gpu])

    def __call__(self, *args: Any) -> Any:
        if not all(self._is_same(position, args[position]) for position in self._tables):
            return self._original()(*args)
        result = self._rewritten(*args)
        if self._on_gpu:  # catches the writes that `write_count` misses
            same = _joined([args[position] for position in self._on_gpu]) == self._expected
            private.assert_on_device(same.all(), TABLE_CHANGED)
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


def _joined(tables: list[Tensor]) -> Tensor:
    flat = [table if table.dim() == 1 else table.flatten() for table in tables]
    return torch.cat(flat) if flat else torch.empty(0)
