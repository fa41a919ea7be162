"""Seeded random layers on each backend's own kernels, against the reference with the same scheme."""

import random

import pytest
import torch

from fp4pass.kernels.operands import Experts
from fp4pass.kernels.reference import ACTIVATIONS
from fp4pass.lowering import plan, providers
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.formats import FORMATS, INPUT_SCHEMES
from fp4pass.lowering.targets import ARCHS, Target, arch_of
from fp4pass.ops.experts import ExpertsCall
from fp4pass.ops.linear import LinearCall
from tests.support import emulator
from tests.support.helpers import TEST_ALL, projection, random_routing, random_weight
from tests.support.under_test import Emulated

each_seed = pytest.mark.parametrize("seed", range(60 if TEST_ALL else 6))
on_each_backend = pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=pytest.mark.gpu) for name in BACKENDS if name != "reference"],
)

# Errors are measured against the largest output, or a usual one where a few have all cancelled. A
# product may be rounded to bf16 three times: in its weights, its sum and with its bias. Experts have
# two products, and a rounding between them can move a quantized activation by a whole step.
ROUNDING = 2.0**-8
LINEAR_BOUND = 3 * ROUNDING
EXPERTS_BOUNDS = {"16bit": 6 * ROUNDING, "fp8": 2.0**-3, "fp4": 2.0**-1}


class Draw(random.Random):
    """Sizes, types and tensors. Each size is as likely to be small as large, and may be odd."""

    def __init__(self, seed, reach):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.reach = reach

    def size(self, most):
        return round(max(1, most * self.reach) ** self.random())

    def width(self, most, least_unit=1):
        unit = max(least_unit, self.choice([1, 8, 16, 32, 128, 128]))
        return unit * self.size(most // unit)

    def kind(self):
        format = self.choice(list(FORMATS.values()))
        unit = format.block_k if format.scale_dtype != torch.float32 else 1
        return format.name, unit, self.choice([torch.bfloat16, torch.float16])

    def weight(self, format, *shape, dtype):
        """Every code, and scales from the smallest that there is up to the usual ones."""
        bias = torch.randn(shape[:-1]).to(dtype) / 4 if self.random() < 0.5 else None
        weight = projection(random_weight(format, *shape, device=torch.get_default_device()), bias)
        scale = weight.scale
        if format == "nvfp4":
            scale = torch.randint(127, scale.shape, dtype=torch.uint8).view(scale.dtype)
        elif weight.format.is_mx:
            lowered = (scale * torch.rand(scale.shape)).to(torch.uint8)
            scale = torch.where(torch.rand(scale.shape) < 0.3, lowered, scale)
        elif scale.dim() > len(shape) - 2 and scale.numel() > 1:
            scale.view(-1)[-1] *= 2.0 ** -self.randint(0, 40)
        return weight._replace(scale=scale)

    def rows(self, tokens, k, dtype):
        """Dense, with a gap between rows, from an odd address, or transposed."""
        pool = torch.randn(tokens * (k + 8) + 1).to(dtype)
        strides, start = self.choice([((k, 1), 0), ((k + 8, 1), 0), ((k, 1), 1), ((1, tokens), 0)])
        return pool.as_strided((tokens, k), strides, start)

    def linear(self):
        format, unit, dtype = self.kind()
        n, k = self.width(8192), self.width(4096, unit)
        weight = self.weight(format, n, k, dtype=dtype)
        return LinearCall(self.rows(self.size(1500), k, dtype), weight)

    def experts(self):
        format, unit, dtype = self.kind()
        hidden, width, count = self.width(1024, unit), self.width(1024, unit), self.size(40)
        shapes = (width, hidden), (width, hidden), (hidden, width)
        gate, up, down = (self.weight(format, count, *shape, dtype=dtype) for shape in shapes)
        activation, tokens = self.choice(ACTIVATIONS), self.size(700)
        block = Experts(None if activation == "relu2" else gate, up, down, activation)
        ids, weights = random_routing(tokens, count + 1, min(count, self.size(10)), up.data.device)
        ids[0, 0] = 0  # others may be one past the end, but not all
        ids = ids.to(self.choice([torch.int32, torch.int64]))
        routing = ids, weights.to(self.choice([torch.float32, dtype]))
        return ExpertsCall(self.rows(tokens, hidden, dtype), *routing, block)


def check(call, actual, scheme):
    exact = call._replace(x=call.x.float()).run(f"1:reference/{scheme}", arch_of(call.x.device))
    is_linear = isinstance(call, LinearCall)
    bound = LINEAR_BOUND if is_linear else EXPERTS_BOUNDS[INPUT_SCHEMES[scheme]]
    error = float((actual - exact).abs().max() / exact.abs().max().clamp(min=0.5))
    assert error < bound, f"{scheme}, {len(call.x)} tokens, {call.problem('16bit')}"


def first_taken(draw, backend, arch):
    for _ in range(2000):
        call = draw()
        offers = BACKENDS[backend].offers(call.problem("16bit"), Target.of(arch))
        if not isinstance(offers, str):
            return call, [offer for offer in offers if not offer.emulated]
    pytest.skip(offers)


@on_each_backend
@each_seed
@pytest.mark.parametrize("op", ["linear", "experts"])
def test_every_offer(backend, op, seed):
    if fault := providers.load_fault(backend):
        pytest.skip(fault)
    arch, draw = arch_of(torch.device("cuda")), getattr(Draw(seed, reach=1), op)
    with torch.device("cuda"):
        call, offers = first_taken(draw, backend, arch)
    assert offers
    for offer in offers:
        check(call, call.run(plan.of_one(backend, offer), arch), offer.scheme)


@emulator.needs_gcc
@pytest.mark.parametrize("seed", range(60 if TEST_ALL else 3))
def test_emulated_experts(seed):
    draw, arch = Draw(seed, reach=1 / 8), ARCHS["sm80"]
    call, _ = first_taken(draw.experts, "direct", arch)
    check(call, Emulated.experts(*call, arch), "16bit")
