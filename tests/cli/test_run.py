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
from tests.support.generation import generated
from tests.support.helpers import random_weight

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
    assert re.search(
        rf"after [\d,]+ ms; 8 tokens at [\d.]+ tokens/s, {how}; memory: weights [\d.]+ MiB", out
    )


@pytest.mark.parametrize("decoder", ["generate", "loop"])
def test_fusions_reach_the_compiled_step(tmp_path, monkeypatch, graphs, decoder):
    monkeypatch.setattr("fp4pass.load", lambda source, **kw: load(source, "cpu", **kw))
    write(tmp_path)
    out = run(add_tokenizer(tmp_path), "--decoder", decoder, "--fusions", "all")
    assert f"\n{answer(load(tmp_path, 'cpu'))}\n" in out
    assert max(graph.code.count("fused_linear.default") for graph in graphs) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", "--decoder generate", "--fusions none"])
def test_run_compiles_by_default_on_a_gpu(tmp_path, flags):
    write(tmp_path)
    out = run(add_tokenizer(tmp_path), *flags.split())
    assert re.search(
        r"\n(w\d+ ){7}w\d+\n\nfirst token after .* 8 tokens at [\d.]+ tokens/s, compiled; .* peak",
        out,
    )


def test_quantize_and_options(tmp_path):
    write(tmp_path)
    folder = add_tokenizer(tmp_path / "twin")
    out = run(folder, "--quantize", "MXFP4", "--no-compile", "--allowed-backends", "reference")
    assert re.search(r"q_proj +linear +mxfp4 +1\+ +reference", out)
    sizes = re.search(r"to mxfp4: the weights went from (\S+) MiB to (\S+) MiB", out).groups()
    assert float(sizes[0]) > float(sizes[1]) and f"memory: weights {sizes[1]} MiB" in out
    model = fp4pass.quantize(fp4pass.load(folder), "mxfp4")
    for module in model.modules():
        module.preferences = "allowed_backends=reference"
    assert f"\n{answer(model)}\n" in out


@pytest.mark.quick
def test_without_a_model_it_quantizes_the_demos(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setattr("fp4pass.cli.run.DEMO_MODEL", str(add_tokenizer(tmp_path / "twin")))
    command = ["run", "--max-new-tokens", "4", "--no-compile"]
    out = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert "Quantized to nvfp4" in out and "> Why is the sky blue?" in out and "first token" in out


@pytest.mark.parametrize(
    ("ends", "flags", "length"),
    [
        ({10: "so.", 66: "2.", 70: "so.", 80: "so."}, [], 70),
        ({}, [], 128),
        ({70: "so."}, ["--max-new-tokens", "68"], 68),
        ({70: "so."}, ["--max-new-tokens", "90"], 90),
    ],
)
def test_only_an_answer_without_a_limit_stops_at_the_end_of_a_sentence(
    tmp_path, monkeypatch, ends, flags, length
):
    def count(prompt, max_new_tokens, emit):
        for token in range(1, max_new_tokens + 1):
            emit(token)

    def decode(self, tokens, **_):
        return " ".join(ends.get(token, "and") for token in tokens)

    monkeypatch.setattr("fp4pass.cli.generation.through_generate", lambda *args: count)
    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "decode", decode)
    write(tmp_path)
    command = ["run", str(add_tokenizer(tmp_path)), "--no-compile", *flags]
    assert f"; {length} tokens at" in CliRunner().invoke(app, command).stdout


def test_the_report_explains_only_the_evidence_that_it_shows():
    layer = fp4pass.QuantLinear(random_weight("nvfp4", 128, 128))
    x = torch.zeros(1, 128, dtype=torch.bfloat16)
    for target, marks in (("sm90", ["executed"]), ("sm120", ["compiled"])):
        text = str(
            fp4pass.explain(
                layer, x, target=target, allowed_backends=["direct"], assume_installed=True
            )
        )
        legend = text.partition("\nEvidence\n")[2].partition("\n\n")[0]
        assert [line.split()[0] for line in legend.splitlines()] == marks


@pytest.mark.parametrize("flags", [[], ["--decoder", "generate"]])
def test_a_chat_answers_each_line_in_the_light_of_those_before(tmp_path, flags):
    write(tmp_path)
    template = "{% for m in messages %}w1 {{ m.content }} {% endfor %}w1"
    (add_tokenizer(tmp_path) / "chat_template.jinja").write_text(template)
    command = ["run", str(tmp_path), "--chat", "--no-compile", "--max-new-tokens", "4", *flags]
    out = CliRunner().invoke(app, command, "w5 w9\n\nw2\n", catch_exceptions=False).stdout
    model = load(tmp_path)
    first = generated(model, [1, 5, 9, 1], 4)
    second = generated(model, [1, 5, 9, 1, *first, 1, 2, 1], 4)
    said = re.findall(r"\n((?:w\d+ ?){4})\n\n\(first token after", out)
    assert said == [" ".join(f"w{token}" for token in each) for each in (first, second)]


def test_run_refuses(tmp_path):
    write(tmp_path)
    with pytest.raises(fp4pass.Error, match="has no tokenizer"):
        run(tmp_path)
    add_tokenizer(tmp_path)
    with pytest.raises(fp4pass.Error, match="the prompt is empty"):
        run(tmp_path, "--prompt", "")
    with pytest.raises(fp4pass.Error, match="does not go with --no-compile"):
        run(tmp_path, "--fusions", "norm", "--no-compile")
    with pytest.raises(fp4pass.Error, match="needs a tokenizer with a chat template"):
        run(tmp_path, "--chat")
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
