"""`custom_generate=fp4pass.generate`, against the same call without it."""

import gc
import weakref

import pytest
import torch
import transformers
from transformers.generation.streamers import BaseStreamer

import fp4pass
from fp4pass.generation import custom
from tests.support.checkpoints import tiny_model
from tests.support.generation import answers

IDS = torch.tensor([[0, 0, 0, 5, 9], [7, 3, 1, 2, 41], [0, 8, 8, 60, 4]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
USUAL = {"max_new_tokens": 10, "pad_token_id": 0, "disable_compile": True}


class Noting(BaseStreamer):
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


class AfterTwoOddTokens(transformers.StoppingCriteria):
    def __init__(self):
        self.lengths = []

    def __call__(self, input_ids, scores):
        self.lengths.append(input_ids.shape[1])
        return (input_ids[:, IDS.shape[1] :] % 2).sum(1) >= 2


@pytest.fixture
def model():
    return fp4pass.quantize(tiny_model("qwen3_5_text"), "nvfp4")


def both(model, make=dict, **settings):
    """`make` gives the arguments that have state. Returns those and the result, ours first."""
    for method in (fp4pass.generate, None):
        torch.manual_seed(1)
        own = make()
        yield own, model.generate(**INPUTS | USUAL | own | settings, custom_generate=method)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, marks=pytest.mark.quick),
        {"eos_token_id": list(range(1, 64, 5))},
        {"eos_token_id": list(range(1, 64, 2)), "min_new_tokens": 3},
        {"do_sample": True, "temperature": 1.5, "top_k": 9, "num_return_sequences": 2},
        {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2, "suppress_tokens": [3, 4]},
        {"max_new_tokens": None, "max_length": 8},
        {"max_new_tokens": 1},
    ],
    ids=str,
)
def test_it_gives_what_transformers_gives(model, settings):
    (_, ours), (_, theirs) = both(model, **settings)
    assert torch.equal(ours, theirs)


def test_the_models_own_generation_config_holds(model):
    plain = model.generate(**INPUTS, **USUAL)
    model.generation_config.update(do_sample=True, top_p=0.7, repetition_penalty=1.5)
    (_, ours), (_, theirs) = both(model)
    assert torch.equal(ours, theirs) and not torch.equal(ours, plain)


@pytest.mark.parametrize("ends", [None, 63])
def test_streamers_and_stopping_criteria_see_the_same_calls(model, ends):
    def make():
        criteria = transformers.StoppingCriteriaList([AfterTwoOddTokens()])
        return {"streamer": Noting(), "stopping_criteria": criteria}

    (ours, tokens), (theirs, expected) = both(model, make, eos_token_id=ends, max_new_tokens=30)
    assert torch.equal(tokens, expected) and tokens.shape[1] < 35
    assert ours["streamer"].calls == theirs["streamer"].calls
    assert ours["stopping_criteria"][0].lengths == theirs["stopping_criteria"][0].lengths


def test_scores_and_logits(model):
    wanted = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    (_, ours), (_, theirs) = both(
        model, eos_token_id=list(range(1, 64, 5)), suppress_tokens=[3], **wanted
    )
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"cache_implementation": "offloaded"}, "offloaded"),
        ({"position_ids": torch.arange(1, 6)[None]}, "position_ids"),
        ({"inputs_embeds": torch.zeros(1, 5, 160)}, "inputs_embeds"),
        ({"past_key_values": transformers.DynamicCache()}, "keeps the last conversation's cache"),
    ],
)
def test_what_it_cannot_do_is_named_and_ends_the_stream(settings, named):
    streamer = None if "num_beams" in settings else Noting()
    if "cache_implementation" in settings and not torch.cuda.is_available():
        settings = {**settings, "use_cache": False}  # else transformers makes a CUDA stream for it
    with pytest.raises(fp4pass.Error, match=named):
        tiny_model().generate(
            IDS[1:2], **USUAL, **settings, streamer=streamer, custom_generate=fp4pass.generate
        )
    assert streamer is None or streamer.calls[-1] == "end"


def test_a_model_that_is_decoded_as_a_whole_takes_one_sequence():
    model = tiny_model("deepseek_v3", num_key_value_heads=2)
    (_, ours), (_, theirs) = both(
        model, input_ids=IDS[:1], attention_mask=INPUTS["attention_mask"][:1]
    )
    assert torch.equal(ours, theirs)
    with pytest.raises(fp4pass.Error, match="batches for this model"):
        next(both(model))


def test_later_calls_compile_nothing_and_the_model_can_be_freed(graphs):
    model = tiny_model()
    for length in (5, 3):
        model.generate(IDS[1:2, :length], max_new_tokens=length, custom_generate=fp4pass.generate)
    assert len(graphs) == 2
    alive, engine = weakref.ref(model), weakref.ref(custom._engines[model])
    del model
    gc.collect()
    assert alive() is None and engine() is None


@pytest.mark.gpu
def test_on_a_gpu_it_gives_decoders_tokens(model):
    model, inputs = model.to("cuda", torch.bfloat16), {k: v.cuda() for k, v in INPUTS.items()}
    out = model.generate(
        **inputs, max_new_tokens=10, pad_token_id=0, custom_generate=fp4pass.generate
    )
    prompts = [row[row != 0] for row in IDS]
    expected = answers(fp4pass.Decoder(model, 1024, max_batch=4), prompts, 10)
    assert out[:, 5:].tolist() == expected and not custom._engines[model].whole_because
