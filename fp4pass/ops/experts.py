"""`experts`: an MoE block on packed weights, after its router. [T, H] to [T, H].

    out[t] = sum over j of topk_weights[t, j] * down(activation(gate(x[t]), up(x[t])))

with the projections of expert topk_ids[t, j]. An id out of range contributes nothing.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels import reference
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Experts
from fp4pass.lowering import layouts
from fp4pass.lowering import plan as plans
from fp4pass.lowering.formats import FORMATS, INPUT_SCHEMES
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import Arch
from fp4pass.ops.op import LayerOp, Planner, Sample
from fp4pass.ops.operands import DTYPES, check_device, check_input, projection_of, projection_schema

# Kernels round the hidden activations to 16 bits before quantizing them, which moves a few of the
# codes by a whole step.
_TOLERANCES = {"16bit": 0.01, "fp8": 0.025, "fp4": 0.08}


def experts_of(format: str, tensors: Sequence[Any], activation: str) -> Experts:
    gate, up, down = (
        None if tensors[i] is None else projection_of(format, tensors[i : i + 5], i < 10)
        for i in (0, 5, 10)
    )
    assert down is not None
    return Experts(gate, up, down, activation)


class ExpertsCall(NamedTuple):
    x: Tensor  # [T, K]
    ids: Tensor  # [T, top_k]
    weights: Tensor  # [T, top_k]
    block: Experts

    @staticmethod
    def parse(operands: Sequence[Any]) -> "ExpertsCall":
        x, ids, weights, *tensors, activation, format = operands
        block = experts_of(format, tensors, activation)
        check_input(x, block.up or block.down)
        check_device(x, (ids, weights, *tensors))
        if ids.dtype not in (torch.int32, torch.int64) or weights.dtype not in DTYPES:
            raise Error(
                "topk_ids must be int32 or int64 and topk_weights a float of up to 32 bits, "
                f"not {ids.dtype} and {weights.dtype}"
            )
        if x.dim() != 2 or ids.shape[:-1] != x.shape[:1] or weights.shape != ids.shape:
            raise Error(
                "experts take hidden [T, K] with topk_ids and topk_weights [T, top_k], not "
                f"{list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
            )
        if ids.shape[1] == 0:
            raise Error("top_k is 0: each token needs at least one expert id")
        return ExpertsCall(x, ids, weights, block)

    def problem(self, input_scheme: str) -> Problem:
        return Problem.of_experts(self.block, self.ids.shape[1], self.x.dtype, input_scheme)

    def empty(self) -> Tensor:
        return self.x.new_empty((self.x.shape[0], self.block.down.n))

    def run(self, plan: str, arch: Arch) -> Tensor:
        if self.x.numel() == 0:
            return self.empty()
        stage = plans.select(plan, self.x.shape[0])
        block = self.block.of(stage.reading(self.block.projections))

        def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            out: Tensor = stage.backend.kernels["experts"].run(
                x, ids, weights, block, stage.scheme, arch
            )
            return out

        return stage.over_batches(run, self.x, self.ids, self.weights).detach()  # so never a view

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """For the input and the routing weights. Rounding of activations counts as the identity.

        It goes an expert at a time, so that only one is ever held decoded.
        """
        block = self.block.of(layouts.readable(self.block.projections))
        for_x = torch.zeros_like(self.x, dtype=torch.float32)
        for_weights = torch.zeros_like(self.weights, dtype=torch.float32)
        for index, token, slot in reference.routes(self.ids, block.num_experts):
            forward = functools.partial(reference.weighted_expert, block, index)
            inputs = self.x[token].float(), self.weights[token, slot].float()
            incoming = grad[token].float()
            rows, for_weights[token, slot] = torch.func.vjp(forward, *inputs)[1](incoming)
            for_x.index_add_(0, token, rows)
        return [for_x.to(self.x.dtype), for_weights.to(self.weights.dtype)]


def _run(planner: Planner, *arguments: Any) -> Tensor:
    call = ExpertsCall.parse(arguments[:-2])
    return call.run(*planner(call, *arguments[-2:]))


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    count, top_k, hidden, width = 4, 2, 512, 256
    for format in FORMATS:
        gate, up, down = (
            samples.random_projection(format, count, *shape, device=device)
            for shape in ((width, hidden), (width, hidden), (hidden, width))
        )
        block = Experts(gate, up, down, "silu")
        stored = (*gate[1:6], *up[1:6], *down[1:6], block.activation, format)
        inputs = (torch.randn(t, hidden, dtype=dtype, device=device) for t in samples.TOKEN_COUNTS)
        yield Sample(
            Problem.of_experts(block, top_k, dtype, samples.usual_scheme(format)),
            [(x, *samples.random_routing(len(x), count, top_k, device), *stored) for x in inputs],
        )


OP = LayerOp(
    name="experts",
    operands="Tensor x, Tensor topk_ids, Tensor topk_weights, "
    f"{projection_schema('gate_', optional=True)}, {projection_schema('up_', optional=True)}, "
    f"{projection_schema('down_')}, str activation, str format",
    definition=reference.experts,
    parse=ExpertsCall.parse,
    run=_run,
    trainable=["x", "topk_weights"],
    samples=_samples,
    tolerance=lambda offer: _TOLERANCES[INPUT_SCHEMES[offer.scheme]],
)
