"""Whether the steps that a matcher has read can be done all at once."""

from collections.abc import Collection

from torch.fx import Node

from fp4pass.graph.flow import Flow
from fp4pass.graph.nodes import operands


def are_undisturbed(flow: Flow, steps: Collection[Node], own_writes: Collection[Node] = ()) -> bool:
    """Whether what each step reads and gives keeps its value until the last, all on one stream.

    Unlike `keeps_order`, this allows a write to an operand before the step that reads it.
    """
    last = max(steps, key=flow.order.__getitem__)
    for step in steps:
        for node in (step, *operands(step)):
            writers = [writer for writer in flow.writers(node) if writer not in own_writes]
            if flow.is_restrided(node) or flow.any_among(writers, (step, last)):
                return False
    return len({repr(step.meta.get("custom")) for step in steps}) == 1
