"""`fp4pass plan`, and the reading of configs."""

import json
import os
import subprocess
import sys
import time
from collections import Counter

import pytest
from typer.testing import CliRunner

import fp4pass
from fp4pass.cli import app
from fp4pass.loading.patterns import Patterns
from fp4pass.lowering import cards
from tests.support.checkpoints import (
    IDS,
    LAYOUTS,
    ct_group,
    edit_config,
    packed_layers,
    resident_bytes,
    write,
)
from tests.support.helpers import SHARED, needs_shared

MLP = "model.layers.0.mlp"


def plan(folder, *arguments, target="sm90"):
    command = ["plan", str(folder), "--json", "--assume-installed", "--target", target, *arguments]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


def declared(folder):
    """Each layer's format, and the precision that the config gives its activations."""
    layers = plan(folder, "--activations", "checkpoint")["layers"]
    return {row["name"]: (row["format"], row["choices"][-1]["activations"]) for row in layers}


def config_only(folder, quantization=None, *args, **kwargs):
    write(folder, *args, **kwargs)
    (folder / "model.safetensors").unlink()
    if quantization is not None:
        edit_config(folder, lambda config: config.update(quantization_config=quantization))
    return folder


@pytest.mark.parametrize(
    ("layout", "family", "settings"),
    [
        *((layout, "qwen2_moe", {}) for layout in LAYOUTS if layout != "stacked_mxfp4"),
        pytest.param("stacked_mxfp4", "gpt_oss", {}, marks=pytest.mark.quick),
        pytest.param("ct_nvfp4", "mixtral", {"hidden_act": "relu"}, marks=pytest.mark.quick),
        ("modelopt_nvfp4", "nemotron_h", {}),
    ],
)
def test_the_plan_is_what_tracing_the_loaded_model_gives(tmp_path, layout, family, settings):
    write(tmp_path, layout, family, **settings)
    edit_config(tmp_path, lambda config: config.update(dtype="bfloat16", use_cache=False))
    where = {"target": "sm120", "assume_installed": True}
    model = fp4pass.load(tmp_path, "cpu", activations="checkpoint", **where)
    traced = fp4pass.explain(model, IDS, **where).to_dict()
    from_weights = plan(tmp_path, "--activations", "checkpoint", target="sm120")
    (tmp_path / "model.safetensors").unlink()
    assert plan(tmp_path, "--activations", "checkpoint", target="sm120") == from_weights
    assert sorted(from_weights["layers"], key=str) == sorted(traced["layers"], key=str)


def test_options_reach_the_choice(tmp_path):
    config_only(tmp_path)
    report = plan(tmp_path, "--allowed-backends", "triton", target="T4")
    assert report["target"] == "sm75"
    assert {c["backend"] for layer in report["layers"] for c in layer["choices"]} == {"triton"}
    assert [layer["name"] for layer in report["skipped"]] == ["lm_head"]
    with pytest.raises(fp4pass.Error, match=r"q_proj: no allowed backend.*sm75"):
        plan(tmp_path, "--allowed-backends", "direct", target="sm75")


def test_a_skip_entry_matches_whole_parts_of_a_name(tmp_path):
    skip = Patterns(["model.layers.1.mlp.gate"])
    asked = ("gate", "gate_proj", "gate_up_proj")
    assert [name for name in asked if skip.find([f"model.layers.1.mlp.{name}"])] == ["gate"]
    fp8 = {"quant_method": "fp8", "modules_to_not_convert": [f"{MLP}.gate", "layers.*.self_attn"]}
    layers = declared(config_only(tmp_path, fp8))
    assert sorted(layers) == [f"{MLP}.down_proj", f"{MLP}.gate_proj", f"{MLP}.up_proj"]


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", "model."])
def test_mixed_precision_under_any_prefix(tmp_path, prefix):
    listed = {
        f"{prefix}layers.0.mlp.down_proj": {"quant_algo": "W4A16_NVFP4"},
        f"{prefix}layers.0.self_attn.o_proj": {"quant_algo": "FP8"},
        "lm_head": {"quant_algo": "W4A16_NVFP4"},
    }
    config_only(tmp_path, {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed})
    assert declared(tmp_path) == {
        "model.layers.0.self_attn.o_proj": ("fp8_tensor", "fp8"),
        f"{MLP}.down_proj": ("nvfp4", "16bit"),
        "lm_head": ("nvfp4", "16bit"),
    }
    nvfp4 = [row for row in plan(tmp_path, target="sm100")["layers"] if row["format"] == "nvfp4"]
    assert {choice["activations"] for row in nvfp4 for choice in row["choices"]} == {"16bit"}


