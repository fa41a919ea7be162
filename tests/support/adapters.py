"""Packed models beside their decoded twins, and LoRA adapters for both."""

import pytest
import torch
import transformers

import fp4pass
from tests.support import checkpoints

peft = pytest.importorskip("peft")


def twins(folder, layout="modelopt_nvfp4", family="llama", dtype=torch.float32, **settings):
    """A checkpoint as `fp4pass.load` gives it, and a plain model with the decoded weights."""
    checkpoints.write(folder, layout, family, **settings)
    packed = fp4pass.load(folder, "cpu", dtype, activations="16bit")
    return packed, transformers.AutoModelForCausalLM.from_pretrained(folder / "twin", dtype=dtype)


def quantized(family="llama", format="nvfp4", ignore=("lm_head",), **settings):
    return fp4pass.quantize(checkpoints.tiny_model(family, **settings), format, ignore)


def lora(targets="all-linear", **settings):
    """A config whose adapter starts out random, and so changes the model."""
    usual = {"r": 4, "lora_alpha": 12, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(target_modules=targets, **usual | settings)


def gradients(model, ids=checkpoints.IDS):
    """Of the loss, for each parameter that is being trained."""
    model.zero_grad()
    ids = ids.to(model.device)
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
