"""The producers and schemes that `LAYOUTS` does not have, and what makes no difference."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fp4pass
from fp4pass import planner
from fp4pass.options import Options
from tests.support.checkpoints import (
    IDS,
    LAYOUTS,
    declare,
    edit_config,
    edit_tensors,
    logits,
    packed_layers,
    rename,
    tiny_model,
    write,
)
from tests.support.helpers import DEVICES, relative_error

ATTENTION = "model.layers.0.self_attn"


def load(folder, device="cpu"):
    return fp4pass.load(folder, device, torch.float32, activations="16bit")


def kinds(model):
    holders = (h for layer in packed_layers(model).values() for h in layer.holders().values())
    return {(holder.format, holder.input_scheme) for holder in holders}


def twin_logits(folder):
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder / "twin"))


def planned(folder):
    return next(planner.ranks(str(folder), Options())).report.to_dict()["layers"]


def quark(weight, inputs=None):
    tensors = {"weight": weight, "input_tensors": inputs}
    return {
        "quant_method": "quark",
        "global_quant_config": tensors,
        "exclude": ["lm_head", "*gate"],
    }


def stage(dtype, qscheme, **more):
    return {"dtype": dtype, "qscheme": qscheme, **more}


MXFP4 = stage("fp4", "per_group", group_size=32, is_dynamic=True)
NVFP4 = [stage("fp4", "per_group", group_size=16), stage("fp8_e4m3", "per_tensor")]
PER_ROW = stage("fp8_e4m3", "per_channel", is_dynamic=True)
PER_TENSOR = stage("fp8_e4m3", "per_tensor")
FBGEMM = {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["shared_expert_gate"]}


@pytest.mark.parametrize(
    ("tensors_as", "quantization", "kind"),
    [
        ("modelopt_mxfp4", quark(MXFP4, MXFP4), ("mxfp4", "mxfp4")),
        ("modelopt_mxfp4", quark(MXFP4), ("mxfp4", "16bit")),
        ("modelopt_nvfp4", quark(NVFP4, NVFP4), ("nvfp4", "nvfp4")),
        ("modelopt_fp8", quark(PER_TENSOR, PER_TENSOR), ("fp8_tensor", "fp8_tensor")),
        ("modelopt_fp8_channel", quark(PER_ROW, PER_ROW), ("fp8_channel", "fp8_token")),
        ("ct_fp8_channel", FBGEMM, ("fp8_channel", "16bit")),
    ],
)
def test_quark_and_fbgemm(tmp_path, tensors_as, quantization, kind):
    expected = write(tmp_path, tensors_as, "qwen2_moe")
    declare(tmp_path, quantization)
    if kind[0] == "nvfp4":
        rename(tmp_path, ("input_scale", "input_scale_2"))
    model = load(tmp_path)
    assert relative_error(logits(model), expected) < 1e-5
    assert kinds(model) == {kind}
    from_weights = planned(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert planned(tmp_path) == from_weights


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "scaled"), [("llama", "(o|down)_proj"), ("qwen2_moe", "down_proj")]
)
def test_awq(tmp_path, family, scaled, device):
    write(tmp_path, family=family)
    real = load_file(tmp_path / "twin/model.safetensors")
    names = [name for name in real if re.search(rf"{scaled}\.weight", name)]
    factors = {name: torch.rand(real[name].shape[1]).bfloat16() + 0.5 for name in names}
    stored = {name.replace("weight", "pre_quant_scale"): f for name, f in factors.items()}
    edit_tensors(tmp_path, lambda tensors: tensors.update(stored))
    edit_tensors(tmp_path / "twin", lambda t: t.update({n: t[n] * f for n, f in factors.items()}))
    declare(tmp_path, LAYOUTS["modelopt_nvfp4"][2] | {"quant_algo": "NVFP4_AWQ"})
    model = load(tmp_path, device)
    assert relative_error(logits(model), twin_logits(tmp_path)) < 1e-5
    assert len(packed_layers(model)) == 7  # the routed experts of the MoE model are dequantized


def test_nvfp4_weights_with_fp8_activations_and_a_scale_for_each_32(tmp_path):
    def halve(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            scale = tensors[name] = tensors[name][:, ::2]
            data, factor = tensors[name.removesuffix("_scale")], tensors[f"{name}_2"]
            weight = fp4pass.QuantWeight(data, scale.repeat_interleave(2, 1), "nvfp4", factor)
            real[name.removesuffix("_scale")] = weight.dequantize()

    real = {}
    write(tmp_path, family="mixtral")
    edit_tensors(tmp_path, halve)
    edit_tensors(tmp_path / "twin", lambda tensors: tensors.update(real))
    declare(tmp_path, LAYOUTS["modelopt_nvfp4"][2] | {"quant_algo": "W4A8_NVFP4_FP8"})
    model = load(tmp_path)
    assert relative_error(logits(model), twin_logits(tmp_path)) < 1e-5
    assert kinds(model) == {("nvfp4", "fp8_tensor")}


def test_mxfp4_weights_with_fp8_activations(tmp_path):
    def add_input_scales(tensors):
        scales = [name for name in tensors if name.endswith("weight_scale")]
        tensors |= {name.replace("weight_", "input_"): torch.ones(()) for name in scales}

    expected = write(tmp_path, "modelopt_mxfp4")
    edit_tensors(tmp_path, add_input_scales)
    declare(tmp_path, LAYOUTS["modelopt_mxfp4"][2] | {"quant_algo": "W4A8_MXFP4_FP8"})
    model = load(tmp_path)
    assert relative_error(logits(model), expected) < 1e-5
    assert kinds(model) == {("mxfp4", "fp8_tensor")}


@pytest.mark.parametrize("format", ["fp8_channel", "fp8_tensor", "nvfp4", "mxfp8", "mxfp4"])
def test_what_torchao_flattens(tmp_path, format):
    pytest.importorskip("torchao")
    from torchao import quantization as ao
    from torchao.prototype.mx_formats import inference_workflow as mx
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    element = torch.float4_e2m1fn_x2 if format == "mxfp4" else torch.float8_e4m3fn
    if format.startswith("fp8"):
        granularity = ao.PerRow() if format == "fp8_channel" else ao.PerTensor()
        config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity)
    elif format == "nvfp4":
        config = mx.NVFP4WeightOnlyConfig()
    else:
        config = mx.MXDynamicActivationMXWeightConfig(
            weight_dtype=element, activation_dtype=element
        )

    def rounded(weight):
        if format.startswith("fp8"):
            return ao.Float8Tensor.from_hp(weight, granularity=granularity)
        if format == "nvfp4":
            factor = weight.abs().max() / (6 * 448)
            return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=factor, is_swizzled_scales=True)
        return MXTensor.to_mx(weight, element, 32, is_swizzled_scales=True)

    twin = tiny_model()
    state = twin.state_dict()
    for name in (name for name in twin.state_dict() if name.endswith("_proj.weight")):
        state[name] = rounded(state[name])
        twin.get_parameter(name).data = state[name].dequantize(torch.float32)
    tensors, metadata = flatten_tensor_state_dict(state)
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    twin.config.save_pretrained(tmp_path)
    declare(tmp_path, json.loads(json.dumps(transformers.TorchAoConfig(config).to_dict())))
    model = load(tmp_path)
    assert relative_error(logits(model), logits(twin)) < 1e-5
    assert {kind[0] for kind in kinds(model)} == {format}
    from_weights = planned(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert planned(tmp_path) == from_weights


def _rotation(*locations):
    uses = [{"targets": ["Linear"], "location": location} for location in locations]
    return {"transform_config": {"config_groups": {"R1": {"type": "hadamard", "apply": uses}}}}


@pytest.mark.parametrize(
    ("settings", "tensors"),
    [
        (_rotation("weight_input", "weight_output"), []),
        ({"sparsity_config": {"format": "dense", "global_sparsity": 0.1}}, []),
        ({"kv_cache_scheme": {"num_bits": 8}}, ["k_proj.output_scale", "v_proj.output_scale"]),
        ({}, ["k_proj.k_bias", "v_proj.v_bias", "k_proj.k_scale", "v_scale"]),
    ],
)
def test_what_changes_nothing_at_inference(tmp_path, settings, tensors):
    expected = write(tmp_path, "ct_fp8_channel")
    declare(tmp_path, LAYOUTS["ct_fp8_channel"][2] | settings)
    edit_tensors(tmp_path, lambda t: t.update({f"{ATTENTION}.{n}": torch.ones(1) for n in tensors}))
    assert relative_error(logits(load(tmp_path)), expected) < 1e-5


def test_an_input_scale_beside_an_unquantized_weight(tmp_path):
    expected = write(tmp_path, layers="mlp.*_proj")
    edit_tensors(tmp_path, lambda t: t.update({f"{ATTENTION}.q_proj.input_scale": torch.ones(())}))
    assert relative_error(logits(load(tmp_path)), expected) < 1e-5


@pytest.mark.parametrize(
    ("quantization", "words"),
    [
        (LAYOUTS["ct_fp8"][2] | _rotation("weight_input", "input"), "transform at 'input'"),
        (quark(stage("int4", "per_group", group_size=32)), "'int4 per_group 32'"),
        (quark(MXFP4) | {"algo_config": [{"r4": True}]}, "rotations that run at inference"),
        ({"quant_method": "torchao", "quant_type": "int4_weight_only"}, "int4_weight_only"),
    ],
)
def test_plan_and_load_refuse_alike(tmp_path, quantization, words):
    write(tmp_path, "ct_fp8")
    declare(tmp_path, quantization)
    with pytest.raises(fp4pass.Error, match=words):
        load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(fp4pass.Error, match=words):
        planned(tmp_path)


def test_an_entry_is_refused_only_if_the_model_has_its_layer(tmp_path):
    def mixed(odd):
        layers = {f"{ATTENTION}.q_proj": {"quant_algo": "NVFP4"}, odd: {"quant_algo": "INT8"}}
        return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}

    expected = write(tmp_path, layers="q_proj|o_proj")
    declare(tmp_path, mixed("mtp.layers.0.mlp.experts"))
    assert relative_error(logits(load(tmp_path)), expected) < 1e-5
    declare(tmp_path, mixed(f"{ATTENTION}.o_proj"))
    with pytest.raises(fp4pass.Error, match="'INT8' is not supported"):
        load(tmp_path)


@pytest.mark.parametrize(
    "fields", [{"architectures": ["LLamaForCausalLm"]}, {"model_type": "alpaca"}]
)
def test_either_the_class_or_the_model_type_may_be_unknown(tmp_path, fields):
    expected = write(tmp_path)
    edit_config(tmp_path, lambda config: config.update(fields))
    assert relative_error(logits(load(tmp_path), IDS), expected) < 1e-5