def test_a_target_by_name_beats_a_pattern_which_beats_a_class(tmp_path):
    groups = {
        "a": {"targets": ["Linear"], "weights": ct_group(8, "tensor")},
        "b": {"targets": ["re:.*mlp"], "weights": ct_group(8, "channel")},
        "c": {"targets": [f"{MLP}.up_proj"], "weights": ct_group(4, "group", group_size=32)},
    }
    config = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": [MLP]}
    layers = declared(config_only(tmp_path, config))
    names = ("lm_head", f"{MLP}.gate_proj", f"{MLP}.up_proj")
    assert [layers[name][0] for name in names] == ["fp8_tensor", "fp8_channel", "mxfp4"]


def test_skip_lists_use_the_names_on_disk(tmp_path):
    config = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "backbone.layers.0*"]}
    layers = declared(config_only(tmp_path, config, family="nemotron_h"))
    assert {name.split(".")[2] for name in layers} == {"1"}


_NVFP4 = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}


@pytest.mark.parametrize(
    ("fields", "side_file"),
    [
        ({}, {"quantization": _NVFP4}),
        ({"quantization_config": None}, _NVFP4),
        ({"quantization_config": {"quant_method": "modelopt_fp4"}}, {"quantization": _NVFP4}),
        ({"quantization_config": {"quantization": _NVFP4}}, None),
        (
            {"quantization_config": _NVFP4 | {"quant_method": "ModelOpt", "quant_algo": "nvfp4"}},
            None,
        ),
        ({"Quantization_Config": {"QUANT_ALGO": "NVFP4", "Ignore": ["lm_head"]}}, None),
        ({"compression_config": LAYOUTS["ct_nvfp4"][2], "model_type": "Llama"}, None),
    ],
)
def test_each_way_to_declare_a_scheme(tmp_path, fields, side_file):
    clean = declared(config_only(tmp_path))
    edit_config(tmp_path, lambda config: (config.pop("quantization_config"), config.update(fields)))
    if side_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(side_file))
    assert len(clean) == 7
    assert declared(tmp_path) == clean


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(tmp_path, encoding):
    clean, file = declared(config_only(tmp_path)), tmp_path / "config.json"
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert declared(tmp_path) == clean


# Layers of each op and format, with their activations. The counts follow from each model's shape.
PUBLIC = {
    "Qwen--Qwen3-30B-A3B-FP8": {("fp8_block", "fp8"): 48 * 5},
    "Qwen--Qwen3.5-27B": {},
    "Qwen--Qwen3.5-35B-A3B": {},
    "amd--DeepSeek-R1-0528-MXFP4-MTP-MoEFP4": {
        ("fp8_channel", "fp8"): 61 * 5,
        ("mxfp4", "fp4"): 61 * 3 + 58,
    },
    "deepseek-ai--DeepSeek-V3": {("fp8_block", "fp8"): 61 * 8 + 58},
    "nvidia--Gemma-4-26B-A4B-NVFP4": {("nvfp4", "fp4"): 30},
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": {("nvfp4", "fp4"): 23 * 3 + 17 * 2},
    "nvidia--Qwen3.6-27B-NVFP4": {("fp8_tensor", "fp8"): 208, ("nvfp4", "16bit"): 193},
    "nvidia--Qwen3.6-35B-A3B-NVFP4": {("fp8_tensor", "fp8"): 130, ("nvfp4", "16bit"): 161},
    "openai--gpt-oss-20b": {("mxfp4", "16bit"): 24},
    "openai--gpt-oss-120b": {("mxfp4", "16bit"): 36},
    "unsloth--Qwen3.8-27B-NVFP4": {("fp8_channel", "fp8"): 233, ("nvfp4", "fp4"): 168},
}


@needs_shared
@pytest.mark.parametrize("name", PUBLIC)
def test_public_configs(name):
    start = time.process_time()
    assert Counter(declared(SHARED / "configs" / name).values()) == PUBLIC[name]
    assert time.process_time() - start < 20


@needs_shared
def test_a_public_config_that_is_refused():
    with pytest.raises(
        fp4pass.Error, match="compressed-tensors checkpoint has model_type 'kimi_k3'"
    ):
        plan(SHARED / "configs" / "moonshotai--Kimi-K3")


