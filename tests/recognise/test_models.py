"""Whole transformers models, in which the layers sit among attention, norms and routers."""

import pytest
import torch
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

import fp4pass
from tests.support import spellings as s
from tests.support.helpers import random_weight, relative_error
from tests.support.tracing import check

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TOKENS = torch.tensor([[5, 9, 77, 3, 100]])


class Dequantized(torch.nn.Module):
    """Stands in for a parameter."""

    def __init__(self, shape):
        super().__init__()
        w = random_weight("nvfp4", *shape)
        self.register_buffer("data", w.data)
        self.register_buffer("scale", w.scale)
        self.register_buffer("factor", w.global_scale[..., None, None])
        s.spell(self, unpack=s.strided)

    def forward(self, original):
        return (s.dequantize(self, self.data, self.scale) * self.factor).to(original.dtype)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_a_mixture_of_experts(implementation):
    config = Qwen3MoeConfig(**SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for layer in model.requires_grad_(False).model.layers:
        experts, attention = layer.mlp.experts, layer.self_attn.o_proj
        for module, name in (
            (experts, "gate_up_proj"),
            (experts, "down_proj"),
            (attention, "weight"),
        ):
            parametrize.register_parametrization(
                module, name, Dequantized(getattr(module, name).shape)
            )
    found = check(Logits(model), TOKENS)
    assert (found.ops.count("lowered_experts"), found.ops.count("lowered_linear")) == (2, 2)
    assert found.reasons == ""
    names = [layer["name"] for layer in fp4pass.explain(model, TOKENS).to_dict()["layers"]]
    assert names[:2] == ["model.layers.0.self_attn.o_proj", "model.layers.0.mlp.experts"]


def test_a_dense_model_from_torchao():
    formats = pytest.importorskip("torchao.prototype.mx_formats", reason="needs test-sources")
    from torchao.quantization import quantize_

    model = Logits(AutoModelForCausalLM.from_config(LlamaConfig(**SIZES)))
    quantize_(model, formats.NVFP4WeightOnlyConfig())
    found = check(model, TOKENS, dynamic=True)
    assert (len(found.layers), found.reasons) == (15, "")
    with torch.no_grad():
        assert relative_error(found.run(TOKENS[:, :3]), model(TOKENS[:, :3])) < 1e-5
