"""Checkpoints written by the real producers, against the logits of their own dequantization."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fp4pass
from fp4pass import planner, torch_private
from fp4pass.options import Options
from tests.support.checkpoints import decoded_logits, logits, packed_layers, resident_bytes
from tests.support.helpers import DEVICES, SHARED, TEST_ALL, needs_shared, relative_error

pytestmark = needs_shared

FOLDER = SHARED / "checkpoints"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/expected.safetensors"))
MOE = [name for name in NAMES if "moe" in name or "gpt_oss" in name]
DTYPE = {"cpu": torch.float32, "cuda": torch.bfloat16}
BOUND = {"cpu": 1e-4, "cuda": 0.03}


# Building C++ for all of them takes many minutes, so on the CPU the rest stop before Inductor.
THROUGH_INDUCTOR = {
    "test_logits_eager_and_compiled": ("modelopt_nvfp4_llama", "gpt_oss_mxfp4"),
    "test_generate_with_a_static_cache": ("ct_nvfp4_qwen3_moe",),
}


@pytest.fixture
def quick_to_compile(name, device, request, monkeypatch):
    chosen = name in THROUGH_INDUCTOR[request.function.__name__] or TEST_ALL
    if device == "cpu" and not chosen:
        monkeypatch.setattr(
            torch_private, "compile_with_inductor", lambda graph, *rest: graph.forward
        )


def expected(name):
    return load_file(FOLDER / name / "expected.safetensors")


def load(name, device):
    return fp4pass.load(FOLDER / name, device, DTYPE[device], activations="16bit")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.usefixtures("quick_to_compile")
def test_logits_eager_and_compiled(name, device):
    model, want = load(name, device), expected(name)
    ids, oracle = want["input_ids"], want["logits_weight_only"]
    assert relative_error(logits(model, ids), oracle) < BOUND[device]
    model.compile(backend="fp4pass", fullgraph=True)
    assert relative_error(logits(model, ids), oracle) < BOUND[device]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*MOE, "modelopt_nvfp4_llama", "modelopt_mixed_qwen3_5"])
@pytest.mark.usefixtures("quick_to_compile")
def test_generate_with_a_static_cache(name, device):
    want = expected(name)
    actual = decoded_logits(load(name, device), want["input_ids"], prompt_length=4)
    assert relative_error(actual, want["logits_weight_only"][:, 3:-1]) < BOUND[device]


@pytest.mark.parametrize("name", [n for n in NAMES if len(expected(n)) == 3])
def test_activations_as_the_checkpoint_declares(name):
    model = fp4pass.load(FOLDER / name, "cpu", torch.float32, activations="checkpoint")
    want = expected(name)
    oracle = want["logits_with_activation_quant"]
    errors = (logits(model, want["input_ids"]) - oracle).norm(dim=-1) / oracle.norm(dim=-1)
    assert errors.median() < 1e-4  # one value that rounds the other way moves a whole token


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_resident_weights_are_no_larger_than_the_file(name, device):
    model = fp4pass.load(FOLDER / name, device)
    assert model.dtype == torch.bfloat16
    assert resident_bytes(model) <= 1.05 * (FOLDER / name / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", NAMES)
def test_the_config_alone_gives_the_plan_of_the_weights(name, tmp_path):
    for file in (FOLDER / name).glob("*.json"):
        shutil.copy(file, tmp_path)
    options = Options.parse({"target": "sm90", "activations": "checkpoint"})
    from_weights = next(planner.ranks(str(FOLDER / name), options)).report.to_dict()
    assert from_weights["layers"]
    assert next(planner.ranks(str(tmp_path), options)).report.to_dict() == from_weights


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("name", NAMES)
def test_from_pretrained_gives_what_load_does(name):
    model, ids = AutoModelForCausalLM.from_pretrained(FOLDER / name), expected(name)["input_ids"]
    loaded = fp4pass.load(FOLDER / name, "cpu")
    assert packed_layers(model).keys() == packed_layers(loaded).keys()
    assert torch.equal(logits(model, ids), logits(loaded, ids))
