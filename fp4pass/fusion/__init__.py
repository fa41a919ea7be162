"""Fusion: fewer launches in a decode step, once each linear has its kernel.

    norms          the RMSNorm in front of a linear
    epilogues      the activation and the addition after it
    launches       linears, and those neighbours, as one op
    quantization   a linear's FP8 input, made by the kernel that computes it
    attention      attention for one position, without copies of the key and value heads
    counters       the cache's count of tokens in each layer

A fusion computes the same formula, without rounding between its steps.
"""

from collections.abc import Collection

from torch import fx

from fp4pass import ops
from fp4pass.fusion import attention, counters, launches, quantization
from fp4pass.fusion.launches import Lowered
from fp4pass.options import Options
from fp4pass.recognise import Inputs
from fp4pass.recognise.flow import Flow
from fp4pass.report import Fusion

__all__ = ["Lowered", "fuse"]


def fuse(
    module: fx.GraphModule,
    inputs: Inputs,
    linears: list[Lowered],
    fusions: Collection[str],
    options: Options,
) -> tuple[list[Fusion], list[str]]:
    """Rewrite one graph in place. Returns what was fused, and why linears were not."""
    flow = Flow(module, inputs)
    done: list[Fusion] = []
    refusals: list[str] = []
    # It goes first, since after `launches` the traced values no longer show every alias.
    if "quantization" in fusions:
        done, refusals = quantization.fuse(flow, linears)
    if done:
        flow = Flow(module, inputs)
        linears = [linear for linear in linears if linear.node.target != ops.FP8_LINEAR]
    launched, reasons = launches.fuse(module.graph, flow, linears, fusions)
    done += launched
    if "attention" in fusions:
        done += attention.use_our_kernel(module.graph, Flow(module, inputs), options)
    if "kv_heads" in fusions:
        done += attention.fold_heads(module.graph, Flow(module, inputs))
    if "counters" in fusions:
        done += counters.fuse(module.graph, Flow(module, inputs))
    return done, refusals + reasons
