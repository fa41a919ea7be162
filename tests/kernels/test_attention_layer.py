"""The decode kernel with the steps around attention, against the definition."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from fp4pass.generation.cuda_graphs import Recorder
from fp4pass.kernels.attention_steps import AttentionSteps, Rope
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Norm
from fp4pass.kernels.triton import cached_attention as kernels
from fp4pass.ops.attention_layer import OP, definition
from tests.kernels import test_cached_attention
from tests.kernels.test_cached_attention import DEVICE, chip, on_a_gpu, operands
from tests.support.helpers import relative_error
from tests.support.under_test import INTERPRETING, halves

dtype = test_cached_attention.dtype  # the fixture
# What `operands` takes, and the steps.
LAYERS = {
    "norms": ({"group": 4, "width": 128, "value_width": 128}, {"norms": (0.0, 0.0), "turned": 128}),
    "gate": (
        {"group": 6, "width": 256, "value_width": 256},
        {"norms": (1.0, 1.0), "turned": 64, "gate": True},
    ),
    "ring": (
        {"group": 8, "width": 64, "value_width": 64, "window": 128, "sinks": True},
        {"turned": 64, "entries": 32},
    ),
    "odd": (
        {"group": 3, "width": 24, "value_width": 40, "window": 300, "softcap": 5.0},
        {"norms": (None, 1.0), "turned": 12, "entries": 6, "interleaved": True, "gate": True},
    ),
    "odd halves": ({"group": 17, "width": 40}, {"turned": 20, "table_rows": 1}),
}
each_layer = pytest.mark.parametrize(("kind", "steps"), LAYERS.values(), ids=LAYERS)


def random_steps(
    given, norms=(None, None), turned=0, entries=0, interleaved=False, gate=False, table_rows=0
):
    (batch, _, heads, width), value_width = given[0].shape, given[2].shape[3]
    norms = [offset if offset is None else Norm(halves(width) / 4, 0.1, offset) for offset in norms]
    angles = 3 * halves(table_rows or batch, entries or turned)
    tables = (x.bfloat16().half().float() for x in (angles.cos(), angles.sin()))
    gates = halves(batch, 1, heads, 2 * value_width)[..., value_width:] if gate else None
    return AttentionSteps(*norms, Rope(*tables, turned, interleaved), gates)


def converted(values, dtype, device=DEVICE):
    """Copies that keep their strides."""

    def copy(x):
        kind = dtype if x.is_floating_point() else x.dtype
        return torch.empty_strided(x.shape, x.stride(), dtype=kind, device=device).copy_(x)

    return tree_map_only(torch.Tensor, copy, values)


def compare(out, ours, given, steps, dtype):
    """With the definition in the same dtype, whose query is rounded as the kernel's is."""
    theirs, steps = converted((given, steps), dtype, "cpu")
    eps = torch.finfo(dtype).eps
    assert relative_error(out, definition(*theirs, steps)) < eps
    for actual, expected, rtol in zip(ours[3:5], theirs[3:5], (eps, 0), strict=True):
        torch.testing.assert_close(
            actual.cpu(), expected, rtol=rtol, atol=rtol / 100, equal_nan=True
        )


def check(given, settings, dtype):
    steps = random_steps(given, **settings)
    ours = converted(given, dtype)
    compare(kernels.attend(*ours, chip(), converted(steps, dtype)), ours, given, steps, dtype)


@on_a_gpu
@each_layer
def test_long_short_and_absent_sequences(kind, steps, dtype):
    check(operands(1, [700 if INTERPRETING else 8200], [1], **kind), steps, dtype)
    check(operands(1, [0, 128, 7, 129], [1, 1, 0, 1], **kind), steps, dtype)


@on_a_gpu
def test_more_parts_than_are_loaded_at_once(dtype, monkeypatch):
    monkeypatch.setattr(kernels.decode, "multiprocessors", lambda device: 11)
    kind, steps = LAYERS["norms"]
    check(operands(1, [900], [1], **kind), steps, dtype)


@pytest.mark.gpu
@each_layer
def test_replays_serve_every_length_and_repeat_bit_for_bit(kind, steps, dtype):
    """Each replay finds the flags and the parts as the one before left them."""
    given = operands(1, [3000, 3000], [1, 1], **kind)
    given[3:5] = [halves(*cache.shape) for cache in given[3:5]]
    steps = random_steps(given, **steps)
    (ours, our_steps), results = converted((given, steps), dtype), []
    out = kernels.attend(*ours, chip(), our_steps)

    def run():
        for _ in range(3):  # which overlap, where there is programmatic dependent launch
            result = kernels.attend(*ours, chip(), our_steps)
        out.copy_(result)

    replay = Recorder(out.device).record(run, None)
    for starts in ([3000, 300], [1, 2048], [640, 0], *[[3000, 300]] * 20):
        given[6] = torch.tensor(starts)
        for index in (3, 4, 6):
            ours[index].copy_(given[index])
        replay()
        results.append(out.clone())
        if len(results) <= 3:
            compare(out, ours, given, steps, dtype)
    assert all(torch.equal(result, results[0]) for result in results[3:])


@pytest.mark.gpu
def test_more_programs_than_the_gpu_holds(dtype, monkeypatch):
    monkeypatch.setattr(kernels.decode, "multiprocessors", lambda device: 2000)
    kind, steps = LAYERS["norms"]
    check(operands(1, [1500 - 7 * i for i in range(32)], [1] * 32, **kind), steps, dtype)


@pytest.mark.parametrize(
    ("index", "operand", "message"),
    [
        (0, torch.zeros(2, 2, 4, 64), r"the query must have the shape \[2, 1, 4, 64\]"),
        (12, torch.zeros(32), r"a norm's weight must have the shape \[64\]"),
        (19, torch.zeros(2, 8), r"sin must have the shape \[2, 16\]"),
        (20, 66, "RoPE cannot turn 66 of 64 values"),
        (22, torch.zeros(2, 1, 4, 1), r"the gate must have the shape \[2, 1, 4, 64\]"),
    ],
)
def test_operands_that_a_kernel_would_misread_are_refused(index, operand, message):
    call = list(next(OP.samples(torch.device("cpu"), torch.float32)).calls[0])
    call[index] = operand
    with pytest.raises(Error, match=message):
        OP.emitted(*call, "cpu", "reference")
