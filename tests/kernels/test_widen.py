"""MXFP4 to FP8, on a GPU and in the emulator."""

import pytest
import torch

from fp4pass import QuantWeight
from fp4pass.kernels import codec
from fp4pass.kernels.launchers.widen import widen
from fp4pass.kernels.tiling import tile_scales
from fp4pass.lowering.targets import ARCHS, arch_of
from tests.support import emulator
from tests.support.helpers import projection, random_weight, relative_error
from tests.support.under_test import to_device


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=emulator.needs_gcc),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def widened(request):
    if request.param == "cpu":
        return emulator.emulating()(lambda weight: widen(weight, ARCHS["sm90"]))
    if not (arch := arch_of(torch.device("cuda"))).has("fp8"):
        pytest.skip("needs FP8")
    return lambda weight: to_device(widen(to_device(weight, "cuda"), arch), "cpu")


def every_code_below(tops, steps):
    """Row r has blocks of every code, whose scales are `steps` under `tops[r]`."""
    codes = torch.arange(16, dtype=torch.uint8)
    data = (codes | codes.flip(0) << 4).repeat(len(tops), len(steps))
    scale = (torch.tensor(tops)[:, None] - torch.tensor(steps)).to(torch.uint8)
    return projection(QuantWeight(data, scale, "mxfp4"))


def test_fifteen_binades_of_scales_are_exact(widened):
    weight = every_code_below([30, 120, 127, 200], range(15))
    assert torch.equal(codec.dequantize(widened(weight)), codec.dequantize(weight))


def test_smaller_blocks_are_off_by_no_more_than_stated(widened):
    weight = every_code_below([127], [0, *range(15, 30), 127])
    weight.data[:, :16] = 1  # the largest weight is as small as its scale allows
    exact = codec.dequantize(weight)
    assert 0 < (codec.dequantize(widened(weight)) - exact).abs().max() <= 2**-15 * exact.max()


def test_the_scale_of_a_block_of_zeros_does_not_count(widened):
    weight = every_code_below([127, 127], [0, 40])
    weight.data[:, :16], weight.data[1] = 0x80, 0
    assert torch.equal(codec.dequantize(widened(weight)), codec.dequantize(weight))


def test_stacks_views_tiles_and_global_scales(widened):
    whole = projection(random_weight("mxfp4", 2, 6, 4160, global_scale=torch.rand(2)))
    stack = whole._replace(data=whole.data[:, 1::2], scale=tile_scales(whole.scale[:, 1::2]))
    wide = widened(stack)
    for index in range(2):
        expected = codec.dequantize(stack.expert(index))
        assert relative_error(codec.dequantize(wide.expert(index)), expected) == 0
