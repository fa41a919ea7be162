"""benchmarks/models.py, on a small model and without Inductor."""

import contextlib

import pytest
import torch

from benchmarks import models
from fp4pass import torch_private
from fp4pass.cli import generation
from tests.support.checkpoints import tiny_model


def random_model(family, folder, layers):
    tiny_model(family, num_hidden_layers=layers).config.save_pretrained(folder)
    return models.random_model(str(folder), torch.device("cpu"), "nvfp4", ["lm_head"])


def eagerly(model, prompt, count, compile, fusions, emit):
    generation.through_loop(model, prompt, count, False, None, emit)


@pytest.mark.parametrize(("family", "faulty"), [("qwen3", [3]), ("mixtral", range(8))])
@torch.no_grad()
def test_a_wrong_answer_gets_no_figures(family, faulty, tmp_path):
    """One block of experts adds too little to the embeddings for its fault to show."""
    model = random_model(family, tmp_path, layers=8)

    def with_a_fault(*args, emit):
        with contextlib.ExitStack() as hooks:
            for mlp in (model.model.layers[index].mlp for index in faulty):
                hooks.enter_context(mlp.register_forward_hook(lambda *call: call[2].roll(1, -1)))
            eagerly(*args, emit)

    assert models.measure(model, models.Run(True, eagerly), 64)["tokens/s"] > 0
    with pytest.raises(SystemExit, match="the answer is wrong"):
        models.measure(model, models.Run(True, with_a_fault), 64)


@torch.no_grad()
def test_the_log_of_experts_keeps_a_step_fit_for_a_cuda_graph(tmp_path, graphs):
    """It is one graph, and whatever it writes to has a fixed address."""
    models.measure(random_model("mixtral", tmp_path, layers=1), models.RUNS["loop-fused"], 32)
    cold, _warm = graphs
    written = [n for n in cold.graph.find_nodes(op="placeholder") if torch_private.is_mutated(n)]
    assert sum("log" in node.name or "hooks" in node.name for node in written) == 3
    assert all(node.meta["tensor_dict"].get("_dynamo_static_input_type") for node in written)
