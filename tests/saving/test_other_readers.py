"""Saved models, read by the compressed-tensors library and through it by transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fp4pass
from fp4pass.lowering.formats import FORMATS
from tests.support.checkpoints import LAYOUTS, logits, tiny_model, write
from tests.support.helpers import relative_error

compressed_tensors = pytest.importorskip("compressed_tensors")

BFLOAT16 = 2**-8  # the library decodes FP4 and MXFP8 to it
LOGITS = 0.03  # of two models in bfloat16 whose weights differ by its rounding


def read_by_transformers(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not info["missing_keys"]
    return model


@pytest.mark.parametrize("format", FORMATS)
def test_the_library_decodes_every_linear_and_expert(tmp_path, format):
    model = fp4pass.quantize(tiny_model("qwen2_moe"), format, rounding="search")
    model.save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (scheme,) = compressed_tensors.QuantizationConfig.model_validate(fields).config_groups.values()
    compressor = compressed_tensors.BaseCompressor.get_value_from_registry(fields["format"])
    assert compressor.can_compress(
        torch.nn.Linear, scheme.model_copy(update={"input_activations": scheme.weights})
    )
    stored, mlp = load_file(tmp_path / "model.safetensors"), model.model.layers[0].mlp
    weights = {"lm_head": model.lm_head.projection()}
    for leaf, stack in mlp.experts.named_children():
        weights |= {
            f"model.layers.0.mlp.experts.{e}.{leaf}": stack.projection().expert(e) for e in range(4)
        }
    for path, weight in weights.items():
        own = {k.removeprefix(f"{path}."): t for k, t in stored.items() if k.startswith(f"{path}.")}
        ours = fp4pass.QuantWeight(weight.data, weight.scale, format, weight.global_scale)
        assert (
            relative_error(compressor.decompress(own, scheme)["weight"], ours.dequantize())
            < BFLOAT16
        )


@pytest.mark.parametrize(
    ("family", "format"),
    [("llama", format) for format in FORMATS]
    + [("mixtral", format) for format in ("mxfp4", "fp8_tensor", "fp8_channel")],
)
def test_transformers_gives_the_same_logits(tmp_path, family, format, caplog):
    model = tiny_model(family, num_experts_per_tok=4).bfloat16()  # so that no routing is a near tie
    fp4pass.quantize(model, format, ignore=["o_proj"]).save_pretrained(
        tmp_path, max_shard_size="50KB"
    )
    assert "fp4pass:" not in caplog.text
    assert relative_error(logits(read_by_transformers(tmp_path)), logits(model)) < LOGITS


def test_several_formats_in_one_model(tmp_path):
    tiny_model("mixtral", num_experts_per_tok=4).save_pretrained(tmp_path)
    model = fp4pass.load(tmp_path, "cpu", torch.bfloat16)
    fp4pass.quantize(model.model.layers[0].mlp, "mxfp4")
    fp4pass.quantize(model, "fp8_block", ignore=["lm_head"])
    fp4pass.quantize(model, "nvfp4").save_pretrained(tmp_path)
    assert relative_error(logits(read_by_transformers(tmp_path)), logits(model)) < LOGITS
    assert torch.equal(logits(fp4pass.load(tmp_path, "cpu")), logits(model))


@pytest.mark.parametrize("layout", ["modelopt_nvfp4", "modelopt_fp8", "ct_fp8_channel", "ct_mxfp4"])
def test_transformers_quantizes_the_activations_that_were_declared(tmp_path, layout):
    write(tmp_path, layout)
    dtype = torch.float32 if "fp8" in layout else torch.bfloat16  # its scales have this type too
    model = fp4pass.load(tmp_path, "cpu", dtype, activations="checkpoint")
    model.save_pretrained(tmp_path / "saved")
    theirs = read_by_transformers(tmp_path / "saved")
    logits(theirs)  # which decompresses it
    x, name = torch.randn(64, 160, dtype=dtype), "model.layers.0.mlp.up_proj"
    expected, layer = theirs.get_submodule(name)(x), model.get_submodule(name)
    assert layer.input_scheme == LAYOUTS[layout][1]
    quantized = relative_error(layer(x), expected)
    fp4pass.prepack(model, activations="16bit")
    assert quantized < 0.6 * relative_error(layer(x), expected)


@pytest.mark.parametrize(
    ("family", "format", "ignore", "warning"),
    [
        ("mixtral", "nvfp4", [], "transformers misreads nvfp4 experts"),
        ("gpt_oss", "mxfp4", [], "only as stacks"),
        ("mixtral", "mxfp4", ["experts"], "unquantized experts"),
    ],
)
def test_experts_that_transformers_misreads_get_a_warning(
    tmp_path, caplog, family, format, ignore, warning
):
    model = fp4pass.quantize(tiny_model(family), format, ignore)
    model.save_pretrained(tmp_path)
    assert warning in caplog.text
    assert torch.equal(logits(fp4pass.load(tmp_path, "cpu")), logits(model))
