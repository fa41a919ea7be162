"""Launches the kernels of an MoE block for few tokens. cuda/routing.cuh says what a path is."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4pass.kernels.chip import Chip, multiprocessors
from fp4pass.kernels.launchers import experts_builds as builds
from fp4pass.kernels.launchers.arguments import (
    Shape,
    cdiv,
    is_aligned,
    next_power_of_2,
    prepare,
    weight_fields,
    with_aligned_rows,
)
from fp4pass.kernels.launchers.routing import Routing
from fp4pass.kernels.launchers.stream_builds import MOST_TOKENS
from fp4pass.kernels.moe import Additions
from fp4pass.kernels.operands import Experts, Projection

MOST_PAIRS = 512  # of a token and an expert, that a block of cuda/gather.cu looks through


class _Stage(NamedTuple):
    """The weights of one launch: up and gate, or down."""

    shape: Shape
    gated: bool
    weights: Sequence[Projection]  # the routed experts', and then the shared expert's

    @staticmethod
    def of(stacks: Sequence[Sequence[Projection]], dtype: torch.dtype, activation: str) -> "_Stage":
        weights = [prepare(weight, dtype, 8) for stack in stacks for weight in stack]
        first = weights[0]
        shape = Shape(first.format, first.n, first.k, dtype, first.tiled, activation)
        return _Stage(shape, len(stacks[0]) == 2, weights)

    @property
    def is_aligned(self) -> bool:
        return all(map(is_aligned, self.weights))

    def fields(self) -> list[int]:
        return [field for weight in self.weights for field in weight_fields(weight)]


class _Call(NamedTuple):
    first: _Stage | None
    down: _Stage
    ids: Tensor
    terms: Sequence[Tensor | None]  # as in cuda/weighing.cuh
    routing: Routing
    chip: Chip

    def result_fields(self, out: Tensor) -> list[int]:
        return [0 if t is None else t.data_ptr() for t in (out, self.ids, *self.terms)]


def experts(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, chip: Chip) -> Tensor:
    """Run an MoE block for a few tokens. Each block finds its own tokens, so no sort is needed."""
    return moe_block(hidden, ids, weights, block, Additions(), chip)


def moe_block(
    x: Tensor, ids: Tensor, weights: Tensor, block: Experts, additions: Additions, chip: Chip
) -> Tensor:
    """`experts` and its additions, in as many launches as `experts` alone."""
    shared, *addends = additions
    slices = shared.down.k // block.down.k if shared else 0
    stacks = [block, _sliced(shared, slices)] if shared else [block]
    call = _Call(
        first=block.up and _Stage.of([s.first for s in stacks], x.dtype, block.activation),
        down=_Stage.of([[s.down] for s in stacks], x.dtype, "none"),
        ids=ids.contiguous(),
        terms=[None if t is None else t.contiguous() for t in (weights, *addends)],
        routing=Routing(block.num_experts, ids.shape[1], ids.dtype, weights.dtype, slices),
        chip=chip,
    )
    run = _expert_by_expert if len(ids) > 2 and ids.numel() <= MOST_PAIRS else _pair_by_pair
    return run(with_aligned_rows(x, 16), call)


def _sliced(shared: Experts, count: int) -> Experts:
    """Views of a dense expert as `count` narrower ones, whose outputs add up to its own."""
    if count == 1:  # a dense weight is given a stride of zero from expert to expert
        return shared

    def by_rows(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.dim() == 0:
            return tensor
        return torch.unflatten(tensor, 0, (count, -1))

    def by_columns(tensor: Tensor | None) -> Tensor | None:
        if tensor is not None and tensor.dim() == 2:
            return torch.unflatten(tensor, 1, (count, -1)).transpose(0, 1)
        return None if tensor is None else tensor.expand(count, *tensor.shape)

    def cut(weight: Projection, along: Callable[[Tensor | None], Tensor | None]) -> Projection:
        names = "data", "scale", "global_scale", "bias"
        views: dict[str, Any] = {name: along(getattr(weight, name)) for name in names}
        return weight._replace(**views)

    return shared.of([cut(shared.down, by_columns), *(cut(w, by_rows) for w in shared.first)])


def _pair_by_pair(x: Tensor, call: _Call) -> Tensor:
    """Two launches, in which every (token, slot) pair reads its expert for itself."""
    tokens, down = len(x), call.down
    x = (
        _project(x, call.first, call)
        if call.first
        else x[:, None].expand(-1, call.routing.paths, -1)
    )
    kernel, blocks = builds.combine_kernel(
        down.shape,
        down.is_aligned,
        min(tokens, 2),
        call.routing,
        call.chip,
        multiprocessors(x.device),
    )
    out = x.new_empty((tokens, down.shape.n))
    fields = (x.data_ptr(), *x.stride()[:2], *call.result_fields(out), *down.fields())
    kernel.launch(x.device, blocks * tokens, fields)
    return out


def _project(x: Tensor, stage: _Stage, call: _Call) -> Tensor:
    """[T, H] to [T, paths, I]. A slot whose id is out of range is left unwritten."""
    tokens, routing = len(x), call.routing
    kernel, blocks = builds.project_kernel(
        stage.shape,
        is_aligned=stage.is_aligned,
        gated=stage.gated,
        down_rows=call.down.shape.n,
        tokens=min(tokens, 2),
        routing=routing,
        chip=call.chip,
        sms=multiprocessors(x.device),
    )
    out = x.new_empty((tokens, routing.paths, stage.shape.n))
    fields = [x.data_ptr(), x.stride(0), out.data_ptr(), tokens, call.ids.data_ptr()]
    fields += stage.fields()
    if "DOWN_BYTES" in kernel.macros:
        fields += call.down.fields()
    kernel.launch(x.device, blocks * tokens * routing.paths, fields)
    return out


def _expert_by_expert(x: Tensor, call: _Call) -> Tensor:
    """Three launches, which read an expert once for every 8 tokens that pick it."""
    tokens, shape = len(x), call.down.shape
    rows = _gather(_gather(x, call.first, call) if call.first else x, call.down, call)
    kernel, blocks = builds.weigh_kernel(shape._replace(k=0), call.routing, call.chip)
    out = x.new_empty((tokens, shape.n))
    kernel.launch(x.device, blocks * tokens, (rows.data_ptr(), *call.result_fields(out)))
    return out


def _gather(x: Tensor, stage: _Stage, call: _Call) -> Tensor:
    """[T or T * paths, K] to [T * paths, N]. A slot whose id is out of range is left unwritten."""
    ids, routing = call.ids, call.routing
    out = x.new_empty((len(ids) * routing.paths, stage.shape.n))
    # Above 16 tokens the linears take most of L1 as shared memory, which a multiprocessor gives
    # back only when it is idle. Starting early would leave this kernel too few loads in flight.
    follows_linears = len(ids) > MOST_TOKENS and stage is (call.first or call.down)
    kernel, blocks = builds.gather_kernel(
        stage.shape,
        is_aligned=stage.is_aligned,
        gated=stage.gated,
        pairs=max(32, next_power_of_2(ids.numel())),
        slots=len(out) // len(x),
        starts_early=not follows_linears,
        routing=routing,
        chip=call.chip,
    )
    fields = (x.data_ptr(), x.stride(0), out.data_ptr(), len(ids), ids.data_ptr(), *stage.fields())
    owners = routing.experts if kernel.macros["BY_EXPERT"] else ids.numel()
    kernel.launch(x.device, blocks * (routing.shared * cdiv(len(ids), 8) + owners), fields)
    return out
