"""Checkpoints whose tensors are not laid out as the model's own parameters are."""

import copy
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.deepseek_v4 import modeling_deepseek_v4
from transformers.models.llama4 import modeling_llama4

import fp4pass
from fp4pass.loading import rows, stand_ins
from fp4pass.loading.layouts import Projection, UnpackableError
from fp4pass.lowering.formats import FORMATS
from tests.support.checkpoints import (
    IDS,
    LAYOUTS,
    edit_config,
    edit_tensors,
    finish,
    logits,
    packed_layers,
    rename,
    tiny_composite,
    tiny_model,
    write,
    write_model,
    write_stacks,
)
from tests.support.families import tiny_family
from tests.support.helpers import DEVICES, random_weight, relative_error

EXPERTS = "model.layers.0.mlp.experts"
WIDE = {"moe_intermediate_size": 128}


def check(folder, expected, device="cpu"):
    model = fp4pass.load(folder, device, torch.float32, activations="16bit")
    assert relative_error(logits(model), expected) < 1e-5
    return model


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    ("layout", "scale_name"),
    [
        pytest.param("modelopt_nvfp4", "_weight_scale", marks=pytest.mark.quick),
        ("modelopt_mxfp4", ".weight_scale"),
        ("modelopt_mxfp8", "_scales"),
        ("fine_block", "_scale_inv"),
        ("fine_static", "_scale_inv"),
        ("ct_fp8_channel", "_scale"),
    ],
)
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "llama4_text"])
def test_stacked_experts(tmp_path, family, layout, scale_name, transpose, caplog):
    model = tiny_model(family, **WIDE if family == "qwen2_moe" else {"intermediate_size": 128})
    loaded = check(tmp_path, write_stacks(tmp_path, model, layout, scale_name, transpose))
    if (family, layout) == ("gpt_oss", "fine_block"):  # its gate and up rows alternate
        assert "as the model cuts its scale blocks of 128 rows" in caplog.text
    else:
        (block,) = packed_layers(loaded).values()
        assert (block.up_proj.format, block.up_proj.input_scheme) == LAYOUTS[layout][:2]


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("width", [64, 128])
def test_a_square_stack_takes_its_orientation_from_the_other(tmp_path, width, transpose):
    model = tiny_model("qwen2_moe", hidden_size=128, moe_intermediate_size=width)
    assert packed_layers(
        check(tmp_path, write_stacks(tmp_path, model, "fine_static", transpose=transpose))
    )


def test_gate_and_up_as_separate_stacks_of_experts_without_transformers_interface(tmp_path):
    text = {"n_routed_experts": 4, "num_experts_per_tok": 2, "mlp_layer_types": ["sparse"], **WIDE}
    text |= {
        "share_expert_dim": 32,
        "layer_types": ["full_attention"],
        "swiglu_limits": [0.5],
        "pad_token_id": 0,
        "sliding_window": 8,
    }
    vision = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 16}
    model = tiny_composite("step3p7", text, vision | {"patch_size": 4})
    model.save_pretrained(tmp_path / "twin")
    real = load_file(tmp_path / "twin/model.safetensors")
    stored = dict(real)
    for role in ("gate", "up", "down"):
        name = f"model.layers.0.moe.{role}_proj.weight"
        w = random_weight("fp8_block", *real[name].shape)
        real[name], stored[name], stored[f"{name}_scale_inv"] = w.dequantize(), w.data, w.scale
    expected = finish(tmp_path, type(model), real, stored, LAYOUTS["fine_block"][2])
    assert len(packed_layers(check(tmp_path, expected))) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_experts_stored_one_by_one_for_a_model_that_only_knows_stacks(tmp_path, device):
    def unstack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            block, stack, suffix = re.fullmatch(r"(.*)\.(\w+?)_proj(.*)", name).groups()
            roles = stack.split("_")
            for index, tensor in enumerate(tensors.pop(name)):
                for role, part in zip(roles, tensor.T.chunk(len(roles)), strict=True):
                    tensors[f"{block}.{index}.{role}_proj.weight{suffix}"] = part.clone()

    expected = write_stacks(tmp_path, tiny_model("llama4_text"), "ct_fp8_channel", "_scale")
    edit_tensors(tmp_path, unstack)
    (block,) = packed_layers(check(tmp_path, expected, device)).values()
    assert isinstance(block, stand_ins.BatchedExperts)


