"""Each layout against its inverse and against its provider, and `prepack`."""

import ast
import copy
import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4pass
from fp4pass.kernels.tiling import tile_scales
from fp4pass.lowering import layouts
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.layouts import marlin
from tests.support.helpers import (
    experts_block,
    projection,
    random_experts,
    random_routing,
    random_weight,
)

E4M3 = torch.float8_e4m3fn
FOR_MARLIN = {
    "target": "sm80",
    "assume_installed": True,
    "allowed_backends": ["marlin", "reference"],
}
FOR_BLACKWELL = {"target": "sm120", "assume_installed": True}


def same_bits(a, b):
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(
        *(t.flatten().view(torch.uint8) for t in (a, b))
    )


def every_scale(weight):
    scale = torch.randint(127, weight.scale.shape, dtype=torch.uint8).view(E4M3)
    return weight._replace(scale=scale) if weight.format.name == "nvfp4" else weight


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from(
        [("marlin", format) for format in FORMATS]
        + [("tiled", "nvfp4"), ("tiled", "mxfp8"), ("cutlass", "nvfp4"), ("cutlass", "mxfp4")]
    ),
    hidden=st.integers(1, 9),
    width=st.integers(1, 9),
    activation=st.sampled_from(["silu", "relu2"]),
)
def test_round_trip(kind, hidden, width, activation):
    layout, format = kind
    block = experts_block(random_experts(format, 2, 32 * hidden, 32 * width, activation))
    stacks = [every_scale(weight) for weight in block.projections]
    for weights in [stacks] if layout == "cutlass" else [stacks, [stacks[0].expert(1)]]:
        packed = layouts.convert_ahead(weights, layout)
        assert [(layouts.name_of(w), w.n, w.k) for w in packed] == [
            (layout, w.n, w.k) for w in weights
        ]
        for before, after in zip(weights, layouts.convert(packed, "checkpoint"), strict=True):
            assert same_bits(after.data, before.data) and same_bits(after.scale, before.scale)


