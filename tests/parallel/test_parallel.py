"""Models split over 2 and 4 processes, against the same checkpoints in one."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

import fp4pass
from fp4pass import planner, torch_private
from fp4pass.loading import planning
from fp4pass.options import Options
from tests.cli.test_run import PROMPT, add_tokenizer, answer
from tests.support import ranks
from tests.support.checkpoints import (
    IDS,
    LAYOUTS,
    decoded_logits,
    edit_tensors,
    logits,
    resident_bytes,
    tiny_model,
    write,
    write_stacks,
)
from tests.support.helpers import ROOT, SHARED, TEST_ALL, needs_shared, relative_error

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
WIDE = {**HEADS, "head_dim": 128, "intermediate_size": 512}
EVERY = r"_proj|lm_head"
MODELS = {
    "dense_nvfp4": ("modelopt_nvfp4", "llama", EVERY, {**HEADS, "intermediate_size": 256}),
    "block_fp8": ("fine_block", "llama", "_proj", WIDE),
    "nvfp4_moe": (
        "ct_nvfp4",
        "qwen3_5_moe_text",
        "_proj",
        {**HEADS, "shared_expert_intermediate_size": 64},
    ),
    "gpt_oss": ("stacked_mxfp4", "gpt_oss", "_proj", {}),
}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with ranks.started(2, tmp_path_factory.mktemp("two")) as world:
        yield world


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with ranks.started(4, tmp_path_factory.mktemp("four")) as world:
        yield world


@pytest.fixture(params=["two", "four"])
def world(request):
    return request.getfixturevalue(request.param)


def write_model(folder, name):
    *arguments, settings = MODELS[name]
    return write(folder, *arguments, **settings)


def assert_all_match(each, expected):
    for actual in each:
        assert relative_error(torch.tensor(actual), expected) < 1e-4
    assert all(actual == each[0] for actual in each)  # or ranks could pick different tokens


def load(mesh, folder, **options):
    return fp4pass.load(folder, dtype=torch.float32, device_mesh=mesh, **options)


def eager(mesh, folder, ids=None, activations="auto"):
    model = load(mesh, folder, activations=activations)
    return logits(model, IDS if ids is None else torch.tensor(ids)).tolist()


def compiled(mesh, folder, through_inductor):
    model, graphs, real = load(mesh, folder), [], torch_private.compile_with_inductor
    before = logits(model).tolist()

    def record(graph, *rest):
        graphs.append(graph.code)
        return real(graph, *rest) if through_inductor else graph.forward

    model.compile(backend="fp4pass", fullgraph=True)
    with mock.patch.object(torch_private, "compile_with_inductor", record):
        return before, logits(model).tolist(), graphs, planning.packed_bytes(model)


@pytest.mark.parametrize("name", MODELS)
def test_logits_eager_and_compiled_from_a_share_of_the_bytes(world, name, tmp_path):
    expected = write_model(tmp_path, name)
    # Building C++ on every rank is slow, so most stop after Dynamo and the lowering.
    through_inductor = (name, world.size) == ("nvfp4_moe", 2) or TEST_ALL
    before, after, graphs, held = zip(*world.run(compiled, tmp_path, through_inductor), strict=True)
    assert_all_match(before, expected)
    assert_all_match(after, expected)
    for (graph,) in graphs:
        assert "fp4pass.lowered_" in graph
        assert "all_gather_into_tensor(" in graph  # of the head
        assert graph.count("all_reduce(") == {"nvfp4_moe": 3, "gpt_oss": 1}.get(name, 2)
    share = planning.packed_bytes(load(None, tmp_path)) / world.size
    assert all(0.97 * share < count < 1.03 * share for count in held)


@pytest.mark.quick
def test_unquantized_layers_and_experts_are_split_too(two, tmp_path):
    expected = write(tmp_path, family="mixtral", layers="q_proj|o_proj")
    assert_all_match(two.run(eager, tmp_path), expected)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "stacked_mxfp4"])
def test_every_layout_with_uneven_cuts_and_a_shared_key_head(two, layout, tmp_path):
    expected = write(tmp_path, layout, layers=EVERY, intermediate_size=160)
    assert_all_match(two.run(eager, tmp_path), expected)


CASES = {
    "uneven_heads": (
        "modelopt_nvfp4",
        "llama",
        {"num_attention_heads": 10, "num_key_value_heads": 5},
    ),
    "three_key_heads": (
        "modelopt_nvfp4",
        "llama",
        {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96},
    ),
    "inside_fp8_tiles": (
        "fine_block",
        "llama",
        {"num_attention_heads": 4, "intermediate_size": 320},
    ),
    "uneven_experts": ("modelopt_fp8", "mixtral", {**HEADS, "num_local_experts": 6}),
    "ungated_experts": ("modelopt_nvfp4", "nemotron_h", HEADS),
    "unquantized_stacks_beside_the_mlp": ("modelopt_nvfp4", "gemma4_text", HEADS),
    "fused_projections": ("modelopt_nvfp4", "phi3", {**HEADS, "vocab_size": 66}),
    "latent_attention": (
        "modelopt_nvfp4",
        "deepseek_v3",
        {"num_attention_heads": 4, "num_key_value_heads": 4},
    ),
    "tied_head": (
        "ct_mxfp4",
        "llama",
        {**HEADS, "intermediate_size": 128, "tie_word_embeddings": True},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_awkward_models(four, case, tmp_path):
    layout, family, settings = CASES[case]
    expected = write(tmp_path, layout, family, **settings)
    assert_all_match(four.run(eager, tmp_path), expected)


@needs_shared
@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in SHARED.glob("checkpoints/*/expected.safetensors"))
)
def test_the_real_producers_checkpoints(four, name):
    want = load_file(SHARED / "checkpoints" / name / "expected.safetensors")
    each = four.run(eager, SHARED / "checkpoints" / name, want["input_ids"].tolist())
    assert_all_match(each, want["logits_weight_only"])


def test_activations_are_quantized_as_in_one_process(two, tmp_path):
    weight_only = write_model(tmp_path, "nvfp4_moe")
    expected = logits(load(None, tmp_path, activations="checkpoint"))
    assert relative_error(weight_only, expected) > 0.01
    for actual in two.run(eager, tmp_path, None, "checkpoint"):
        errors = (torch.tensor(actual) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.median() < 1e-4  # one value that rounds the other way moves a whole token


def test_a_rank_whose_experts_all_lack_an_input_scale(two, tmp_path):
    def drop(tensors):
        for name in [key for key in tensors if re.search(r"experts\.[23]\..*input_scale", key)]:
            del tensors[name]

    expected = write(tmp_path, family="mixtral")
    edit_tensors(tmp_path, drop)
    assert_all_match(two.run(eager, tmp_path), expected)
    for outcome in two.outcomes(eager, tmp_path, None, "checkpoint"):
        assert "no usable input scale for experts 2, 3" in str(outcome)


def decoded(mesh, folder):
    with mock.patch.object(
        torch_private, "compile_with_inductor", lambda graph, *rest: graph.forward
    ):
        return decoded_logits(load(mesh, folder), IDS, prompt_length=8).tolist()


def test_generate_with_a_static_cache(two, tmp_path):
    expected = write(tmp_path, family="mixtral")
    assert_all_match(two.run(decoded, tmp_path), expected[:, 7:-1])


def quantized(mesh, folder):
    model = fp4pass.quantize(load(mesh, folder), "mxfp8")
    return logits(model).tolist(), sorted(
        n for n, m in model.named_modules() if "Quant" in repr(type(m))
    )


def test_quantizing_a_split_model(two, tmp_path):
    write(tmp_path, family="qwen2_moe", shared_expert_intermediate_size=64)
    expected, names = quantized(None, tmp_path / "twin")  # MX scales do not depend on the cut
    each, packed = zip(*two.run(quantized, tmp_path / "twin"), strict=True)
    assert_all_match(each, torch.tensor(expected))
    assert packed == (names, names)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_experts_in_transposed_stacks(two, family, tmp_path):
    expected = write_stacks(tmp_path, tiny_model(family, **HEADS), "modelopt_nvfp4")
    assert_all_match(two.run(eager, tmp_path), expected)


def test_awqs_factors_are_cut_with_their_channels(two, tmp_path):
    write_model(tmp_path, "dense_nvfp4")
    widths = {"mlp.down_proj": 256, "mlp.up_proj": 160}
    factors = {f"model.layers.0.{n}.pre_quant_scale": torch.rand(k) for n, k in widths.items()}
    edit_tensors(tmp_path, lambda tensors: tensors.update(factors))
    assert_all_match(two.run(eager, tmp_path), logits(fp4pass.load(tmp_path, "cpu")))


def bytes_read_and_held(mesh, folder):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    load(mesh, folder)  # for what it imports
    before = bytes_read()
    model = load(mesh, folder)
    return bytes_read() - before, resident_bytes(model)


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel does not count reads")
@pytest.mark.parametrize(
    ("layout", "family", "layers"),
    [
        ("fine_block", "llama", "mlp.*_proj"),
        ("ct_nvfp4", "mixtral", r"_proj|\.w\d"),
        ("stacked_mxfp4", "gpt_oss", ""),
    ],
)
def test_a_rank_reads_and_holds_what_the_plan_says(four, layout, family, layers, tmp_path):
    write(tmp_path, layout, family, layers, **HEADS, intermediate_size=4096)
    planned = planner.ranks(str(tmp_path), Options.parse({"target": "cpu"}), 4)
    for (read, held), rank in zip(four.run(bytes_read_and_held, tmp_path), planned, strict=True):
        assert held == planning.weight_bytes(rank.model)
        assert 0.9 * held < read < 1.1 * held
        assert read < 0.4 * (tmp_path / "model.safetensors").stat().st_size


def in_two_by_two(mesh, folder):
    with pytest.raises(fp4pass.Error, match="none of them is named 'tp'"):
        load(init_device_mesh("cpu", (2, 2)), folder)
    return eager(init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), folder)


def test_a_mesh_of_two_dimensions(four, tmp_path):
    expected = write(tmp_path)
    assert_all_match(four.run(in_two_by_two, tmp_path), expected)


def misuse(mesh, folder):
    model = load(mesh, folder)
    assert not model(IDS).logits.requires_grad
    with pytest.raises(fp4pass.Error, match="has no gradients"):
        model(inputs_embeds=torch.ones(1, 2, 160, requires_grad=True))
    with pytest.raises(fp4pass.Error, match="save_pretrained cannot"):
        model.save_pretrained(folder / "saved")


def test_a_part_is_neither_trained_nor_saved_as_if_whole(two, tmp_path):
    write(tmp_path)
    assert two.run(misuse, tmp_path / "twin") == [None, None]


def test_a_fault_in_one_ranks_slice_is_an_error_on_all(two, tmp_path):
    def damage(tensors):
        tensors["model.layers.0.mlp.down_proj.weight_scale"].view(torch.uint8)[0, -1] = 0x7F

    write(tmp_path)
    edit_tensors(tmp_path, damage)
    first, second = two.outcomes(eager, tmp_path)
    assert isinstance(first, fp4pass.Error) and isinstance(second, fp4pass.Error)
    assert str(second) == "model.layers.0.mlp.down_proj: scale holds NaN or infinity"
    assert str(first) == f"rank 1 failed: {second}"


def dying(mesh, folder, while_loading):
    model = None if while_loading else load(mesh, folder)
    if mesh.get_rank() == 1:
        os._exit(1)
    return logits(load(mesh, folder) if while_loading else model).tolist()


@pytest.mark.parametrize("while_loading", [True, False])
def test_when_a_rank_dies_the_other_gets_an_error(while_loading, tmp_path):
    write(tmp_path)
    with ranks.started(2, tmp_path) as world:
        survivor, dead = world.outcomes(dying, tmp_path, while_loading)
    assert isinstance(dead, EOFError)
    assert isinstance(survivor, fp4pass.Error if while_loading else RuntimeError)
    assert re.search(r"Connection (closed|reset) by peer|Broken pipe", str(survivor))


def test_the_run_command_under_torchrun(tmp_path):
    write(tmp_path, family="mixtral")
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    command = ["-m", "fp4pass", "run", add_tokenizer(tmp_path), "--prompt", PROMPT]
    with subprocess.Popen(
        [*torchrun, *command, "--max-new-tokens", "8"],
        env=os.environ | ranks.LOOPBACK,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            out, _ = process.communicate(timeout=ranks.TIMEOUT)
        finally:
            process.terminate()  # which torchrun passes on to its ranks
    assert process.returncode == 0
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "twin")
    assert out.count(f"\n{answer(twin)}\n") == out.count("quantized layers on cpu") == 1
    assert "memory of rank 0 of 2: weights" in out
