"""`save_pretrained`, read back by fp4pass."""

import copy
import itertools
import json
import os
import subprocess
import sys

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import fp4pass
from fp4pass import samples
from fp4pass.lowering.formats import FORMATS
from fp4pass.saving import folder
from fp4pass.state import PackedWeight
from tests.support.checkpoints import (
    LAYOUTS,
    logits,
    packed_layers,
    tiny_model,
    write,
    write_stacks,
)
from tests.support.families import tiny_family
from tests.support.helpers import DEVICES, ROOT, SHARED, needs_shared, relative_error


def saved(model, path, **arguments):
    model.save_pretrained(path, **arguments)
    return fp4pass.load(path, model.device)


def input_schemes(model):
    return {n: m.input_scheme for n, m in model.named_modules() if isinstance(m, PackedWeight)}


def assert_same_state(model, other):
    """Bit for bit, but for a global scale whose reciprocal is not exact."""
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        rtol = 2**-23 if key.endswith(("weight_scale_2", "input_scale")) else 0
        assert torch.allclose(tensor.float(), theirs[key].float(), rtol, atol=0), key


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_model_gives_the_same_logits(tmp_path, format, family):
    model = fp4pass.quantize(tiny_model(family), format, rounding="search")
    config = model.config.to_dict()
    back = saved(model, tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert packed_layers(back).keys() == packed_layers(model).keys()
    assert torch.equal(logits(back), logits(model))
    assert model.config.to_dict() == config


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "stored"),
    [
        ("mixtral", "model.layers.0.block_sparse_moe.experts.3.w3.weight_packed"),
        ("qwen3_next", "model.layers.0.mlp.experts.3.up_proj.weight_global_scale"),
        ("gpt_oss", "model.layers.0.mlp.experts.3.gate_proj.bias"),
        ("nemotron_h", "backbone.layers.1.mixer.experts.3.up_proj.weight_scale"),
    ],
)
def test_experts_are_saved_one_by_one_under_the_familys_names(tmp_path, family, stored):
    model = fp4pass.quantize(tiny_model(family, tie_word_embeddings=False), "nvfp4")
    assert torch.equal(logits(saved(model, tmp_path)), logits(model))
    assert stored in load_file(tmp_path / "model.safetensors")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loaded_model_keeps_its_weights_and_input_schemes(tmp_path, layout, caplog):
    expected = write(tmp_path, layout, "gpt_oss" if layout == "stacked_mxfp4" else "mixtral")
    model = fp4pass.load(tmp_path, "cpu", activations="16bit")
    back = fp4pass.prepack(saved(model, tmp_path / "saved"), activations="16bit")
    assert_same_state(model, back)
    assert relative_error(logits(back), expected) < 1e-4
    changed = input_schemes(back) != input_schemes(model)
    assert changed == (layout == "fine_ue8m0") == ("has no fp8_group_ue8m0" in caplog.text)


@needs_shared
@pytest.mark.parametrize("source", sorted(SHARED.glob("checkpoints/*/")), ids=lambda p: p.name)
def test_the_producers_checkpoints(tmp_path, source, caplog):
    model = fp4pass.load(source, "cpu")
    back = saved(model, tmp_path)
    assert_same_state(model, back)
    assert input_schemes(back) == input_schemes(model)
    state = back.state_dict()
    exact = all(torch.equal(t.float(), state[k].float()) for k, t in model.state_dict().items())
    assert exact != ("changes in its last bit" in caplog.text)


@pytest.mark.parametrize("device", DEVICES)
def test_a_prepacked_model_saves_the_same_files(tmp_path, device):
    model = tiny_model("mixtral", hidden_size=128, intermediate_size=128).to(device, torch.bfloat16)
    fp4pass.quantize(model, "nvfp4").save_pretrained(tmp_path / "plain")
    fp4pass.prepack(model, target="sm90", allowed_backends=["marlin"], assume_installed=True)
    model.save_pretrained(tmp_path / "prepacked")
    assert {layer.layout for layer in packed_layers(model).values()} == {"marlin"}
    assert contents(tmp_path / "prepacked") == contents(tmp_path / "plain")


