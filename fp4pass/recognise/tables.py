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
        """Compare a table with the compiled one. A GPU's is read again only after a write."""
        if table.is_cpu:
            return _equal(table, self._tables[position])
        state = (table.data_ptr(), torch_private.write_count(table))
        known = self._verdicts[position].get(table)
        if known is None or known[0] != state:
            known = self._verdicts[position][table] = state, _equal(table, self._tables[position])
        return bool(known[1])


def _equal(a: Tensor, b: Tensor) -> bool:
    """`torch.equal`, except that NaN equals NaN: a table of E4M3's values has two."""
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def assert_in_graph(module: fx.GraphModule, tables: Mapping[int, Tensor]) -> None:
    """Make the graph assert that these inputs hold these values.

    That catches the writes that `write_count` misses, at no cost to the host under CUDA graphs.
    """
    graph, by_kind = module.graph, defaultdict(list)
    for position, table in tables.items():
        by_kind[table.device, table.dtype].append(position)
    inputs, call = graph.find_nodes(op="placeholder"), graph.call_function
    with graph.inserting_before(graph.output_node()):
        for (device, dtype), positions in by_kind.items():
            values = torch.cat([tables[position].flatten() for position in positions])
            settings: dict[str, Any] = {"dtype": dtype, "device": device}
            expected = call(torch.tensor, (values.tolist(),), settings)
            actual = call(torch.cat, ([call(torch.flatten, (inputs[p],)) for p in positions],))
            same = call(torch.eq, (actual, expected))
            if bool((values != values).any()):
                both = tuple(call(torch.ne, (each, each)) for each in (actual, expected))
                same = call(torch.logical_or, (same, call(torch.logical_and, both)))
            call(torch_private.ASSERT_OP, (call(torch.all, (same,)), TABLE_CHANGED))
    module.recompile()
