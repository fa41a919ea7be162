"""Loading, on checkpoints that the tests write."""

import copy
import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file

import fp4pass
from fp4pass.loading import rehearsal
from fp4pass.lowering.targets import arch_named
from fp4pass.modules import PackedWeight
from tests.support.checkpoints import (
    IDS,
    INPUT_SCALE,
    LAYOUTS,
    decoded_logits,
    edit_config,
    edit_tensors,
    logits,
    packed_layers,
    resident_bytes,
    shard,
    write,
)
from tests.support.helpers import DEVICES, relative_error

EXPERTS = "model.layers.0.mlp.experts"


def load(folder, **options):
    return fp4pass.load(folder, "cpu", torch.float32, **options)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "stacked_mxfp4"])
@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_each_producers_layout(tmp_path, family, layout):
    expected = write(tmp_path, layout, family)
    model = load(tmp_path)
    assert relative_error(logits(model), expected) < 1e-5
    assert len(packed_layers(model)) == {"llama": 7, "qwen2_moe": 8}[family]
    format, input_scheme, _ = LAYOUTS[layout]
    for weight in (m for m in model.modules() if isinstance(m, PackedWeight)):
        assert (weight.format, weight.input_scheme) == (format, input_scheme)
        if input_scheme in ("nvfp4", "fp8_tensor"):
            assert (weight.input_scale == INPUT_SCALE).all()
        else:
            assert weight.input_scale is None


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "layout", "settings", "activation"),
    [
        ("mixtral", "modelopt_nvfp4", {}, "silu"),
        ("mixtral", "ct_nvfp4", {"hidden_act": "gelu"}, "gelu"),
        ("mixtral", "fine_block", {"hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ("mixtral", "ct_fp8", {"hidden_act": "gelu_new"}, "gelu_tanh"),
        ("mixtral", "ct_mxfp4", {"hidden_act": "gelu_10"}, None),  # GELU, but clamped at 10
        ("mixtral", "modelopt_fp8", {"hidden_act": "prelu"}, None),  # has a parameter
        ("nemotron_h", "modelopt_nvfp4", {}, "relu2"),
        ("nemotron_h", "modelopt_nvfp4", {"mlp_hidden_act": "relu"}, None),
        ("gpt_oss", "stacked_mxfp4", {}, "swiglu_oss"),
    ],
)
def test_families_of_experts(tmp_path, family, layout, settings, activation):
    expected = write(tmp_path, layout, family, **settings)
    model = load(tmp_path)
    (block,) = (m for m in model.modules() if isinstance(m, fp4pass.QuantExperts))
    assert block.activation == activation if activation else callable(block.activation)
    assert relative_error(logits(model), expected) < 1e-5


def test_mixtral_experts_under_the_usual_names(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            new = name.replace("w1", "gate_proj").replace("w3", "up_proj")
            tensors[new.replace("w2", "down_proj")] = tensors.pop(name)

    expected = write(tmp_path, "ct_nvfp4", "mixtral")
    edit_tensors(tmp_path, rename)
    assert relative_error(logits(load(tmp_path)), expected) < 1e-5


@pytest.mark.quick
def test_a_vision_language_checkpoint_gives_its_text_model(tmp_path, caplog):
    def nest_tensors(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.")] = tensors.pop(name)
        tensors["model.visual.merger.norm.weight"] = torch.ones(4)

    def nest_config(config):
        text = dict(config)
        config.clear()
        config.update(model_type="qwen3_5_moe", text_config=text)
        config["architectures"] = ["Qwen3_5MoeForConditionalGeneration"]

    expected = write(tmp_path, "ct_fp8_channel", "qwen3_5_moe_text")
    edit_tensors(tmp_path, nest_tensors)
    edit_config(tmp_path, nest_config)
    model = load(tmp_path)
    assert relative_error(logits(model), expected) < 1e-5
    assert model.get_submodule(EXPERTS).up_proj.input_scheme == "fp8_token"
    assert "does not use 1 tensors under model.visual" in caplog.text


@pytest.mark.parametrize("layers", ["self_attn.*_proj", r"experts\.\d"])
def test_unquantized_layers_beside_quantized_ones(tmp_path, layers):
    expected = write(tmp_path, family="qwen2_moe", layers=layers)
    model = load(tmp_path)
    assert (EXPERTS in packed_layers(model)) == ("experts" in layers)
    assert relative_error(logits(model), expected) < 1e-5


@pytest.mark.quick
def test_an_unquantized_checkpoint(tmp_path):
    expected = write(tmp_path, family="mixtral", tie_word_embeddings=True)
    model = load(tmp_path / "twin")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(logits(model), expected)


@pytest.mark.quick
@pytest.mark.parametrize("config_says_tied", [False, True])
def test_a_quantized_head(tmp_path, config_says_tied):
    expected = write(tmp_path, layers="lm_head|_proj")
    edit_config(tmp_path, lambda config: config.update(tie_word_embeddings=config_says_tied))
    model = load(tmp_path)
    model.tie_weights()
    assert isinstance(model.lm_head, fp4pass.QuantLinear)
    assert relative_error(logits(model), expected) < 1e-5


def test_shards(tmp_path):
    expected = write(tmp_path, family="mixtral")
    shard(tmp_path)
    assert relative_error(logits(load(tmp_path)), expected) < 1e-5


def test_the_hub_is_asked_only_for_what_is_needed(tmp_path, monkeypatch):
    asked = []

    def download(repository, revision, allow_patterns, **kwargs):
        asked.append((repository, revision, allow_patterns))
        for name in allow_patterns:
            if (tmp_path / name).exists():
                shutil.copy(tmp_path / name, snapshot)
        return str(snapshot)

    expected = write(tmp_path)
    shard(tmp_path)
    (snapshot := tmp_path / "snapshot").mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = load("someone/model", revision="v2")
    assert relative_error(logits(model), expected) < 1e-5
    assert model.name_or_path == "someone/model"
    (_, revision, configs), (_, commit, shards) = asked
    assert (revision, commit) == ("v2", snapshot.name)
    assert all(name.endswith(".json") for name in configs)
    assert shards == [f"model-{i}.safetensors" for i in range(3)]


def test_a_model_that_transformers_cached_loads_offline(tmp_path, monkeypatch):
    """Such a cache has the files, but no listing of the commit."""
    repository, commit = tmp_path / "models--someone--model", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    expected = write(snapshot)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for revision in (None, commit):
        assert relative_error(logits(load("someone/model", revision=revision)), expected) < 1e-5


def test_formats_come_from_the_tensors_when_there_is_no_config(tmp_path):
    for layout in ("modelopt_fp8", "ct_fp8_channel", "fine_block", "ct_mxfp8", "ct_nvfp4"):
        expected = write(tmp_path, layout)
        edit_config(tmp_path, lambda config: config.pop("quantization_config"))
        model = load(tmp_path)
        assert {m.format for m in packed_layers(model).values()} == {LAYOUTS[layout][0]}
        assert relative_error(logits(model), expected) < 1e-5


def test_a_router_in_the_skip_list_does_not_hide_the_scales_of_gate_proj(tmp_path):
    expected = write(tmp_path, "fine_block")
    skip = {"modules_to_not_convert": ["model.layers.0.mlp.gate"]}
    edit_config(tmp_path, lambda config: config["quantization_config"].update(skip))
    model = load(tmp_path)
    assert model.model.layers[0].mlp.gate_proj.input_scheme == "fp8_group"
    assert relative_error(logits(model), expected) < 1e-5


def test_experts_that_calibration_never_reached(tmp_path, caplog):
    def uncalibrate(tensors):
        del tensors[f"{EXPERTS}.1.up_proj.input_scale"]
        tensors[f"{EXPERTS}.2.down_proj.input_scale"].fill_(0)
        tensors[f"{EXPERTS}.3.down_proj.input_scale"].fill_(1e-42)

    expected = write(tmp_path, family="qwen2_moe")
    edit_tensors(tmp_path, uncalibrate)
    model = load(tmp_path)
    assert "experts 1, 2, 3" in caplog.text
    assert model.get_submodule(EXPERTS).down_proj.input_scheme == "16bit"
    assert relative_error(logits(model), expected) < 1e-5
    with pytest.raises(fp4pass.Error, match="no usable input scale for experts 1, 2, 3"):
        load(tmp_path, activations="checkpoint")


def test_options_stay_with_the_model(tmp_path):
    expected = write(tmp_path, family="mixtral")
    model = load(tmp_path, activations="checkpoint", allowed_backends=["reference"])
    assert relative_error(logits(model), expected) > 0.01
    layers = fp4pass.explain(model, IDS).to_dict()["layers"]
    assert {layer["choices"][0]["activations"] for layer in layers} == {"fp4"}


def test_the_generation_config_is_read(tmp_path):
    write(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 5]}))
    assert load(tmp_path).generation_config.eos_token_id == [3, 5]


