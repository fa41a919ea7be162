"""Each causal family of transformers, at a tiny size: `Decoder` is right, or refuses by name."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRotaryEmbedding

import fp4pass
from tests.support.families import FAMILIES, tiny_family
from tests.support.generation import answers

PROMPTS = [list(range(5, 18)), [41, 9]]  # the first is longer than a chunk and than any window
COUNT = 6


def regret(model, prompt, answer):
    """How far the worst token is behind the likeliest of a pass without a cache."""
    ids = torch.tensor([[*prompt, *answer[:-1]]])
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :]
    chosen = logits.gather(1, torch.tensor(answer)[:, None])[:, 0]
    return float(((logits.amax(1) - chosen) / logits.std(1)).max())


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_is_decoded_rightly_or_refused(family, padded):
    model = tiny_family(family)
    try:
        decoder = fp4pass.Decoder(model, 40, max_batch=2, compile=False)
    except fp4pass.Error as refusal:
        assert type(model).__name__ in str(refusal) and FAMILIES[family] == "refused", refusal
        return
    assert FAMILIES[family] != "layered" or not decoder._engine.whole_because
    for prompt, answer in zip(
        PROMPTS, answers(decoder, PROMPTS, COUNT, stop_tokens=()), strict=True
    ):
        assert len(answer) == COUNT and regret(model, prompt, answer) < 1e-3


def test_positions_beyond_a_learned_table_are_refused():
    model = tiny_family("opt", max_position_embeddings=12)
    decoder = fp4pass.Decoder(model, 32, compile=False)
    assert len(list(decoder.generate([5, 6, 7], 10, stop_tokens=()))) == 10
    with pytest.raises(fp4pass.Error, match="exceed the 12 positions that OPTForCausalLM has"):
        decoder.generate([5, 6, 7], 11)


@pytest.mark.quick
@torch.no_grad()
def test_an_answer_may_not_cross_a_change_of_rope_frequencies():
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [8.0] * 8,
    }
    model = tiny_family("phi3", original_max_position_embeddings=12, rope_parameters=rope)
    decoder = fp4pass.Decoder(model, 32, compile=False)
    for length, count in ((13, 8), (9, 4)):
        prompt = list(range(5, 5 + length))
        assert regret(model, prompt, list(decoder.generate(prompt, count, stop_tokens=()))) < 1e-3
    with pytest.raises(fp4pass.Error, match="cross position 12, where Phi3ForCausalLM"):
        decoder.generate(list(range(5, 14)), 5)


def test_a_change_that_is_spelled_without_a_branch_is_found(monkeypatch):
    real = LlamaRotaryEmbedding.forward

    def stretched(self, x, position_ids):
        return real(self, x, torch.where(position_ids.max() >= 12, position_ids / 8, position_ids))

    monkeypatch.setattr(LlamaRotaryEmbedding, "forward", stretched)
    decoder = fp4pass.Decoder(tiny_family("llama"), 32, compile=False)
    with pytest.raises(fp4pass.Error, match="cross position 12"):
        decoder.generate(list(range(5, 14)), 5)


@pytest.mark.parametrize(
    ("factor", "cause"),
    [
        (lambda index: 1 if index == 0 else 2, "depends on its own index"),
        (lambda index: 1 + index, "TypeError"),
    ],
)
@torch.no_grad()
def test_layers_that_use_their_index_do_not_share_a_graph(factor, cause, monkeypatch):
    real = LlamaAttention.forward

    def scaled(self, **arguments):
        return real(self, **arguments)[0] * factor(self.layer_idx), None

    monkeypatch.setattr(LlamaAttention, "forward", scaled)
    decoder = fp4pass.Decoder(model := tiny_family("llama"), 32, compile=False)
    assert cause in decoder._engine.whole_because
    assert (
        regret(model, PROMPTS[0], list(decoder.generate(PROMPTS[0], COUNT, stop_tokens=()))) < 1e-3
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tokens_that_mix_outside_the_cache_are_refused(dtype, monkeypatch):
    real = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: real(self, x.cumsum(1)))
    with pytest.raises(
        fp4pass.Error, match=r"LlamaForCausalLM: its logits with a cache are .* off"
    ):
        fp4pass.Decoder(tiny_family("llama").to(dtype), 32, compile=False)
