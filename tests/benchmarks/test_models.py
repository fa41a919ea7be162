"""benchmarks/models.py, on a small model and without Inductor."""

import argparse
from collections import Counter

import pytest
import torch

from benchmarks import models
from fp4pass.generation import layered
from tests.support.checkpoints import tiny_model
from tests.support.helpers import SHARED, needs_shared


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    sizes = {"SHORT": 8, "PROMPTS": (8, 40), "BATCHES": (1, 3), "ANSWER": 20, "CHECKED": 64}
    for name, size in sizes.items():
        monkeypatch.setattr(models, name, size)


def arguments(family, folder, layers):
    tiny_model(family, num_hidden_layers=layers).config.save_pretrained(folder)
    device = torch.device("cpu")
    return argparse.Namespace(model=str(folder), device=device, format="nvfp4", ignore=["lm_head"])


@pytest.mark.parametrize(("family", "faulty"), [("qwen3", [3]), ("mixtral", range(8))])
@torch.no_grad()
def test_a_wrong_answer_fails_the_check(family, faulty, tmp_path, monkeypatch):
    """One block of experts adds too little to the embeddings for its fault to show."""
    args, real = arguments(family, tmp_path, layers=8), layered.LayeredRunner.start
    assert models.regret(models.model_of(args), compile=False) < models.MAX_REGRET

    def with_a_fault(runner, prompts):
        for index in faulty if runner._prefill_code is None else ():
            runner._model.model.layers[index].mlp.register_forward_hook(lambda *c: c[2].roll(1, -1))
        real(runner, prompts)

    monkeypatch.setattr(layered.LayeredRunner, "start", with_a_fault)
    assert models.regret(models.model_of(args), compile=False) > models.MAX_REGRET


def test_every_row_is_measured_on_the_layered_runner(tmp_path, graphs, caplog, monkeypatch):
    args = arguments("mixtral", tmp_path, layers=1)
    figures = models.cold_run(args)
    assert len(figures) == 8 and "as a whole" not in caplog.text
    assert all(value > 0 for name, value in figures.items() if name != "regret")
    monkeypatch.setattr(models, "speeds", lambda *args: {})
    monkeypatch.setattr(models, "warm_up", lambda *args: None)
    monkeypatch.setattr(models, "regret", lambda model: 0.03)
    with pytest.raises(SystemExit, match="the answer is wrong"):
        models.cold_run(args)


@needs_shared
def test_a_published_recipe_gives_each_layer_its_own_format():
    schemes = models.published(str(SHARED / "configs/nvidia--Qwen3.6-27B-NVFP4"))
    counts = Counter((scheme.format, scheme.input_scheme) for scheme in schemes.values())
    assert counts == {("fp8_tensor", "fp8_tensor"): 208, ("nvfp4", "16bit"): 193}
