"""Running a graph whose rewrites rely on what its look-up tables hold.

Dynamo guards a buffer's type and shape but not its values, and uses one graph for every instance
of a class. So each call checks the tables, and one that brings others gets the graph as it was.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from fp4pass import torch_private
from fp4pass.graph.inputs import TABLE_CHANGED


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

    def __call__(self, *args: Any) -> Any:
        same = all(self._is_same(position, args[position]) for position in self._tables)
        return (self._rewritten if same else self._original())(*args)

    def _is_same(self, position: int, table: Tensor) -> bool:
        """Reading a table on a GPU waits for it, so that is done only after a write."""
        if table.is_cpu:
            return torch.equal(table, self._tables[position])
        state = (table.data_ptr(), torch_private.write_count(table))
        known = self._verdicts[position].get(table)
        if known is None or known[0] != state:
            known = self._verdicts[position][table] = (
                state,
                torch.equal(table, self._tables[position]),
            )
        return bool(known[1])


def assert_in_graph(module: fx.GraphModule, tables: Mapping[int, Tensor]) -> None:
    """Catches the writes that `write_count` misses, at no cost to the host under CUDA graphs."""
    graph, by_device = module.graph, defaultdict(list)
    for position, table in tables.items():
        by_device[table.device].append(position)
    inputs, call = graph.find_nodes(op="placeholder"), graph.call_function
    with graph.inserting_before(graph.output_node()):
        for device, positions in by_device.items():
            values = torch.cat([tables[position].flatten() for position in positions])
            settings: dict[str, Any] = {"dtype": values.dtype, "device": device}
            expected = call(torch.tensor, (values.tolist(),), settings)
            actual = call(torch.cat, ([call(torch.flatten, (inputs[p],)) for p in positions],))
            same = call(torch.all, (call(torch.eq, (actual, expected)),))
            call(torch_private.ASSERT_OP, (same, TABLE_CHANGED))
    module.recompile()
