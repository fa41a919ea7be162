"""The experts' kernels with a shared expert and addends, against the op's definition."""

import re

import pytest
import torch

from fp4pass import samples
from fp4pass.kernels.launchers import experts, routing
from fp4pass.kernels.moe import Additions, Router
from fp4pass.kernels.runtime import nvrtc
from fp4pass.kernels.tiling import tile_scales
from fp4pass.lowering import layouts
from fp4pass.lowering.targets import ARCHS
from fp4pass.ops import moe_block
from tests.kernels.test_builds import disassemble, launched  # noqa: F401
from tests.support import emulator
from tests.support.helpers import random_routing, relative_error
from tests.support.moe import each_place, launch


def layers(format, count, hidden, width, slices=1, activation="silu", bias=None):
    """Routed experts, and a shared one of `slices` times their width."""
    block = samples.random_block(format, count, hidden, width, activation, dtype=bias)
    wide = (slices * width, hidden)
    dense = [samples.random_projection(format, *wide, dtype=bias) for _ in range(2)]
    down = samples.random_projection(format, *wide[::-1], dtype=bias if slices == 1 else None)
    kept = 2 if activation == "relu2" else 3
    return block.of(block.projections[:kept]), block.of([down, *dense][:kept])


def check(device, dtype, tokens, top_k, block, shared, addends):
    """The activation, the down projection and the sum are each rounded at most once."""
    assert shared is None or moe_block.fits(shared, block)
    n = block.down.n
    x, (ids, weights) = torch.randn(tokens, n), random_routing(tokens, block.num_experts, top_k)
    ids[-1, 0], weights[-1, 0] = -1, torch.nan  # no expert, so its weight is not looked at
    widths = {"shared_output": n, "shared_logit": 1, "residual": n}
    tensors = {name: torch.randn(tokens, widths[name]).to(dtype) / 4 for name in addends.split()}
    operands = ids, weights, block, Additions(shared, **tensors)
    actual = launch(experts.moe_block, device, x.to(dtype), *operands)
    expected = moe_block.definition(x.to(dtype).float(), *operands)
    assert all(relative_error(*pair) < torch.finfo(dtype).eps for pair in zip(actual, expected))  # noqa: B905


@each_place
@pytest.mark.parametrize("tokens", [1, 2, 11])
def test_a_gated_shared_expert_as_a_ninth_path(tokens, device, dtype):
    block, shared = layers("nvfp4", 12, 160, 32, bias=dtype)
    check(device, dtype, tokens, 8, block, shared, "shared_logit residual")
    check(device, dtype, tokens, 8, block, shared, "")


@each_place
@pytest.mark.parametrize(
    ("format", "width", "activation", "tokens"),
    [
        ("nvfp4", 48, "relu2", 9),
        ("mxfp4", 32, "gelu", 2),
        ("fp8_block", 128, "silu", 1),
        ("fp8_channel", 24, "silu", 1),
    ],
)
def test_a_shared_expert_of_three_widths(format, width, activation, tokens, device, dtype):
    block, shared = layers(format, 40, 160, width, 3, activation, dtype)
    check(device, dtype, tokens, 2, block, shared, "shared_logit")


@each_place
@pytest.mark.parametrize("tokens", [1, 5])
def test_addends_without_a_path(tokens, device, dtype):
    block, _ = layers("mxfp4", 4, 96, 64, activation="swiglu_oss", bias=dtype)
    for addends in ("residual", "shared_output residual", "shared_output shared_logit"):
        check(device, dtype, tokens, 2, block, None, addends)


@emulator.needs_gcc
def test_the_prefetch_of_the_down_rows_stays_within_them():
    """The emulator checks a prefetch as it does a load. These rows are two lines and a part."""
    block, shared = layers("fp8_channel", 2, 40, 264, bias=torch.bfloat16)
    operands = *random_routing(1, 2, 2), block, Additions(shared)
    x = torch.randn(1, 40).bfloat16()
    with emulator.emulating(multiprocessors=64) as kernels:
        actual = experts.moe_block(x, *operands, ARCHS["sm90"])
    assert kernels[0].macros["DOWN_BYTES"] == 264
    assert relative_error(actual, moe_block.definition(x.float(), *operands)) < 2**-7


@each_place
def test_experts_in_the_cutlass_layout_beside_tiled_scales(device, dtype):
    block, shared = layers("nvfp4", 3, 160, 96)
    packed = block.of(layouts.convert(block.projections, "cutlass"))
    assert not moe_block.fits(shared, packed)
    shared = shared.of([w._replace(scale=tile_scales(w.scale)) for w in shared.projections])
    assert moe_block.fits(shared, packed) and not moe_block.fits(shared, block)
    check(device, dtype, 1, 2, block.of(layouts.readable(packed.projections)), shared, "residual")


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
def test_the_tiles_of_a_real_model(format):
    block, shared = layers(format, 8, 2048, 512)
    for tokens in (1, 2, 32):
        check("cuda", torch.bfloat16, tokens, 8, block, shared, "shared_logit residual")


@pytest.mark.skipif(nvrtc.version() is None, reason="this torch brings no NVRTC")
@pytest.mark.parametrize(
    ("name", "format", "tokens", "kernels"),
    [
        ("sm80", "fp8_block", 32, "route gather gather weigh"),
        ("sm90", "nvfp4", 1, "route project combine"),
    ],
)
def test_builds(name, format, tokens, kernels, launched, tmp_path):  # noqa: F811
    """Qwen3.5-35B-A3B's sizes. Nothing spills, and nothing but a prefetch precedes the wait."""
    arch, (block, shared) = ARCHS[name], layers(format, 1, 2048, 512)
    x = torch.empty(tokens, 2048, dtype=torch.bfloat16)
    router = Router(8, "sigmoid", torch.float32, True, 1e-20, 2.5, 8, 4, -torch.inf)
    weights, ids = routing.route(x[:, :256], torch.empty(256), router, arch)
    experts.moe_block(x, ids, weights, block, Additions(shared, None, x[:, :1], x), arch)
    assert [kernel.name for kernel in launched] == kernels.split()
    for kernel in launched:
        code, _ = disassemble(kernel, tmp_path)
        assert not re.search(r"\b(STL|LDL)", code), kernel.name
        assert ("REDUX" in code) == (kernel.name == "route")
        assert ("PF2" in code) == (kernel.name in ("route", "project"))
        if arch.has("pdl"):
            assert code.index("ACQBULK") < code.index("LDG"), "a load before the wait"
