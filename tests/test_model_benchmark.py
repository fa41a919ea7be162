"""benchmarks/models.py, on a small model and without compiling."""

import contextlib
import runpy

import pytest
import torch
from checkpoints import tiny_model
from helpers import ROOT

from fp4pass.cli import generation


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
@torch.no_grad()
def test_a_fault_in_every_layer_gets_no_figures(family, tmp_path):
    """As a wrong kernel would be. One wrong layer is lost beside the embeddings."""
    script = runpy.run_path(str(ROOT / "benchmarks/models.py"))
    tiny_model(family, num_hidden_layers=8).config.save_pretrained(tmp_path)
    model = script["random_model"](str(tmp_path), torch.device("cpu"), "nvfp4", ["lm_head"])

    def eagerly(model, prompt, count, compile, fusions, emit):
        generation.through_loop(model, prompt, count, False, None, emit)

    def with_a_fault(*args, emit):
        with contextlib.ExitStack() as hooks:
            for layer in model.model.layers:
                hook = layer.mlp.register_forward_hook(lambda module, args, out: out.roll(1, -1))
                hooks.enter_context(hook)
            eagerly(*args, emit)

    assert script["measure"](model, script["Run"](True, eagerly), 32)["tokens/s"] > 0
    with pytest.raises(SystemExit, match="the answer is wrong"):
        script["measure"](model, script["Run"](True, with_a_fault), 32)
