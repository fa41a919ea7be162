import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fp4pass import QuantWeight
from fp4pass.kernels import reference
from fp4pass.kernels.tiling import tile_scales
from fp4pass.lowering.formats import FORMATS
from tests.support.helpers import projection, random_weight, relative_error
from tests.support.under_test import each_kernel, halves, to_device

pytestmark = each_kernel
E4M3 = torch.float8_e4m3fn


def check(kernel, x, weight):
    expected = reference.linear(x.to(kernel.dtype).float(), to_device(weight, "cpu"))
    assert relative_error(kernel.linear(x, weight), expected) < kernel.rounding


@pytest.mark.parametrize("format", FORMATS)
def test_matches_the_reference(kernel, format):
    """576 ends in half a chunk, and 200 in part of a tile and of an FP8 block."""
    weight = projection(random_weight(format, 200, 576), halves(200))
    for tokens in (1, 13, 150):
        check(kernel, torch.randn(tokens, 576), weight)


@pytest.mark.parametrize(
    ("format", "n", "k"),
    [
        ("nvfp4", 1, 16),
        ("nvfp4", 77, 464),
        ("nvfp4", 6, 96),
        ("mxfp4", 34, 2880),
        ("mxfp4", 130, 96),
        ("fp8_block", 576, 136),
        ("fp8_channel", 5, 77),
    ],
)
def test_odd_shapes(kernel, format, n, k):
    check(kernel, torch.randn(35, k), projection(random_weight(format, n, k)))


@pytest.mark.parametrize(("tokens", "n", "k"), [(3, 64, 8192), (40, 256, 8192), (1100, 7000, 384)])
def test_large_shapes_repeat_bit_for_bit(kernel, tokens, n, k):
    """Long enough for rings to wrap and blocks to share a tile, and wide enough for several waves."""
    if kernel.device == "cpu" and tokens > 3:
        pytest.skip("too slow without a GPU")
    x, weight = torch.randn(tokens, k), projection(random_weight("nvfp4", n, k))
    check(kernel, x, weight)
    assert torch.equal(kernel.linear(x, weight), kernel.linear(x, weight))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_long_rows_at_11_tokens(kernel, format):
    """Each warp's stage is filled several times, the last with part of a chunk. NaNs lie past it."""
    pool = torch.full((16, 4224), torch.nan, device=kernel.device, dtype=kernel.dtype)
    x, weight = pool[:11, :4128].normal_(), projection(random_weight(format, 24, 4128))
    expected = reference.linear(x.float().cpu(), weight)
    assert relative_error(kernel.linear(x, weight), expected) < kernel.rounding


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_tiled_scales(kernel, format):
    weight = projection(random_weight(format, 200, 1120))
    check(kernel, torch.randn(5, 1120), weight._replace(scale=tile_scales(weight.scale)))


def test_global_scale_for_each_row(kernel):
    weight = random_weight("nvfp4", 200, 576, global_scale=torch.rand(200) / 100)
    check(kernel, torch.randn(13, 576), projection(weight))


def test_views(kernel):
    """Every other row of a weight, and inputs that are transposed or start at an odd address."""
    whole = projection(random_weight("nvfp4", 400, 576, device=kernel.device))
    weight = whole._replace(data=whole.data[1::2], scale=whole.scale[1::2])
    pool = torch.randn(600, 600).to(kernel.device, kernel.dtype)
    for x in (pool[:13, :576], pool[:13, 1:577], pool.T[:13, :576], pool[:1, :576].expand(13, -1)):
        expected = reference.linear(x.float().cpu(), to_device(weight, "cpu"))
        assert relative_error(kernel.linear(x, weight), expected) < kernel.rounding


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_channel"])
def test_every_code_times_every_scale_is_exact(kernel, format):
    """Row r has scale r, and the identity reads its weights back."""
    spec, codes = FORMATS[format], torch.arange(256, dtype=torch.uint8)
    finite = torch.where(codes & 0x7F == 0x7F, 0, codes)
    data = (codes if spec.bits == 4 else finite.view(E4M3)).repeat(256, 1)
    k, undo = 256 * spec.per_byte, None
    if format == "nvfp4":
        scale = (finite & 0x7F).view(E4M3)[:, None].repeat(1, k // 16)
    elif spec.is_mx:  # all whose products are normal float32, brought back into fp16's range
        exponents = codes.clamp(10, 245)
        scale, undo = exponents[:, None].repeat(1, k // 32), torch.exp2(127.0 - exponents)
    else:
        scale = torch.exp2(codes % 8 - 4.0)
    weight = QuantWeight(data, scale, format, undo)
    assert torch.equal(
        kernel.linear(torch.eye(k), projection(weight)).float(), weight.dequantize().T
    )


@settings(max_examples=6, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(data=st.data())
def test_any_shape_stride_code_and_scale(kernel, data):
    formats = [f for f in FORMATS.values() if kernel.takes(f, 2, 32)]
    format = data.draw(st.sampled_from(formats))
    tokens, n, blocks, gap = (data.draw(st.integers(1, most)) for most in (70, 150, 40, 3))
    n, k = (
        (n, 16 * blocks)
        if kernel.takes(format, n, 16) and not format.is_mx
        else (2 * n, 32 * blocks)
    )
    weight = projection(random_weight(format.name, n, k), halves(n))
    if format.name == "nvfp4":  # each finite one
        scale = torch.randint(127, weight.scale.shape, dtype=torch.uint8).view(E4M3)
        weight = weight._replace(scale=scale)
    elif format.is_mx:  # as far down as they go, and as far up as fp16's outputs allow
        weight = weight._replace(scale=torch.randint(122, weight.scale.shape, dtype=torch.uint8))
    x = torch.randn(tokens, k + 8 * gap).to(kernel.device, kernel.dtype)[:, :k]
    expected = reference.linear(x.float().cpu(), weight)
    bound = kernel.rounding * expected.abs() + 1e-5 * expected.abs().max()
    assert ((kernel.linear(x, weight) - expected).abs() <= bound).all()
