"""A rewrite may round less than its source, never more, and must agree with it on NaN."""

import pytest
import torch
import torch.nn.functional as F

from fp4pass.loading import experts as loading
from tests.recognise import test_expert_blocks as blocks
from tests.recognise import test_scaled_mm as scaled
from tests.support.helpers import relative_error
from tests.support.tracing import Module, both_tracers, lower

E4M3, HALF, BF16 = torch.float8_e4m3fn, torch.float16, torch.bfloat16


@torch.no_grad()
def both_ways(model, *args, **options):
    found = lower(model, *args, **options)
    actual, expected = found.run(*args), model(*args)
    assert actual.dtype == expected.dtype
    return found, actual.double(), expected.double()


def linear_then(tail, operand):
    def forward(m, x):
        return tail(F.linear(x, m.data.to(x.dtype)), m.operand)

    return Module(forward, data=(torch.randn(64, 64) * 0.1).to(E4M3), operand=operand)


LARGE = torch.full((64,), 1000.0)
EPILOGUES = {
    "a large bias": (BF16, lambda y, b: y.float() + b, LARGE),
    "promoted by the bias": (BF16, lambda y, b: torch.add(input=b, other=y), LARGE),
    "a large scale": (HALF, lambda y, s: y.float() * s, torch.tensor(1e5)),
    "a large divisor": (HALF, lambda y, s: y.float() / s, torch.tensor(1e8)),
    "ending in bfloat16": (HALF, lambda y, s: (y.float() * s).to(BF16), torch.tensor(1e5)),
    "a float64 bias": (torch.float32, torch.add, 1e6 * LARGE.double()),
}


@both_tracers
@pytest.mark.parametrize("name", EPILOGUES)
def test_a_wide_epilogue_stays_wide(name, tracer):
    dtype, tail, operand = EPILOGUES[name]
    model, x = linear_then(tail, operand), torch.randn(1, 64, dtype=dtype)
    found, actual, expected = both_ways(model, x, tracer=tracer, fusions="all")
    assert len(found.layers) == 1
    assert relative_error(actual - expected.mean(), expected - expected.mean()) < 2**-7


@both_tracers
def test_a_wide_epilogue_that_the_source_rounds_goes_into_the_op(tracer):
    model = linear_then(lambda y, s: (y.float() * s).to(HALF), torch.tensor(0.37))
    found, actual, expected = both_ways(model, torch.randn(1, 64).half(), tracer=tracer)
    assert found.ops == ["lowered_linear"] and relative_error(actual, expected) < 2**-10


@both_tracers
@pytest.mark.parametrize("shape", [(), (64,)])
@pytest.mark.parametrize(("tail", "value"), [(torch.div, 0.0), (torch.mul, -torch.inf)])
def test_an_infinite_factor_after_the_matmul_gives_infinities(tail, value, shape, tracer):
    model = linear_then(tail, torch.full(shape, value))
    found, actual, expected = both_ways(model, torch.randn(2, 64), tracer=tracer)
    assert found.ops.count("lowered_linear") == 1
    assert expected.isinf().all() and torch.equal(actual, expected)


@both_tracers
@pytest.mark.parametrize("scaled", [lambda w, zero: w / zero, lambda w, zero: w * (2 / zero)])
def test_weights_that_are_divided_by_zero_give_nan(scaled, tracer):
    data, zero = torch.randn(64, 64).to(E4M3), torch.tensor(0.0)
    model = Module(lambda m, x: F.linear(x, scaled(m.data.float(), m.zero)), data=data, zero=zero)
    found, actual, expected = both_ways(model, torch.randn(2, 64), tracer=tracer)
    assert len(found.layers) == 1 and expected.isnan().all() and actual.isnan().all()


def test_a_small_scale_keeps_a_huge_input_in_range():
    data, scale = torch.full((64, 64), 448.0).to(E4M3), torch.tensor(1e-6)
    model = Module(lambda m, x: F.linear(x, m.data.float() * m.scale), data=data, scale=scale)
    found, actual, expected = both_ways(model, torch.full((1, 64), 1e38))
    assert len(found.layers) == 1 and relative_error(actual, expected) < 1e-5


@both_tracers
@pytest.mark.parametrize("shape", [(), (64, 1)])
def test_weights_that_an_infinite_argument_scales_give_nan(shape, tracer):
    data = torch.randn(64, 64).to(E4M3)
    model = Module(lambda m, x, scale: F.linear(x, m.data.float() * scale), data=data)
    arguments = torch.randn(2, 64), torch.full(shape, -torch.inf)
    found, actual, expected = both_ways(model, *arguments, tracer=tracer)
    assert len(found.layers) == 1 and expected.isnan().all() and actual.isnan().all()


@both_tracers
def test_float64_factors_are_multiplied_in_float64(tracer):
    large, small = torch.tensor([1e60, 1e-60], dtype=torch.float64).unbind()
    model = Module(
        lambda m, x: F.linear(x, (m.data.double() * m.large * m.small).float()),
        data=torch.randn(64, 64).to(E4M3),
        large=large,
        small=small,
    )
    found, actual, expected = both_ways(model, torch.randn(1, 64), tracer=tracer)
    assert len(found.layers) == 1 and relative_error(actual, expected) < 1e-5


