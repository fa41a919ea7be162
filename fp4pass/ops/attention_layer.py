"""`attention_layer`: all that an attention layer does between its linears, for one new token.

    cached_attention(rope(norm(query)), rope(norm(key)), value, ...) * sigmoid(gate)

The first operands are those of `cached_attention`, with T = 1. Each step is left out where its
tensors are None; kernels/attention_steps.py describes them.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels.attention_steps import AttentionSteps, Rope
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Norm
from fp4pass.lowering.problem import Sizes
from fp4pass.ops import cached_attention
from fp4pass.ops.op import FusedOp, Sample
from fp4pass.ops.sequences import check_shape

NO_NORM = None, 0.0, 0.0
NO_ROPE = None, None, 0, False


def definition(query: Tensor, key: Tensor, *operands: Any) -> Tensor:
    *rest, steps = operands
    query = _normed_and_turned(query, steps.query_norm, steps.rope)
    key = _normed_and_turned(key, steps.key_norm, steps.rope)
    out = cached_attention.definition(query, key, *rest)
    return out if steps.gate is None else (out * _wide(steps.gate).sigmoid()).to(out.dtype)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _normed_and_turned(heads: Tensor, norm: Norm | None, rope: Rope | None) -> Tensor:
    x = _wide(heads)
    if norm:
        factor = torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
        x = x * factor * (norm.offset + _wide(norm.weight))
    if rope:
        x = torch.cat((_turned(x[..., : rope.width], rope), x[..., rope.width :]), -1)
    return x.to(heads.dtype)


def _turned(x: Tensor, rope: Rope) -> Tensor:
    axis, shape = (-1, (-1, 2)) if rope.interleaved else (-2, (2, -1))

    def in_pairs(y: Tensor) -> Tensor:
        return y.unflatten(-1, shape) if y.shape[-1] == rope.width else y.unsqueeze(axis)

    a, b = in_pairs(x).unbind(axis)
    cos, sin = (in_pairs(table[:, None, None]) for table in (rope.cos, rope.sin))
    return (in_pairs(x) * cos + torch.stack((-b, a), axis) * sin).flatten(-2)


def problem(query: Tensor, key: Tensor, value: Tensor) -> Sizes:
    return replace(cached_attention.sizes(query, key, value), op=OP.name)


def _with_steps(kernel: Callable[..., Tensor], *operands: Any) -> Tensor:
    """A kernel takes the operands of `cached_attention`, and then the steps."""
    attended, (*norms, cos, sin, width, interleaved, gate) = operands[:12], operands[12:]
    query_norm, key_norm = (None if n[0] is None else Norm(*n) for n in (norms[:3], norms[3:]))
    rope = None if cos is None else Rope(cos, sin, width, interleaved)
    steps = AttentionSteps(query_norm, key_norm, rope, gate)
    _check(attended[0], attended[2], steps)
    return kernel(*attended, steps)


def _check(query: Tensor, value: Tensor, steps: AttentionSteps) -> None:
    sequences, _, heads, width = query.shape
    check_shape(OP.name, "the query", query, (sequences, 1, heads, width))
    for norm in filter(None, (steps.query_norm, steps.key_norm)):
        check_shape(OP.name, "a norm's weight", norm.weight, (width,))
    if steps.gate is not None:
        check_shape(OP.name, "the gate", steps.gate, (sequences, 1, heads, value.shape[3]))
    if rope := steps.rope:
        if rope.width % 2 or not 0 < rope.width <= width:
            raise Error(f"{OP.name}: RoPE cannot turn {rope.width} of {width} values in pairs")
        entries = rope.width if rope.cos.shape[-1] == rope.width else rope.width // 2
        for name, table in (("cos", rope.cos), ("sin", rope.sin)):
            check_shape(OP.name, name, table, (1 if len(table) == 1 else sequences, entries))


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    """Norms, a partial RoPE and a gate; and then a full ring, with sinks and interleaved pairs."""
    random = functools.partial(torch.randn, dtype=dtype, device=device)
    query, gate = random(2, 1, 4, 128).chunk(2, -1)
    new = query, random(2, 1, 2, 64), random(2, 1, 2, 64)
    batch = [torch.tensor(each, device=device) for each in ([2, 0], [300, 5], [1, 1])]
    norms = random(64) / 4, 1e-6, 1.0, random(64), 1e-5, 0.0
    whole = *new, *random(2, 3, 2, 301, 64), *batch, None, 0.1, 0.0, 0
    ring = *new, *random(2, 3, 2, 50, 64), *batch, random(4), 0.1, 0.0, 50
    calls = [
        (*whole, *norms, *random(2, 2, 16), 16, False, gate),
        (*ring, *NO_NORM, *NO_NORM, *random(2, 1, 32), 64, True, None),
    ]
    yield Sample(problem(*new), calls)


OP = FusedOp(
    name="attention_layer",
    operands=f"{cached_attention.OP.operands}, "
    "Tensor? query_weight, float query_eps, float query_offset, "
    "Tensor? key_weight, float key_eps, float key_offset, "
    "Tensor? cos, Tensor? sin, int rope_width, bool interleaved, Tensor? gate",
    definition=definition,
    empty=cached_attention.OP.empty,
    adapt=_with_steps,
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
)