def test_experts_under_a_prefix_that_the_model_lacks(tmp_path):
    expected = write(tmp_path, family="qwen2_moe", layers=r"experts\.\d")
    rename(tmp_path, (r"mlp\.experts", "moe.experts"))
    assert list(packed_layers(check(tmp_path, expected))) == [EXPERTS]


@pytest.mark.parametrize("layout", ["modelopt_nvfp4", "ct_mxfp8", "modelopt_fp8", "fine_block"])
def test_layers_that_transformers_joins(tmp_path, layout):
    vision = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    text = tiny_model("minimax_m3_vl_text").config.to_dict()
    model = tiny_composite("minimax_m3_vl", text, vision, projector_hidden_size=32)
    expected = write_model(tmp_path, model, layout, r"language_model.*(gate|up)_proj")
    assert not any("gate_up" in name for name in load_file(tmp_path / "model.safetensors"))
    (joined,) = packed_layers(check(tmp_path, expected)).values()
    format, input_scheme, _ = LAYOUTS[layout]
    assert (joined.format, joined.input_scheme) == (
        format.replace("tensor", "channel"),
        input_scheme,
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    "layout", ["modelopt_nvfp4", "ct_fp8_channel", "modelopt_fp8", "fine_block"]
)
def test_layers_that_transformers_splits(tmp_path, layout, caplog):
    expected = write_model(tmp_path, tiny_family("hrm_text"), layout, "gqkv_proj|gate_up_proj")
    leaves = {name.rpartition(".")[2] for name in packed_layers(check(tmp_path, expected))}
    # Of the 192 rows of gate and up, the second 96 lie in two tiles.
    cut = {"up_proj"} if layout == "fine_block" else set()
    assert leaves == {"gate_proj", "q_proj", "k_proj", "v_proj", "up_proj"} - cut
    assert ("cuts its scale blocks" in caplog.text) == bool(cut)


@pytest.mark.parametrize("format", FORMATS)
def test_rows_are_joined_and_selected_exactly(format):
    parts = [Projection(random_weight(format, n, 64), torch.randn(n)) for n in (128, 40)]
    whole = rows.join(parts)
    real = torch.cat([part.weight.dequantize() for part in parts])
    assert torch.equal(whole.weight.dequantize(), real)
    order = torch.cat((torch.randperm(128), 128 + torch.randperm(40)))
    taken = rows.select(whole, order)
    assert torch.equal(taken.weight.dequantize(), real[order])
    assert torch.equal(taken.bias, torch.cat([part.bias for part in parts])[order])
    if format == "fp8_block":
        for cut in (lambda: rows.join(parts[::-1]), lambda: rows.select(whole, order.flip(0))):
            with pytest.raises(UnpackableError, match="128 rows"):
                cut()


def write_fp4_experts_in_fp8(folder):
    """As DeepSeek-V4 is: E8M0 scales named `scale`, and the experts' FP4 codes in int8."""
    model = tiny_model("deepseek_v4")
    model.save_pretrained(folder / "twin")
    real = load_file(folder / "twin/model.safetensors")
    stored = dict(real)
    for name in (name for name in real if re.search(r"\.(w\d|w[qo]_[ab]|wkv)\.weight", name)):
        is_routed = ".experts." in name
        w = random_weight("mxfp4" if is_routed else "fp8_block", *real[name].shape)
        if is_routed:
            codes, scale = w.data.view(torch.int8), w.scale.view(torch.float8_e8m0fnu)
        else:
            codes, scale = w.data, w.scale.to(torch.float8_e8m0fnu)
            w.scale = scale.float()
        real[name] = w.dequantize()
        stored |= {name: codes, name.replace(".weight", ".scale"): scale}
    expected = finish(folder, type(model), real, stored, LAYOUTS["fine_ue8m0"][2])
    edit_config(folder, lambda config: config.update(expert_dtype="fp4"))
    return expected


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_that_are_kept_in_float32_do_not_fail_the_first_call(tmp_path, dtype):
    write_fp4_experts_in_fp8(tmp_path)
    model = fp4pass.load(tmp_path, "cpu", dtype)
    assert model(IDS).logits.dtype == dtype
    assert model.model.layers[0].self_attn.sinks.dtype == torch.float32


