"""Layers whose real weight the model needs. `load` never returns a model whose first call fails."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers.models.llama import modeling_llama

import fp4pass
from fp4pass import planner, report
from fp4pass.loading import bypasses, experts, layers
from fp4pass.options import Options
from tests.support.checkpoints import (
    IDS,
    LAYOUTS,
    edit_tensors,
    finish,
    logits,
    packed_layers,
    store,
    write,
)
from tests.support.families import FAMILIES, tiny_family
from tests.support.helpers import relative_error

UP = "model.layers.0.mlp.up_proj"


def load(folder):
    return fp4pass.load(folder, "cpu", torch.float32, activations="16bit")


def write_every_matrix(folder, model):
    """Round each weight that a producer could to FP8, embeddings and routers too."""
    model.save_pretrained(folder / "twin")
    real = load_file(folder / "twin/model.safetensors")
    stored = dict(real)
    turned = tuple(f"{n}.weight" for n, m in model.named_modules() if layers.is_conv1d(m))
    for name, tensor in real.items():
        if (name.endswith(".weight") and tensor.dim() == 2) or (
            name.endswith("_proj") and tensor.dim() == 3
        ):
            scale = tensor.abs().max().clamp(min=1e-6) / 448
            codes = (tensor / scale).to(torch.float8_e4m3fn)
            stored[name], stored[f"{name}_scale"] = codes.T if name in turned else codes, scale
            real[name] = codes.float() * scale
    return finish(folder, type(model), real, stored, {"quant_method": "fp8"})


HEADS_AND_ROUTERS = {"lm_head", "router", "gate", "wg", "classifier"}
# The other layers that are dequantized.
DEQUANTIZED = {
    "axk2": {"weights_proj"},
    "deepseek_v32": {"weights_proj"},
    "falcon_mamba": {"dt_proj"},
    "glm_moe_dsa": {"weights_proj"},
    "hy_v4": {"weights_proj"},
    "jamba": {"dt_proj"},
    "longcat_flash": {"experts"},
    "mamba": {"dt_proj"},
    "rwkv": {"output", "value"},
    "zamba2": {"q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj", "0", "1"},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_every_matrix_quantized(tmp_path, family):
    original = tiny_family(family)
    expected = write_every_matrix(tmp_path, original)
    model = load(tmp_path)
    assert relative_error(logits(model), expected) < 1e-4
    leaves = {
        name.rpartition(".")[2]
        for name, _ in report.dequantized(model)
        if layers.is_layer(model.get_submodule(name))
    }
    others = DEQUANTIZED.get(family, set())
    if family == "longcat_flash" and any(map(experts.is_experts, original.modules())):
        others = set()  # newer releases give its experts the usual interface
    assert leaves - HEADS_AND_ROUTERS == others
    assert packed_layers(model)


@pytest.mark.quick
def test_an_encoder_decoder_whose_layers_cast_to_their_weights_type(tmp_path):
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2
    )
    original = transformers.T5ForConditionalGeneration(config)
    original.save_pretrained(tmp_path / "twin")
    real = load_file(tmp_path / "twin/model.safetensors")
    stored = dict(real)
    for name in (name for name in real if "DenseReluDense" in name):
        stored[name], stored[f"{name}_scale"] = real[name].to(torch.float8_e4m3fn), torch.ones(())
        real[name] = stored[name].float()
    store(tmp_path, real, stored, {"quant_method": "fp8"})
    twin, model = type(original).from_pretrained(tmp_path / "twin"), load(tmp_path)
    actual, expected = (m(IDS, decoder_input_ids=IDS).logits for m in (model, twin))
    assert relative_error(actual, expected) < 1e-5
    assert {name.rpartition(".")[2] for name in packed_layers(model)} == {"wi"}


class Casting(modeling_llama.LlamaMLP):
    def forward(self, x):
        up = x @ self.up_proj.weight.float().T + self.up_proj.bias
        return self.down_proj(self.act_fn(self.gate_proj(x)) * up)


@pytest.mark.quick
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "stacked_mxfp4"])
def test_the_reason_is_in_the_warning_the_plan_and_the_report(
    tmp_path, layout, monkeypatch, caplog
):
    expected = write(tmp_path, layout, mlp_bias=True, use_cache=False)
    monkeypatch.setattr(modeling_llama, "LlamaMLP", Casting)
    model = load(tmp_path)
    assert relative_error(logits(model), expected) < 1e-5
    assert f"dequantizing {UP}, as Casting reads its weight directly" in caplog.text
    reports = [fp4pass.explain(model, IDS)] if layout == "ct_nvfp4" else []
    for _ in ("from the tensors", "from the config"):
        reports.append(next(planner.ranks(str(tmp_path), Options())).report)
        (tmp_path / "model.safetensors").unlink(missing_ok=True)
    note = {"name": UP, "reason": "dequantized, as Casting reads its weight directly"}
    assert all(note in each.to_dict()["skipped"] for each in reports)


def test_a_state_dict_in_which_the_layer_was_packed_still_loads(tmp_path, monkeypatch):
    expected = write(tmp_path / "old", mlp_bias=True)
    state = load(tmp_path / "old").state_dict()
    write(tmp_path / "new", mlp_bias=True)
    monkeypatch.setattr(modeling_llama, "LlamaMLP", Casting)
    model = load(tmp_path / "new")
    model.load_state_dict(state)
    assert relative_error(logits(model), expected) < 1e-5


@pytest.mark.parametrize("layers", [r"experts\.[012]", r"experts.*(gate|up)_proj"])
def test_a_block_of_which_only_a_part_is_quantized(tmp_path, layers, caplog):
    expected = write(tmp_path, family="qwen2_moe", layers=layers)
    assert relative_error(logits(load(tmp_path)), expected) < 1e-5
    assert "only some of its weights are quantized" in caplog.text


@pytest.mark.parametrize("part", [".down_proj.", "experts.1."])
def test_a_block_whose_experts_differ_in_format(tmp_path, part, caplog):
    def take_from(folder):
        def change(tensors):
            for name in [name for name in tensors if part in name]:
                del tensors[name]
            tensors |= {
                n: t for n, t in load_file(folder / "model.safetensors").items() if part in n
            }

        return change

    write(tmp_path, "ct_nvfp4_w4a16", "qwen2_moe", r"experts\.\d")
    write(other := tmp_path / "other", "ct_fp8_channel", "qwen2_moe", r"experts\.\d")
    edit_tensors(tmp_path, take_from(other))
    edit_tensors(tmp_path / "twin", take_from(other / "twin"))
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "twin"))
    assert relative_error(logits(load(tmp_path)), expected) < 1e-5
    assert "differ in format" in caplog.text


def test_quantized_input_embeddings_that_the_head_shares(tmp_path):
    expected = write(tmp_path, layers="embed_tokens", tie_word_embeddings=True)
    model = load(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert relative_error(logits(model), expected) < 1e-5


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.on, self.off, self.changing = True, False, False
        for name in "abcdefgh":
            setattr(self, name, nn.Linear(1, 1))

    def forward(self, x):
        if self.training and x is None:
            x = self.a.weight
        if self.off:
            x = self.b.weight
        x = x if self.on else self.c.weight
        if not self.training:
            x = self.d.weight
        if self.off or x is None:
            x = self.e.weight
        if self.changing:
            x = self.f.weight
        self.changing = True
        if (x if x is None else self).off:
            x = self.g.weight
        try:
            return x()
        except TypeError:
            return self.h.weight


@pytest.mark.quick
def test_only_branches_that_a_constant_flag_rules_out_are_passed_over():
    def read(**options):
        return "".join(
            n for n in "abcdefgh" if any(bypasses.weight_uses(Branching(), n, "weight", **options))
        )

    assert (read(), read(at_inference=True)) == ("abcdefgh", "defgh")
