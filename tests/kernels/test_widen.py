"""FP4 to FP8, on a GPU and in the emulator."""

import pytest
import torch

from fp4pass import QuantWeight
from fp4pass.kernels import codec, widening
from fp4pass.kernels.launchers.widen import widen
from fp4pass.kernels.operands import NVFP4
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


def nvfp4_of_every_code(scale_bytes):
    """Each block has all 16 codes."""
    weight = every_code_below([127] * len(scale_bytes), [0] * (scale_bytes.shape[1] // 2))
    scale = scale_bytes.to(torch.uint8).view(torch.float8_e4m3fn)
    return weight._replace(format=NVFP4, scale=scale)


def assert_as_defined(wide, weight):
    defined = widening.round_to_fp8(weight)
    assert wide.global_scale is None and torch.equal(wide.scale, defined.scale)
    assert torch.equal(wide.data.float(), defined.data.float())


def test_nvfp4_with_every_scale_under_every_largest_one(widened):
    """Negative scales too, which only a recognised graph can have."""
    tops = torch.tensor([0, 1, 7, 8, 60, 63, 119, 120, 126])
    scales = torch.minimum(torch.arange(128), tops[:, None])
    weight = nvfp4_of_every_code(torch.cat([scales, scales | 0x80]))
    assert_as_defined(widened(weight), weight)


def test_nvfp4_is_off_by_no_more_than_stated():
    weight = nvfp4_of_every_code(torch.minimum(torch.arange(128), torch.arange(1, 127)[:, None]))
    exact = codec.dequantize(weight)
    error = (codec.dequantize(widening.round_to_fp8(weight)) - exact).abs()
    top = exact.amax(1, keepdim=True)  # 6 times the largest scale
    assert (error <= torch.maximum(exact.abs() / 26 * 1.00001, top * 2**-17)).all()
    thirds = codec.decode_e2m1(weight.data).abs() % 1.5 == 0
    assert not error[thirds & (exact.abs() >= top * 2**-13)].any()


def test_no_other_row_scale_rounds_normal_weights_much_better():
    weight = codec.quantize(torch.randn(32, 1024), NVFP4)
    exact = codec.dequantize(weight)
    ours = relative_error(codec.dequantize(widening.round_to_fp8(weight)), exact)
    steps = weight.global_scale * 8 * torch.exp2(torch.arange(128) / 128)
    others = [relative_error(codec.encode_e4m3(exact / s).float() * s, exact) for s in steps]
    assert ours < 0.015 and ours < 1.02 * min(others)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("tiled", [False, True])
def test_nvfp4_stacks_views_and_global_scales(widened, tiled, per_row):
    """Rows of 2056 bytes, which start on 8 and not on 16. Some blocks are zeros."""
    factor = torch.rand((2, 6) if per_row else (2,))
    whole = projection(random_weight("nvfp4", 2, 6, 4112, global_scale=factor))
    whole.data[..., :8], whole.data[0, 1] = 0x88, 0
    whole.scale.view(torch.uint8)[..., 0] = 126
    scale = whole.scale[:, 1::2]
    stack = whole._replace(
        data=whole.data[:, 1::2],
        scale=tile_scales(scale) if tiled else scale,
        global_scale=factor[:, 1::2] if per_row else factor,
    )
    for weight in (stack, stack.expert(1)):
        assert_as_defined(widened(weight), weight)