@pytest.mark.parametrize(
    ("stored", "arch", "chosen"),
    [
        (torch.bfloat16, "sm75", torch.float16),
        (torch.float32, "sm90", torch.bfloat16),
        (torch.float16, "sm90", torch.float16),
        (None, "sm80", torch.bfloat16),
        (torch.float32, "cpu", torch.float32),
    ],
)
def test_the_default_dtype_is_one_that_the_kernels_take(stored, arch, chosen):
    config = transformers.PreTrainedConfig(dtype=stored)
    assert rehearsal.dtype(None, config.dtype, arch_named(arch)) == chosen


@pytest.mark.quick
@pytest.mark.parametrize("device", DEVICES)
def test_generate_compiles_experts_with_their_own_activation(tmp_path, device):
    # Every token takes every expert, so that rounding cannot change the routing.
    expected = write(tmp_path, family="mixtral", hidden_act="gelu_10", num_experts_per_tok=4)
    dtype, bound = (torch.float32, 1e-4) if device == "cpu" else (torch.float16, 0.03)
    model = fp4pass.load(tmp_path, device, dtype, activations="16bit")
    assert relative_error(decoded_logits(model, IDS, 4), expected[:, 3:-1]) < bound


@pytest.mark.quick
def test_copies_and_casts_keep_the_packed_weights_exact(tmp_path):
    expected = write(tmp_path, family="mixtral", hidden_act="gelu_10")
    model = load(tmp_path)
    torch.save(model, tmp_path / "model.pt")
    for twin in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert relative_error(logits(twin), expected) < 1e-5
    before = {name: b.clone() for name, b in model.named_buffers() if "_proj" in name}
    assert model.half().to(torch.bfloat16).float().dtype == torch.float32
    for name, buffer in before.items():
        after = model.get_buffer(name)
        assert after.dtype == buffer.dtype
        assert torch.equal(after.float(), buffer.float())


