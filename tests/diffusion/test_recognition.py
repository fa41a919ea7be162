"""diffusers' own FP4 and FP8 linears, and comfy-kitchen's tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp4pass
from tests.support.diffusion import LAYOUTS, diffusers, kitchen_tensor, run, tiny
from tests.support.helpers import relative_error
from tests.support.tracing import Module, both_tracers, check, lower

FORMATS = {"nvfp4": "nvfp4", "float8_e4m3fn": "fp8_tensor", "mxfp8": "mxfp8"}


def with_kitchen(format, dtype=torch.float32):
    model = tiny("wan").to(dtype)
    for layer in model.blocks.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(kitchen_tensor(layer.weight.data, format), False)
    return model


def with_bfl(format, folder, dtype=torch.float32):
    """As diffusers loads a file of Black Forest Labs'."""
    from diffusers.quantizers.bfl import utils

    model, state = tiny("wan"), {}
    for key, tensor in model.state_dict().items():
        state[key] = tensor
        if key.startswith("blocks.") and tensor.dim() == 2:
            state[key], *scales = getattr(utils, f"quantize_{format}")(tensor)
            state |= zip((f"{key}_scale", f"{key}_scale_2"), scales, strict=False)
            state[key.replace("weight", "input_scale")] = torch.tensor(0.01)
    model.save_config(folder)
    config = diffusers.BFLQuantizationConfig(compute_dtype=dtype)
    return type(model).from_single_file(state, config=str(folder), quantization_config=config)


def check_blocks(model, graphs):
    expected = run(model)
    model.compile_repeated_blocks(backend="fp4pass", fullgraph=True)
    assert relative_error(run(model), expected) < 1e-4
    [graph] = graphs  # which both blocks share
    assert graph.code.count("fp4pass.lowered_linear") == 10


@pytest.mark.parametrize("format", ["nvfp4", "fp8r"])
def test_bfl_linears_in_repeated_blocks(tmp_path, graphs, format):
    check_blocks(with_bfl(format, tmp_path), graphs)


@pytest.mark.parametrize("format", LAYOUTS)
def test_kitchen_tensors_in_repeated_blocks(graphs, format):
    check_blocks(with_kitchen(format), graphs)


def holding(weight, function=F.linear):
    model = Module(lambda self, x: function(x, self.weight))
    model.weight = nn.Parameter(weight, requires_grad=False)
    return model


@both_tracers
@pytest.mark.parametrize("format", LAYOUTS)
def test_a_kitchen_weight_with_partial_tiles(format, tracer):
    weight = kitchen_tensor(torch.randn(160, 96).bfloat16(), format)
    found = check(holding(weight), torch.randn(2, 3, 96).bfloat16(), tracer=tracer)
    assert found.layers == [("linear", FORMATS[format])]


@pytest.mark.parametrize(
    "function", [lambda x, w: x @ w.t(), lambda x, w: F.linear(x, w.dequantize())]
)
def test_other_spellings_give_the_same(function):
    check(holding(kitchen_tensor(torch.randn(64, 64), "nvfp4"), function), torch.randn(3, 64))


def test_a_kitchen_weight_that_is_loaded_anew_is_read_anew():
    model, x = holding(kitchen_tensor(torch.randn(32, 64), "nvfp4")), torch.randn(3, 64)
    found = check(model, x)
    model.load_state_dict({"weight": kitchen_tensor(9 * torch.randn(32, 64), "nvfp4")})
    with torch.no_grad():
        assert relative_error(found.run(x), model(x)) < 1e-5


def made(layout, n=64, **options):
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    return kitchen.QuantizedTensor.from_float(torch.randn(n, 64), layout, **options)


@pytest.mark.parametrize(
    ("weight", "function", "reason"),
    [
        (lambda: made(LAYOUTS["nvfp4"], n=40), F.linear, "is padded"),
        (lambda: made(LAYOUTS["nvfp4"]).t(), F.linear, "not stored row by row"),
        (lambda: made(LAYOUTS["float8_e4m3fn"]).t(), F.linear, "not stored row by row"),
        (lambda: made(LAYOUTS["nvfp4"]), torch.mm, "not summed over its last axis"),
        (lambda: made("TensorCoreFP8Layout", dtype=torch.float8_e5m2), F.linear, "float8_e5m2"),
        (lambda: made("TensorWiseINT8Layout"), F.linear, "TensorWiseINT8Layout is not one of"),
    ],
)
def test_other_kitchen_weights_are_left_with_a_reason(weight, function, reason):
    found = check(holding(weight(), function), torch.randn(3, 64))
    assert not found.layers and reason in found.reasons


def test_a_quantized_kitchen_input_is_left_with_a_reason():
    x = kitchen_tensor(torch.randn(16, 64), "float8_e4m3fn")
    found = lower(holding(kitchen_tensor(torch.randn(32, 64), "float8_e4m3fn")), x)
    assert not found.layers and "QuantizedTensor, a tensor subclass" in found.reasons


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["bfl nvfp4", "bfl fp8r", *(f"kitchen {f}" for f in LAYOUTS)])
def test_they_are_recognised_on_the_gpu(tmp_path, source):
    """There diffusers copies its table from the host, and calls `_scaled_mm` for FP8."""
    library, format = source.split()
    if source == "bfl nvfp4" and torch.cuda.get_device_capability()[0] >= 10:
        pytest.skip("on Blackwell diffusers may call FlashInfer itself")
    dtype = torch.bfloat16
    model = with_bfl(format, tmp_path, dtype) if library == "bfl" else with_kitchen(format, dtype)
    layer = model.cuda().blocks[0].ffn
    x = torch.randn(1, 48, 64, device="cuda", dtype=dtype)
    with torch.no_grad():
        report = fp4pass.explain(layer, x).to_dict()
        assert len(report["layers"]) == 2, report["skipped"]
        compiled = torch.compile(layer, backend="fp4pass", options={"activations": "checkpoint"})
        assert relative_error(compiled(x), layer(x)) < 2**-5  # FP8 inputs may round the other way
