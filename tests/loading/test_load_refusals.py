"""Damaged, foreign and hostile checkpoints: each is refused with its cause."""

import json
import os
import re
import shutil
import time

import huggingface_hub
import pytest
import torch

import fp4pass
from fp4pass.loading import patterns
from tests.support.checkpoints import ct_group, edit_config, edit_tensors, shard, write

Q = "model.layers.0.self_attn.q_proj"
EXPERTS = "model.layers.0.mlp.experts"
UP = f"{EXPERTS}.2.up_proj"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, family="qwen2_moe")
    return tmp_path


def refused(source, *words, device="cpu", **options):
    with pytest.raises(fp4pass.Error, match=".*".join(map(re.escape, words))):
        fp4pass.load(source, device, **options)


def drop(*prefixes):
    def change(tensors):
        for name in [name for name in tensors if f"{name}$".startswith(prefixes)]:
            del tensors[name]

    return change


def put(name, tensor):
    return lambda tensors: tensors.update({name: tensor})


def alter(name, function):
    return lambda tensors: tensors.update({name: function(tensors[name])})


def nan(tensor):
    return torch.full(tensor.shape, torch.nan).to(tensor.dtype)


NVFP4_FAULTS = {
    "no scale": (drop(f"{Q}.weight_scale$"), Q, "weight_scale is missing"),
    "no global scale": (drop(f"{Q}.weight_scale_2"), Q, "weight_scale_2", "missing"),
    "no input scale": (drop(f"{Q}.input_scale"), Q, "input_scale", "missing"),
    "no scales at all": (drop(f"{Q}.weight_", f"{Q}.input"), f"{Q}.weight is torch.uint8"),
    "no weight": (drop(f"{Q}.weight$"), Q, "weight is missing"),
    "no bias": (drop(f"{Q}.bias"), Q, "bias is missing"),
    "no layer": (drop(Q), "missing", Q),
    "no norm": (drop("model.norm"), "missing model.norm.weight"),
    "no head": (drop("lm_head"), "missing lm_head.weight"),
    "no expert": (drop(f"{EXPERTS}.2."), EXPERTS, "expert 2 is missing"),
    "no expert's scale": (drop(f"{UP}.weight_scale_2"), f"{UP}.weight_scale_2 is missing"),
    "short pre-scale": (put(f"{Q}.pre_quant_scale", torch.ones(16)), Q, "pre_quant_scale", "[160]"),
    "NaN pre-scale": (put(f"{Q}.pre_quant_scale", nan(torch.ones(160))), Q, "NaN"),
    "two scales": (put(f"{Q}.weight_scale_inv", torch.ones(1)), Q, "both", "weight_scale_inv"),
    "extra bias": (put(f"{Q[:-6]}o_proj.bias", torch.ones(160)), "o_proj", "there is a bias"),
    "extra tensor": (put("model.layers.7.x", torch.ones(1)), "no place for model.layers.7.x"),
    "extra expert": (put(f"{EXPERTS}.4.up_proj.weight", torch.ones(1)), "no place", "experts.4"),
    "scale on a norm": (put("model.norm.weight_scale", torch.ones(1)), "model.norm.weight_scale"),
    "short scale": (alter(f"{Q}.weight_scale", lambda t: t[:, 1:]), Q, "[64, 9]", "[64, 10]"),
    "transposed scale": (alter(f"{Q}.weight_scale", lambda t: t.T), Q, "[10, 64]"),
    "short weight": (alter(f"{Q}.weight", lambda t: t[1:]), Q, "[63, 80]", "[64, 80]"),
    "short norm": (alter("model.norm.weight", lambda t: t[:1]), "model.norm.weight", "[1]"),
    "short expert": (alter(f"{UP}.weight_scale", lambda t: t[:1]), f"{UP}.weight_scale", "[1, 10]"),
    "NaN scale": (alter(f"{Q}.weight_scale", nan), Q, "NaN"),
    "NaN global scale": (alter(f"{Q}.weight_scale_2", nan), Q, "weight_scale_2 holds NaN"),
    "NaN in an expert": (alter(f"{UP}.weight_scale", nan), UP, "NaN"),
    "zero global scale": (alter(f"{UP}.weight_scale_2", torch.zeros_like), UP, "zero"),
    "integer weight": (alter(f"{Q}.weight", lambda t: t.int()), Q, "torch.int32"),
    "scale as bytes": (alter(f"{Q}.weight_scale", lambda t: t.view(torch.uint8)), Q, "not E4M3"),
    "terminal codes": (put("\x1b[2J", torch.ones(1)), "control characters", r"\x1b[2J"),
}


