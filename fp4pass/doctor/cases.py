"""Layers that reach what the ops' own small samples do not.

Libraries change their tiles and their sort for a large batch, pad gpt-oss's widths, and after
Hopper take block FP8 only with scales that are powers of two.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fp4pass import samples
from fp4pass.kernels.operands import Experts
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.problem import Problem
from fp4pass.ops import experts, linear
from fp4pass.ops.op import Op, Sample

# For the decode kernels, and past the last threshold: 1024, from which FP4 is widened.
_TOKEN_COUNTS = (8, 1100)
_EXPERTS, _TOP_K = 8, 4


class Case(NamedTuple):
    name: str
    op: Op
    sample: Sample


def cases(device: torch.device, dtype: torch.dtype) -> Iterator[Case]:
    def inputs(width: int) -> list[torch.Tensor]:
        return [torch.randn(tokens, width, dtype=dtype, device=device) for tokens in _TOKEN_COUNTS]

    def routed(block: Experts, scheme: str, gain: float = 1) -> Sample:
        """The ids repeat within a token, and some are out of range at either end."""
        stored = [tensor for weight in reversed(block.projections) for tensor in weight[1:6]]
        calls = []
        for x in inputs(block.down.n):
            ids = torch.randint(-1, _EXPERTS + 1, (len(x), _TOP_K), device=device)
            weights = torch.rand(ids.shape, device=device).softmax(-1)
            calls.append(
                (gain * x, ids, weights, *stored, block.activation, block.down.format.name)
            )
        return Sample(Problem.of_experts(block, _TOP_K, dtype, scheme), calls)

    for format in FORMATS:
        scheme = "fp8_group_ue8m0" if format == "fp8_block" else samples.usual_scheme(format)
        weight = samples.random_projection(
            format, 384, 512, dtype=dtype, device=device, scheme=scheme
        )
        calls = [(x, *weight[1:6], format) for x in inputs(weight.k)]
        yield Case("large", linear.OP, Sample(Problem.of_linear(weight, dtype, scheme), calls))
        block = samples.random_block(
            format, _EXPERTS, 512, 256, "silu", device=device, scheme=scheme
        )
        yield Case("large", experts.OP, routed(block, scheme))
    # Like 2880, 320 is 64 past a multiple of 128. The gain takes some values past both clamps.
    block = samples.random_block(
        "mxfp4", _EXPERTS, 320, 320, "swiglu_oss", dtype=dtype, device=device
    )
    yield Case("gpt-oss", experts.OP, routed(block, "16bit", gain=4))
