"""Spells parts of a graph in the ops that TensorRT serves best. No result changes."""

from typing import Any

import torch
from torch import Tensor, fx

from fp4pass import ops
from fp4pass.graph.nodes import value
from fp4pass.ops import delta_rule
from fp4pass.tensorrt import layer_ops

aten = torch.ops.aten


def _delta_rule(*operands: Any) -> Tensor:
    return delta_rule.through(layer_ops.scan, *operands)


def spell_out_bound_ops(module: fx.GraphModule) -> None:
    """Call each one's definition, for the next trace to take apart. Only a loop stays whole."""
    for node in module.graph.nodes:
        if node.op == "call_function" and (op := ops.BOUND.get(node.target)):
            node.target = _delta_rule if op is delta_rule.OP else op.definition
            node.args = node.args[:-1]


def multiply_outer_products(graph: fx.Graph) -> None:
    """A matmul whose sums have one term, as RoPE's in float32 do, needs no GEMM."""
    for op in (aten.matmul.default, aten.mm.default, aten.bmm.default):
        for node in graph.find_nodes(op="call_function", target=op):
            left, right = map(value, node.args)
            terms = left.shape[-1]
            if min(left.dim(), right.dim()) >= 2 and isinstance(terms, int) and terms == 1:
                node.target = aten.mul.Tensor


def name_fixed_sizes(graph: fx.Graph) -> None:
    """Replace a reshape's -1 by its size if that is fixed, as attention needs of its heads."""
    for op in (aten.view.default, aten.reshape.default, aten._reshape_copy.default):
        for node in graph.find_nodes(op="call_function", target=op):
            pairs = zip(node.args[1], node.meta["val"].shape, strict=True)
            node.update_arg(1, [size if isinstance(size, int) else given for given, size in pairs])


def attend_to_whole_caches(graph: fx.Graph) -> None:
    """Attention stops at its mask's length by itself, so the filled part need not be copied out."""
    for node in graph.find_nodes(op="call_function", target=layer_ops.ATTENTION):
        query, *parts, mask = node.args
        if all(part.target == layer_ops.PREFIX for part in parts):
            node.args = (query, *(part.args[0] for part in parts), mask)
    graph.eliminate_dead_code()
