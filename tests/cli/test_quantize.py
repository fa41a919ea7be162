"""`fp4pass quantize`."""

import json
import re
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

import fp4pass
from fp4pass.cli import app
from fp4pass.loading.stored import Stored
from fp4pass.lowering.formats import FORMATS
from tests.support.checkpoints import edit_tensors, logits, packed_layers, tiny_model, write
from tests.support.families import tiny_family


def quantize(source, output, format="nvfp4", *arguments):
    command = ["quantize", str(source), "--format", format, "-o", str(output), *arguments]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def assert_as_in_memory(folder, model, format, **arguments):
    back = fp4pass.load(folder)
    fp4pass.quantize(
        model.to(back.device, back.dtype), format, **{"rounding": "search"} | arguments
    )
    assert packed_layers(back).keys() == packed_layers(model).keys()
    assert torch.equal(logits(back), logits(model))


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("llama", format) for format in FORMATS),
        *(
            pytest.param(family, "nvfp4", marks=pytest.mark.quick)
            for family in ("mixtral", "gpt_oss", "nemotron_h", "qwen3_next", "gemma4_text")
        ),
    ],
)
def test_the_result_is_that_of_quantizing_in_memory(tmp_path, family, format):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "source", max_shard_size="100KB")
    quantize(tmp_path / "source", tmp_path / "out", format)
    assert_as_in_memory(tmp_path / "out", model, format)


def test_options_progress_and_the_files_beside_the_weights(tmp_path):
    source, out, model = tmp_path / "source", tmp_path / "out", tiny_model(tie_word_embeddings=True)
    model.save_pretrained(source, max_shard_size="100KB")
    copied = ["tokenizer.json", "preprocessor_config.json", "chat_template.jinja", "LICENSE"]
    for name in [*copied, "pytorch_model.bin", "pytorch_model.bin.index.json"]:
        (source / name).write_text(name)
    options = "--rounding nearest --ignore o_proj --ignore mlp.down* --max-shard-size 1GB"
    result = quantize(source, out, "MXFP4", *options.split())
    assert re.search(r"Wrote .*out: [\d.]+ kB of weights, from [\d.]+ kB", result.stdout)
    assert re.search("Quantizing.*100%", result.stderr)
    written = {"config.json", "generation_config.json", "model.safetensors"}
    assert {path.name for path in out.iterdir()} == {*written, *copied}
    assert [(out / name).read_text() for name in copied] == copied
    assert_as_in_memory(out, model, "mxfp4", rounding="nearest", ignore=["o_proj", "down_proj"])


def test_a_vision_tower_that_the_text_model_skips_is_copied(tmp_path):
    text = tiny_model("qwen3_5_moe_text").config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 160, "num_position_embeddings": 4}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    transformers.Qwen3_5MoeForConditionalGeneration(config).save_pretrained(tmp_path / "source")
    quantize(tmp_path / "source", tmp_path / "out", "fp8_channel")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("source", "out"))
    tower = [key for key in before if ".visual." in key]
    assert tower and all(torch.equal(before[key], after[key]) for key in tower)
    assert "model.language_model.layers.0.mlp.experts.3.up_proj.weight_scale" in after
    fields = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert "model.visual.blocks.0.attn.qkv" in fields["ignore"]
    assert_as_in_memory(tmp_path / "out", fp4pass.load(tmp_path / "source"), "fp8_channel")


def test_layers_that_are_fused_on_disk_are_left_with_a_warning(tmp_path, caplog):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 16}
    config = transformers.NomicBertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    transformers.NomicBertModel(config).save_pretrained(tmp_path / "source")
    quantize(tmp_path / "source", tmp_path / "out")
    assert re.search("not quantizing .*q_proj.*merged, split or shared", caplog.text)
    leaves = {name.split(".")[-1] for name in packed_layers(fp4pass.load(tmp_path / "out"))}
    assert leaves == {"o_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(("family", "has_shared"), [("granitemoe", False), ("zamba2", True)])
def test_renamed_experts_are_packed_and_shared_layers_are_not(tmp_path, family, has_shared):
    tiny_family(family).save_pretrained(tmp_path / "source")
    quantize(tmp_path / "source", tmp_path / "out")
    ignore = ["shared_transformer"] if has_shared else []
    assert_as_in_memory(tmp_path / "out", fp4pass.load(tmp_path / "source"), "nvfp4", ignore=ignore)


def test_only_one_layer_is_in_memory_at_a_time(tmp_path, monkeypatch):
    tiny_model(num_hidden_layers=8).save_pretrained(tmp_path / "source")
    real, alive, most = Stored.read, [], 0

    def read(self, device):
        nonlocal most
        tensor = real(self, device)
        if self.name.endswith("_proj.weight") and not tensor.is_meta:
            alive.append(weakref.ref(tensor.untyped_storage()))
            most = max(most, sum(storage() is not None for storage in alive))
        return tensor

    monkeypatch.setattr(Stored, "read", read)
    quantize(tmp_path / "source", tmp_path / "out")
    assert (len(alive), most) == (8 * 7, 3)  # q, k and v go together


def test_refusals_leave_nothing_behind(tmp_path):
    source, out = tmp_path / "twin", tmp_path / "out"
    write(tmp_path, family="mixtral")
    for arguments, reason in [
        ((tmp_path, out), r"quantized already \(modelopt\)"),
        ((source, source), "is the model itself"),
        ((source, out, "int4"), "unknown format"),
        ((source, out, "nvfp4", "--rounding", "up"), "rounding must be"),
        ((source, out, "nvfp4", "--ignore", "haed"), "matches no module"),
    ]:
        with pytest.raises(fp4pass.Error, match=reason):
            quantize(*arguments)
    key = "model.layers.0.block_sparse_moe.experts.3.w2.weight"
    for damage, reason in [
        (lambda tensors: tensors[key].fill_(torch.nan), "experts: down: the weight holds NaN"),
        (lambda tensors: tensors.update({key: torch.ones(2, 2)}), "do not fit together"),
        (lambda tensors: tensors.pop(key), r"the shape \[3, 160, 96\]"),
    ]:
        edit_tensors(source, damage)
        with pytest.raises(fp4pass.Error, match=reason):
            quantize(source, out)
    assert not out.exists()
