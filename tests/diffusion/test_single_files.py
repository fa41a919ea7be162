"""`load_into`, on files that comfy-kitchen and ModelOpt quantized."""

import copy

import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import nn

import fp4pass
from tests.support import diffusion
from tests.support.diffusion import (
    FAMILIES,
    packed_formats,
    quantize_with_kitchen,
    run,
    tiny,
    weightless,
    write_comfy,
)
from tests.support.helpers import relative_error


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def load(module, path, **options):
    return fp4pass.load_into(module, path, device="cpu", **options)


def mlp(*sizes):
    return nn.Sequential(*map(nn.Linear, sizes, sizes[1:])).requires_grad_(False)


def error_against(model, state, plain):
    plain.load_state_dict(state)
    x = torch.randn(5, plain[0].in_features)
    return relative_error(model(x), plain(x))


@pytest.mark.parametrize(
    ("family", "where", "prefix"),
    [("flux2", "header", ""), ("wan", "tensors", "model.diffusion_model.")],
)
def test_original_names_match_comfy_kitchens_dequantization(path, graphs, family, where, prefix):
    state = {prefix + key: tensor for key, tensor in diffusion.original_state(family).items()}
    stored, marks, read_back = quantize_with_kitchen(state)
    others = {"vae.decoder.weight": torch.ones(3)} if prefix else {}
    write_comfy(path, stored | others, marks, where)
    expected = run(diffusion.from_original(family, read_back, path.parent))

    model = load(weightless(tiny(family)), path)
    assert set(packed_formats(model).values()) == {"nvfp4", "mxfp8", "fp8_tensor"}
    assert relative_error(run(model), expected) < 1e-4
    model.compile_repeated_blocks(backend="fp4pass", fullgraph=True)
    assert relative_error(run(model), expected) < 1e-4
    assert graphs and all("lowered_linear" in graph.code for graph in graphs)


@pytest.mark.parametrize("format", diffusion.LAYOUTS)
def test_fused_and_swapped_rows_stay_packed_with_their_input_factors(path, format):
    stored, marks, read_back = quantize_with_kitchen(diffusion.original_state("flux2"), [format])
    factor, fused = torch.rand(64) + 0.5, "double_blocks.0.img_attn.qkv"
    read_back[f"{fused}.weight"] *= factor
    write_comfy(path, stored | {f"{fused}.pre_quant_scale": factor}, marks)
    model = load(weightless(tiny("flux2")), path)
    assert {"transformer_blocks.0.attn.to_v", "norm_out.linear"} <= packed_formats(model).keys()
    expected = run(diffusion.from_original("flux2", read_back, path.parent))
    assert relative_error(run(model), expected) < 1e-4


def convert_with(monkeypatch, path, function):
    """Load a file whose `a` and `b` are each half of a layer, through `function`."""
    state = tiny("wan").state_dict()
    halves = state.pop("blocks.0.attn1.to_q.weight").chunk(2)
    stored, marks, read_back = quantize_with_kitchen(
        dict(zip(("a.weight", "b.weight"), halves, strict=True)), ["nvfp4"]
    )

    def whole(checkpoint, **kwargs):
        made = function(checkpoint.pop("a.weight"), checkpoint.pop("b.weight"))
        return checkpoint | {"blocks.0.attn1.to_q.weight": made}

    monkeypatch.setattr("fp4pass.loading.diffusion.conversion.function_for", lambda model: whole)
    model = load(tiny("wan"), write_comfy(path, state | stored, marks))
    return model.blocks[0].attn1.to_q, function(*read_back.values())


def test_a_conversion_may_join_and_interleave_rows(monkeypatch, path):
    def interleave(a, b):
        return torch.cat([b, a]).view(2, 32, -1).transpose(0, 1).reshape(64, 64)

    layer, expected = convert_with(monkeypatch, path, interleave)
    assert relative_error(layer(torch.eye(64)) - layer.bias, expected.T) < 1e-5


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.transpose(0, 1),
        lambda w: w.T,
        lambda w: w * 2,
        lambda w: w.flip(1),
        lambda w: w[:, torch.arange(64).flip(0)],
        lambda w: torch.cat([w[:, 32:], w[:, :32]], 1),
        lambda w: w.__setitem__(0, 0) or w,
    ],
)
def test_a_conversion_of_anything_but_rows_is_refused(monkeypatch, path, change):
    with pytest.raises(fp4pass.Error, match="only whole rows"):
        convert_with(monkeypatch, path, lambda a, b: change(torch.cat([a, b])))


def test_the_byte_order_is_never_guessed(path):
    plain = mlp(64, 128)  # whose scales have one shape in every order
    stored, marks, read_back = quantize_with_kitchen(plain.state_dict(), ["nvfp4"])
    write_comfy(path, stored, marks, where=None)
    with pytest.raises(fp4pass.Error, match=r"0: .*byte_order.*'modelopt'.*'comfyui'"):
        load(mlp(64, 128), path)
    assert error_against(load(mlp(64, 128), path, byte_order="comfyui"), read_back, plain) < 1e-5
    assert error_against(load(mlp(64, 128), path, byte_order="modelopt"), read_back, plain) > 1