@pytest.mark.quick
@pytest.mark.parametrize("device", DEVICES)
def test_fp4_experts_and_a_grouped_linear_in_an_fp8_model(tmp_path, device):
    model = check(tmp_path, write_fp4_experts_in_fp8(tmp_path), device)
    assert model.get_submodule(EXPERTS).up_proj.format == "mxfp4"
    grouped = model.model.layers[0].self_attn.o_a_proj
    assert [group.format for group in grouped.groups] == ["fp8_block"] * 2


@pytest.mark.parametrize(
    ("module", "name", "writer"),
    [
        (modeling_deepseek_v4, "DeepseekV4GroupedLinear", write_fp4_experts_in_fp8),
        (
            modeling_llama4,
            "Llama4TextExperts",
            lambda folder: write_stacks(folder, tiny_model("llama4_text"), "modelopt_nvfp4"),
        ),
    ],
)
@pytest.mark.parametrize(
    "change", [lambda y: y.clamp(max=1000), lambda y: y * 1.001, lambda y: y + 1e-3]
)
def test_a_forward_that_computes_something_else_is_kept(
    tmp_path, module, name, writer, change, monkeypatch, caplog
):
    forward = getattr(module, name).forward
    monkeypatch.setattr(getattr(module, name), "forward", lambda self, x: change(forward(self, x)))
    check(tmp_path, writer(tmp_path))
    assert f"as {name} has a forward of its own" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_a_table_in_shards_with_one_scale(tmp_path, device):
    model = tiny_model("qwen4_exp_text")
    model.save_pretrained(tmp_path / "twin")
    real = load_file(tmp_path / "twin/model.safetensors")
    stored, scale = dict(real), torch.tensor([2.0**-9])
    for name in (name for name in real if ".shard_" in name):
        stored[name] = (real[name] / scale).to(torch.float8_e4m3fn)
        stored[re.sub(r"shard_\d+\.weight", "weight_scale", name)] = scale.bfloat16()
        real[name] = stored[name].float() * scale
    expected = finish(tmp_path, type(model), real, stored, LAYOUTS["fine_block"][2])
    loaded = check(tmp_path, expected, device)
    (table,) = (m.table for m in loaded.modules() if isinstance(m, stand_ins.QuantEmbedding))
    assert (table.format, table.weight.dtype) == ("fp8_tensor", torch.float8_e4m3fn)
    for options in ({}, {"exclude_embeddings": True}):
        assert loaded.num_parameters(**options) == model.num_parameters(**options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_table_gives_its_rows(format, device):
    weight = random_weight(format, 200, 160)
    table = stand_ins.QuantEmbedding(weight, torch.float32).to(device)
    ids = IDS * 3
    assert torch.equal(table(ids), weight.dequantize()[ids])
    assert copy.deepcopy(table).half()(ids).dtype == torch.float16


def test_scales_that_are_not_the_declared_powers_of_two(tmp_path, caplog):
    def scale(change):
        return lambda tensors: tensors.update(
            {n: change(t) for n, t in tensors.items() if re.search(odd, n)}
        )

    odd = r"(o_proj|experts\.\d\.up_proj)\.weight"
    write(tmp_path, "fine_ue8m0", "qwen2_moe")
    edit_tensors(
        tmp_path, scale(lambda t: t.float() * 1.5 if t.dtype == torch.float8_e8m0fnu else t)
    )
    edit_tensors(tmp_path / "twin", scale(lambda t: t * 1.5))
    model = check(
        tmp_path, logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "twin"))
    )
    attention = model.model.layers[0].self_attn
    holders = attention.q_proj, attention.o_proj, model.get_submodule(EXPERTS).down_proj
    assert [h.input_scheme for h in holders] == ["fp8_group_ue8m0", "fp8_group", "fp8_group"]
    assert "o_proj are not the declared powers of two" in caplog.text