def test_load_state_dict_after_compiling(tmp_path):
    write(tmp_path / "old", family="mixtral")
    expected = write(tmp_path / "new", family="mixtral")
    model = load(tmp_path / "old")
    model.compile(backend="fp4pass", fullgraph=True)
    assert relative_error(logits(model), expected) > 0.5
    model.load_state_dict(load(tmp_path / "new").state_dict())
    assert relative_error(logits(model), expected) < 1e-4


_PEAK = """
import re, sys, fp4pass
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
assert "transformers" not in sys.modules
fp4pass.load(sys.argv[1], "cpu")  # pays for the imports
before = peak()
model = fp4pass.load(sys.argv[2], "cpu")
print(peak() - before)
"""


def write_large_experts(folder):
    """100 MiB, nearly all in one block of experts. Returns the size of the file."""
    write(folder, "ct_mxfp4", "mixtral", num_local_experts=8)
    width = 50 << 10

    def widen(tensors):
        for name, tensor in tensors.items():
            if ".experts." in name:
                rows, columns = tensor.shape
                shape = (rows, columns * width // 96) if "w2" in name else (width, columns)
                tensors[name] = torch.full(shape, 120, dtype=torch.uint8)

    edit_tensors(folder, widen)
    edit_config(folder, lambda config: config.update(intermediate_size=width))
    return (folder / "model.safetensors").stat().st_size


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_host_memory_is_near_the_checkpoints_size(tmp_path):
    write(tmp_path / "small", "ct_mxfp4", "mixtral")
    size = write_large_experts(tmp_path / "large")
    command = [sys.executable, "-c", _PEAK, tmp_path / "small", tmp_path / "large"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert 0.8 * size < int(result.stdout) < 1.25 * size


@pytest.mark.gpu
def test_peak_gpu_memory_is_near_the_checkpoints_size(tmp_path):
    size = write_large_experts(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = fp4pass.load(tmp_path)
    assert model.device.type == "cuda"
    assert torch.cuda.max_memory_allocated() - before < 1.25 * size
    assert resident_bytes(model) < 1.05 * size


def test_stray_safetensors_are_not_read(tmp_path):
    expected = write(tmp_path)
    save_file({"lm_head.weight": torch.zeros(64, 160)}, tmp_path / "consolidated.safetensors")
    assert relative_error(logits(load(tmp_path)), expected) < 1e-5