@pytest.mark.quick
@pytest.mark.parametrize("part", ["model", "model.layers.0.mlp"])
def test_the_parent_of_a_quantized_part(tmp_path, part):
    model = tiny_model(tie_word_embeddings=True)
    fp4pass.quantize(model.get_submodule(part), "fp8_tensor")
    back = saved(model, tmp_path)
    assert torch.equal(logits(back), logits(model))
    assert back.lm_head.weight is back.model.embed_tokens.weight


def test_a_part_of_a_loaded_model_and_a_copy(tmp_path):
    write(tmp_path, "ct_mxfp4")
    model = copy.deepcopy(fp4pass.load(tmp_path, "cpu")).half()
    back = saved(model.model, tmp_path / "part")
    assert type(back) is type(model.model) and back.dtype == torch.float16
    assert_same_state(model.model, back)


def test_an_unpickled_model(tmp_path):
    model = fp4pass.quantize(tiny_model(), "fp8_channel")
    torch.save(model, tmp_path / "model.pt")
    code = "import sys, torch; torch.load(sys.argv[1], weights_only=False).save_pretrained(sys.argv[2])"
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "model.pt", tmp_path], check=True, cwd=ROOT
    )
    assert torch.equal(logits(fp4pass.load(tmp_path, "cpu")), logits(model))


@pytest.mark.quick
def test_layers_that_transformers_fuses_on_disk_keep_the_models_names(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 16}
    config = transformers.NomicBertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model = fp4pass.quantize(transformers.NomicBertModel(config), "nvfp4", ignore=["k_proj"])
    assert_same_state(model, saved(model, tmp_path))


def test_other_programs_faults_are_told(tmp_path, caplog):
    model = fp4pass.quantize(tiny_model(), "nvfp4")
    model.save_pretrained(tmp_path)
    assert not caplog.text
    model.model.layers[0].self_attn.k_proj.weight_scale_2 = torch.tensor(0.5)
    model.lm_head.input_scheme = "nvfp4"
    assert saved(model, tmp_path).lm_head.input_scheme == "16bit"
    assert "saved model.layers.0.self_attn.q_proj, but vLLM would give wrong" in caplog.text
    assert "saved lm_head, but with 16-bit activations" in caplog.text


class Doubling(fp4pass.QuantLinear):
    def forward(self, x):
        return 2 * super().forward(x)