@pytest.mark.parametrize("fault", NVFP4_FAULTS)
def test_damaged_tensors(folder, fault):
    change, *words = NVFP4_FAULTS[fault]
    edit_tensors(folder, change)
    refused(folder, *words)


@pytest.mark.parametrize(
    ("layout", "change", "words"),
    [
        ("modelopt_fp8", drop(f"{Q}.weight_", f"{Q}.input"), "weight_scale is missing"),
        ("modelopt_fp8", put(f"{Q}.weight_scale_2", torch.ones(())), "weight_scale_2 is extra"),
        ("modelopt_fp8", alter(f"{Q}.weight", lambda t: t.bfloat16()), "is torch.bfloat16"),
        ("fine_block", alter(f"{Q}.weight_scale_inv", lambda t: t[:, :1]), "needs [1, 2]"),
        ("ct_fp8_channel", alter(f"{Q}.weight_scale", lambda t: t[:1]), "needs [64]"),
        ("ct_nvfp4", alter(f"{Q}.weight_global_scale", lambda t: t / 0), "infinity"),
        ("ct_nvfp4", alter(f"{Q}.weight_global_scale", lambda t: t * 0), "zero"),
        ("ct_fp8", put(f"{Q}.weight_zero_point", torch.ones(1)), "weight_zero_point"),
    ],
)
def test_damage_in_other_layouts(tmp_path, layout, change, words):
    write(tmp_path, layout)
    edit_tensors(tmp_path, change)
    refused(tmp_path, Q, words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (drop(f"{EXPERTS}.down_proj_scales"), "down_proj_blocks: weight_scale is missing"),
        (drop(f"{EXPERTS}.down_proj_bias"), "bias is missing"),
        (alter(f"{EXPERTS}.gate_up_proj_scales", lambda t: t[:, :-2]), "scale has shape"),
        (alter(f"{EXPERTS}.gate_up_proj_blocks", lambda t: t.flatten()), "not a stack of experts"),
        (alter(f"{EXPERTS}.down_proj_scales", lambda t: t | 255), "NaN"),
    ],
)
def test_damaged_stacks(tmp_path, change, words):
    write(tmp_path, "stacked_mxfp4", "gpt_oss")
    edit_tensors(tmp_path, change)
    refused(tmp_path, EXPERTS, words)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (drop(UP), "could not load the unquantized weights"),
        (drop(f"{EXPERTS}.3."), "the shape [3,"),
    ],
)
def test_unquantized_experts_with_one_missing(tmp_path, change, words):
    write(tmp_path, family="qwen2_moe", layers="self_attn.*_proj")
    edit_tensors(tmp_path, change)
    refused(tmp_path, words)


def test_a_width_that_cuts_a_scale_block(tmp_path):
    def narrow(tensors):
        for name in ("gate_proj", "up_proj"):
            for leaf in ("weight", "weight_scale"):
                tensors[f"{mlp}.{name}.{leaf}"] = tensors[f"{mlp}.{name}.{leaf}"][:232]
        tensors[f"{down}.weight"] = tensors[f"{down}.weight"][:, :116]
        tensors[f"{down}.weight_scale"] = tensors[f"{down}.weight_scale"][:, :14]

    mlp, down = "model.layers.0.mlp", "model.layers.0.mlp.down_proj"
    write(tmp_path, intermediate_size=240)
    edit_tensors(tmp_path, narrow)
    edit_config(tmp_path, lambda config: config.update(intermediate_size=232))
    refused(tmp_path, down, "K=232", "block of 16")


def _ct(weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("quantization", "words"),
    [
        ({"quant_method": "gptq"}, "'gptq' is not supported"),
        ({"load_in_4bit": True}, "quant_method"),
        ("fp8", "must be an object"),
        ({"quant_method": "modelopt"}, "no quant_algo"),
        ({"quant_algo": "INT4_AWQ"}, "'INT4_AWQ' is not supported"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        ({"quant_algo": "NVFP4", "ignore": "lm_head"}, "must be of type list"),
        ({"quant_algo": "NVFP4", "ignore": [3]}, "not a name"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {Q: {"quant_algo": "INT8"}}},
            "INT8",
        ),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "[64, 64]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (_ct(ct_group(4, "group", group_size=128, type="int")), "int4 per group 128"),
        (_ct(ct_group(8, "channel", symmetric=False)), "asymmetric"),
        (_ct(ct_group(8, "tensor")) | {"transform_config": {"r1": {}}}, "transform_config"),
        (_ct(ct_group(8, "tensor")) | {"sparsity_config": {"format": "2:4"}}, "sparsity_config"),
        (_ct(ct_group(8, "tensor")) | {"ignore": ["re:("]}, "not a valid regular expression"),
        (_ct(ct_group(8, "tensor")) | {"ignore": ["re:((a{999}){999}){999}"]}, "repeats"),
    ],
)
def test_schemes_that_are_not_supported(folder, quantization, words):
    edit_config(folder, lambda config: config.update(quantization_config=quantization))
    refused(folder, words)


