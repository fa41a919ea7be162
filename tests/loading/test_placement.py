"""Where a model's weights would go, over ranks or over GPUs. One process is enough to see it."""

import json

import pytest
import torch
from typer.testing import CliRunner

import fp4pass
from fp4pass.cli import app
from fp4pass.loading import planning, split, spreading
from fp4pass.loading.schemes import declaration
from fp4pass.loading.skeleton import Skeleton
from fp4pass.lowering.formats import FORMATS
from tests.support.checkpoints import edit_config, logits, packed_layers, write
from tests.support.helpers import SHARED, needs_shared, relative_error

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
DOWN = "model.layers.0.mlp.down_proj"


def plan(folder, *arguments):
    command = ["plan", str(folder), *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def cuts(format, world_size, **settings):
    config = {"model_type": "llama", "num_hidden_layers": 1, **settings}
    skeleton = Skeleton(config, declaration(config, {}))
    formats = dict.fromkeys(skeleton.layers(), FORMATS[format])
    return split.plan(skeleton.model, formats, (), world_size).cuts


@pytest.mark.parametrize(
    ("format", "width", "expected"),
    [
        ("nvfp4", 1856, [128, *[256] * 6, 192]),  # 232 each would cut a block
        ("nvfp4", 1856, [448, 480, 448, 480]),
        ("mxfp4", 96, [64, 32]),
        ("fp8_block", 1280, [256, 384, 256, 384]),
        ("fp8_block", 384, [64, 64, 128, 128]),  # two halves of one tile
        ("fp8_channel", 6, [2, 2, 2]),
    ],
)
def test_cuts_move_to_the_ends_of_scale_blocks(format, width, expected):
    found = cuts(format, len(expected), intermediate_size=width)
    assert [len(part) for part in found[DOWN].parts] == expected
    assert found[DOWN.replace("down", "gate")].parts == found[DOWN].parts


def test_heads_stay_whole_and_end_where_tiles_do():
    found = cuts("fp8_block", 3, hidden_size=768, num_attention_heads=8, head_dim=192)
    parts = found["model.layers.0.self_attn.q_proj"].parts
    assert [len(part) // 192 for part in parts] == [2, 2, 4]


@pytest.mark.parametrize(
    ("family", "settings", "message", "sizes"),
    [
        ("llama", HEADS, r"mlp\.down_proj has K=96 in nvfp4 blocks of 16", "1, 2, 3, 4, 5, 6"),
        ("llama", {}, "self_attn cannot be cut for 8 ranks: it has 2 heads of 32", "1, 2"),
        ("mixtral", HEADS, "experts cannot be cut for 8 ranks: it has 4 experts", "1, 2, 3, 4"),
    ],
)
def test_a_refusal_names_the_layer_and_the_sizes_that_work(
    family, settings, message, sizes, tmp_path
):
    write(tmp_path, family=family, **settings)
    with pytest.raises(fp4pass.Error, match=f"{message}.* these work: {sizes}$"):
        plan(tmp_path, "--world-size", 8)


def test_a_model_with_no_plan_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba", "num_hidden_layers": 1}')
    with pytest.raises(fp4pass.Error, match="declares no tensor-parallel plan"):
        plan(tmp_path, "--world-size", 2)


def test_a_checkpoint_cannot_bring_a_plan_of_its_own(tmp_path):
    write(tmp_path)
    expected = plan(tmp_path, "--world-size", 2)
    edit_config(tmp_path, lambda c: c.update(base_model_tp_plan={"layers.*.mlp": "colwise"}))
    assert plan(tmp_path, "--world-size", 2) == expected


def test_the_plan_shows_each_rank_with_or_without_weights(tmp_path):
    write(tmp_path, family="mixtral")
    ranks = json.loads(plan(tmp_path, "--world-size", 2, "--json"))["ranks"]
    assert [rank["rank"] for rank in ranks] == [0, 1]
    size = f"{ranks[1]['weight_bytes'] / 2**20:.2f} MiB"
    assert plan(tmp_path, "--world-size", 2).splitlines()[-1].split()[:3] == ["1", *size.split()]
    assert "ranks" not in json.loads(plan(tmp_path, "--json"))
    (tmp_path / "model.safetensors").unlink()
    assert json.loads(plan(tmp_path, "--world-size", 2, "--json"))["ranks"] == ranks


def test_the_choice_is_made_on_a_ranks_own_shapes(tmp_path):
    write(tmp_path, "fine_block", layers="mlp.*_proj", hidden_size=128, intermediate_size=128)
    forced = "--target", "h100", "--assume-installed", "--allowed-backends", "deepgemm"
    assert "deepgemm" in plan(tmp_path, *forced)
    with pytest.raises(fp4pass.Error, match="=64 is not a multiple of 128"):
        plan(tmp_path, *forced, "--world-size", 2)


@needs_shared
def test_gpt_oss_120b_on_two_cards():
    out = plan(SHARED / "configs" / "openai--gpt-oss-120b", "--world-size", 2, "--json")
    codes = 36 * 128 * 3 * 2880 * 2880
    for rank in json.loads(out)["ranks"]:
        assert rank["packed_bytes"] == pytest.approx(codes * (1 / 2 + 1 / 32) / 2, rel=0.01)


def test_layers_are_spread_by_their_packed_size(tmp_path):
    write(tmp_path, num_hidden_layers=8)
    model = fp4pass.load(tmp_path, "cpu").to("meta")
    size = planning.weight_bytes(model)
    for free in (size * 3 // 4, size * 10):
        placement = spreading.place(model, {0: free, 1: free})
        gpus = [spreading.device_of(f"model.layers.{i}.mlp", placement).index for i in range(8)]
        assert gpus == sorted(gpus) and 3 <= sum(gpus) <= 5
    with pytest.raises(fp4pass.Error, match=r"no room for lm_head.*not offloaded"):
        spreading.place(model, {0: size // 3, 1: size // 3})


@pytest.mark.parametrize(
    ("second", "moved"),
    [("cpu:1", []), pytest.param("cuda:0", ["model.layers.1"], marks=pytest.mark.gpu)],
)
def test_a_spread_model_moves_its_activations(second, moved, tmp_path, monkeypatch):
    expected = write(tmp_path, layers="_proj|lm_head", num_hidden_layers=2)
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"]
    placement = dict.fromkeys([*first, "model.norm"], torch.device("cpu"))
    placement |= dict.fromkeys([*moved, "lm_head"], torch.device(second))
    monkeypatch.setattr(spreading, "free_memory", lambda: {0: 1 << 30, 1: 1 << 30})
    monkeypatch.setattr(spreading, "place", lambda model, free: placement)
    model = fp4pass.load(tmp_path, dtype="float32", device_map="auto", activations="16bit")
    assert relative_error(logits(model), expected) < 1e-4
    head = packed_layers(model)["lm_head"]
    assert head._hf_hook.execution_device == torch.device(second)
    assert head.weight.device.type == torch.device(second).type


def test_device_map_on_this_machine(tmp_path):
    expected = write(tmp_path)
    model = fp4pass.load(tmp_path, dtype="float32", device_map="auto", activations="16bit")
    assert model.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert relative_error(logits(model), expected) < 1e-4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device_map": "cuda"}, "device_map must be 'auto'"),
        ({"device_map": "auto", "device": "cpu"}, "neither device nor device_mesh"),
        ({"device_mesh": 2}, "must be a DeviceMesh, not int"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path):
    with pytest.raises(fp4pass.Error, match=message):
        fp4pass.load(tmp_path, **arguments)