@pytest.mark.parametrize(
    ("order", "options"),
    [
        ("modelopt", {}),
        ("modelopt", {"padding_strategy": "row_col", "enable_layerwise_quant_metadata": True}),
        ("modelopt_swizzled", {"enable_swizzle_layout": True, "padding_strategy": "row_col"}),
    ],
)
def test_modelopts_files_need_the_order_even_with_comfyuis_marks(tmp_path, order, options):
    expected = diffusion.export_with_modelopt("flux2", "NVFP4_DEFAULT_CFG", tmp_path, **options)
    path = tmp_path / "diffusion_pytorch_model.safetensors"
    with pytest.raises(fp4pass.Error, match="Pass byte_order"):
        load(weightless(expected), path)
    model = load(weightless(expected), path, byte_order=order)
    assert relative_error(run(model), run(expected)) < 1e-4


@pytest.mark.parametrize(("size", "scheme"), [(0, "fp8_tensor"), (2, "16bit")])
def test_the_older_scaled_fp8(path, size, scheme):
    plain = mlp(32, 48, 16)
    stored, _, read_back = quantize_with_kitchen(plain.state_dict(), ["float8_e4m3fn"])
    old = {key.replace("weight_scale", "scale_weight"): tensor for key, tensor in stored.items()}
    old |= {"0.scale_input": torch.tensor(0.02), "1.scale_input": torch.tensor(1.0)}
    save_file(old | {"scaled_fp8": torch.zeros(size, dtype=torch.float8_e4m3fn)}, path)
    model = load(mlp(32, 48, 16), path)
    assert [layer.input_scheme for layer in model] == [scheme, "16bit"]
    assert error_against(model, read_back, plain) < 1e-5


def test_fp8_without_any_scale_is_packed(path):
    plain = mlp(32, 16)
    cast = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in plain.state_dict().items()}
    save_file(cast, path)
    model = load(mlp(32, 16), path)
    assert model[0].format == "fp8_tensor" and error_against(model, cast, plain) < 1e-5


def test_marks_say_how_inputs_are_quantized_and_fp8_may_be_stored_as_bytes(path):
    plain, formats = mlp(32, 32, 32, 32), ["nvfp4", "float8_e4m3fn"]
    stored, marks, read_back = quantize_with_kitchen(plain.state_dict(), formats)
    stored = {key: t.view(torch.uint8) if t.itemsize == 1 else t for key, t in stored.items()}
    stored |= {f"{layer}.input_scale": torch.tensor(0.01) for layer in marks}
    marks["2"]["full_precision_matrix_mult"] = True
    model = load(mlp(32, 32, 32, 32), write_comfy(path, stored, marks), activations="16bit")
    assert [layer.input_scheme for layer in model] == ["nvfp4", "fp8_tensor", "16bit"]
    assert model[0].preferences == "activations=16bit"
    assert error_against(model, read_back, plain) < 1e-5


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_padding_is_removed_but_real_rows_are_not(path, caplog, format):
    plain = mlp(64, 40, 8)
    stored, marks, read_back = quantize_with_kitchen(plain.state_dict(), [format])
    model = load(mlp(64, 40, 8), write_comfy(path, stored, marks))
    assert packed_formats(model) == {"0": format} and "dequantizing 1, as K is" in caplog.text
    assert error_against(model, read_back, plain) < 1e-5
    with pytest.raises(fp4pass.Error, match=r"the model needs \[36, 64\]"):
        load(mlp(64, 36, 8), path)


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mlp, self.head = nn.Embedding(32, 32), mlp(32, 32, 32), nn.Linear(32, 32)
        self.head.weight = self.table.weight
        self.register_buffer("shift", torch.ones(32), persistent=False)

    def forward(self, ids):
        return self.head(self.mlp(self.table(ids).to(self.mlp[0].weight.dtype))) + self.shift


def test_weights_that_the_model_reads_or_ties_are_dequantized(path, caplog):
    plain = Reading()
    state = {key: tensor for key, tensor in plain.state_dict().items() if key != "head.weight"}
    stored, marks, read_back = quantize_with_kitchen(state)
    plain.load_state_dict(read_back, strict=False)
    write_comfy(path, stored | {"spare": torch.ones(1)}, marks)
    with torch.device("meta"), pytest.raises(fp4pass.Error, match=r"shift .*init_empty_weights"):
        load(Reading(), path)
    with init_empty_weights():
        model = Reading()
    model.head.weight = model.table.weight  # which that unties
    load(model, path)
    assert list(packed_formats(model)) == ["mlp.1"] and model.head.weight is model.table.weight
    assert "Reading reads its weight" in caplog.text and "does not use spare" in caplog.text
    assert relative_error(model(torch.arange(9)), plain(torch.arange(9))) < 1e-5