def test_two_modelopt_configs_that_disagree(folder):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    refused(folder, "disagree", "FP8", "NVFP4")


def test_a_regular_expression_that_never_ends(folder, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.2)
    hostile = {"ignore": [r"re:((.|.|.)+)+(?<=x)\1"]}
    edit_config(folder, lambda config: config["quantization_config"].update(hostile))
    start = time.process_time()
    refused(folder, "over the limit of 0.2 s")
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"num_hidden_layers": 10**9}, "over the limit of 1024"),
        ({"text_config": {"num_experts": 10**9}}, "over the limit of 16384"),
        ({"num_hidden_layers": 2, "layer_types": None}, "missing model.layers.1"),
        ({"vocab_size": 10**12}, "needs [1000000000000, 160]"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": None}, "no model_type"),
        ({"notes": "x" * (17 << 20)}, "larger than the limit of 16 MiB"),
    ],
)
def test_bad_values_in_the_config(folder, fields, words):
    edit_config(folder, lambda config: config.update(fields))
    refused(folder, words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "cannot be read as JSON"),
        (b'{"a": "\xe9"}', "cannot be read as JSON"),
        (b"[]", "must hold a JSON object"),
        (b'{"a": 1, "a": 2}', "'a' is given twice"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "deeper than the limit"),
        (b"[" * 100_000, "deeper than the limit"),
    ],
    ids=range(6),
)
def test_a_config_that_is_not_one(folder, text, words):
    (folder / "config.json").write_bytes(text)
    refused(folder, "config.json", words)


@pytest.mark.quick
def test_a_checkpoint_cannot_bring_code(folder):
    (folder / "own.py").write_text("raise SystemExit('this ran')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    code |= {"_attn_implementation_internal": "own", "attn_implementation": "own"}
    edit_config(folder, lambda config: config.update(code))
    assert fp4pass.load(folder, "cpu").config._attn_implementation == "sdpa"
    edit_config(folder, lambda config: config.update(model_type="own", architectures=["Own"]))
    refused(folder, "model_type 'own'", "never run")


def test_only_safetensors_are_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "only safetensors")


@pytest.mark.parametrize("keep", [0, 20, -1])
def test_a_truncated_shard(folder, keep):
    shard(folder)
    file = folder / "model-1.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    refused(folder, "model-1.safetensors is truncated")


def test_a_missing_shard(folder):
    shard(folder)
    (folder / "model-1.safetensors").unlink()
    refused(folder, "model-1.safetensors is missing")
    os.mkfifo(folder / "model-1.safetensors")  # opening it would block
    refused(folder, "model-1.safetensors is missing")


def test_an_index_that_is_wrong(folder):
    shard(folder)
    edit_config(folder, lambda i: i["weight_map"].update(ghost="model-0.safetensors"), INDEX)
    refused(folder, "'ghost' in model-0.safetensors")
    (folder / INDEX).write_text("{}")
    refused(folder, "weight_map")


@pytest.mark.parametrize("absolute", [False, True])
def test_a_shard_outside_the_folder(folder, absolute):
    inner = folder / "inner"
    inner.mkdir()
    shutil.copy(folder / "config.json", inner)
    path = str(folder / "model.safetensors") if absolute else "../model.safetensors"
    (inner / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": path}}))
    refused(inner, "outside the checkpoint's folder")


def test_bad_arguments(folder, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    refused("someone/model", "could not be fetched from the Hub: no route")
    refused(folder / "absent", "there is no folder")
    refused(folder / "config.json", "is a file")
    refused(folder.parent, "has no config.json")
    refused(folder, "revision is for Hub models", revision="main")
    refused(folder, "dtype must be one of", dtype=torch.int8)
    refused(folder, "device must be", device="gpu")
    refused(folder, "no device cuda:99", device="cuda:99")
    refused(folder, "did you mean 'activations'", activation="16bit")
    refused(folder, "give them to torch.compile", mode="reduce-overhead")
    refused(folder, Q, "no allowed backend", "needs a GPU", allowed_backends=["triton"])
