"""Writes tiny checkpoints as each producer lays them out, beside a float32 twin of each.

The twin holds the same real weights and loads through plain transformers, so it is the oracle.
"""

import json
import re
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters

import fp4pass
from tests.support.helpers import random_weight

_SIZES = {
    "vocab_size": 64,
    "hidden_size": 160,  # one block of 128 and a partial one
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED_EXPERT = {**_MOE, "num_experts": 4, "shared_expert_intermediate_size": 32}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_FAMILIES = {
    "llama": {"attention_bias": True},
    "phi3": {},
    "qwen3": {},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": {**_DELTA_NET, **_SHARED_EXPERT},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
    },
    "deepseek_v3": {
        **_MOE,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "qwen2_moe": _SHARED_EXPERT,
    "qwen3_5_moe_text": {**_SHARED_EXPERT, "layer_types": ["full_attention"]},
    "mixtral": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "gpt_oss": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "llama4_text": {"num_experts_per_tok": 2, "num_local_experts": 4, "intermediate_size_mlp": 96},
    "minimax_m3_vl_text": {
        "num_experts_per_tok": 2,
        "num_local_experts": 4,
        "dense_intermediate_size": 128,
        "shared_intermediate_size": 128,
        "rotary_dim": 16,
    },
    "deepseek_v4": {
        **_MOE,
        "n_routed_experts": 4,
        "layer_types": ["sliding_attention"],
        "mlp_layer_types": ["moe"],
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 128,
        "qk_rope_head_dim": 16,
        "num_nextn_predict_layers": 0,
    },
    "qwen4_exp_text": {
        **_DELTA_NET,
        **_SHARED_EXPERT,
        "layer_types": ["linear_attention"] * 2,
        "hc_count": 2,
        "hc_lowrank": 16,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "ple_embed_dim": 128,
        "ple_layer_ids": [1],
        "split_ngram_parts": 4,
        "eos_token_id": 2,
    },
    "nemotron_h": {
        **_MOE,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 32,
        "layers_block_type": ["attention", "moe"],
        "num_hidden_layers": 2,
    },
}
IDS = torch.arange(24).view(2, 12) * 7 % 64


def tiny_model(family="llama", **settings):
    config = transformers.AutoConfig.for_model(family, **_SIZES | _FAMILIES[family] | settings)
    return _randomised(transformers.AutoModelForCausalLM.from_config(config))


def tiny_composite(family, text, vision, **settings):
    """A vision-language model."""
    config = transformers.AutoConfig.for_model(
        family, text_config=_SIZES | text, vision_config=vision, **settings
    )
    return _randomised(transformers.AutoModelForImageTextToText.from_config(config))


def _randomised(model):
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 or name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model.eval()


def packed_layers(model):
    kinds = (fp4pass.QuantLinear, fp4pass.QuantExperts)
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*gate"]}


def ct_group(bits, strategy, **more):
    return {"num_bits": bits, "type": "float", "strategy": strategy, **more}


def _ct(weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*gate$"],
    }


def _fine(**more):
    return {"quant_method": "fp8", "modules_to_not_convert": ["gate", "shared_expert_gate"], **more}


_NVFP4, _BLOCK = ct_group(4, "tensor_group", group_size=16), [128, 128]
_MXFP4, _MXFP8 = (ct_group(bits, "group", group_size=32, dynamic=True) for bits in (4, 8))

# The name of a layout: its format, its input scheme and its quantization_config.
LAYOUTS = {
    "modelopt_nvfp4": ("nvfp4", "nvfp4", _modelopt("NVFP4")),
    "modelopt_nvfp4_w4a16": ("nvfp4", "16bit", _modelopt("W4A16_NVFP4")),
    "modelopt_mxfp4": ("mxfp4", "16bit", _modelopt("W4A16_MXFP4")),
    "modelopt_mxfp8": ("mxfp8", "mxfp8", _modelopt("MXFP8")),
    "modelopt_fp8": ("fp8_tensor", "fp8_tensor", _modelopt("FP8")),
    "modelopt_fp8_channel": ("fp8_channel", "fp8_token", _modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt_fp8_block": ("fp8_block", "16bit", _modelopt("FP8_PB_WO")),
    "ct_nvfp4": ("nvfp4", "nvfp4", _ct(_NVFP4, {**_NVFP4, "dynamic": "local"})),
    "ct_nvfp4_w4a16": ("nvfp4", "16bit", _ct(_NVFP4)),
    "ct_mxfp4": ("mxfp4", "mxfp4", _ct(_MXFP4, _MXFP4)),
    "ct_mxfp8": ("mxfp8", "mxfp8", _ct(_MXFP8, _MXFP8)),
    "ct_fp8": ("fp8_tensor", "fp8_tensor", _ct(ct_group(8, "tensor"), ct_group(8, "tensor"))),
    "ct_fp8_channel": (
        "fp8_channel",
        "fp8_token",
        _ct(ct_group(8, "channel"), ct_group(8, "token", dynamic=True)),
    ),
    "ct_fp8_block": (
        "fp8_block",
        "fp8_group",
        _ct(
            ct_group(8, "block", block_structure=_BLOCK),
            ct_group(8, "group", group_size=128, dynamic=True),
        ),
    ),
    "fine_block": ("fp8_block", "fp8_group", _fine(weight_block_size=_BLOCK)),
    "fine_ue8m0": (
        "fp8_block",
        "fp8_group_ue8m0",
        _fine(weight_block_size=_BLOCK, scale_fmt="ue8m0"),
    ),
    "fine_static": ("fp8_tensor", "fp8_tensor", _fine(activation_scheme="static")),
    "stacked_mxfp4": ("mxfp4", "16bit", {"quant_method": "mxfp4"}),
}
INPUT_SCALE = 2.0**-6


def _encode(layout, n, k):
    """A random weight's tensors under the producer's names, and the real weight."""
    format, input_scheme, _ = LAYOUTS[layout]
    w = random_weight(format, n, k)
    data, scale, factor = w.data, w.scale, w.global_scale
    static = torch.tensor(INPUT_SCALE) if input_scheme in ("nvfp4", "fp8_tensor") else None
    if layout.startswith("modelopt"):
        stored = scale[:, None, :, None] if format == "fp8_block" else scale
        tensors = {"weight": data, "weight_scale": stored, "weight_scale_2": factor}
        tensors["input_scale"] = static
    elif layout.startswith("fine"):
        if layout == "fine_ue8m0":
            scale = scale.to(torch.float8_e8m0fnu)
        tensors = {"weight": data, "weight_scale_inv": scale, "activation_scale": static}
    elif format == "nvfp4":
        tensors = {"weight_packed": data, "weight_scale": scale}
        tensors["weight_global_scale"] = 1 / factor.view(1)
        tensors["input_global_scale"] = None if static is None else 1 / static.view(1)
    else:
        scale = scale.bfloat16() if scale.is_floating_point() else scale
        tensors = {"weight_packed" if format == "mxfp4" else "weight": data, "input_scale": static}
        tensors["weight_scale"] = scale[..., None] if scale.dim() < 2 else scale
    real = fp4pass.QuantWeight(data, scale, format, factor).dequantize()
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}, real


def write(folder, layout="modelopt_nvfp4", family="llama", layers=r"_proj|\.w\d", **settings):
    """Write a checkpoint whose matching `layers` are quantized, and return the twin's logits."""
    return write_model(folder, tiny_model(family, **settings), layout, layers)


def write_model(folder, model, layout, layers=r"_proj|\.w\d"):
    twin = folder / "twin"
    model.save_pretrained(twin)
    real, stored = load_file(twin / "model.safetensors"), {}
    if re.search(layers, "lm_head"):
        real.setdefault("lm_head.weight", torch.empty(_SIZES["vocab_size"], _SIZES["hidden_size"]))
    for name, tensor in real.items():
        path, _, leaf = name.rpartition(".")
        if layout == "stacked_mxfp4" and tensor.dim() == 3:  # [E, K, N]
            w = random_weight("mxfp4", *tensor.mT.shape)
            stored[f"{name}_blocks"] = w.data.unflatten(-1, (-1, 16))
            stored[f"{name}_scales"] = w.scale + 2  # large enough to reach the clamps
            real[name] = 4 * w.dequantize().mT.contiguous()
        elif (
            layout != "stacked_mxfp4"
            and (leaf, tensor.dim()) == ("weight", 2)
            and re.search(layers, path)
        ):
            tensors, real[name] = _encode(layout, *tensor.shape)
            stored |= {f"{path}.{key}": value for key, value in tensors.items()}
        else:
            stored[name] = tensor.clone()
    return finish(folder, type(model), real, stored, LAYOUTS[layout][2])


def write_stacks(folder, model, layout, scale_name="_weight_scale", transpose=False):
    """Quantize each stack of experts as one tensor, in the model's orientation or in the other."""
    format, input_scheme, quantization = LAYOUTS[layout]
    model.save_pretrained(folder / "twin", save_original_format=False)
    real = load_file(folder / "twin/model.safetensors")
    stored, is_kn = dict(real), model.config.model_type in ("gpt_oss", "llama4_text")
    for name in (name for name in real if re.search(r"experts\.\w+_proj$", name)):
        w = random_weight(format, *(real[name].mT if is_kn else real[name]).shape)
        scale = w.scale if w.scale.dim() == 3 else w.scale.view(len(w.scale), -1, 1)
        turn = (lambda t: t.mT) if is_kn != transpose else (lambda t: t)
        stored |= {name: turn(w.data), name + scale_name: turn(scale)}
        if format == "nvfp4":  # one for all the experts
            w.global_scale = w.global_scale[:1].expand_as(w.global_scale)
            stored[f"{name}_weight_scale_2"] = w.global_scale[0]
        if input_scheme in ("nvfp4", "fp8_tensor"):
            stored[f"{name}_input_scale"] = torch.tensor(INPUT_SCALE)
        real[name] = w.dequantize().mT if is_kn else w.dequantize()
    return finish(folder, type(model), real, stored, quantization)


def finish(folder, model_class, real, stored, quantization):
    """`store`, and return the twin's logits."""
    store(folder, real, stored, quantization)
    return logits(model_class.from_pretrained(folder / "twin"))


def store(folder, real, stored, quantization):
    """Write the tensors of a checkpoint and of its twin, whose config is there already."""
    twin = folder / "twin"
    for tensors, home in ((real, twin), (stored, folder)):
        copies = {
            name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
        }
        save_file(copies, home / "model.safetensors")
    config = json.loads((twin / "config.json").read_text())
    config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def rename(folder, *changes):
    """Apply pairs of a regular expression and its replacement to the names of the tensors."""

    def change(tensors):
        for pattern, replacement in changes:
            for name in list(tensors):
                tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)

    edit_tensors(folder, change)


