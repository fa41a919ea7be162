"""The causal convolution against torch's: as defined, on a GPU, or in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

import fp4pass
from fp4pass.ops.causal_conv import OP
from tests.support.helpers import relative_error
from tests.support.sequences import each_way, poison_padding, ragged
from tests.support.under_test import halves


def exact(x, weight, bias, state, activation):
    """One sequence's results, [T, C], and its new state."""
    inputs = torch.cat((state, x.T), 1).double()
    out = F.conv1d(inputs[:, 1:], weight.double()[:, None], groups=len(weight)).T + bias
    return F.silu(out) if activation == "silu" else out, inputs[:, -weight.shape[1] :]


@each_way
@pytest.mark.parametrize(
    ("length", "channels", "taps"), [(1, 160, 4), (70, 160, 4), (5, 9, 7), (3, 9, 1)]
)
def test_a_ragged_batch(way, length, channels, taps):
    """The input is a slice of wider rows. Unused states must stay as they are."""
    rows, counts = ragged(length)
    x = halves(4, length, channels + 16).to(way.device, way.dtype)[..., 16:]
    weight, bias, state = (
        halves(*shape).to(way.dtype)
        for shape in ((channels, taps), (channels,), (5, channels, taps))
    )
    poison_padding(x, counts)
    expected, new = torch.zeros(x.shape, dtype=torch.float64), state.clone()
    for b in counts.nonzero()[:, 0]:
        real = x[b, : counts[b]].cpu()
        expected[b, : counts[b]], new[rows[b]] = exact(real, weight, bias, state[rows[b]], "silu")
    state = state.to(way.device)
    actual = way.run(OP, x, weight, bias, state, rows, counts, "silu")
    assert relative_error(actual, expected) < way.eps / 2
    assert torch.equal(state.cpu(), new) and not actual[expected == 0].any()


@each_way
@pytest.mark.parametrize("length", [1, 40])
def test_with_nothing_optional(way, length):
    """The input is stored by channel, as after transformers' cache has extended it."""
    x, weight = halves(2, 24, length).to(way.dtype).mT, halves(24, 4).to(way.dtype)
    expected = torch.stack([exact(one, weight, 0, 0 * weight, "none")[0] for one in x])
    actual = way.run(OP, x, weight, None, x.new_zeros(2, 24, 4), None, None, "none")
    assert relative_error(actual, expected) < way.eps / 2


@pytest.mark.parametrize(
    ("index", "operand", "message"),
    [
        (1, torch.ones(5, 4), r"weight must have the shape \[6, 4\]"),
        (3, torch.ones(2, 6, 3), r"state must have the shape \[2, 6, 4\]"),
        (3, torch.ones(1, 6, 4), "2 sequences, but only 1 states"),
        (4, torch.ones(2, dtype=torch.int32), "rows must be int64"),
        (6, "relu", "activation must be silu or none"),
    ],
)
def test_bad_operands(index, operand, message):
    x, weight, state = torch.ones(2, 3, 6), torch.ones(6, 4), torch.ones(2, 6, 4)
    operands = [x, weight, None, state, None, None, "silu", ""]
    operands[index] = operand
    with pytest.raises(fp4pass.Error, match=message):
        OP.canonical(*operands)
