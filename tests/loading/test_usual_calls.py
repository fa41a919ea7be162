"""`from_pretrained` after `register`, and the arguments that `load` shares with it."""

import resource
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import fp4pass
from tests.support.checkpoints import (
    IDS,
    LAYOUTS,
    declare,
    edit_config,
    logits,
    packed_layers,
    tiny_composite,
    tiny_model,
    write,
    write_model,
)
from tests.support.helpers import DEVICES, relative_error

pytestmark = pytest.mark.quick


def load(folder, **options):
    return fp4pass.load(folder, "cpu", **options)


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("model_class", [AutoModelForCausalLM, transformers.MixtralForCausalLM])
@pytest.mark.parametrize("layout", ["modelopt_fp8", "ct_nvfp4", "fine_block"])
def test_from_pretrained(tmp_path, layout, model_class):
    expected = write(tmp_path, layout, "mixtral")
    model = model_class.from_pretrained(tmp_path)
    assert (model.device.type, len(packed_layers(model))) == ("cpu", 5)
    assert relative_error(logits(model), expected) < 1e-5


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("model_class", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_the_arguments_of_from_pretrained(tmp_path, model_class):
    write(tmp_path / "inner")
    model, info = model_class.from_pretrained(
        str(tmp_path),
        subfolder="inner",
        dtype=torch.float16,
        device_map="cpu",
        attn_implementation="eager",
        rms_norm_eps=0.5,
        activations="checkpoint",
        trust_remote_code=True,
        low_cpu_mem_usage=True,
        output_loading_info=True,
    )
    assert (model.dtype, model.config._attn_implementation) == (torch.float16, "eager")
    assert model.model.norm.variance_epsilon == 0.5
    assert "checkpoint" in model.model.layers[0].mlp.up_proj.preferences
    assert not any(info.values())
    with pytest.raises(fp4pass.Error, match="variant"):
        model_class.from_pretrained(tmp_path / "inner", variant="fp16")


@pytest.mark.usefixtures("registered")
def test_other_checkpoints_are_left_to_transformers(tmp_path, monkeypatch):
    class Theirs(Exception):
        pass

    def refuse(config, *args, **kwargs):
        raise Theirs

    expected = write(tmp_path)
    fp4pass.register()  # a second time
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "twin")), expected)
    with pytest.raises(OSError, match="no file named"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "twin", variant="fp16")
    monkeypatch.setattr(transformers.modeling_utils, "get_hf_quantizer", refuse)
    declare(tmp_path, {"quant_method": "gptq", "bits": 4})
    with pytest.raises(Theirs):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    declare(tmp_path, {"quant_algo": "INT8"})  # which transformers would load without its scales
    with pytest.raises(fp4pass.Error, match="'INT8' is not supported"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize(
    "fields", [{}, {"model_type": "alpaca", "auto_map": {"AutoConfig": "a.B"}}]
)
def test_pipeline(tmp_path, fields):
    write(tmp_path, "modelopt_fp8")
    edit_config(tmp_path, lambda config: config.update(fields))
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for folder in (tmp_path, tmp_path / "twin"):
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    packed, twin = (
        transformers.pipeline("text-generation", model=str(folder), device="cpu")
        for folder in (tmp_path, tmp_path / "twin")
    )
    assert len(packed_layers(packed.model)) == 7
    ask = {"text_inputs": "w3 w7 w9", "max_new_tokens": 5, "do_sample": False}
    assert packed(**ask) == twin(**ask)


@pytest.mark.usefixtures("registered")
def test_from_pretrained_of_an_adapter_packs_its_base(tmp_path):
    peft = pytest.importorskip("peft")
    write(tmp_path / "base", "modelopt_fp8")
    twin = AutoModelForCausalLM.from_pretrained(tmp_path / "base/twin")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(twin, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    base = {"base_model_name_or_path": str(tmp_path / "base")}
    edit_config(tmp_path / "adapter", lambda c: c.update(base), "adapter_config.json")
    for model_class in (AutoModelForCausalLM, transformers.LlamaForCausalLM):
        model = model_class.from_pretrained(str(tmp_path / "adapter"))
        assert len(packed_layers(model)) == 7
        assert relative_error(logits(model), logits(adapted)) < 1e-5


def test_config_overrides(tmp_path, caplog):
    write(tmp_path, num_hidden_layers=3)
    settings = {"num_hidden_layers": 2, "rms_norm_eps": 0.1, "attn_implementation": "eager"}
    twin, model = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "twin", **settings),
        load(tmp_path, **settings),
    )
    assert model.config._attn_implementation == "eager"
    assert relative_error(logits(model), logits(twin)) < 1e-5
    assert "does not use" in caplog.text


def test_other_heads(tmp_path):
    write(tmp_path, pad_token_id=0)
    expected = transformers.AutoModel.from_pretrained(tmp_path / "twin")(IDS).last_hidden_state
    bare = load(tmp_path, model_class=transformers.AutoModel)
    classifier = load(
        tmp_path, model_class=transformers.AutoModelForSequenceClassification, num_labels=3
    )
    for base in (bare, classifier.model):
        assert relative_error(base(IDS).last_hidden_state, expected) < 1e-5
    assert classifier(IDS).logits.isfinite().sum() == 2 * 3


@pytest.mark.parametrize(
    ("model_class", "words"),
    [
        (AutoModelForImageTextToText, "cannot hold a llama model"),
        (transformers.MixtralForCausalLM, "cannot hold a llama model"),
        ("LlamaForCausalLM", "must be a model or auto class"),
    ],
)
def test_a_wrong_class(tmp_path, model_class, words):
    write(tmp_path)
    with pytest.raises(fp4pass.Error, match=words):
        load(tmp_path, model_class=model_class)


