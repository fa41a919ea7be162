"""Language models as engines: really built, and their networks evaluated through the cache."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.export import Dim
from typer.testing import CliRunner

import fp4pass
from fp4pass import cli
from fp4pass.integrations import linear_attention
from fp4pass.tensorrt import compat
from tests.support import tensorrt_evaluator as evaluator
from tests.support.checkpoints import tiny_model
from tests.support.families import tiny_family
from tests.support.helpers import SHARED, needs_shared, relative_error
from tests.support.tensorrt_helpers import evaluate, needs_tensorrt, record_builds

pytestmark = needs_tensorrt

ROUNDED, PLAIN = "logits_with_activation_quant", "logits_weight_only"
SHORT = "--max-tokens 16 --activations 16bit"
# Where inputs are quantized, only float32 is a tight check: 16-bit noise moves them a whole step.
MODELS = [
    ("modelopt_nvfp4_llama", "sm120", "float32", "", ROUNDED),
    ("modelopt_nvfp4_llama", "sm89", "bfloat16", "", PLAIN),
    ("modelopt_fp8_qwen3", "sm120", "float32", "", ROUNDED),
    ("modelopt_fp8_qwen3", "sm89", "float32", "--static-cache", ROUNDED),
    ("modelopt_nvfp4_qwen3_moe", "sm120", "float32", "--activations checkpoint", ROUNDED),
    ("modelopt_nvfp4_qwen3_moe", "sm89", "bfloat16", "", PLAIN),
    ("gpt_oss_mxfp4", "sm120", "bfloat16", "--static-cache", PLAIN),
    ("gpt_oss_mxfp4", "sm89", "float32", "", PLAIN),
    ("modelopt_mixed_qwen3_5", "sm120", "float32", SHORT, PLAIN),
    ("modelopt_mixed_qwen3_5", "sm89", "bfloat16", f"{SHORT} --static-cache", PLAIN),
    ("modelopt_nvfp4_qwen3_5_moe", "sm120", "bfloat16", f"{SHORT} --static-cache", PLAIN),
    ("modelopt_nvfp4_qwen3_5_moe", "sm89", "float32", SHORT, PLAIN),
]
# As release 0.1.0 wrote them for modelopt_mixed_qwen3_5.
ONE_TOKEN = [
    ("input_ids", "int64", ["batch", 1], [1, 1], [4, 1]),
    ("attention_mask", "int64", ["batch", "cached + 1"], [1, 1], [4, 4097]),
    ("position_ids", "int64", ["batch", 1], [1, 1], [4, 1]),
    ("past_key_values.0.conv_state", "float32", ["batch", 256, 4], [1, 256, 4], [4, 256, 4]),
    (
        "past_key_values.0.recurrent_state",
        "float32",
        ["batch", 4, 32, 32],
        [1, 4, 32, 32],
        [4, 4, 32, 32],
    ),
    (
        "past_key_values.1.key",
        "float32",
        ["batch", 2, "cached", 32],
        [1, 2, 0, 32],
        [4, 2, 4096, 32],
    ),
    (
        "past_key_values.1.value",
        "float32",
        ["batch", 2, "cached", 32],
        [1, 2, 0, 32],
        [4, 2, 4096, 32],
    ),
    ("logits", "float32", ["batch", 1, 256]),
    ("present.0.conv_state", "float32", ["batch", 256, 4]),
    ("present.0.recurrent_state", "float32", ["batch", 4, 32, 32]),
    ("present.1.key", "float32", ["batch", 2, "cached + tokens", 32]),
    ("present.1.value", "float32", ["batch", 2, "cached + tokens", 32]),
]


def kinds_of_layer(definition):
    return {kind for kind, _ in evaluator.layers(compat.tensorrt(), definition.network)}


def decode(definition, ids, mask, stops):
    """The logits for `ids`, fed in pieces through the cache, which starts empty."""
    slots = definition.program.inputs[3:]
    past = [torch.zeros(len(ids), *slot.min_shape[1:], dtype=slot.dtype) for slot in slots]
    positions, pieces = (mask.cumsum(1) - 1).clamp(min=0), []
    for start, stop in zip((0, *stops), stops, strict=False):
        step = (ids[:, start:stop], mask[:, :stop], positions[:, start:stop])
        logits, *past = evaluate(definition, *step, *past)
        pieces.append(logits)
    return torch.cat(pieces, 1)


@needs_shared
@pytest.mark.parametrize(("name", "target", "dtype", "options", "key"), MODELS)
def test_whole_checkpoints(name, target, dtype, options, key, tmp_path, monkeypatch):
    folder, path = SHARED / "checkpoints" / name, tmp_path / "model.engine"
    built = record_builds(monkeypatch)
    arguments = [str(folder), "--target", target, "-o", str(path), "--dtype", dtype]
    arguments += options.split()
    result = CliRunner().invoke(cli.app, ["export", *arguments], catch_exceptions=False)
    assert f"Building for {target}" in result.output and f"Wrote {path}" in result.output
    ((plan, definition),) = built
    assert path.read_bytes() == plan
    kinds, has_sinks = kinds_of_layer(definition), name.startswith("gpt_oss")
    assert ("KV_CACHE_UPDATE" in kinds) == ("--static-cache" in options)
    assert ("ATTENTION_INPUT" not in kinds) == ("plain matmuls" in result.output) == has_sinks

    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"]
    logits = decode(definition, ids, torch.ones_like(ids), (11, 12, 13, 16))
    errors = (logits - expected[key]).norm(dim=-1) / expected[key].norm(dim=-1)
    # The median, since one input that rounds the other way moves a whole token.
    assert errors.median() < (1e-5 if dtype == "float32" else 0.015)
    assert (key, dtype) != (PLAIN, "float32") or errors.max() < 1e-5


@needs_shared
def test_an_engine_of_one_token_keeps_the_inputs_and_outputs_of_release_0_1(tmp_path, monkeypatch):
    folder, built = SHARED / "checkpoints/modelopt_mixed_qwen3_5", record_builds(monkeypatch)
    model = fp4pass.load(folder, "cpu", torch.float32, activations="16bit")
    fp4pass.export_tensorrt(model, (), tmp_path / "e", max_tokens=1)
    stored = json.loads((tmp_path / "e.json").read_text())
    assert stored["manifest_version"] == 1
    assert [tuple(b.values()) for b in stored["inputs"] + stored["outputs"]] == ONE_TOKEN
    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"][:, :6]
    logits = decode(built[0][1], ids, torch.ones_like(ids), range(1, 7))
    assert relative_error(logits, expected[PLAIN][:, :6]) < 1e-5


def test_a_language_model_takes_padding_and_any_size(tmp_path, monkeypatch):
    from transformers import MistralConfig, MistralForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 50, "sliding_window": 4}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = fp4pass.quantize(MistralForCausalLM(MistralConfig(**sizes, **heads)).eval(), "mxfp4")
    built, ids = record_builds(monkeypatch), torch.randint(50, (3, 9))
    dims = {"input_ids": {0: Dim("batch", max=6), 1: Dim("tokens", max=32)}}
    fp4pass.export_tensorrt(model, (ids,), tmp_path / "lm", "sm86", dims, max_cache=100)
    assert model.config._attn_implementation == "sdpa"

    inputs = json.loads((tmp_path / "lm.json").read_text())["inputs"]
    assert [(b["name"], b["shape"], b["min_shape"], b["max_shape"]) for b in inputs] == [
        ("input_ids", ["batch", "tokens"], [1, 1], [6, 32]),
        ("attention_mask", ["batch", "cached + tokens"], [1, 1], [6, 132]),
        ("position_ids", ["batch", "tokens"], [1, 1], [6, 32]),
        ("past_key_values.0.key", ["batch", 1, "cached", 32], [1, 1, 0, 32], [6, 1, 100, 32]),
        ("past_key_values.0.value", ["batch", 1, "cached", 32], [1, 1, 0, 32], [6, 1, 100, 32]),
    ]
    definition, mask = built[0][1], torch.ones_like(ids)
    mask[1, :3] = 0
    padded = decode(definition, ids, mask, (5, 6, 9))
    assert relative_error(padded[0], model(ids[:1]).logits[0]) < 1e-5
    assert relative_error(padded[1, 3:], model(ids[1:2, 3:]).logits[0]) < 1e-5
    one_by_one = decode(definition, ids[:1], mask[:1], (1, 2, 3))
    assert relative_error(one_by_one, padded[:1, :3]) < 1e-5


@pytest.mark.parametrize("static_cache", [False, True])
def test_linear_attention_takes_padding_and_prompts_of_several_chunks(
    static_cache, tmp_path, monkeypatch
):
    model, ids = tiny_model("qwen3_5_text"), torch.randint(50, (2, 140))
    built, mask = record_builds(monkeypatch), torch.ones_like(ids)
    limits = {"max_tokens": 130, "max_cache": 140, "static_cache": static_cache}
    fp4pass.export_tensorrt(model, (), tmp_path / "e", **limits)
    assert not any(map(linear_attention.is_bound, model.modules()))
    mask[1, :5] = 0
    logits = decode(built[0][1], ids, mask, (130, 131, 133, 140))
    assert relative_error(logits[0], model(ids[:1]).logits[0]) < 1e-5
    assert relative_error(logits[1, 5:], model(ids[1:, 5:]).logits[0]) < 1e-5


@pytest.mark.parametrize("family", ["afmoe", "gemma2", "gpt2"])
def test_other_spellings_of_attention_and_routing(family, tmp_path, monkeypatch):
    """A view of the result and a router that gathers; a soft cap; heads counted by a -1."""
    model, ids = tiny_family(family), torch.randint(5, 50, (2, 8))
    if family != "gpt2":
        fp4pass.quantize(model, "fp8_channel")
    built = record_builds(monkeypatch)
    report = fp4pass.export_tensorrt(model, (), tmp_path / "e", max_tokens=8, max_cache=8)
    assert ("it takes softcap" in str(report)) == (family == "gemma2")
    logits = decode(built[0][1], ids, torch.ones_like(ids), (5, 6, 8))
    assert relative_error(logits, model(ids).logits) < 1e-5


def test_other_linear_attention_needs_an_engine_of_one_token(tmp_path, monkeypatch):
    monkeypatch.setattr(linear_attention, "bind", lambda model: None)
    with pytest.raises(fp4pass.Error, match=r"layer 0 is linear_attention.*max_tokens=1"):
        fp4pass.export_tensorrt(tiny_model("qwen3_5_text"), (), tmp_path / "e")


def test_a_tensorrt_without_attention_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "has_attention_layers", lambda: False)
    model, built = tiny_model("llama"), record_builds(monkeypatch)
    with pytest.raises(fp4pass.Error, match="static_cache needs a TensorRT with"):
        fp4pass.export_tensorrt(model, (), tmp_path / "e", static_cache=True)
    assert "this TensorRT is too old" in str(fp4pass.export_tensorrt(model, (), tmp_path / "e"))
    assert "ATTENTION_INPUT" not in kinds_of_layer(built[0][1])


def test_turing_gets_a_language_model_without_a_float32_gemm(tmp_path, monkeypatch):
    """RoPE's angles are a float32 matmul in the model's code."""
    model, ids = fp4pass.quantize(tiny_model("llama"), "fp8_channel"), torch.randint(50, (1, 6))
    expected, built = model(ids).logits, record_builds(monkeypatch)
    with pytest.raises(fp4pass.Error, match="float32 GEMM"):
        fp4pass.export_tensorrt(model, (), tmp_path / "e", "sm75")
    fp4pass.export_tensorrt(model.half(), (), tmp_path / "e", "sm75")
    assert relative_error(decode(built[0][1], ids, torch.ones_like(ids), (4, 6)), expected) < 5e-3
