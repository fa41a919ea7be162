"""`linear`: x @ weight.T + bias, for a packed weight. [..., K] to [..., N].

Eager mode calls it hundreds of times for each token, so what was worked out for a weight is kept:
its checks, its plan, and a launch for each range of tokens. That is found again by the addresses
and layouts of the weight's tensors, so a weight that is moved, replaced or repacked is bound anew.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels import codec, reference
from fp4pass.kernels.chip import multiprocessors
from fp4pass.kernels.launchers.arguments import BoundLinear, is_prepared
from fp4pass.kernels.operands import Projection
from fp4pass.lowering import layouts
from fp4pass.lowering import plan as plans
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import Arch, arch_of
from fp4pass.ops.op import LayerOp, Planner, Sample
from fp4pass.ops.operands import check_device, check_input, projection_of, projection_schema

_MOST_BINDINGS = 1 << 16  # those of weights that are gone are dropped only at this count
_GRADIENT_CHUNK = 1 << 23  # weights that the backward pass decodes at a time


class LinearCall(NamedTuple):
    x: Tensor  # [..., K]
    weight: Projection

    @staticmethod
    def parse(operands: Sequence[Any]) -> "LinearCall":
        x, *tensors, format = operands
        call = LinearCall(x, projection_of(format, tensors))
        check_input(x, call.weight)
        check_device(x, tensors)
        return call

    def problem(self, input_scheme: str) -> Problem:
        return Problem.of_linear(self.weight, self.x.dtype, input_scheme)

    def empty(self) -> Tensor:
        return self.x.new_empty((*self.x.shape[:-1], self.weight.n))

    def run(self, plan: str, arch: Arch) -> Tensor:
        if self.x.numel() == 0:
            return self.empty()
        rows = self.x.reshape(-1, self.weight.k)
        stage = plans.select(plan, rows.shape[0])
        (weight,) = stage.reading([self.weight])
        kernel = stage.backend.kernels["linear"].run
        out = stage.over_batches(lambda x: kernel(x, weight, stage.scheme, arch), rows)
        # Detached, since autograd would refuse an in-place change to a view that an op returns.
        return out.view(*self.x.shape[:-1], -1).detach()

    def bind(self, plan: str, arch: Arch) -> BoundLinear | None:
        """A launch for this weight and about this many tokens, if their kernel can give one."""
        tokens = self.x.shape[:-1].numel()
        stage = plans.select(plan, tokens)
        bind = stage.backend.kernels["linear"].bind
        # Otherwise each call has more to do: rounding the input, or copying a tensor of the weight.
        is_plain = stage.scheme == "16bit" and not stage.batch and not self.weight.packing
        if bind is None or not is_plain or not is_prepared(self.weight, self.x.dtype):
            return None
        if (bound := bind(self.weight, self.x.dtype, tokens, arch)) is None:
            return None
        first, second = bound.tokens, stage.tokens
        return bound._replace(
            tokens=range(max(first.start, second.start), min(first.stop, second.stop))
        )

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """For the input. Rounding of the activations counts as the identity.

        A GPU multiplies in the gradient's type, on its tensor cores. Many CPUs are slow in 16 bits.
        """
        (weight,) = layouts.readable([self.weight])
        dtype = torch.float32 if grad.is_cpu else grad.dtype
        parts = list(reference.row_chunks(weight, _GRADIENT_CHUNK))
        total = grad.new_zeros(self.x.shape, dtype=torch.float32)
        for part, columns in zip(parts, grad.split([part.n for part in parts], -1), strict=True):
            total += columns.to(dtype) @ codec.dequantize(part).to(dtype)
        return [total.to(grad.dtype)]


class _Binding(NamedTuple):
    plan: str
    arch: Arch
    launches: list[BoundLinear]


_bindings: dict[Hashable, _Binding] = {}


def _run(planner: Planner, x: Tensor, *arguments: Any) -> Tensor:
    *tensors, format, first, second = arguments
    where = [t if t is None else (t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors]
    width = x.shape[-1:]
    key = (planner, x.device, x.dtype, width, format, first, second, *where)
    if (binding := _bindings.get(key)) is None:
        call = LinearCall.parse((x, *tensors, format))
        if len(_bindings) >= _MOST_BINDINGS:
            _bindings.clear()
        binding = _bindings[key] = _Binding(*planner(call, first, second), [])
    tokens = x.numel() // width[0]
    is_dense = tokens > 0 and x.is_contiguous() and x.data_ptr() % 16 == 0
    for bound in binding.launches if is_dense else ():
        if tokens in bound.tokens:
            return bound.launch(x, tokens, width[0])
    call = LinearCall(x, projection_of(format, tensors))
    if is_dense and (new := call.bind(binding.plan, binding.arch)):
        binding.launches.append(new)
        return new.launch(x, tokens, width[0])
    return call.run(binding.plan, binding.arch)


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    def sample(format: str, n: int, k: int, counts: Sequence[int]) -> Sample:
        weight = samples.random_projection(format, n, k, dtype=dtype, device=device)
        problem = Problem.of_linear(weight, dtype, samples.usual_scheme(format))
        inputs = (torch.randn(tokens, k, dtype=dtype, device=device) for tokens in counts)
        return Sample(problem, [(x, *weight[1:6], format) for x in inputs])

    for format in FORMATS:
        yield sample(format, 384, 512, samples.TOKEN_COUNTS)
    if arch_of(device).has("wgmma"):  # whose kernel has its input arranged only for a large weight
        yield sample("nvfp4", 128 * multiprocessors(device), 8192, [40])


OP = LayerOp(
    name="linear",
    operands=f"Tensor x, {projection_schema()}, str format",
    definition=reference.linear,
    parse=LinearCall.parse,
    run=_run,
    trainable=["x"],
    is_linear=True,
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
)
