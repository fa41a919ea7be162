"""Where a model's weights would go, over ranks or over GPUs. One process is enough to see it."""

import json

import pytest
import torch
from typer.testing import CliRunner

import fp4pass
from fp4pass.cli import app
from fp4pass.loading import architecture, planning, split, spreading
from fp4pass.loading.producers import UNQUANTIZED
from fp4pass.loading.skeleton import Skeleton
from fp4pass.lowering.formats import FORMATS
from tests.support.checkpoints import IDS, edit_config, logits, packed_layers, write
from tests.support.helpers import SHARED, needs_shared, relative_error

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
PARTS = [f"model.{p}" for p in ("embed_tokens", "rotary_emb", "layers.0", "layers.1", "norm")]
DOWN = "model.layers.0.mlp.down_proj"


def plan(folder, *arguments):
    command = ["plan", str(folder), *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def cuts(format, world_size, **settings):
    config = {"model_type": "llama", "num_hidden_layers": 1, **settings}
    skeleton = Skeleton(architecture.config_of(config, ""), UNQUANTIZED, architecture.Wanted())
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


def test_layers_are_spread_by_their_packed_size(tmp_path, caplog):
    write(tmp_path, num_hidden_layers=8)
    model = fp4pass.load(tmp_path, "cpu").to("meta")
    size = planning.weight_bytes(model)
    for free in (size * 3 // 4, size * 10):
        placement = spreading.Strategy("auto", {0: free, 1: free, "cpu": size}).place(model)
        gpus = [placement.home(f"model.layers.{i}.mlp").index for i in range(8)]
        assert gpus == sorted(gpus) and 3 <= sum(gpus) <= 5
    in_order = spreading.Strategy("sequential", {0: size * 10, 1: size * 10}).place(model)
    assert set(in_order.homes.values()) == {torch.device("cuda:0")}
    small = {0: size // 3, 1: size // 3}
    with pytest.raises(fp4pass.Error, match=r"no room for lm_head.*not offloaded to disk"):
        spreading.Strategy("auto", small).place(model)
    placement = spreading.Strategy("auto", {**small, "cpu": size}).place(model)
    homes = [str(placement.home(f"model.layers.{i}")) for i in (0, 7)]
    assert homes == ["cuda:0", "cpu"] and "no room for lm_head" in caplog.text


@pytest.mark.parametrize(
    ("second", "moved"),
    [("cpu:1", []), pytest.param("cuda:0", ["model.layers.1"], marks=pytest.mark.gpu)],
)
def test_a_spread_model_moves_its_activations(second, moved, tmp_path):
    expected = write(tmp_path, layers="_proj|lm_head", num_hidden_layers=2)
    device_map = dict.fromkeys(PARTS, torch.device("cpu")) | dict.fromkeys(
        [*moved, "lm_head"], second
    )
    model = fp4pass.load(tmp_path, dtype="float32", device_map=device_map, activations="16bit")
    assert relative_error(logits(model), expected) < 1e-4
    head = packed_layers(model)["lm_head"]
    assert head._hf_hook.execution_device == torch.device(second)
    assert head.weight.device.type == torch.device(second).type


@pytest.mark.quick
@pytest.mark.parametrize("main", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_offloaded_layers_visit_the_main_device_for_each_call(main, tmp_path):
    expected = write(tmp_path, family="qwen2_moe", layers="_proj|lm_head", num_hidden_layers=2)
    device_map = dict.fromkeys(PARTS, torch.device(main)) | {
        "model.layers.1": "cpu",
        "lm_head": "cpu",
    }
    model = fp4pass.load(tmp_path, dtype="float32", device_map=device_map, activations="16bit")
    for _ in range(2):
        assert relative_error(logits(model), expected) < 1e-4
        for name, layer in packed_layers(model).items():
            assert {t.is_meta for t in layer.buffers()} == {"layers.0" not in name}
    ids = IDS[:1].to(model.device)
    assert model.generate(ids, max_new_tokens=2)[0, -2] == expected[0, -1].argmax()


@pytest.mark.gpu
def test_max_memory_bounds_what_a_gpu_holds(tmp_path):
    expected = write(tmp_path, num_hidden_layers=8)
    limit = planning.weight_bytes(fp4pass.load(tmp_path, "cpu")) // 2
    budget = {"device_map": "auto", "max_memory": {0: limit, "cpu": "1GiB"}}
    model = fp4pass.load(tmp_path, dtype="float32", activations="16bit", **budget)
    assert relative_error(logits(model), expected) < 1e-4
    held = [t for t in (*model.parameters(), *model.buffers()) if t.is_cuda]
    assert 0 < sum(tensor.nbytes for tensor in held) <= limit


def test_device_map_on_this_machine(tmp_path):
    expected = write(tmp_path)
    model = fp4pass.load(tmp_path, dtype="float32", device_map="auto", activations="16bit")
    assert model.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert relative_error(logits(model), expected) < 1e-4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device_map": "everywhere"}, "device_map must be 'auto', a device, or"),
        ({"device_map": {"": "disk"}}, "not 'disk'"),
        ({"device_map": {"model": "cpu"}}, "gives no device for lm_head"),
        ({"max_memory": {"cpu": "1GiB"}}, "max_memory needs a device_map"),
        ({"device_map": "auto", "max_memory": {"disk": 1}}, "indices of GPUs and 'cpu'"),
        ({"device_map": "auto", "max_memory": {99: 1}}, "no device cuda:99"),
        ({"device_map": "auto", "max_memory": {"cpu": "much"}}, "max_memory is not valid"),
        ({"device_map": "auto", "device": "cpu"}, "neither device nor device_mesh"),
        ({"device_mesh": 2}, "must be a DeviceMesh, not int"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path):
    write(tmp_path)
    with pytest.raises(fp4pass.Error, match=message):
        fp4pass.load(tmp_path, **arguments)
