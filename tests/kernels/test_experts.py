import pytest
import torch
from helpers import experts_block, random_experts, random_routing, relative_error
from under_test import each_kernel, halves

from fp4pass import QuantExperts, QuantWeight
from fp4pass.kernels import reference
from fp4pass.kernels.codec import encode_e2m1
from fp4pass.kernels.operands import Experts
from fp4pass.lowering.formats import FORMATS

pytestmark = each_kernel


def check(kernel, hidden, ids, weights, block):
    """The activation, the down projection and the sum are each rounded at most once."""
    expected = reference.experts(hidden, ids, weights.float(), block)
    actual = kernel.experts(hidden, ids, weights, block)
    assert relative_error(actual, expected) < 2 * kernel.rounding
    return actual


def block_of(*args, **kwargs):
    return experts_block(random_experts(*args, **kwargs).bfloat16())


@pytest.mark.parametrize("format", FORMATS)
def test_matches_the_reference(kernel, format):
    """Every expert and block has its own scale, so one that serves another shows."""
    block = block_of(format, 6, 288, 160)
    for tokens in (1, 9):
        check(kernel, halves(tokens, 288), *random_routing(tokens, 6, 3), block)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu2", "swiglu_oss"])
def test_activations_and_biases(kernel, activation):
    """Inputs this large pass both of gpt-oss's clamps."""
    block = block_of("nvfp4", 4, 128, 64, activation, bias=True)
    ids, weights = random_routing(5, 4, 2)
    check(kernel, 8 * halves(5, 128), ids.int(), weights.to(kernel.dtype), block)


@pytest.mark.parametrize(
    ("format", "hidden", "width"), [("nvfp4", 256, 80), ("nvfp4", 256, 464), ("mxfp4", 96, 2880)]
)
def test_widths_that_fit_no_tile(kernel, format, hidden, width):
    block = block_of(format, 3, hidden, width)
    check(kernel, halves(4, hidden), *random_routing(4, 3, 2), block)


@pytest.mark.parametrize("routing", ["one expert", "repeated", "out of range", "crowded"])
def test_routings(kernel, routing):
    tokens = 150 if routing == "crowded" else 9
    ids, weights = random_routing(tokens, 6, 3)
    if routing == "one expert":
        ids[:] = torch.tensor([4, -1, -1])
    elif routing == "repeated":
        ids[:] = 2
    elif routing == "out of range":  # such a slot's weight must not be looked at either
        ids[::2, 0], ids[0], weights[0] = 6, torch.tensor([-1, 2**32 + 1, 99]), torch.nan
    else:
        ids[:, 0] = 5
    block, hidden = block_of("nvfp4", 6, 288, 160), halves(tokens, 288)
    first = check(kernel, hidden, ids, weights, block)
    assert torch.equal(kernel.experts(hidden, ids, weights, block), first)


def test_more_slots_than_warps(kernel):
    check(kernel, halves(2, 64), *random_routing(2, 20, 19), block_of("nvfp4", 20, 64, 32))


def test_a_single_projection(kernel):
    block = Experts(None, None, block_of("nvfp4", 6, 288, 160, bias=True).down, "")
    check(kernel, halves(9, 160), *random_routing(9, 6, 3), block)


def test_padding_rows_do_not_leak(kernel):
    block, hidden, routing = block_of("nvfp4", 6, 288, 160), halves(9, 288), random_routing(9, 6, 3)
    clean = kernel.experts(hidden, *routing, block)
    hidden[5:] = torch.nan
    assert torch.equal(kernel.experts(hidden, *routing, block)[:5], clean[:5])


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


def test_offsets_past_2_to_the_31(kernel):
    """vLLM PR 34507. The hidden activations have 2.15 billion elements."""
    if (
        kernel.device == "cpu"
        or kernel.dtype != torch.bfloat16
        or torch.cuda.mem_get_info()[0] < 12e9
    ):
        pytest.skip("needs bf16 and 12 GB of GPU memory")
    block, (ids, weights), hidden = (
        block_of("nvfp4", 8, 128, 4096),
        random_routing(1, 8, 8),
        halves(1, 128),
    )
    out = kernel.experts(*(t.expand(65600, -1) for t in (hidden, ids, weights)), block)
    assert (out == out[0]).all()
    assert (
        relative_error(out[-1:], reference.experts(hidden, ids, weights, block))
        < 2 * kernel.rounding
    )
