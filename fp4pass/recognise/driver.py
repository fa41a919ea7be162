"""Read every matmul of a graph, then apply the rewrites and remove what they made dead."""

from collections import defaultdict

from torch import fx
from torch.fx import Node

from fp4pass import torch_private
from fp4pass.graph.flow import GROUPED, MATMULS, Flow
from fp4pass.graph.inputs import Inputs
from fp4pass.graph.nodes import Unproved, op_name
from fp4pass.graph.rewrite import Rewrite, apply
from fp4pass.recognise import (
    dequantization,
    experts,
    kitchen,
    linears,
    modelopt,
    scaled_mm,
    subclasses,
)
from fp4pass.recognise.experts import Routed
from fp4pass.recognise.matmuls import read_matmul

_PRODUCTS = MATMULS | GROUPED


def recognise(module: fx.GraphModule, inputs: Inputs) -> list[tuple[str, str]]:
    """Rewrite one graph in place. Returns the name of each layer that was left, with the reason."""
    products = [node for node in module.graph.nodes if op_name(node) in _PRODUCTS]
    if not products and not any(isinstance(child, fx.GraphModule) for child in module.children()):
        return []
    flow = Flow(module, inputs)
    rewrites: dict[Node, Rewrite] = {}
    by_routing: dict[Node, list[Routed]] = defaultdict(list)
    skipped = []
    for node in products:
        try:
            found = _read(node, flow, inputs)
            if isinstance(found, Routed):
                rewrites[node] = linears.routed(flow, found.matmul, found.weight)
                by_routing[found.routing(flow)].append(found)
            elif found is not None:
                rewrites[node] = found
        except Unproved as refusal:
            skipped.append((torch_private.module_path(node), str(refusal)))
    for layers in by_routing.values():
        try:
            block = experts.fuse(flow, inputs, layers)
        except Unproved as refusal:
            if len(layers) > 1:
                reason = f"its experts run packed, but one projection at a time: {refusal}"
                skipped.append((torch_private.module_path(layers[-1].matmul.node), reason))
            continue
        for layer in layers:
            del rewrites[layer.matmul.node]
        rewrites[block.origin] = block
    apply(module.graph, flow, list(rewrites.values()))
    return skipped


def _read(node: Node, flow: Flow, inputs: Inputs) -> Rewrite | Routed | None:
    """Recognise one product. Returns None if it has no quantized operand."""
    if op_name(node) in scaled_mm.SCALED_MMS:
        return scaled_mm.read(node, flow)

    def is_quantized(operand: Node) -> bool:
        return flow.is_packed(operand) or modelopt.is_source(operand)

    if not any(map(is_quantized, node.all_input_nodes)):
        return None
    flow.check_ordinary([node])
    matmul = read_matmul(node)
    if matmul is None:
        raise Unproved(f"its {op_name(node)} is not a plain product of two tensors")
    if not is_quantized(matmul.weight):
        one_sided = op_name(node) == "linear" or matmul.offsets or modelopt.is_source(matmul.x)
        if one_sided or not is_quantized(matmul.x):
            return None
        matmul = matmul.swapped()

    if subclasses.is_source(matmul.weight):
        weight = subclasses.read_weight(matmul, flow)
    elif kitchen.is_source(matmul.weight):
        weight = kitchen.read_weight(matmul, flow)
    elif modelopt.is_source(matmul.weight):
        matmul, weight = modelopt.read_layer(matmul, flow, inputs)
    else:
        weight = dequantization.read_weight(matmul, flow, inputs)
    linears.check_operands(flow, node, matmul.x, weight)
    return Routed(matmul, weight) if weight.experts else linears.dense(flow, matmul, weight)
