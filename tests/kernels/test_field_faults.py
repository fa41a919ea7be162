"""Wrong numbers that other stacks have given their users, with the right ones, on every backend."""

import pytest
import torch

from fp4pass import QuantExperts, QuantWeight
from fp4pass.kernels import reference
from fp4pass.kernels.codec import encode_e2m1
from tests.support.helpers import (
    experts_block,
    projection,
    random_experts,
    random_routing,
    random_weight,
    relative_error,
)
from tests.support.under_test import Offered, each_backend, halves

pytestmark = each_backend
E4M3 = torch.float8_e4m3fn


def test_the_smallest_and_largest_block_scales_together(kernel):
    """Marlin's repacking flushes the first to zero (vLLM PR 34577)."""
    scale = torch.tensor([2.0**-9, 448, 0]).repeat_interleave(64)[:, None].repeat(1, 8).to(E4M3)
    weight = QuantWeight(torch.full((192, 64), 0x22, dtype=torch.uint8), scale, "nvfp4")
    out = kernel.linear(torch.ones(1, 128), projection(weight))
    assert out.view(3, 64).tolist() == [[0.25] * 64, [57344] * 64, [0] * 64]


def test_the_global_scale_is_applied_before_narrowing(kernel):
    """The unscaled sum, 2,752,512, overflows fp16 (vLLM PR 37135)."""
    data, scale = torch.full((128, 512), 0x77, dtype=torch.uint8), torch.full((128, 64), 448.0)
    weight = QuantWeight(data, scale.to(E4M3), "nvfp4", 2.0**-12)
    assert (kernel.linear(torch.ones(1, 1024), projection(weight)) == 672).all()


def test_block_scales_are_not_rounded_to_powers_of_two(kernel):
    """transformers issue 47030."""
    weight = QuantWeight(torch.ones(128, 128).to(E4M3), torch.tensor([[0.75]]), "fp8_block")
    assert (kernel.linear(torch.ones(1, 128), projection(weight)) == 96).all()


def test_the_low_nibble_comes_first(kernel):
    data, scale = torch.full((192, 64), 0x21, dtype=torch.uint8), torch.ones(192, 8).to(E4M3)
    out = kernel.linear(torch.eye(128)[:2], projection(QuantWeight(data, scale, "nvfp4")))
    assert out[:, 0].tolist() == [0.5, 1]


def first_column_through(kernel, gate, up, activation="silu", gate_scale=1.0, up_scale=1.0):
    """activate(gate * gate_scale, up * up_scale), by one expert whose down is the identity."""

    def stack(values, global_scale=1.0):
        ones = torch.ones(1, 128, 8).to(torch.float8_e4m3fn)
        return QuantWeight(encode_e2m1(values)[None], ones, "nvfp4", global_scale)

    gates, ups = torch.full((128, 128), float(gate)), torch.full((128, 128), float(up))
    module = QuantExperts(
        stack(gates, gate_scale), stack(ups, up_scale), stack(torch.eye(128)), activation
    )
    ids, weights = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1)
    (value,) = kernel.experts(torch.eye(128)[:1], ids, weights, experts_block(module)).unique()
    return float(value)


def test_gate_and_up_are_not_swapped(kernel):
    """Swapped gives -1.762 (SGLang PR 32430)."""
    assert first_column_through(kernel, -1, 2) == pytest.approx(-0.538, rel=0.005)


def test_gate_and_up_keep_their_own_global_scales(kernel):
    """Either scale for both gives 0.731 or 15.71 (vLLM issue 54974)."""
    assert first_column_through(kernel, 4, 4, gate_scale=0.25) == pytest.approx(2.924, rel=0.005)


@pytest.mark.parametrize(
    ("gate", "up", "expected"),
    [(6, 0, 7.0), (0.5, 6, 6.766), (0.5, -6, -5.075), (-0.5, 0, -0.1542)],
)
def test_each_clamp_of_swiglu_oss(kernel, gate, up, expected):
    value = first_column_through(kernel, gate, up, "swiglu_oss", gate_scale=2.0, up_scale=2.0)
    assert value == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(("format", "k"), [("nvfp4", 576), ("fp8_tensor", 256), ("fp8_block", 256)])
def test_padding_rows_do_not_leak(kernel, format, k):
    """FlashInfer issue 3057. With K=576, a last partial step reaches into the next row."""
    weight = projection(random_weight(format, 256, k, input_scale=0.02))
    block = experts_block(random_experts(format, 8, k, 256, input_scale=0.02))
    x, routing = halves(8, k), random_routing(8, 8, 2)
    for run in (lambda x: kernel.linear(x, weight), lambda x: kernel.experts(x, *routing, block)):
        clean, *poisoned = (
            run(torch.cat([x[:5], torch.full((3, k), value)]))[:5]
            for value in (0.0, torch.nan, torch.inf)
        )
        assert all(torch.equal(rows, clean) for rows in poisoned)


@pytest.mark.parametrize("width", [80, 160, 464])
def test_expert_widths_that_fit_no_tile(kernel, width):
    """vLLM PR 41947. Gate, up, their product, down and the sum may each be rounded."""
    block = experts_block(random_experts("nvfp4", 4, 256, width))
    for tokens in (1, 33):
        args = halves(tokens, 256), *random_routing(tokens, 4, 2), block
        assert relative_error(kernel.experts(*args), reference.experts(*args)) < 2 * kernel.rounding


@pytest.mark.parametrize("n", [16, 576])
def test_block_fp8_with_a_partial_block_of_rows(kernel, n):
    """vLLM PR 48588. The inputs are ones that every scheme holds exactly."""
    weight = projection(random_weight("fp8_block", n, 256))
    for tokens in (1, 17):
        x = 1.75 * torch.randn(tokens, 256).sign()
        actual, expected = kernel.linear(x, weight), reference.linear(x, weight)
        assert relative_error(actual, expected) < 2 * kernel.rounding
        assert relative_error(actual[:, -64:], expected[:, -64:]) < 2 * kernel.rounding


@pytest.fixture
def much_memory(kernel):
    if kernel.device == "cpu" or kernel.dtype != torch.bfloat16:
        pytest.skip("too slow without a GPU, and the same in both types")
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of GPU memory")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("op", ["linear", "experts"])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_channel", "fp8_block"])
def test_offsets_past_2_to_the_31(kernel, format, op, much_memory):
    """vLLM PR 34507. The linear's output and the experts' hidden rows have 2.15 billion elements."""
    if op == "linear":
        rows, layer = [halves(1, 128)], projection(random_weight(format, 32768, 128))
    else:
        rows = [halves(1, 128), *random_routing(1, 8, 8)]
        layer = experts_block(random_experts(format, 8, 128, 4096))
    out = kernel.on_device(op, *(row.expand(65600, -1) for row in rows), layer)
    assert all((part == out[0]).all() for part in out.split(8192))
    # Backends that quantize the activations to FP8 are off by a few percent.
    bound = 0.08 if isinstance(kernel.module, Offered) else 2 * kernel.rounding
    assert relative_error(out[-1:], getattr(reference, op)(*rows, layer)) < bound
