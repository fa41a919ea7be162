"""`extended_linear`: `fused_linear` with two more options, for which its stored schema has no room.

With `keeps_input`, the norm's result comes before the outputs, for other readers such as experts.
With `wide`, the outputs are float32, as some routers' are.
"""

import dataclasses
from collections.abc import Iterator

import torch

from fp4pass.kernels.operands import NVFP4, PLAIN
from fp4pass.ops import fused_linear
from fp4pass.ops.op import Sample


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    for format in (NVFP4, PLAIN):
        problem, stored = fused_linear.sample_pair(format, dtype, device)
        norm = torch.randn(512, dtype=dtype, device=device), 1e-6, 1.0
        inputs = (torch.randn(tokens, 512, dtype=dtype, device=device) for tokens in (3, 24))
        calls = [(x, *stored, *norm, "", None, True, format == PLAIN) for x in inputs]
        yield Sample(dataclasses.replace(problem, op=OP.name), calls)


OP = dataclasses.replace(
    fused_linear.OP,
    name="extended_linear",
    operands=f"{fused_linear.OP.operands}, bool keeps_input, bool wide",
    samples=_samples,
)
