"""The fused delta-rule layer against its definition, on a GPU or in the interpreter.

The kernel rounds nothing but its result, so the state must be right to float32's precision.
"""

import pytest
import torch

from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.targets import arch_of
from fp4pass.ops.delta_layer import OP
from tests.support.helpers import relative_error
from tests.support.sequences import Way, each_kernel_way, poison_padding, ragged
from tests.support.under_test import to_device

X, CONV_BIAS, CONV_STATE, A, A_LOG, DT_BIAS, B, STATE, Z, NORM_WEIGHT = 0, *range(2, 11)
STATE_BOUND = 1e-5


def random_operands(way, batch, length, heads=(2, 6), widths=(16, 32), taps=4, states=5):
    """All but `rows` and `counts`. x, z, a and b are slices of one linear's result."""
    (key_heads, heads), (key_width, width) = heads, widths
    channels = 2 * key_heads * key_width + heads * width

    def random(*shape):
        return torch.randn(shape, device=way.device).to(way.dtype)

    sizes = [channels, heads * width, heads, heads]
    x, z, a, b = random(batch, length, sum(sizes)).split(sizes, -1)
    conv = x, random(channels, taps), None, random(states, channels, taps)
    state = torch.randn(states, heads, key_width, width, device=way.device)
    gates = a, random(heads), random(heads) - 2, b
    return [*conv, *gates, state, z.unflatten(2, (heads, width)), random(width), 1e-6]


def by_definition(operands, rows, counts):
    """The result in float32 and both new states, from copies on the CPU."""
    own = [x.to("cpu", copy=True) if torch.is_tensor(x) else x for x in operands]
    own[X] = own[X].float()
    return OP.definition(*own, rows, counts), own[CONV_STATE], own[STATE]


def assert_right(way, out, operands, expected):
    assert relative_error(out, expected[0]) < way.eps / 2
    assert torch.equal(operands[CONV_STATE].cpu(), expected[1])
    assert relative_error(operands[STATE], expected[2]) < STATE_BOUND


def check(way, operands, rows=None, counts=None):
    expected = by_definition(operands, rows, counts)
    out = way.run(OP, *operands, rows, counts)
    assert_right(way, out, operands, expected)
    return out


@each_kernel_way
@pytest.mark.parametrize("length", [1, 3, 8])
def test_a_ragged_batch(way, length):
    """Unused states must stay as they are."""
    (rows, counts), operands = ragged(length), random_operands(way, 4, length)
    for index in (X, A, B, Z):
        poison_padding(operands[index], counts)
    unused = operands[STATE][1:3].clone()
    out = check(way, operands, rows, counts)
    assert torch.equal(operands[STATE][1:3], unused)
    assert not out[torch.arange(length) >= counts[:, None]].any()


@each_kernel_way
@pytest.mark.parametrize(
    ("length", "heads", "widths", "taps"),
    [(1, (1, 1), (96, 40), 3), (2, (2, 10), (5, 3), 5), (2, (1, 2), (128, 128), 1)],
)
def test_other_sizes_with_a_bias_and_other_strides(way, length, heads, widths, taps):
    operands = random_operands(way, 2, length, heads, widths, taps)
    operands[CONV_BIAS] = torch.randn_like(operands[X][0, 0])
    for index in (A_LOG, DT_BIAS, NORM_WEIGHT):
        operands[index] = operands[index].float()
    for index in (CONV_STATE, STATE):
        operands[index] = operands[index].mT.contiguous().mT
    check(way, operands)


@each_kernel_way
def test_extreme_gates(way):
    """The first head's decay is a large factor times a softplus that 1 + exp(a) would lose."""
    operands = random_operands(way, 4, 1)
    operands[A][..., :4] = torch.tensor([-16.0, 30.0, 1e4, -1e4])
    operands[B][..., 4:] = torch.tensor([1e4, -1e4])
    operands[A_LOG][0], operands[DT_BIAS][0] = 16, 0
    operands[Z][:, :, 0, :2] = torch.tensor([-200.0, 0.0])
    check(way, operands, *ragged(1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "length"),
    [(torch.bfloat16, (16, 48), 1), (torch.float16, (16, 32), 1), (torch.bfloat16, (16, 32), 4)],
)
def test_real_sizes_replayed_from_a_cuda_graph(dtype, heads, length):
    """More programs than the GPU holds at once, in launches that overlap and reuse their flags."""
    way, batch = Way("triton", "cuda", dtype), 16
    operands = random_operands(way, batch, length, heads, (128, 128), states=batch)
    rows, counts = torch.randperm(batch), torch.arange(batch) % (2 * length + 1)
    before = {index: operands[index].clone() for index in (CONV_STATE, STATE)}
    check(way, operands, rows, counts)
    later = list(operands)
    later[X] = torch.randn_like(operands[X])
    expected = by_definition(later, rows, counts)
    last = *to_device((rows, counts), "cuda"), arch_of(operands[X].device)
    kernel, graph = BACKENDS["triton"].kernels[OP.name].run, torch.cuda.CUDAGraph()
    kernel(*later, *last)  # which builds it
    with torch.cuda.graph(graph):
        for index, state in before.items():
            operands[index].copy_(state)
        kernel(*operands, *last)
        out = kernel(*later, *last)
    results = []
    for _ in range(20):
        out.fill_(torch.nan)
        graph.replay()
        results.append([x.clone() for x in (out, operands[CONV_STATE], operands[STATE].sum(2))])
    assert_right(way, out, operands, expected)
    assert all(all(map(torch.equal, result, results[0])) for result in results)
