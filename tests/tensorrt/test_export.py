"""`export_tensorrt` and `fp4pass export`, with the real builder."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim
from typer.testing import CliRunner

import fp4pass
from fp4pass import cli
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import arch_named
from fp4pass.tensorrt import compat, support
from tests.support.helpers import SHARED, needs_shared, random_weight, relative_error
from tests.support.tensorrt_evaluator import E2M1
from tests.support.tensorrt_helpers import define, evaluate, needs_tensorrt, record_builds

# Where inputs are quantized, only float32 is a tight check: 16-bit noise moves them a whole step.
MODELS = [
    ("modelopt_nvfp4_llama", "sm120", "float32", "logits_with_activation_quant"),
    ("modelopt_nvfp4_llama", "sm89", "bfloat16", "logits_weight_only"),
    ("modelopt_fp8_qwen3", "sm120", "float32", "logits_with_activation_quant"),
    ("modelopt_fp8_qwen3", "sm89", "float32", "logits_with_activation_quant"),
    ("modelopt_nvfp4_qwen3_moe", "sm120", "float32", "logits_with_activation_quant"),
    ("modelopt_nvfp4_qwen3_moe", "sm89", "bfloat16", "logits_weight_only"),
    ("gpt_oss_mxfp4", "sm120", "bfloat16", "logits_weight_only"),
    ("gpt_oss_mxfp4", "sm89", "float32", "logits_weight_only"),
]


class Apply(nn.Module):
    """A quantized layer named `proj`, inside a function of it."""

    def __init__(self, function=lambda proj, x: proj(x), **kwargs):
        super().__init__()
        self.proj = fp4pass.QuantLinear(random_weight("nvfp4", 32, 32, **kwargs))
        self.function = function

    def forward(self, x):
        return self.function(self.proj, x)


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


@needs_tensorrt
@needs_shared
@pytest.mark.parametrize(("name", "target", "dtype", "key"), MODELS)
def test_whole_checkpoints_build_and_decode(name, target, dtype, key, tmp_path, monkeypatch):
    folder, path = SHARED / "checkpoints" / name, tmp_path / "model.engine"
    built = record_builds(monkeypatch)
    arguments = [str(folder), "--target", target, "-o", str(path), "--dtype", dtype]
    result = CliRunner().invoke(cli.app, ["export", *arguments], catch_exceptions=False)
    assert f"Building for {target}" in result.output and f"Wrote {path}" in result.output
    ((plan, definition),) = built
    assert path.read_bytes() == plan

    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"]
    logits = decode(definition, ids, torch.ones_like(ids), (11, 12, 16))
    errors = (logits - expected[key]).norm(dim=-1) / expected[key].norm(dim=-1)
    # The median, since one input that rounds the other way moves a whole token.
    assert errors.median() < (1e-5 if dtype == "float32" else 0.015)


@needs_tensorrt
@needs_shared
def test_recurrent_layers_decode_a_token_at_a_time(tmp_path, monkeypatch):
    folder, built = SHARED / "checkpoints/modelopt_mixed_qwen3_5", record_builds(monkeypatch)
    model = fp4pass.load(folder, "cpu", torch.float32, activations="16bit")
    with pytest.raises(fp4pass.Error, match=r"layer 0 is linear_attention.*max_tokens=1"):
        fp4pass.export_tensorrt(model, (), tmp_path / "e")
    fp4pass.export_tensorrt(model, (), tmp_path / "e", max_tokens=1)
    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"][:, :6]
    logits = decode(built[0][1], ids, torch.ones_like(ids), range(1, 7))
    assert relative_error(logits, expected["logits_weight_only"][:, :6]) < 1e-5


@needs_tensorrt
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


def check_recognised(model, x, format):
    definition = define(model, (x,), "sm120")
    assert [layer["format"] for layer in definition.program.report.to_dict()["layers"]] == [format]
    assert relative_error(evaluate(definition, x)[0], model(x)) < 8e-3  # bfloat16


@needs_tensorrt
def test_plain_torch_dequantization_is_recognised():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            weight = random_weight("mxfp4", 32, 64)
            for name, tensor in {"data": weight.data, "scale": weight.scale, "table": E2M1}.items():
                self.register_buffer(name, tensor)

        def forward(self, x):
            codes = torch.stack((self.data & 15, self.data >> 4), -1).flatten(-2)
            scales = torch.exp2(self.scale.float() - 127).repeat_interleave(32, 1)
            return x @ (self.table[codes.long()] * scales).to(x.dtype).T

    check_recognised(Plain(), torch.randn(3, 64).bfloat16(), "mxfp4")


@needs_tensorrt
def test_torchao_is_recognised():
    mx_formats = pytest.importorskip("torchao.prototype.mx_formats")
    from torchao.quantization import quantize_

    model = nn.Sequential(nn.Linear(64, 32, dtype=torch.bfloat16))
    quantize_(model, mx_formats.NVFP4WeightOnlyConfig())
    check_recognised(model, torch.randn(3, 64).bfloat16(), "nvfp4")


@needs_tensorrt
def test_outputs_that_are_inputs_repeats_or_nested():
    model = Apply(lambda proj, x: {"a": (y := proj(x), y, None), "b": x, "c": (y > 0) & (x > 0)})
    x = torch.randn(3, 32)
    first, second, same, positive = evaluate(define(model, (x,), "sm120"), x)
    assert relative_error(first, model.proj(x)) < 1e-6 and torch.equal(first, second)
    assert torch.equal(same, x) and torch.equal(positive, (first > 0) & (x > 0))


@needs_tensorrt
def test_the_report_says_what_each_layer_became(tmp_path):
    def layer(target, **options):
        model, x = Apply(input_scale=0.002), torch.randn(3, 32)
        report = fp4pass.export_tensorrt(model, (x,), tmp_path / "e", target, **options)
        (entry,) = report.to_dict()["layers"]
        (choice,) = entry["choices"]
        return entry["name"], choice["backend"], choice["activations"], list(entry["rejected"])

    assert layer("rtx5090") == ("proj", "tensorrt", "fp4", [])
    assert layer("sm120", activations="16bit") == ("proj", "tensorrt", "16bit", [])
    assert layer("sm89") == ("proj", "tensorrt-table", "16bit", ["tensorrt", "nvfp4 activations"])


@needs_tensorrt
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Apply(), {"target": "h100"}, r"not for sm90; for that, .*pip install 'torch-tensorrt>="),
        (Apply(), {"target": "cpu"}, "no TensorRT engine for cpu"),
        (Apply(), {"target": "sm75"}, "proj: TensorRT has no 4-bit type on sm75.*FP8 checkpoint"),
        (Apply(input_scheme="mxfp4"), {"activations": "checkpoint"}, "proj: .*activations='auto'"),
        (nn.Sequential(Apply(lambda p, x: p(x).lgamma())), {}, "for aten.lgamma.default in 0;"),
        (Apply(lambda p, x: p(x.add_(1))), {}, "changes x in place"),
        (Apply(lambda p, x: (p(x), 3)), {}, "one tensor or more and nothing else"),
        (Apply(lambda p, x: p(x).double()), {}, "float64"),
        (Apply(lambda p, x: p(x) if x.sum() > 0 else x), {}, "could not be traced"),
        (Apply(), {"dynamic_shapes": [{0: Dim("rows")}]}, "upper bound for axis 0 of x"),
        (Apply(), {"max_batch": 2}, "only for causal language models"),
        (Apply(), {"activations": "fp2"}, "activations must be one of"),
        (torch.relu, {}, "takes a torch.nn.Module"),
    ],
)
def test_refused_before_the_build(model, options, message, tmp_path, monkeypatch):
    built = record_builds(monkeypatch)
    with pytest.raises(fp4pass.Error, match=message):
        fp4pass.export_tensorrt(model, (torch.randn(3, 32),), tmp_path / "e", **options)
    assert not built and not list(tmp_path.iterdir())


@needs_tensorrt
def test_weights_must_be_constants(tmp_path):
    class Loose(nn.Module):
        def forward(self, x, data, scale):
            return torch.ops.fp4pass.linear(x, data, scale, None, None, None, "mxfp4", "16bit", "")

    w = random_weight("mxfp4", 32, 32)
    with pytest.raises(fp4pass.Error, match="needs constant weights"):
        fp4pass.export_tensorrt(Loose(), (torch.randn(3, 32), w.data, w.scale), tmp_path / "e")


@needs_tensorrt
def test_a_failed_build_says_why_and_keeps_the_old_engine(tmp_path, monkeypatch):
    model, x, path = Apply(), torch.randn(3, 32), tmp_path / "e"
    fp4pass.export_tensorrt(model, (x,), path, "sm89")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(support, "_refuse_native", lambda problem, arch: None)
    with pytest.raises(fp4pass.Error, match=r"(?s)could not build for sm89.*fp4"):
        fp4pass.export_tensorrt(model, (x,), path, "sm89")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@needs_tensorrt
@pytest.mark.parametrize("target", support.RTX_TARGETS)
def test_every_target_builds(target, tmp_path):
    formats = [f for f in FORMATS if FORMATS[f].bits == 8 or target != "sm75"]
    model = nn.Sequential(*(fp4pass.QuantLinear(random_weight(f, 128, 128)) for f in formats))
    report = fp4pass.export_tensorrt(model, torch.randn(3, 128).half(), tmp_path / "e", target)
    assert [layer["format"] for layer in report.to_dict()["layers"]] == formats
    assert json.loads((tmp_path / "e.json").read_text())["target"] == target


def test_plain_tensorrt_builds_for_the_gpu_at_hand():
    hopper, problem = arch_named("sm90"), Problem("linear", FORMATS["nvfp4"], 64, 64, torch.half)
    support.check_target(hopper, compat.PLAIN, hopper)
    (step,) = support.choose(problem, hopper, compat.PLAIN, "auto").steps
    assert (step.backend, step.evidence) == ("tensorrt-table", "declared")
    with pytest.raises(fp4pass.Error, match=r"only for the GPU at hand \(sm90\).*tensorrt-rtx"):
        support.check_target(arch_named("sm120"), compat.PLAIN, hopper)


@pytest.mark.quick
def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "_version", lambda distribution: None)
    model, x = Apply(), torch.randn(3, 32)
    with pytest.raises(fp4pass.Error, match="pip install 'torch-tensorrt-rtx>="):
        fp4pass.export_tensorrt(model, (x,), tmp_path / "e")
    with pytest.raises(fp4pass.Error, match="pip install 'torch-tensorrt-rtx>="):
        torch.compile(model, backend="fp4pass", options={"compiler": "tensorrt"})(x)


@pytest.mark.quick
def test_importing_fp4pass_loads_neither_tensorrt_nor_transformers():
    code = "import sys, fp4pass; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fp4pass" in loaded
    assert not {"tensorrt", "tensorrt_rtx", "torch_tensorrt", "transformers"} & set(loaded)