def declare(folder, quantization, **fields):
    edit_config(folder, lambda config: config.update(fields, quantization_config=quantization))


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids.to(model.device), use_cache=False).logits


def decoded_logits(model, ids, prompt_length):
    """The logits of `generate`, compiled whole and made to produce `ids`: [B, steps, V]."""
    ids, on_gpu = ids.to(model.device), model.device.type == "cuda"
    config = transformers.CompileConfig(backend="fp4pass", fullgraph=True)
    config._compile_all_devices = True
    steps, graphs = ids.shape[1] - prompt_length, counters["stats"]["unique_graphs"]
    real_replay, replays = torch.cuda.CUDAGraph.replay, []

    def replay(graph):
        replays.append(graph)
        real_replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", replay):
        out = model.generate(
            ids[:, :prompt_length],
            attention_mask=torch.ones_like(ids[:, :prompt_length]),
            max_new_tokens=steps,
            prefix_allowed_tokens_fn=lambda row, so_far: [int(ids[row, len(so_far)])],
            eos_token_id=None,
            do_sample=False,
            cache_implementation="static",
            compile_config=config,
            output_logits=True,
            return_dict_in_generate=True,
        )
    assert counters["stats"]["unique_graphs"] > graphs
    assert not on_gpu or len(replays) >= steps // 2
    return torch.stack(out.logits, 1)


def resident_bytes(model):
    """Of whole storages, so that a view which keeps more alive is counted for all of it."""
    storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def edit_config(folder, change, name="config.json"):
    config = json.loads((folder / name).read_text())
    change(config)
    (folder / name).write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")


def shard(folder):
    """Deal the tensors into three files, so that a weight and its scales are apart."""
    tensors = load_file(folder / "model.safetensors")
    index = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(index.values()):
        save_file({name: t for name, t in tensors.items() if index[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