def test_tiled_scales_follow_the_documented_index_formula():
    """cuBLAS's "1D block scaling factors layout"."""
    scale = torch.randint(1, 256, (200, 6), dtype=torch.uint8)
    row, block = torch.meshgrid(torch.arange(200), torch.arange(6), indexing="ij")
    tile = row // 128 * 2 + block // 4
    expected = torch.zeros(256 * 8, dtype=torch.uint8)
    expected[512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = scale
    assert torch.equal(tile_scales(scale).flatten(), expected)


def test_cutlass_experts_have_up_before_gate_each_padded_on_its_own():
    """Padding only the end would move the split (vLLM PR 41947)."""
    block = experts_block(random_experts("nvfp4", 2, 256, 80))
    _, joined, _ = layouts.convert(block.projections, "cutlass")
    assert torch.equal(joined.data[:, :80], block.up.data)
    assert torch.equal(joined.data[:, 128:208], block.gate.data)
    assert not joined.data[:, 80:128].any() and not joined.data[:, 208:].any()
    _, up, gate = layouts.readable(layouts.convert(block.projections, "cutlass"))
    assert up.data.untyped_storage().data_ptr() == gate.data.untyped_storage().data_ptr()


def functions_of(package, *files):
    """The functions of an installed package's files, without importing all that it depends on."""
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    names = {"torch": torch, "np": np, "numpy": np, "GPTQ_MARLIN_TILE": 16}
    for file in files:
        tree = ast.parse((Path(spec.origin).parent / file).read_text())
        plain = [n for n in tree.body if isinstance(n, ast.FunctionDef) and not n.decorator_list]
        for node in plain:
            node.args.defaults = [
                d if isinstance(d, ast.Constant) else ast.Constant(16) for d in node.args.defaults
            ]
        exec("from __future__ import annotations\n" + "\n".join(map(ast.unparse, plain)), names)
    return names


@pytest.fixture(scope="module")
def vllm():
    files = ("quant_utils", "marlin_utils", "marlin_utils_fp4", "marlin_utils_test")
    return functions_of(
        "vllm", *(f"model_executor/layers/quantization/utils/{f}.py" for f in files)
    )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_channel"])
def test_marlin_layout_equals_vllms_own(vllm, format):
    weight, bits = projection(random_weight(format, 256, 384)), FORMATS[format].bits
    packed, data = marlin.pack(weight), weight.data.view(torch.uint8)
    codes = data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(1)
    expected = vllm["marlin_weights"](codes.T.int(), 384, 256, bits, vllm["get_weight_perm"](bits))
    assert torch.equal(packed.data, expected)

    if format == "fp8_channel":
        expected = vllm["marlin_permute_scales"](weight.scale[None], 384, 256, -1)
        assert torch.equal(marlin.order_row_scales(weight.scale[None]), expected)
        return
    values = (
        weight.scale if format == "nvfp4" else weight.scale.view(torch.float8_e8m0fnu)
    ).bfloat16()
    expected = vllm["marlin_permute_scales"](values.T.contiguous(), 384, 256, weight.format.block_k)
    if format == "nvfp4":
        expected, _ = vllm["nvfp4_marlin_process_scales"](expected, scale_factor=1.0)
    else:
        expected = vllm["mxfp4_marlin_process_scales"](expected)
    assert torch.equal(packed.scale[0], expected.view(torch.uint8))


def model_and_inputs(op):
    x = torch.randn(3, 256).bfloat16()
    if op == "linear":
        weight = random_weight("nvfp4", 384, 256, input_scale=0.01)
        return fp4pass.QuantLinear(weight, torch.randn(384)).bfloat16(), (x,)
    module = random_experts("nvfp4", 4, 256, 128, bias=True, input_scale=0.01)
    return module.bfloat16(), (x, *random_routing(3, 4, 2))


@pytest.mark.parametrize(
    ("op", "options", "layout"),
    [
        ("linear", FOR_MARLIN, "marlin"),
        ("experts", FOR_MARLIN, "marlin"),
        ("linear", FOR_BLACKWELL, "tiled"),
        ("experts", FOR_BLACKWELL, "cutlass"),
    ],
)
def test_prepack_keeps_one_copy_and_the_checkpoints_state_dict(op, options, layout):
    (module, args), (other, _) = model_and_inputs(op), model_and_inputs(op)
    model, size = torch.nn.ModuleList([module]), sum(b.nbytes for b in module.buffers())
    expected, state = module(*args), copy.deepcopy(model.state_dict())
    assert fp4pass.prepack(model, **options) is model
    assert module.layout == layout
    assert sum(buffer.untyped_storage().nbytes() for buffer in module.buffers()) == size
    assert not fp4pass.explain(module, *args, **options).to_dict()["hints"]

    assert torch.equal(module(*args), expected)
    assert torch.equal(copy.deepcopy(module).to("cpu", torch.bfloat16)(*args), expected)
    assert list(model.state_dict()) == list(state)
    assert all(same_bits(tensor, state[name]) for name, tensor in model.state_dict().items())

    addresses = [buffer.data_ptr() for buffer in module.buffers()]
    model.load_state_dict(torch.nn.ModuleList([other]).state_dict())
    assert [buffer.data_ptr() for buffer in module.buffers()] == addresses
    assert torch.equal(module(*args), other(*args))

    fp4pass.prepack(model, allowed_backends=["reference"])
    assert module.layout == "checkpoint"
    assert torch.equal(module(*args), other(*args))


def test_marlin_gets_a_second_plane_only_for_subnormal_scales():
    module, _ = model_and_inputs("linear")
    tiny = copy.deepcopy(module)
    tiny.weight_scale.view(torch.uint8)[:, 0] = 1
    fp4pass.prepack(module, **FOR_MARLIN)
    assert len(module.weight_scale) == 1
    module.load_state_dict(tiny.state_dict())
    assert len(module.weight_scale) == 2
    assert same_bits(module.state_dict()["weight_scale"], tiny.weight_scale)


def test_a_failed_prepack_changes_nothing():
    layers = (fp4pass.QuantLinear(random_weight(format, 128, 128)) for format in ("nvfp4", "mxfp4"))
    model = torch.nn.Sequential(*layers)
    with pytest.raises(fp4pass.Error, match=r"^1: .*only with bfloat16"):
        fp4pass.prepack(model, target="sm75", assume_installed=True, allowed_backends=["marlin"])
    assert (model[0].layout, model[0].preferences) == ("checkpoint", "")
