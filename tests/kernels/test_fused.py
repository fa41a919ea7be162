"""The kernel for linears that are fused with each other and their neighbours."""

import pytest
import torch
import torch.nn.functional as F

from fp4pass.kernels import reference
from fp4pass.kernels.chip import multiprocessors
from fp4pass.kernels.launchers import fused
from fp4pass.kernels.operands import Fused, Norm, Projection
from fp4pass.kernels.tiling import tile_scales
from fp4pass.lowering.formats import FORMATS
from fp4pass.ops import fused_linear
from tests.support import emulator
from tests.support.helpers import projection, random_weight, relative_error
from tests.support.under_test import Emulated, Kernel, halves, to_device

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture(
    params=[
        pytest.param(Kernel(Emulated, "cpu", BF16), id="emulated", marks=emulator.needs_gcc),
        pytest.param(Kernel(fused, "cuda", BF16), id="bf16", marks=pytest.mark.gpu),
        pytest.param(Kernel(fused, "cuda", FP16), id="fp16", marks=pytest.mark.gpu),
    ]
)
def kernel(request):
    if not request.param.chip.has("bf16"):
        pytest.skip("needs sm80 or later")
    return request.param


def weights(format, k, *widths):
    """Every second one has a bias."""
    return [
        projection(random_weight(format, n, k), halves(n) if i % 2 else None)
        for i, n in enumerate(widths)
    ]


def run(kernel, x, layer):
    outputs = kernel.module.fused(*to_device((x, layer), kernel.device), kernel.chip)
    return [out.cpu() for out in outputs]


def check(kernel, x, layer):
    """Both sides are rounded, and nearly always to the same value."""
    x = x.to(kernel.dtype)
    for actual, expected in zip(
        run(kernel, x, layer), fused_linear.definition(x, layer), strict=True
    ):
        assert actual.dtype == expected.dtype
        assert relative_error(actual, expected) < kernel.rounding / 2


def norm(kernel, k, eps=1e-6, offset=0.0):
    return Norm(halves(k).to(kernel.dtype), eps, offset)


def test_the_definition():
    x, scale, residual = torch.randn(3, 64), torch.randn(64), torch.randn(3, 24)
    up, gate = weights("nvfp4", 64, 24, 24)
    h = F.rms_norm(x, [64], 1 + scale, 0.5)
    expected = F.silu(reference.linear(h, gate)) * reference.linear(h, up) + residual
    (actual,) = fused_linear.definition(
        x, Fused([up, gate], Norm(scale, 0.5, 1.0), "silu", residual)
    )
    assert relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [3, 21, 35])
def test_each_output_has_its_own_weight_scales_and_bias(kernel, format, tokens):
    """No width is a whole group of rows, and 576 ends in half a chunk."""
    layer = Fused(weights(format, 576, 141, 3, 37), norm(kernel, 576))
    check(kernel, torch.randn(tokens, 576), layer)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("tokens", [21, 64])
def test_even_widths(kernel, format, tokens):
    """On Hopper they go to the pipeline, whose input the norm arranges unless it is kept."""
    x, residual = torch.randn(tokens, 1120), halves(tokens, 142).to(kernel.dtype)
    pair, scale = weights(format, 1120, 142, 142), norm(kernel, 1120)
    check(kernel, x, Fused(weights(format, 1120, 142, 2, 48), scale))
    check(kernel, x, Fused(pair, scale, "silu", keeps_input=True))
    check(kernel, x, Fused(pair[1:], None, "gelu", residual))


@pytest.mark.parametrize("tokens", [1, 3, 12, 27, 40])
@pytest.mark.parametrize("wide", [False, True])
def test_plain_weights_and_a_kept_input(kernel, tokens, wide):
    router, gate = (halves(n, 328).to(kernel.dtype) for n in (32, 1))
    plain = [Projection.plain(router, halves(32).to(kernel.dtype)), Projection.plain(gate)]
    layer = Fused(plain, norm(kernel, 328), keeps_input=True, wide=wide)
    check(kernel, torch.randn(tokens, 328), layer)


@pytest.mark.parametrize("tokens", [1, 5, 9, 16, 17, 64])
def test_token_counts(kernel, tokens):
    layer = Fused(
        weights("nvfp4", 256, 300, 300), None, "silu", halves(tokens, 300).to(kernel.dtype)
    )
    check(kernel, torch.randn(tokens, 256), layer)


@pytest.mark.parametrize(("format", "rows", "parts"), [("fp8_block", 38, 1), ("mxfp8", 15, 2)])
def test_the_tallest_tiles_for_32_tokens(kernel, format, rows, parts):
    n = rows * (4 if kernel.device == "cpu" else multiprocessors(torch.device("cuda")))
    layer = Fused(weights(format, 128, *[n] * parts), None, "silu", halves(30, n).to(kernel.dtype))
    check(kernel, torch.randn(30, 128), layer)


@pytest.mark.parametrize(
    ("activation", "parts"), [("gelu", 2), ("gelu_tanh", 2), ("gelu", 1), ("relu2", 1)]
)
def test_activations(kernel, activation, parts):
    check(kernel, torch.randn(2, 64), Fused(weights("nvfp4", 64, *[20] * parts), None, activation))


@pytest.mark.parametrize(("tokens", "k"), [(1, 16), (4, 464), (1, 16384), (4, 4096), (2, 16400)])
def test_norms(kernel, tokens, k):
    """Each token has its own size, and eps matters to the smallest."""
    x = torch.randn(tokens, k) * torch.tensor([0.1, 1, 30, 3000])[:tokens, None]
    check(kernel, x, Fused(weights("nvfp4", k, 40), norm(kernel, k, eps=0.02, offset=1.0)))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_fp16(kernel, format):
    """The squares pass fp16's range."""
    kernel = Kernel(kernel.module, kernel.device, FP16)
    layer = Fused(weights(format, 96, 50, 50), norm(kernel, 96), "silu", halves(2, 50).half())
    check(kernel, 1000 * torch.randn(2, 96), layer)


def test_tiled_scales(kernel):
    tiled = [w._replace(scale=tile_scales(w.scale)) for w in weights("nvfp4", 1120, 200, 72)]
    check(kernel, torch.randn(1, 1120), Fused(tiled, norm(kernel, 1120)))


def test_views(kernel):
    """At odd addresses, transposed, and one row for all tokens, as a bias is."""
    pool = torch.randn(200, 200).to(kernel.device, kernel.dtype)
    layer = to_device(Fused(weights("nvfp4", 128, 40), Norm(pool[0, 1:129], 1e-6)), kernel.device)
    for residual in (pool[:3, 1:41], pool.T[:3, :40], pool[5, :40].expand(3, -1)):
        check(kernel, pool[:3, 1:129], layer._replace(residual=residual))


def test_a_token_does_not_leak_into_another(kernel):
    layer = Fused(weights("nvfp4", 576, 141, 3, 37), norm(kernel, 576))
    x = torch.randn(3, 576).to(kernel.dtype)
    poisoned = x.index_fill(0, torch.tensor(1), torch.nan)
    for clean, dirty in zip(run(kernel, x, layer), run(kernel, poisoned, layer), strict=True):
        assert torch.equal(clean[::2], dirty[::2]) and dirty[1].isnan().all()