def head(format, factor=None, kind=fp4pass.QuantLinear, n=64):
    w = samples.random_weight(format, n, 160)
    return kind(fp4pass.QuantWeight(w.data, w.scale, format, factor))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: head("nvfp4", kind=Doubling), "lm_head: .* no form for a Doubling"),
        (lambda: head("nvfp4", kind=PackedWeight), "lm_head: .* no form for a PackedWeight"),
        (lambda: head("nvfp4", torch.rand(64)), "lm_head: .* one for each row"),
        (lambda: head("nvfp4", 1e-40), "lm_head: a global scale is too small"),
        (lambda: head("mxfp4", 0.5), "lm_head: .* only for nvfp4"),
        (lambda: head("mxfp4", n=32), "lm_head: .* cannot load it into the Linear"),
        (lambda: nn.Sequential(head("mxfp4")), "lm_head.0: .* no such layer"),
        (lambda: head("mxfp4").to("meta"), "lm_head.weight: it is offloaded"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, make, reason):
    model = fp4pass.quantize(tiny_model(), "mxfp4")
    model.lm_head = make()
    with pytest.raises(fp4pass.Error, match=f"cannot save {reason}"):
        model.save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_conv1d_is_refused(tmp_path):
    model = fp4pass.quantize(tiny_family("gpt2"), "nvfp4")
    with pytest.raises(fp4pass.Error, match=r"c_attn: .* cannot load it into the Conv1D"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_arguments(tmp_path):
    model = fp4pass.quantize(tiny_model("mixtral"), "mxfp4")
    model.save_pretrained(tmp_path, False)  # not the main process
    for name, value in {"variant": "a", "state_dict": model.state_dict()}.items():
        with pytest.raises(fp4pass.Error, match=f"takes no {name}"):
            model.save_pretrained(tmp_path, **{name: value})
    with pytest.raises(fp4pass.Error, match="such as 500MB or 2GB, not 'big'"):
        model.save_pretrained(tmp_path, max_shard_size="big")
    assert not list(tmp_path.iterdir())
    back = saved(model, tmp_path, state_dict=None, save_original_format=False)
    assert torch.equal(logits(back), logits(model))
    assert not [key for key in load_file(tmp_path / "model.safetensors") if "sparse_moe" in key]
    with pytest.raises(fp4pass.Error, match=r"cannot save to .*config\.json"):
        model.save_pretrained(tmp_path / "config.json")


def test_a_save_replaces_the_earlier_one_and_nothing_else(tmp_path):
    model = fp4pass.quantize(tiny_model(), "mxfp4")
    for name in ("tokenizer.json", "hf_quant_config.json"):
        (tmp_path / name).write_text("{}")
    for size in ("1GB", "20KB", "1GB"):
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert (tmp_path / "model.safetensors").exists() == (size == "1GB")
    names = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert contents(tmp_path).keys() == names
    assert len({(tmp_path / name).stat().st_mode for name in names}) == 1


@pytest.mark.parametrize(("owner", "function"), [(folder, "save_file"), (os, "replace")])
def test_an_earlier_save_survives_a_failure_at_any_step(tmp_path, monkeypatch, owner, function):
    fp4pass.quantize(tiny_model(), "mxfp4").save_pretrained(tmp_path, max_shard_size="60KB")
    before, real = contents(tmp_path), getattr(owner, function)
    model = fp4pass.quantize(tiny_model(), "nvfp4")
    for step in itertools.count():
        calls = itertools.count()

        def failing(*args, calls=calls, step=step, **kwargs):
            if next(calls) == step:
                raise OSError("No space left on device")
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, function, failing)
        try:
            model.save_pretrained(tmp_path, max_shard_size="40KB")
        except fp4pass.Error as error:
            assert "No space left" in str(error) and contents(tmp_path) == before
        else:
            break
    assert step > 2
    assert torch.equal(logits(fp4pass.load(tmp_path, "cpu")), logits(model))


def test_models_without_packed_layers_are_saved_as_ever(tmp_path):
    fp4pass.quantize(tiny_model(), "mxfp4")
    tiny_model().save_pretrained(tmp_path, variant="a")
    assert (tmp_path / "model.a.safetensors").exists()
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def test_a_model_with_the_hubs_mixin_is_refused(tmp_path):
    class Net(nn.Sequential, huggingface_hub.PyTorchModelHubMixin):
        pass

    with pytest.raises(fp4pass.Error, match="cannot write this Net: 0 is packed"):
        fp4pass.quantize(Net(nn.Linear(32, 32)), "fp8_tensor").save_pretrained(tmp_path)


BY_HAND = """
import sys, torch, fp4pass
layer = fp4pass.QuantLinear(fp4pass.QuantWeight(torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(()), "fp8_tensor"))
import transformers
sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 16)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes))
model.model.layers[0].mlp.up_proj = layer
model.save_pretrained(sys.argv[1])
"""


def test_a_layer_that_is_put_in_by_hand(tmp_path):
    subprocess.run([sys.executable, "-c", BY_HAND, tmp_path], check=True, cwd=ROOT)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert list(packed_layers(fp4pass.load(tmp_path, "cpu"))) == ["model.layers.0.mlp.up_proj"]


def test_experts_that_take_a_row_for_every_token(tmp_path):
    expected = write_stacks(tmp_path, tiny_model("llama4_text"), "modelopt_nvfp4")
    fp4pass.load(tmp_path, "cpu").save_pretrained(tmp_path / "saved")
    saved = fp4pass.load(tmp_path / "saved", "cpu")
    assert packed_layers(saved) and relative_error(logits(saved), expected) < 1e-5
