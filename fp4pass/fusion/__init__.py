"""Fusion: fewer launches in a decode step, once each linear has its kernel.

    matching       what a matcher is given, and what it gives back
    routing        an MoE router, from its logits to its picks
    moe_block      experts with the shared expert and the residual
    linears        those that a fused kernel can take
    norms          the RMSNorm in front of a linear
    epilogues      the activation and the addition after it
    launches       linears, and those neighbours, as one op
    quantization   a linear's FP8 input, made by the kernel that computes it
    rope           the rotary embedding of a query or a key
    attention_layer
                   the norms, RoPE and gate around `cached_attention`, in its launch
    attention      attention for one position, without copies of the key and value heads
    delta_layer    a gated delta net between its projections, as one op
    key_heads      the delta rule, without copies of the query and key heads
    counters       the cache's count of tokens in each layer

A fusion computes the same formula, without rounding between its steps.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import fx

from fp4pass.fusion import (
    attention,
    attention_layer,
    counters,
    delta_layer,
    key_heads,
    launches,
    moe_block,
    quantization,
    routing,
)
from fp4pass.fusion.matching import Context, Lowered, Match
from fp4pass.graph.flow import Flow
from fp4pass.graph.inputs import Inputs
from fp4pass.graph.rewrite import apply
from fp4pass.lowering.problem import Refusal
from fp4pass.lowering.targets import Target
from fp4pass.report import Fusion

# Each matcher with its switches, in the order in which they run. One sees what the last one left.
_MATCHERS: Sequence[tuple[Callable[[Context], Iterable[Match | Refusal]], Sequence[str]]] = (
    (delta_layer.match, ["delta_layer"]),
    (routing.match, ["routing"]),
    (moe_block.match, ["moe_block"]),
    (quantization.match, ["quantization"]),
    (launches.match, ["shared_input", "activation", "residual", "norm", "plain_linears"]),
    (attention_layer.match, ["attention_layer"]),
    (attention.match, ["attention"]),
    (attention.match_kv_heads, ["kv_heads"]),
    (key_heads.match, ["kv_heads"]),
    (counters.match, ["counters"]),
)
FUSIONS = tuple(dict.fromkeys(name for _, names in _MATCHERS for name in names))


def fuse(
    module: fx.GraphModule,
    inputs: Inputs,
    layers: Sequence[Lowered],
    fusions: Collection[str],
    target: Callable[[torch.device], Target],
    allowed_backends: Sequence[str] | None,
) -> tuple[list[Fusion], list[Refusal]]:
    """Rewrite one graph in place. Returns what was fused, and why other things were not."""
    done: list[Fusion] = []
    refusals: list[Refusal] = []
    flow = None
    for match, names in _MATCHERS:
        if not any(name in fusions for name in names):
            continue
        flow = flow or Flow(module, inputs)
        left = [layer for layer in layers if layer.node in flow.order]
        context = Context(module.graph, flow, left, fusions, target, allowed_backends, inputs)
        found = list(match(context))
        refusals += [refusal for refusal in found if isinstance(refusal, Refusal)]
        if matches := [each for each in found if isinstance(each, Match)]:
            apply(module.graph, flow, [rewrite for each in matches for rewrite in each.rewrites])
            done += [fusion for each in matches for fusion in each.report]
            flow = None
    return done, refusals
