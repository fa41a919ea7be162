"""`moe_block`: `experts`, with a shared expert and the residual. [T, H] to [T, H].

    out = experts(x) + sigmoid(shared_logit) * shared(x) + residual

Each of the three is optional. A shared expert is given by its weights if it `fits` among the routed
ones, and else by its output.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels import reference
from fp4pass.kernels.errors import Error
from fp4pass.kernels.moe import Additions
from fp4pass.kernels.operands import Experts
from fp4pass.lowering import layouts
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.problem import Problem
from fp4pass.ops import experts
from fp4pass.ops.experts import ExpertsCall
from fp4pass.ops.op import FusedOp, Sample
from fp4pass.ops.operands import check_device, projection_schema

_MOST_WIDTHS = 8  # of a routed expert, in a shared one
_ROUTED = len(experts.OP.operands.split(", "))  # the first operands, which are those of `experts`


def definition(
    x: Tensor, ids: Tensor, weights: Tensor, block: Experts, additions: Additions
) -> Tensor:
    shared, output, logit, residual = additions
    rows = x.float()
    out = reference.experts(rows, ids, weights, block)
    if shared is not None and shared.up is not None:
        gate = shared.gate and reference.linear(rows, shared.gate)
        hidden = reference.activate(shared.activation, gate, reference.linear(rows, shared.up))
        output = reference.linear(hidden, shared.down)
    if output is not None:
        out = out + (output if logit is None else logit.float().sigmoid() * output)
    return (out if residual is None else out + residual).to(x.dtype)


def problem(routed: Problem) -> Problem:
    return dataclasses.replace(routed, op=OP.name, input_scheme="16bit")


def fits(shared: Experts, block: Experts) -> bool:
    """Whether a dense expert can run as one more of `block`'s, or as several side by side."""
    count, format = shared.down.k // block.down.k, block.down.format
    layout = layouts.CHECKPOINT if layouts.name_of(block.down) == layouts.CHECKPOINT else "tiled"
    shapes = [(block.down.n, count * block.down.k), *((count * w.n, w.k) for w in block.first)]
    if shared.activation != block.activation or not shared.up:
        return False
    found = [(w.format, layouts.name_of(w), w.n, w.k) for w in shared.projections]
    if found != [(format, layout, *shape) for shape in shapes]:
        return False
    whole_blocks = block.down.k % (format.block_k or 1) == 0 and layout == layouts.CHECKPOINT
    return count == 1 or (count <= _MOST_WIDTHS and whole_blocks and shared.down.bias is None)


def _parse(*operands: Any) -> tuple[ExpertsCall, Additions]:
    call = ExpertsCall.parse(operands[:_ROUTED])
    *tensors, output, logit, residual = operands[_ROUTED:]
    x, block, shared = call.x, call.block, None
    check_device(x, operands[_ROUTED:])
    if any(tensor is not None for tensor in tensors):
        shared = experts.experts_of(block.down.format.name, tensors, block.activation)
        if output is not None or not fits(shared, block):
            raise Error(
                "a shared expert must be like the routed ones, or given as its output alone"
            )
    if logit is not None and shared is None and output is None:
        raise Error("there is a shared_logit, but no shared expert")
    addends = [
        _as_rows("shared_output", output, x, block.down.n),
        _as_rows("shared_logit", logit, x, 1),
        _as_rows("residual", residual, x, block.down.n),
    ]
    return call, Additions(shared, *addends)


def _as_rows(name: str, tensor: Tensor | None, x: Tensor, width: int) -> Tensor | None:
    """[..., width] to [T, width]."""
    if tensor is None:
        return None
    tokens = x.shape[0]
    if (tensor.dtype, tensor.shape[-1:]) != (x.dtype, (width,)) or tensor.numel() != tokens * width:
        raise Error(
            f"{name} must be {tokens} rows of {width} in {x.dtype}, "
            f"not {list(tensor.shape)} in {tensor.dtype}"
        )
    return tensor.reshape(tokens, width)


def _adapt(kernel: Callable[..., Tensor], *operands: Any) -> Tensor:
    call, additions = _parse(*operands)
    if call.x.numel() == 0:
        return call.empty()
    block = call.block.of(layouts.readable(call.block.projections))
    return kernel(call.x, call.ids, call.weights, block, additions)


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    """A gated shared expert and a residual, for each kernel's number of tokens."""
    count, top_k, hidden, width = 4, 2, 256, 128

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    for format in FORMATS:
        block = samples.random_block(format, count, hidden, width, "silu", device=device)
        stacks = block.projections[::-1]
        routed = [tensor for weight in stacks for tensor in weight[1:6]]
        dense = (samples.random_projection(format, w.n, w.k, device=device) for w in stacks)
        shared = [tensor for weight in dense for tensor in weight[1:6]]
        calls = []
        for t in (1, 12):
            picks = samples.random_routing(t, count, top_k, device)
            addends = None, random(t, 1), random(t, hidden) / 8
            calls.append((random(t, hidden), *picks, *routed, "silu", format, *shared, *addends))
        yield Sample(problem(Problem.of_experts(block, top_k, dtype)), calls)


_SHARED = (projection_schema(f"shared_{name}_", optional=True) for name in ("gate", "up", "down"))
OP = FusedOp(
    name="moe_block",
    operands=f"{experts.OP.operands}, {', '.join(_SHARED)}, "
    "Tensor? shared_output, Tensor? shared_logit, Tensor? residual",
    definition=definition,
    empty=lambda *operands: _parse(*operands)[0].empty(),
    adapt=_adapt,
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
)