def test_the_bytes_of_the_weights_and_of_the_cache(tmp_path):
    write(tmp_path, "stacked_mxfp4", "gpt_oss", num_hidden_layers=2, sliding_window=8)
    model, memory = fp4pass.load(tmp_path, "cpu", "bfloat16"), plan(tmp_path)["memory"]
    unknown = dict.fromkeys(("card_bytes", "fits", "max_context"))
    # One of the two layers keeps all its keys and values, which are 32 numbers of 2 bytes each.
    assert memory == {
        "weight_bytes": resident_bytes(model),
        "cache_bytes_per_token": 128,
        **unknown,
    }


@pytest.mark.parametrize(("window", "context"), [(None, 1000), (400, 1600), (4000, 1000)])
def test_the_longest_context_is_what_the_rest_of_the_card_holds(
    tmp_path, window, context, monkeypatch
):
    kinds = ["sliding_attention" if window else "full_attention", "full_attention"]
    sliding = {"layer_types": kinds, "use_sliding_window": True, "sliding_window": window}
    config_only(tmp_path, family="qwen3", num_hidden_layers=2, **sliding)
    weights = plan(tmp_path)["memory"]["weight_bytes"]
    for room, fits in ((2 * 128 * 1000 + 64, True), (-64, False)):
        card = cards.Card(round((weights + room) / 0.9), 1e9)
        monkeypatch.setattr(cards, "named", lambda name, card=card: card)
        memory = plan(tmp_path, target="h100")["memory"]
        assert (memory["fits"], memory["max_context"]) == (fits, context if fits else 0)


def test_a_token_reads_its_own_experts_and_no_table(tmp_path):
    write(tmp_path, family="mixtral")
    model, report = fp4pass.load(tmp_path, "cpu", "bfloat16"), plan(tmp_path, target="RTX 4090")
    unread = (
        resident_bytes(model.model.embed_tokens)
        + resident_bytes(model.get_submodule(f"{MLP}.experts")) // 2
    )
    read = resident_bytes(model) - unread
    assert report["speed"] == {
        "weight_bytes_per_token": read,
        "max_tokens_per_second": round(1008e9 / read, 1),
    }
    assert report["memory"]["card_bytes"] == 24 << 30
    assert report["memory"]["max_context"] == model.config.max_position_embeddings


def test_a_cache_that_cannot_be_measured_is_said_to_be_unknown(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "rwkv", "num_hidden_layers": 2}')
    report = plan(tmp_path, target="h100")
    assert (report["memory"]["fits"], report["memory"]["cache_bytes_per_token"]) == (True, None)
    assert "the cache's size is unknown" in report["hints"][0]


def test_quantize_plans_what_quantizing_gives(tmp_path):
    write(tmp_path, family="qwen2_moe")
    model = fp4pass.quantize(fp4pass.load(tmp_path / "twin", "cpu", "bfloat16"), "nvfp4")
    report = plan(tmp_path / "twin", "--quantize", "NVFP4")
    assert [layer["name"] for layer in report["layers"]] == list(packed_layers(model))
    assert report["memory"]["weight_bytes"] == resident_bytes(model)
    with pytest.raises(fp4pass.Error, match="--quantize is for 16-bit models"):
        plan(tmp_path, "--quantize", "nvfp4")


@needs_shared
def test_a_model_that_does_not_fit_is_planned_and_said_not_to():
    command = ["plan", str(SHARED / "configs/deepseek-ai--DeepSeek-V3"), "--target", "h100"]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0
    assert "does not fit in 80.00 GiB" in result.stdout
    assert f"{61 * (512 + 64) * 2 / 1024:.1f} KiB a token" in result.stdout


def test_wildcards_take_linear_time():
    skip = Patterns(
        f"model.layers.{i}.{part}*" for i in range(1000) for part in ("mlp.gate.", "q_norm")
    )
    names = [
        f"model.layers.{i}.{part}" for i in range(1000) for part in ("mlp.up", "q_proj", "q_norm")
    ]
    assert [name for name in names if skip.find([name])] == names[2::3]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line(tmp_path):
    command = [sys.executable, "-m", "fp4pass", "plan", config_only(tmp_path), "--json"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("error: [Errno 28] No space left on device\n")
    assert "Traceback" not in result.stderr


def test_nothing_bounds_the_context_of_a_recurrent_model(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba2", "num_hidden_layers": 1}')
    memory = plan(tmp_path, target="h100")["memory"]
    assert (memory["cache_bytes_per_token"], memory["fits"], memory["max_context"]) == (
        0,
        True,
        None,
    )
