"""What would need a packed layer's weight is refused by name, and the model stays as it was."""

import copy
import importlib.metadata

import pytest
import torch
from torch import nn

import fp4pass
from fp4pass.parallel.collectives import Link
from fp4pass.parallel.cuts import Cut
from tests.support.adapters import lora, peft, quantized, twins
from tests.support.checkpoints import logits, tiny_model
from tests.support.helpers import random_weight

BOTH = ["embed_tokens", "q_proj"]  # PEFT comes to the first, which is not packed, before the second
REFUSED = {
    "not use_dora": lambda: lora(BOTH, use_dora=True),
    "not alora_invocation_tokens": lambda: lora(alora_invocation_tokens=[1]),
    "not init_lora_weights='pissa'": lambda: lora(init_lora_weights="pissa"),
    "not init_lora_weights='olora'": lambda: lora(init_lora_weights="olora"),
    "not IA3Config": lambda: peft.IA3Config(),
    "not AdaLoraConfig": lambda: peft.AdaLoraConfig(total_step=9),
    "not LoKrConfig": lambda: peft.LoKrConfig(target_modules="all-linear"),
    "lm_head takes no adapter": lambda: lora([*BOTH, "lm_head"]),
    "modules_to_save cannot train lm_head": lambda: lora(modules_to_save=["lm_head"]),
    "modules_to_save cannot train .*mlp.gate_proj": lambda: lora(BOTH, modules_to_save=["mlp"]),
    "trainable_token_indices cannot": lambda: lora(trainable_token_indices={"lm_head": [1]}),
    "target_parameters cannot": lambda: lora(BOTH, target_parameters=["up_proj.weight"]),
}


def state(model):
    return list(model.named_modules()), [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_changes_nothing(message):
    model = quantized(format="fp8_channel", ignore=())
    before, expected = state(model), logits(model)
    for add in (peft.get_peft_model, type(model).add_adapter):
        with pytest.raises(fp4pass.Error, match=message):
            add(model, REFUSED[message]())
        assert state(model) == before and torch.equal(logits(model), expected)
    model.add_adapter(lora(["q_proj"]))
    with pytest.raises(fp4pass.Error, match=message):
        model.add_adapter(REFUSED[message](), "second")
    assert list(model.peft_config) == ["default"]


def test_an_older_peft_is_refused_only_for_packed_layers(monkeypatch):
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda n: "0.17" if n == "peft" else real(n))
    peft.get_peft_model(tiny_model(), lora())
    with pytest.raises(ImportError, match="Adapters on packed layers need a newer PEFT"):
        peft.get_peft_model(quantized(), lora())


def test_targets_that_come_from_a_state_dict():
    keys = dict.fromkeys(["model.layers.0.self_attn.q_proj.lora_A.weight"])
    with pytest.raises(fp4pass.Error, match="not use_dora"):
        peft.inject_adapter_in_model(lora(["none"], use_dora=True), quantized(), state_dict=keys)


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("qwen2_moe", "modelopt_nvfp4", {}),
        ("qwen2_moe", "modelopt_nvfp4", {"targets": ["q_proj", "down_proj"]}),
        ("gpt_oss", "stacked_mxfp4", {"targets": [], "target_parameters": ["gate_up_proj"]}),
    ],
)
def test_an_adapter_for_routed_experts(family, layout, settings, tmp_path):
    packed, decoded = twins(tmp_path, layout, family)
    peft.get_peft_model(decoded, lora(**settings)).save_pretrained(tmp_path / "a")
    for load in (peft.PeftModel.from_pretrained, type(packed).load_adapter):
        with pytest.raises(fp4pass.Error, match=r"routed experts model\.layers\.0\.mlp\.experts"):
            load(packed, str(tmp_path / "a"))


def test_merging():
    model = peft.get_peft_model(quantized(format="fp8_channel"), lora(BOTH))
    before, layer = copy.deepcopy(model.state_dict()), model.model.model.layers[0].self_attn.q_proj
    for merge in (model.merge_and_unload, model.merge_adapter, layer.merge):
        with pytest.raises(fp4pass.Error, match="cannot be merged into packed weights"):
            merge()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_layers_that_are_not_packed_take_anything():
    model = peft.get_peft_model(quantized(ignore=["*q_proj"]), lora(["q_proj"], use_dora=True))
    expected = logits(model)
    torch.testing.assert_close(logits(model.merge_and_unload()), expected, rtol=0, atol=1e-4)


def test_a_layer_that_is_split_over_ranks():
    model = quantized()
    cut = Cut("N", (range(64), range(64, 128)), paired=True)
    Link(cut, 0, "").attach(model.model.layers[0].self_attn.q_proj)
    with pytest.raises(fp4pass.Error, match="q_proj takes no adapter, as it is split over ranks"):
        model.add_adapter(lora(["q_proj"]))


class Halving(fp4pass.QuantLinear):
    def forward(self, x):
        return super().forward(x)[..., ::2]


def test_a_subclass_of_another_shape(caplog):
    layers = (kind(random_weight("nvfp4", 32, 32)) for kind in (fp4pass.QuantLinear, Halving))
    model = nn.Sequential(*layers)
    with pytest.raises(fp4pass.Error, match="Halving does not map in_features to out_features"):
        peft.get_peft_model(model, lora(["1"], task_type=None))
    assert peft.get_peft_model(model, lora(task_type=None)).targeted_module_names == ["0"]
    assert "all-linear leaves out 1" in caplog.text
