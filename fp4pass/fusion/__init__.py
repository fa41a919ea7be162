"""Fusion: fewer launches in a decode step, once each linear has its kernel.

    norms       the RMSNorm in front of a linear
    epilogues   the activation and the addition after it
    launches    linears, and those neighbours, as one op
    attention   key and value heads that are copied for each query head

A fusion computes the same formula, without rounding between its steps.
"""

from collections.abc import Collection

from torch import fx

from fp4pass.fusion import attention, launches
from fp4pass.fusion.launches import Lowered
from fp4pass.recognise import Inputs
from fp4pass.recognise.flow import Flow
from fp4pass.report import Fusion

__all__ = ["Lowered", "fuse"]


def fuse(
    module: fx.GraphModule, inputs: Inputs, linears: list[Lowered], fusions: Collection[str]
) -> tuple[list[Fusion], list[str]]:
    """Rewrite one graph in place. Returns what was fused, and why linears were not."""
    done, refusals = launches.fuse(module.graph, Flow(module, inputs), linears, fusions)
    if "kv_heads" in fusions:
        done += attention.fuse(module.graph, Flow(module, inputs))
    return done, refusals
