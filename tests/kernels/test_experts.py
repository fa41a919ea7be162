import pytest
import torch

from fp4pass.kernels import reference
from fp4pass.kernels.operands import Experts
from fp4pass.lowering.formats import FORMATS
from tests.support.helpers import experts_block, random_experts, random_routing, relative_error
from tests.support.under_test import each_kernel, halves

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
    for tokens in (2, 5):
        ids, weights = random_routing(tokens, 4, 2)
        check(kernel, 8 * halves(tokens, 128), ids.int(), weights.to(kernel.dtype), block)


def test_gpt_oss_width(kernel):
    block = block_of("mxfp4", 3, 96, 2880)
    for tokens in (1, 4):
        check(kernel, halves(tokens, 96), *random_routing(tokens, 3, 2), block)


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
    check(kernel, hidden[:2], ids[:2], weights[:2], block)


def test_more_experts_than_picks(kernel):
    ids, weights = random_routing(9, 40, 3)
    ids[:, 0], ids[4, 1] = 39, 40
    check(kernel, halves(9, 64), ids, weights, block_of("nvfp4", 40, 64, 32))


def test_more_slots_than_warps(kernel):
    check(kernel, halves(2, 64), *random_routing(2, 20, 19), block_of("nvfp4", 20, 64, 32))


def test_a_single_projection(kernel):
    block = Experts(None, None, block_of("nvfp4", 6, 288, 160, bias=True).down, "")
    for tokens in (1, 9):
        check(kernel, halves(tokens, 160), *random_routing(tokens, 6, 3), block)