def test_an_fp8_convolution_is_dequantized(path, caplog):
    plain, x = nn.Sequential(nn.Conv2d(4, 8, 3)), torch.randn(1, 4, 5, 5)
    weight = diffusion.kitchen_tensor(plain[0].weight.data, "float8_e4m3fn")
    plain[0].weight.data = weight.dequantize()
    save_file({"0.bias": plain[0].bias.data, **weight.state_dict("0.weight")}, path)
    model = load(nn.Sequential(nn.Conv2d(4, 8, 3)), path)
    assert "it is a Conv2d" in caplog.text and relative_error(model(x), plain(x)) < 1e-5


def test_a_hook_is_not_lost(path):
    (model := mlp(32, 16))[0].register_forward_hook(print)
    write_comfy(path, *quantize_with_kitchen(model.state_dict())[:2])
    with pytest.raises(fp4pass.Error, match="0 has hooks"):
        load(model, path)


def test_dtype_spares_what_the_model_keeps_in_float32(path):
    stored, marks, _ = quantize_with_kitchen(tiny("wan").state_dict())
    model = load(weightless(tiny("wan")), write_comfy(path, stored, marks), dtype="bfloat16")
    assert model.condition_embedder.time_embedder.linear_1.weight.dtype == torch.float32
    assert model.dtype == run(model, torch.bfloat16).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("tensors", "mark", "options", "message"),
    [
        ({"1.bias": None}, {}, {}, "has no 1.bias"),
        ({"1.weight_scale": None}, {}, {}, "1.weight_scale is missing"),
        ({"1.weight_scale_2": None}, {}, {}, "1: nvfp4 needs weight_scale_2"),
        ({"1.weight_scale_2": torch.tensor(torch.nan)}, {}, {}, "NaN"),
        ({"1.bias": torch.ones(3)}, {}, {}, r"1.bias has shape \[3\]"),
        ({"1.weight_proj_up": torch.ones(3)}, {}, {}, "1: weight_proj_up belongs to a scheme"),
        ({"1.branch.weight": torch.ones(3)}, {}, {}, "1.branch.weight is in a quantized layer"),
        ({"1.comfy_quant": torch.ones(3).byte()}, {}, {}, "cannot be read as JSON"),
        ({}, {"format": "int8_tensorwise"}, {}, "1 has ComfyUI's format 'int8_tensorwise'"),
        ({}, {"convrot": True}, {}, "1 is marked with 'convrot'"),
        ({}, {}, {"byte_order": "modelopt"}, "in the byte order 'modelopt'"),
        ({}, {}, {"byte_order": "high"}, "byte_order must be one of"),
        ({}, {}, {"prefix": "vae."}, "no tensor whose name starts with 'vae.'"),
    ],
)
def test_a_fault_is_named_and_leaves_the_module_as_it_was(path, tensors, mark, options, message):
    stored, marks, _ = quantize_with_kitchen(mlp(32, 32, 16).state_dict(), ["nvfp4"])
    marks["1"] |= mark
    write_comfy(path, {k: t for k, t in (stored | tensors).items() if t is not None}, marks)
    model = mlp(32, 32, 16)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(fp4pass.Error, match=message):
        load(model, path, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_another_models_file_and_wrong_arguments_are_refused(path):
    write_comfy(path, *quantize_with_kitchen(diffusion.original_state("wan"))[:2])
    with pytest.raises(fp4pass.Error, match="neither the names of this FluxTransformer2DModel"):
        load(tiny("flux"), path)
    with pytest.raises(fp4pass.Error, match="packed layers already"):
        load(load(tiny("wan"), path), path)
    with pytest.raises(fp4pass.Error, match=r"use fp4pass\.load"):
        load(tiny("wan"), path.parent)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_runs_on_the_gpus_kernels(path, family):
    stored, marks, read_back = quantize_with_kitchen(diffusion.original_state(family))
    expected = run(diffusion.from_original(family, read_back, path.parent))
    write_comfy(path, stored, marks)
    model = fp4pass.load_into(
        weightless(tiny(family)), path, dtype=torch.bfloat16, activations="16bit"
    )
    # The same weights in bfloat16 show how much of the error is that type's.
    plain = diffusion.from_original(family, read_back, path.parent, torch.bfloat16).cuda()
    bound = 2 * relative_error(run(plain, torch.bfloat16, "cuda"), expected)
    assert relative_error(run(model, torch.bfloat16, "cuda"), expected) < bound
    model.compile_repeated_blocks(backend="fp4pass", fullgraph=True)
    assert relative_error(run(model, torch.bfloat16, "cuda"), expected) < bound
