"""Seeded random layers on each backend's own kernels, against the reference with the same scheme."""

import itertools
import random

import pytest
import torch

from fp4pass.kernels import reference, widening
from fp4pass.kernels.operands import Experts
from fp4pass.kernels.reference import ACTIVATIONS
from fp4pass.lowering import emulation, plan
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.formats import FORMATS, INPUT_SCHEMES
from fp4pass.lowering.targets import ARCHS, Target, arch_of
from fp4pass.ops.experts import ExpertsCall
from fp4pass.ops.linear import LinearCall
from fp4pass.samples import random_projection
from tests.support import emulator, fp4_experts, refusals
from tests.support.helpers import TEST_ALL, projection, random_routing, random_weight
from tests.support.under_test import Emulated, to_device

each_seed = pytest.mark.parametrize("seed", range(60 if TEST_ALL else 6))
on_each_backend = pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=pytest.mark.gpu) for name in BACKENDS if name != "reference"],
)

# Errors are measured against the largest output, or a usual one where a few have all cancelled. A
# product may be rounded to bf16 three times: in its weights, its sum and with its bias. Experts have
# two products, and a rounding between them can move an FP8 activation by a whole step. FP4
# activations are checked one by one, as fp4_experts.py explains, so no such step is left over.
ROUNDING = 2.0**-8
LINEAR_BOUND = 3 * ROUNDING
EXPERTS_BOUNDS = {"16bit": 6 * ROUNDING, "fp8": 2.0**-3, "fp4": 6 * ROUNDING}
FP4_SCHEMES = [scheme for scheme, precision in INPUT_SCHEMES.items() if precision == "fp4"]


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


def check(run, call, scheme, rounds_weights=False):
    """`run(call)` against the reference."""
    precision = INPUT_SCHEMES[scheme]
    bound = LINEAR_BOUND if isinstance(call, LinearCall) else EXPERTS_BOUNDS[precision]
    if isinstance(call, ExpertsCall) and precision == "fp4":
        exact = fp4_experts.check_hidden(run, call, scheme)
    else:
        x, *routing, layer = call
        layer = widening.rounded_layer(layer) if rounds_weights else layer
        widened = type(call)(x.float(), *routing, layer)
        exact = widened.run(f"1:reference/{scheme}", arch_of(call.x.device))
    error = float((run(call) - exact).abs().max() / exact.abs().max().clamp(min=0.5))
    assert error < bound, f"{scheme}, {len(call.x)} tokens, {call.problem('16bit')}"


def running(backend, offer, arch):
    return lambda call: call.run(plan.of_one(backend, offer), arch)


def first_taken(draw, backend, target):
    for _ in range(2000):
        call = draw()
        offers = refusals.offers_as_listed(backend, call.problem("16bit"), target)
        if not isinstance(offers, str):
            return call, [offer for offer in offers if not offer.emulated]
    pytest.xfail(f"{backend} refuses every layer as listed, the last with: {offers}")


@on_each_backend
@each_seed
@pytest.mark.parametrize("op", ["linear", "experts"])
def test_every_offer(backend, op, seed):
    target, draw = refusals.this_gpu(backend), getattr(Draw(seed, reach=1), op)
    with torch.device("cuda"):
        call, offers = first_taken(draw, backend, target)
    assert offers
    for offer in offers:
        check(running(backend, offer, target.arch), call, offer.scheme, offer.rounds_weights)


@emulator.needs_gcc
@pytest.mark.parametrize("seed", range(60 if TEST_ALL else 3))
def test_emulated_experts(seed):
    draw, arch = Draw(seed, reach=1 / 8), ARCHS["sm80"]
    call, _ = first_taken(draw.experts, "direct", Target(arch))
    check(lambda call: Emulated.experts(*call, arch), call, "16bit")


def fp4_call(scheme, tokens, hidden, width, activation="silu", dtype=torch.bfloat16):
    """Four experts, each with its own input scale for `down`. Some ids are out of range."""
    gate, up, down = (
        random_projection(scheme.split("_")[0], 4, *shape, dtype=dtype)
        for shape in ((width, hidden), (width, hidden), (hidden, width))
    )
    if down.input_scale is not None:
        down = down._replace(input_scale=down.input_scale * torch.linspace(1, 3, 4))
    down = down._replace(bias=down.bias / 4)  # small enough not to hide the product's error
    block = Experts(None if activation == "relu2" else gate, up, down, activation)
    return ExpertsCall(torch.randn(tokens, hidden).to(dtype), *random_routing(tokens, 5, 2), block)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "scheme"),
    [*itertools.product(["direct", "marlin", "triton"], FP4_SCHEMES), ("cutlass", "nvfp4")],
)
@pytest.mark.parametrize(
    ("tokens", "activation", "dtype"),
    [(3, "relu2", torch.bfloat16), (150, "silu", torch.bfloat16), (40, "gelu", torch.float16)],
    ids=str,
)
def test_experts_with_fp4_activations(backend, scheme, tokens, activation, dtype):
    """On FP4 tensor cores where there are any, and otherwise rounded before a weight-only kernel."""
    call = to_device(fp4_call(scheme, tokens, 256, 384, activation, dtype), "cuda")
    (offer,) = (o for o in refusals.require(backend, call.problem(scheme)) if o.scheme == scheme)
    check(running(backend, offer, arch_of(call.x.device)), call, scheme)


@emulator.needs_gcc
@pytest.mark.parametrize("scheme", FP4_SCHEMES if TEST_ALL else FP4_SCHEMES[:2])
def test_emulated_experts_with_fp4_activations(scheme):
    call, arch = fp4_call(scheme, 6, 64, 64), ARCHS["sm80"]
    offers = refusals.offers_as_listed("direct", call.problem(scheme), Target(arch))
    (offer,) = (offer for offer in offers if offer.scheme == scheme)
    check(emulator.emulating()(running("direct", offer, arch)), call, scheme)


def in_16_bits(call, scheme):
    """Plain torch, with the roundings of a weight-only kernel."""
    return emulation.experts(reference.experts, *call, scheme)


@pytest.mark.parametrize("scheme", FP4_SCHEMES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_fp4_check_allows_for_ties(scheme, activation, dtype):
    call = fp4_call(scheme, 40, 64, 96, activation, dtype)
    check(lambda call: in_16_bits(call, scheme), call, scheme)


@pytest.mark.parametrize("scheme", FP4_SCHEMES[:2])
@pytest.mark.parametrize(
    ("part", "factor"), [("gate", 1.05), ("up", 1.05), ("up", 0.95), ("down", 1.04)]
)
def test_the_fp4_check_finds_a_projection_that_is_a_few_percent_off(scheme, part, factor):
    call = fp4_call(scheme, 40, 128, 128)
    right = getattr(call.block, part)
    scale = torch.ones(4) if right.global_scale is None else right.global_scale
    wrong = right._replace(global_scale=scale * factor)

    def run(call):
        is_right = getattr(call.block, part) is right  # and not the identity that the check puts in
        block = call.block._replace(**{part: wrong}) if is_right else call.block
        return in_16_bits(call._replace(block=block), scheme)

    with pytest.raises(AssertionError, match="40 tokens" if part == "down" else "hidden values"):
        check(run, call, scheme)


@pytest.mark.parametrize(("scheme", "used"), [("nvfp4", "16bit"), ("mxfp4", "mxfp4_ceil")])
def test_the_fp4_check_finds_the_wrong_scheme(scheme, used):
    with pytest.raises(AssertionError, match="hidden values"):
        check(lambda call: in_16_bits(call, used), fp4_call(scheme, 40, 128, 128), scheme)