def write_vision_model(folder):
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    text = {"layer_types": ["full_attention"], "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    vision |= {"patch_size": 4, "out_hidden_size": 160, "num_position_embeddings": 16}
    model = tiny_composite("qwen3_5", text, vision, image_token_id=60)
    write_model(folder, model, "modelopt_nvfp4", "_proj|linear_fc|attn.qkv")
    ids = torch.tensor([[3, 60, 60, 60, 60, 5, 9]])
    image = {"pixel_values": torch.randn(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return {"input_ids": ids, "mm_token_type_ids": (ids == 60).int(), **image}


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("device", DEVICES)
def test_a_vision_language_model_answers_as_its_twin_does(tmp_path, device):
    inputs = {name: tensor.to(device) for name, tensor in write_vision_model(tmp_path).items()}
    twin = AutoModelForImageTextToText.from_pretrained(tmp_path / "twin").to(device)
    blind = twin(**inputs | {"pixel_values": 0 * inputs["pixel_values"]}).logits
    options = {"dtype": torch.float32, "activations": "16bit"}
    for model in (
        fp4pass.load(tmp_path, device, model_class=AutoModelForImageTextToText, **options),
        AutoModelForImageTextToText.from_pretrained(tmp_path, device_map=device, **options),
    ):
        assert any("visual" in name for name in packed_layers(model))
        assert relative_error(model(**inputs).logits, twin(**inputs).logits) < 1e-4
        assert relative_error(model(**inputs).logits, blind) > 0.1
        assert torch.equal(*(m.generate(**inputs, max_new_tokens=5) for m in (model, twin)))


@pytest.mark.usefixtures("registered", "graphs")
def test_a_model_without_its_tower_refuses_an_image(tmp_path):
    inputs = write_vision_model(tmp_path)
    for model in (load(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)):
        with pytest.raises(fp4pass.Error, match=r"cannot take pixel_values.*model_class"):
            model(**inputs)
        assert torch.equal(model(IDS, pixel_values=None).logits, logits(model))
    decoder = fp4pass.Decoder(model, 32)
    assert (
        list(decoder.generate(IDS[0], 3))
        == model.generate(IDS[:1], max_new_tokens=3)[0, -3:].tolist()
    )


@pytest.mark.usefixtures("registered")
def test_a_text_model_has_the_dtype_of_the_whole_checkpoint(tmp_path):
    write_vision_model(tmp_path)
    edit_config(tmp_path, lambda config: config.update(dtype="float16"))
    edit_config(tmp_path, lambda config: config["text_config"].update(dtype="float32"))
    assert (
        AutoModelForCausalLM.from_pretrained(tmp_path).dtype
        == load(tmp_path).dtype
        == torch.float16
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16").dtype == torch.bfloat16


def test_the_hubs_arguments(tmp_path, monkeypatch):
    asked = []

    def download(repository, allow_patterns, **kwargs):
        asked.append(kwargs)
        assert all(name.startswith("inner/") for name in allow_patterns)
        return str(tmp_path)

    expected = write(tmp_path / "inner")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    given = {"token": "secret", "cache_dir": "somewhere", "force_download": True}
    assert (
        relative_error(logits(load("someone/model", subfolder="inner", **given)), expected) < 1e-5
    )
    assert len(asked) == 2 and all(given.items() <= kwargs.items() for kwargs in asked)
    load("someone/model", subfolder="inner", local_files_only=True)
    assert asked[-1]["local_files_only"]


def test_a_cached_commit_loads_when_the_hub_is_down(tmp_path, monkeypatch, caplog):
    real, commit = huggingface_hub.snapshot_download, "a" * 40

    def download(*args, local_files_only, **kwargs):
        if not local_files_only:
            raise ConnectionError("no route")
        return real(*args, local_files_only=True, **kwargs)

    expected = write(snapshot := tmp_path / "models--someone--model/snapshots" / commit)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = load("someone/model", revision=commit, cache_dir=tmp_path)
    assert relative_error(logits(model), expected) < 1e-5
    assert "as the Hub failed: no route" in caplog.text
    shutil.move(snapshot / "model.safetensors", tmp_path)
    with pytest.raises(fp4pass.Error, match="could not be fetched from the Hub: no route"):
        load("someone/model", revision=commit, cache_dir=tmp_path)


def test_more_shards_than_open_files(tmp_path):
    twin = tiny_model(num_hidden_layers=24, hidden_size=32)
    twin.save_pretrained(tmp_path, max_shard_size=1)
    assert len(list(tmp_path.glob("*.safetensors"))) > 256
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        model = load(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert torch.equal(logits(model), logits(twin))


@pytest.mark.parametrize("layout", ["modelopt_nvfp4", "ct_mxfp4", "fine_block"])
def test_num_parameters_counts_packed_weights(tmp_path, layout):
    write(tmp_path, layout, "qwen2_moe")
    twin, model = AutoModelForCausalLM.from_pretrained(tmp_path / "twin"), load(tmp_path)
    count, without_tables = twin.num_parameters(), twin.num_parameters(exclude_embeddings=True)
    for packed in (model, fp4pass.quantize(twin, LAYOUTS[layout][0])):
        assert packed.num_parameters() == count
        assert packed.num_parameters(exclude_embeddings=True) == without_tables
        trained = sum(p.numel() for p in packed.parameters() if p.requires_grad)
        assert packed.num_parameters(only_trainable=True) == trained
