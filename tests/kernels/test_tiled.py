"""The kernel for many tokens from sm80 on: each of its tiles, and how one is chosen.

On a GPU it also runs all the cases of test_linear.py and test_experts.py.
"""

import itertools

import pytest
import torch

from fp4pass.kernels import reference
from fp4pass.kernels.launchers import tiled, tiled_builds
from fp4pass.kernels.launchers.tiled_builds import TILES, usable_tiles
from fp4pass.kernels.operands import PLAIN, Groups
from fp4pass.kernels.tiling import tile_scales
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.targets import ARCHS, GPUS
from tests.support import emulator
from tests.support.helpers import projection, random_weight, relative_error
from tests.support.under_test import Kernel, halves, to_device

BF16, FP16 = torch.bfloat16, torch.float16


class Emulated:
    linear = staticmethod(emulator.emulating(multiprocessors=7)(tiled.linear))
    grouped_matmul = staticmethod(emulator.emulating()(tiled.grouped_matmul))


each_device = pytest.mark.parametrize(
    ("module", "device"),
    [
        pytest.param(Emulated, "cpu", id="emulated", marks=emulator.needs_gcc),
        pytest.param(tiled, "cuda", id="gpu", marks=pytest.mark.gpu),
    ],
)


def check(kernel, tokens, weight):
    x = halves(tokens, weight.k)
    assert relative_error(kernel.linear(x, weight), reference.linear(x, weight)) < kernel.rounding


def tiles_with_formats():
    """Each tile with the next format that it takes, in both types by turns."""
    formats, dtypes = itertools.cycle(FORMATS.values()), itertools.cycle((BF16, FP16, BF16))
    for tile in TILES:
        format = next(f for f in formats if tile in usable_tiles(f, ARCHS["sm80"]))
        yield pytest.param(tile, format.name, next(dtypes), id="-".join(map(str, tile)))


@each_device
@pytest.mark.parametrize(("tile", "format", "dtype"), list(tiles_with_formats()))
def test_each_tile(module, device, tile, format, dtype, monkeypatch):
    """With partial tiles along all three axes, and blocks that share a tile."""
    kernel = Kernel(module, device, dtype)
    if tile not in usable_tiles(FORMATS[format], kernel.chip):
        pytest.skip("this GPU has too little shared memory for the tile")
    monkeypatch.setattr(tiled_builds, "usable_tiles", lambda *_: [tile])
    monkeypatch.setattr(tiled_builds, "dense_plan", tiled_builds.dense_plan.__wrapped__)
    n, k = tile.slots + 8, 512 * tile.splits + 64
    check(kernel, tile.tokens + 3, projection(random_weight(format, n, k), halves(n)))


@each_device
@pytest.mark.parametrize("format", FORMATS)
def test_rows_that_end_within_a_slice(module, device, format):
    check(Kernel(module, device, BF16), 17, projection(random_weight(format, 37, 224)))


@each_device
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_scales_that_end_within_a_word(module, device, format):
    check(Kernel(module, device, BF16), 17, projection(random_weight(format, 3, 576)))


@each_device
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_tiled_scales(module, device, format):
    weight = projection(random_weight(format, 200, 352))
    check(Kernel(module, device, FP16), 20, weight._replace(scale=tile_scales(weight.scale)))


@each_device
def test_the_extreme_mx_scales(module, device):
    weight = projection(random_weight("mxfp4", 4, 64))
    weight.scale[:] = torch.tensor([0, 1, 130, 250])[:, None]
    x = torch.eye(64)
    actual = Kernel(module, device, BF16).linear(x, weight)
    normal = reference.linear(x, weight).abs() >= 2.0**-126  # tensor cores may flush the rest
    assert torch.equal(actual.float()[normal], reference.linear(x, weight)[normal])


@each_device
@pytest.mark.parametrize(("format", "height"), [("mxfp4", 16), ("nvfp4", 128), ("fp8_block", 32)])
def test_each_tile_of_rows_goes_through_its_expert(module, device, format, height):
    kernel = Kernel(module, device, BF16)
    up, gate = (projection(random_weight(format, 3, 72, 192), halves(3, 72)) for _ in range(2))
    table = [(2, height), (2, 3), (0, height - 1), (0, 0)]
    x, groups = halves(4 * height, 192), Groups(torch.tensor(table, dtype=torch.int32), height)
    operands = to_device((x.bfloat16(), [up, gate], "swiglu_oss", groups), device)
    tile = next(t for t in usable_tiles(up.format, kernel.chip) if t.tokens == height)
    actual = module.grouped_matmul(*operands, tile, kernel.chip).cpu()
    for index, (expert, count) in enumerate(table[:3]):
        rows = slice(index * height, index * height + count)
        parts = (reference.linear(x[rows], weight.expert(expert)) for weight in (gate, up))
        assert relative_error(actual[rows], reference.activate("swiglu_oss", *parts)) < 2**-8


@pytest.mark.parametrize("arch", [a for a in GPUS if a.has("bf16")], ids=lambda arch: arch.name)
def test_every_format_has_tiles_within_99_kib(arch):
    for format in (*FORMATS.values(), PLAIN):
        tiles = usable_tiles(format, arch)
        assert tiles
        for tile in tiles:
            size = tile.shared_bytes(format, arch)
            assert size <= 99 << 10 and tile.resident * (size + 1024) <= arch.shared_memory + 1024


@pytest.mark.parametrize(("name", "sms"), [("sm110", 20), ("sm89", 58), ("sm120", 170)])
@pytest.mark.parametrize("tokens", [32, 256, 4096])
def test_the_plan_keeps_the_multiprocessors_busy(name, sms, tokens):
    plan = tiled_builds.dense_plan(FORMATS["nvfp4"], (4096,), 1, 4096, tokens, ARCHS[name], sms)
    assert 0.7 * sms <= plan.split.blocks <= sms * plan.tile.resident
    assert plan.tile.tokens <= tokens


@pytest.mark.parametrize(("mean", "height"), [(1, 16), (13, 32), (32, 64), (255, 64), (256, 128)])
def test_the_height_of_the_experts_tiles(mean, height):
    for format in FORMATS.values():
        assert tiled_builds.grouped_tile(format, 8 * mean, 8, ARCHS["sm89"]).tokens == height
