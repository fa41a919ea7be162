"""Tiny diffusers models, and their checkpoints as the real ModelOpt and comfy-kitchen write them."""

import itertools
import json
import re
from collections import defaultdict

import pytest
import torch
from safetensors.torch import save_file

import fp4pass

diffusers = pytest.importorskip("diffusers")

FAMILIES = ("flux2", "wan")


def tiny(family):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "attention_head_dim": 32}
    flux = {"in_channels": 16, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 32}
    if family == "flux":
        sizes = {"pooled_projection_dim": 32, "axes_dims_rope": (8, 8, 16)}
        model = diffusers.FluxTransformer2DModel(**heads, **flux, **sizes)
    elif family == "flux2":
        sizes = {"timestep_guidance_channels": 32, "axes_dims_rope": (8, 8, 8, 8)}
        model = diffusers.Flux2Transformer2DModel(**heads, **flux, **sizes)
    else:
        sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32}
        model = diffusers.WanTransformer3DModel(
            **heads, **sizes, ffn_dim=160, num_layers=2, rope_max_seq_len=32
        )
    return model.eval().requires_grad_(False)


def weightless(model):
    with torch.device("meta"):
        return type(model).from_config(model.config)


def inputs(model, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(1)

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    given = {"encoder_hidden_states": randn(1, 8, 32), "timestep": randn(1).sigmoid()}
    if isinstance(model, diffusers.WanTransformer3DModel):
        return given | {"hidden_states": randn(1, 4, 2, 8, 8)}
    axes = len(model.config.axes_dims_rope)
    given |= {
        "hidden_states": randn(1, 24, 16),
        "img_ids": randn(24, axes),
        "txt_ids": randn(8, axes),
    }
    if isinstance(model, diffusers.FluxTransformer2DModel):
        return given | {"pooled_projections": randn(1, 32)}
    return given | {"guidance": randn(1).sigmoid()}


@torch.no_grad()
def run(model, dtype=torch.float32, device="cpu"):
    return model(**inputs(model, dtype, device)).sample


def pipeline_of(transformer):
    """FLUX's, without text encoders and a VAE."""
    absent = dict.fromkeys(["vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, transformer=transformer, **absent)


def packed_formats(model):
    return {
        name: m.format for name, m in model.named_modules() if isinstance(m, fp4pass.QuantLinear)
    }


def export_with_modelopt(family, config, folder, **options):
    """Returns the model with the weights that ModelOpt itself reads back from its export."""
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = quantization.quantize(tiny(family), getattr(quantization, config), run)
    export_hf_checkpoint(model, export_dir=folder, **options)
    expected = tiny(family)
    for name, layer in expected.named_modules():
        if getattr(ours := model.get_submodule(name), "weight_scale", None) is None:
            continue
        stored = layer.weight.shape, torch.float32, ours.weight.data
        if ours.weight.dtype == torch.uint8:
            scales = {"scale": ours.weight_scale, "double_scale": ours.weight_scale_2}
            layer.weight.data = NVFP4QTensor(*stored).dequantize(**scales, block_sizes={-1: 16})
        else:
            layer.weight.data = FP8QTensor(*stored).dequantize(scale=ours.weight_scale)
    return expected


LAYOUTS = {
    "nvfp4": "TensorCoreNVFP4Layout",
    "float8_e4m3fn": "TensorCoreFP8Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
}


def kitchen_tensor(weight, format):
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    return kitchen.QuantizedTensor.from_float(weight, LAYOUTS[format])


def quantize_with_kitchen(state, formats=tuple(LAYOUTS)):
    """The tensors to store, each layer's mark, and the state that comfy-kitchen reads back.

    The matrices take the formats in turn.
    """
    stored, marks, expected, turns = {}, {}, dict(state), itertools.cycle(formats)
    for key, tensor in state.items():
        if tensor.dim() != 2 or not key.endswith(".weight"):
            stored[key] = tensor
            continue
        mark = marks[key.removesuffix(".weight")] = {"format": next(turns)}
        quantized = kitchen_tensor(tensor, mark["format"])
        stored |= quantized.state_dict(key)
        expected[key] = quantized.dequantize()
    return stored, marks, expected


def write_comfy(path, stored, marks, where="header"):
    """The marks go in the "header", in "tensors", or nowhere."""
    tensors, header = {key: t.contiguous().clone() for key, t in stored.items()}, {}
    if where == "header":
        header["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": marks})
    for layer, mark in marks.items() if where == "tensors" else ():
        tensors[f"{layer}.comfy_quant"] = torch.tensor([*json.dumps(mark).encode()]).byte()
    save_file(tensors, path, header)
    return path


_ORIGINAL_NAMES = {
    "wan": {
        "attn1": "self_attn",
        "attn2": "cross_attn",
        r"to_([qkv])": r"\1",
        r"to_out\.0": "o",
        r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
        "norm2": "norm3",
        r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
        r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
        "condition_embedder.time_proj": "time_projection.1",
        "^scale_shift_table": "head.modulation",
        "scale_shift_table": "modulation",
        "proj_out": "head.head",
    },
    "flux2": {
        "single_transformer_blocks": "single_blocks",
        "transformer_blocks": "double_blocks",
        "attn.to_qkv_mlp_proj": "linear1",
        "attn.to_out.weight": "linear2.weight",
        r"(single.*)attn.norm_q.weight": r"\1norm.query_norm.scale",
        r"(single.*)attn.norm_k.weight": r"\1norm.key_norm.scale",
        "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
        "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
        "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
        "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
        "attn.to_[qkv]": "img_attn.qkv",
        "attn.add_[qkv]_proj": "txt_attn.qkv",
        "attn.to_out.0": "img_attn.proj",
        "attn.to_add_out": "txt_attn.proj",
        r"ff\.linear": "img_mlp.linear",
        r"ff_context\.linear": "txt_mlp.linear",
        r"(modulation\w*)\.linear": r"\1.lin",
        "linear_in": "0",
        "linear_out": "2",
        "x_embedder": "img_in",
        "context_embedder": "txt_in",
        "norm_out.linear": "final_layer.adaLN_modulation.1",
        "proj_out": "final_layer.linear",
    },
}


def original_state(family):
    """A tiny model's state under the names of its first release, in which FLUX fuses q, k and v."""
    parts = defaultdict(list)
    for key, tensor in tiny(family).state_dict().items():
        for ours, theirs in _ORIGINAL_NAMES[family].items():
            key = re.sub(ours, theirs, key)
        parts[key].append(tensor)
    return {key: torch.cat(tensors) for key, tensors in parts.items()}


def from_original(family, state, folder, dtype=torch.float32):
    """What diffusers itself makes of a 16-bit state with original names."""
    model = tiny(family)
    model.save_config(folder)
    return type(model).from_single_file(dict(state), config=str(folder), torch_dtype=dtype)