def half_block(finish):
    def forward(m, x, ids, weights):
        up, down = (blocks.weight(m, name, ids).to(x.dtype) for name in ("up", "down"))
        hidden = F.relu(torch.einsum("ti,taoi->tao", x, up)) ** 2
        return finish((torch.einsum("tao,taio->tai", hidden, down) * weights[..., None]).sum(1))

    return blocks.packed(forward, up=(32, blocks.H), down=(blocks.H, 32))


@both_tracers
@pytest.mark.parametrize(
    ("finish", "gain", "ops"),
    [(lambda y: y, 1e8, 2), (lambda y: y.to(BF16), 1e8, 2), (lambda y: y[None].to(HALF), 1, 1)],
)
def test_a_float32_sum_over_float16_experts(finish, gain, ops, tracer):
    x, ids, weights = blocks.inputs(dtype=HALF)
    found, actual, expected = both_ways(half_block(finish), x, ids, weights * gain, tracer=tracer)
    assert found.ops.count("lowered_experts") == ops
    assert relative_error(actual, expected) < 2**-7


def test_a_sum_that_truncates_its_terms_is_kept():
    model, (x, ids, weights) = blocks.einsum_block(), blocks.inputs()
    model.combine = lambda out, weights: (out * weights[..., None]).sum(1, dtype=torch.int64)
    found, actual, expected = both_ways(model, x, ids, weights * 1000)
    assert found.ops.count("lowered_experts") == 3 and relative_error(actual, expected) < 1e-3


def test_ids_that_are_sorted_as_floats():
    def forward(m, x, ids, weights):
        experts, order = torch.sort(ids.flatten().float())
        ends = torch.histc(experts, blocks.E, 0, blocks.E - 1).cumsum(0, dtype=torch.int32)
        up, down = (blocks.weight(m, name).to(BF16).mT for name in ("up", "down"))
        hidden = F.relu(F.grouped_mm(x[order // blocks.TOP_K], up, offs=ends)) ** 2
        out = F.grouped_mm(hidden, down, offs=ends)[order.argsort()].view(*ids.shape, -1)
        return (out * weights[..., None]).sum(1).to(BF16)

    model = blocks.packed(forward, up=(32, blocks.H), down=(blocks.H, 32))
    found, actual, expected = both_ways(model, *blocks.inputs(dtype=BF16))
    assert found.ops.count("lowered_experts") == 2 and relative_error(actual, expected) < 2**-7


def test_a_kept_quantizer_is_not_decoded_to_float16():
    def forward(m, x):
        return torch._scaled_mm(x, m.data.t(), m.large, m.small, out_dtype=HALF)

    data, x = torch.randn(2, 64, 64).to(E4M3).unbind()
    model = Module(forward, data=data.clone(), large=torch.tensor(1e6), small=torch.tensor(1e-6))
    found, actual, expected = both_ways(model, x)
    assert "decode_input" in found.ops and relative_error(actual, expected) < 2**-10


CLEANERS = {
    "nan_to_num": lambda x: x.nan_to_num(),
    "where": lambda x: torch.where(x == x, x, 1.0),
    "only infinity": lambda x: x.masked_fill(x.isinf(), 0.0),
}


def with_nan_and_infinity(x):
    x[0, 3], x[1, 3] = torch.nan, -torch.inf
    return x


def assert_alike(actual, expected):
    assert torch.equal(finite := expected.isfinite(), actual.isfinite())
    assert relative_error(actual[finite], expected[finite]) < 1e-5


@both_tracers
@pytest.mark.parametrize("cleaner", CLEANERS)
def test_a_quantizer_that_removes_nan_or_infinity_is_kept(cleaner, tracer):
    def quantize(m, x):
        return CLEANERS[cleaner](x / m.input_scale).clamp(-448, 448).to(E4M3), m.input_scale

    x = with_nan_and_infinity(torch.randn(16, scaled.K))
    model, _ = scaled.fp8_linear("fp8_tensor", quantize)
    assert_alike(*both_ways(model, x, tracer=tracer, **scaled.EXACT)[1:])


@both_tracers
@pytest.mark.parametrize("cleaner", CLEANERS)
def test_a_gate_that_removes_nan_or_infinity_is_kept(cleaner, tracer):
    model, (x, *routing) = blocks.einsum_block(), blocks.inputs()
    model.adapt = lambda m, x, ids, *both: map(CLEANERS[cleaner], both)
    found, *results = both_ways(model, with_nan_and_infinity(x), *routing, tracer=tracer)
    assert found.ops.count("lowered_experts") == 3
    assert_alike(*results)


@pytest.mark.parametrize("cleaner", [*CLEANERS, None])
def test_loading_keeps_such_a_gate_too(cleaner):
    class Gate(torch.nn.Module):
        def forward(self, gate, up):
            return CLEANERS.get(cleaner, torch.clone)(F.silu(gate) * up)

    assert loading._identify(Gate(), True, 32) == (None if cleaner else "silu")


@both_tracers
def test_a_dequantizer_that_removes_nan_is_kept(tracer):
    data = torch.randn(64, 64)
    data[3, 3] = torch.nan
    model = Module(lambda m, x: F.linear(x, m.data.float().nan_to_num()), data=data.to(E4M3))
    assert_alike(*both_ways(model, torch.randn(2, 64), tracer=tracer)[1:])
