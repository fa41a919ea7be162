"""`fp4pass run`, and how the command ends."""

import re
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from typer.testing import CliRunner

import fp4pass
from fp4pass import load
from fp4pass.cli import app
from fp4pass.cli.terminal import printable
from tests.support.checkpoints import write

PROMPT = "w5 w9 w2"


def add_tokenizer(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def run(folder, *arguments):
    command = ["run", str(folder), "--prompt", PROMPT, "--max-new-tokens", "8", *arguments]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def answer(model):
    ids = model.generate(torch.tensor([[5, 9, 2]], device=model.device), max_new_tokens=8)
    return " ".join(f"w{token}" for token in ids[0, 3:].tolist())


@pytest.mark.parametrize(
    ("flags", "how"),
    [
        pytest.param("--no-compile", "eager", marks=pytest.mark.quick),
        ("--compile", "compiled"),
        ("--no-compile --decoder loop", "eager"),
    ],
)
def test_run_prints_the_plan_the_answer_and_the_speed(tmp_path, monkeypatch, flags, how):
    monkeypatch.setattr("fp4pass.load", lambda source, **kw: load(source, "cpu", **kw))
    write(tmp_path, family="mixtral")
    out = run(add_tokenizer(tmp_path), *flags.split())
    assert re.search(r"mlp\.experts +experts +nvfp4", out)
    assert (
        f"\n{answer(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / 'twin'))}\n" in out
    )
    assert re.search(rf"8 tokens at [\d.]+ tokens/s, {how}; memory: weights [\d.]+ MiB", out)


@pytest.mark.parametrize("decoder", ["generate", "loop"])
def test_fusions_reach_the_compiled_step(tmp_path, monkeypatch, graphs, decoder):
    monkeypatch.setattr("fp4pass.load", lambda source, **kw: load(source, "cpu", **kw))
    write(tmp_path)
    out = run(add_tokenizer(tmp_path), "--decoder", decoder, "--fusions", "all")
    assert f"\n{answer(load(tmp_path, 'cpu'))}\n" in out
    assert [graph.code.count("fused_linear.default") for graph in graphs] == [4]


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", "--decoder generate", "--fusions none"])
def test_run_compiles_by_default_on_a_gpu(tmp_path, flags):
    write(tmp_path)
    out = run(add_tokenizer(tmp_path), *flags.split())
    assert re.search(r"\n(w\d+ ){7}w\d+\n\n8 tokens at [\d.]+ tokens/s, compiled; .* peak", out)


def test_quantize_and_options(tmp_path):
    write(tmp_path)
    folder = add_tokenizer(tmp_path / "twin")
    out = run(folder, "--quantize", "MXFP4", "--no-compile", "--allowed-backends", "reference")
    assert re.search(r"q_proj +linear +mxfp4 +1\+ +reference", out)
    model = fp4pass.quantize(fp4pass.load(folder), "mxfp4")
    for module in model.modules():
        module.preferences = "allowed_backends=reference"
    assert f"\n{answer(model)}\n" in out


def test_run_refuses(tmp_path):
    write(tmp_path)
    with pytest.raises(fp4pass.Error, match="has no tokenizer"):
        run(tmp_path)
    add_tokenizer(tmp_path)
    with pytest.raises(fp4pass.Error, match="the prompt is empty"):
        run(tmp_path, "--prompt", "")
    with pytest.raises(fp4pass.Error, match="does not go with --no-compile"):
        run(tmp_path, "--fusions", "norm", "--no-compile")
    with pytest.raises(fp4pass.Error, match="context of 2048"):
        run(tmp_path, "--max-new-tokens", "5000")


def test_an_error_is_one_plain_message(tmp_path):
    folder = tmp_path / "[red]\x1b[2J"
    folder.mkdir()
    command = [sys.executable, "-m", "fp4pass", "plan", folder]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"error: {tmp_path}/[red]\\x1b[2J has no config.json\n"


def test_a_model_cannot_send_terminal_commands():
    assert printable("a\x1b]0;b\x07\n\tcé") == "a\\x1b]0;b\\x07\n\tcé"
