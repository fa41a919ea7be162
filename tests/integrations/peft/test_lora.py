"""LoRA on packed linears gives what it gives on the decoded weights."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from torch import nn

import fp4pass
from fp4pass.lowering.formats import FORMATS
from tests.support.adapters import gradients, lora, peft, quantized, twins
from tests.support.checkpoints import IDS, logits, packed_layers, tiny_model
from tests.support.helpers import DEVICES, ROOT, random_weight, relative_error

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def assert_alike(ours, theirs, bound=1e-4):
    assert relative_error(logits(ours), logits(theirs)) < bound
    found, expected = gradients(ours), gradients(theirs)
    assert found.keys() == expected.keys() and expected
    for name, gradient in expected.items():
        assert found[name].dtype == gradient.dtype
        assert relative_error(found[name], gradient) < bound, name


def adapted_alike(packed, decoded, config):
    ours, theirs = (peft.get_peft_model(m, copy.deepcopy(config)) for m in (packed, decoded))
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(theirs))
    return ours, theirs


@pytest.mark.parametrize("layout", ["modelopt_nvfp4", "fine_block"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stored_adapter_by_both_ways_of_loading(layout, dtype, tmp_path):
    packed, decoded = twins(tmp_path, layout, dtype=dtype)
    peft.get_peft_model(copy.deepcopy(decoded), lora()).save_pretrained(tmp_path / "a")
    bound, layers = 1e-4 if dtype == torch.float32 else 0.05, set(packed_layers(packed).values())
    wrapped = (
        peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "a", is_trainable=True)
        for model in (packed, decoded)
    )
    assert_alike(*wrapped, bound)
    for model in (packed, decoded):
        model.load_adapter(str(tmp_path / "a"), is_trainable=True)
    assert_alike(packed, decoded, bound)
    assert set(packed_layers(packed).values()) == layers


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_from_quantize(format, device):
    decoded = tiny_model().to(device, torch.float16)
    packed = fp4pass.quantize(copy.deepcopy(decoded), format, ["lm_head"])
    for name, layer in packed_layers(packed).items():
        weight = fp4pass.QuantWeight(layer.weight, layer.weight_scale, format, layer.weight_scale_2)
        decoded.get_submodule(name).weight.data.copy_(weight.dequantize())
    assert_alike(*adapted_alike(packed, decoded, lora()), 0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"bias": "all"},
        {"bias": "lora_only", "lora_bias": True, "targets": ["q_proj"]},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "targets": r".*\.(v|down)_proj"},
        {"targets": None, "modules_to_save": ["lm_head"]},
        {"targets": ["embed_tokens", "up_proj"], "layer_replication": [(0, 1), (0, 1)]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_options(settings, tmp_path):
    assert_alike(*adapted_alike(*twins(tmp_path, "fine_block"), lora(**settings)))


@pytest.mark.parametrize("init", [True, "gaussian", "orthogonal", "nora"])
def test_a_new_adapter_changes_nothing_and_warns_of_nothing(init):
    model = quantized(format="fp8_channel").bfloat16()
    before = logits(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.add_adapter(lora(init_lora_weights=init))
    assert relative_error(logits(model), before) < 0.02
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("family", "layout"), [("mixtral", "modelopt_nvfp4"), ("gpt_oss", "stacked_mxfp4")]
)
def test_gradients_pass_through_packed_experts(family, layout, tmp_path):
    packed, decoded = twins(tmp_path, layout, family, num_hidden_layers=2)
    assert_alike(*adapted_alike(packed, decoded, lora(ATTENTION, layers_to_transform=[0])))


def test_all_linear_leaves_out_routed_experts_and_is_stored_so(tmp_path, caplog):
    packed, decoded = twins(tmp_path, family="qwen2_moe", num_hidden_layers=3)
    again = copy.deepcopy(packed)
    ours = peft.get_peft_model(packed, lora())
    assert "all-linear leaves out model.layers.0.mlp.experts and 2 more" in caplog.text
    assert sum("shared_expert." in name for name in ours.targeted_module_names) == 9
    ours.save_pretrained(tmp_path / "a")
    for model in (decoded, again):
        assert_alike(ours, peft.PeftModel.from_pretrained(model, tmp_path / "a", is_trainable=True))


def test_several_adapters(tmp_path):
    packed, decoded = twins(tmp_path, "fine_block")
    base = logits(packed)
    ours, theirs = adapted_alike(packed, decoded, lora())
    theirs.add_adapter("b", lora(["q_proj", "up_proj"], r=2))
    theirs.save_pretrained(tmp_path / "a")
    ours.load_adapter(tmp_path / "a/b", "b")
    for names in ("b", ["default", "b"]):
        for model in (ours, theirs):
            model.base_model.set_adapter(names)
        assert_alike(ours, theirs)
    mixed = (m.eval()(IDS, adapter_names=["b", "default"]).logits for m in (ours, theirs))
    assert relative_error(*mixed) < 1e-4
    with ours.disable_adapter():
        assert torch.equal(logits(ours), base)
    assert torch.equal(logits(ours.unload()), base)


def test_a_layout_of_a_backend(tmp_path):
    ours, theirs = adapted_alike(*twins(tmp_path), lora())
    for layer in packed_layers(ours).values():
        layer.set_layout("tiled")
    assert_alike(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, tmp_path):
    ours, theirs = adapted_alike(*twins(tmp_path, family="mixtral"), lora(ATTENTION))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    ours.get_base_model().model.layers[0].self_attn.register_forward_pre_hook(
        lambda *args: calls.append(args)
    )
    assert_alike(ours.train(), theirs)
    assert len(calls) == 3  # for the logits, for the loss, and again in its backward pass


@pytest.mark.parametrize("wrapped", [True, False])
def test_trainer(wrapped, tmp_path):
    models = twins(tmp_path)
    rows, base = [{"input_ids": row, "labels": row} for row in IDS], copy.deepcopy(models[0])
    settings = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=3,
        optim="sgd",
        learning_rate=0.3,
        gradient_checkpointing=True,
        use_cpu=True,
        disable_tqdm=True,
    )
    for model in reversed(models):
        torch.manual_seed(0)
        if wrapped:
            model = peft.get_peft_model(model, lora())
        else:
            model.add_adapter(lora())
        before = logits(model)
        transformers.Trainer(model, settings, train_dataset=rows).train()
    assert (
        relative_error(*map(logits, models)) < 1e-4 < 0.05 < relative_error(logits(model), before)
    )
    stored = peft.PeftModel.from_pretrained(base, tmp_path / "run/checkpoint-3")
    assert torch.equal(logits(stored), logits(model))


def test_training_compiled(tmp_path, graphs):
    ours, theirs = adapted_alike(*twins(tmp_path), lora())
    ours.compile(backend="fp4pass", fullgraph=True)
    assert_alike(ours, theirs)
    assert [str(graph.graph).count("fp4pass.lowered_linear") for graph in graphs] == [7, 7]


def test_switching_and_hot_swapping_a_compiled_model(tmp_path, graphs):
    from peft.utils import hotswap

    ours, theirs = adapted_alike(*twins(tmp_path, "fine_block"), lora())
    theirs.add_adapter("b", lora(["q_proj"], r=2))
    theirs.save_pretrained(tmp_path / "a")
    ours.load_adapter(tmp_path / "a/b", "b")
    hotswap.prepare_model_for_compiled_hotswap(ours.eval(), target_rank=4)
    compiled = torch.compile(ours, backend="fp4pass", fullgraph=True)
    for name in ("b", "default", "b", "default"):
        theirs.set_adapter(name)
        ours.set_adapter(name)
        assert relative_error(logits(compiled), logits(theirs)) < 1e-4
    hotswap.hotswap_adapter(ours, tmp_path / "a/b", "default", torch_device="cpu")
    theirs.set_adapter("b")
    assert relative_error(logits(compiled), logits(theirs)) < 1e-4
    assert len(graphs) == 2


class Doubling(fp4pass.QuantLinear):
    def forward(self, x):
        return super().forward(2 * x)


def test_any_module_with_a_subclass_that_is_called_as_it_is():
    weight, x = random_weight("mxfp8", 48, 32), torch.randn(3, 32)
    model = peft.inject_adapter_in_model(lora(task_type=None), nn.Sequential(Doubling(weight)))
    expected = x @ (2 * weight.dequantize() + model[0].get_delta_weight("default")).T
    assert relative_error(model(x), expected) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.LNTuningConfig(task_type="CAUSAL_LM"),
        peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1),
    ],
    ids=lambda config: type(config).__name__,
)
def test_methods_that_leave_the_linears_alone(config, tmp_path):
    ours, theirs = adapted_alike(*twins(tmp_path, "fine_block", hidden_size=64), config)
    for model in (ours, theirs):
        for name, parameter in model.named_parameters():
            if name.endswith("adaption_gate"):
                parameter.data.fill_(1)
    assert_alike(ours, theirs)


def test_quantizing_a_model_that_has_an_adapter(caplog):
    model = peft.get_peft_model(tiny_model(), lora(["q_proj", "lm_head"], r=32))
    model.add_adapter("dora", lora(["v_proj"], use_dora=True))
    names = {name.partition("attn.")[2] for name in packed_layers(fp4pass.quantize(model, "mxfp8"))}
    assert names == {"q_proj.base_layer", "k_proj", "o_proj", ""}
    for reason in ("part of an adapter", "not plain, unmerged LoRA", "the head's weight"):
        assert reason in caplog.text
    assert all(gradient.any() for gradient in gradients(model).values())


ADAPTING = """
import importlib.util, sys, torch, fp4pass
fp4pass.QuantLinear, fp4pass.quantize
assert not [finder for finder in sys.meta_path if "fp4pass.imports" in repr(finder)]
model = torch.load(sys.argv[1], weights_only=False)
assert "peft" not in sys.modules and importlib.util.find_spec("peft")
import peft
assert peft.__loader__ is peft.__spec__.loader and "fp4pass" not in repr(peft.__loader__)
peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))(torch.ones(32)).sum().backward()
"""


def test_peft_imported_after_a_model_is_unpickled(tmp_path):
    """In all the other tests it is imported first."""
    torch.save(fp4pass.quantize(nn.Sequential(nn.Linear(32, 32)), "nvfp4"), tmp_path / "model.pt")
    command = [sys.executable, "-c", ADAPTING, tmp_path / "model.pt"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
