"""`fp4pass.Decoder`, against transformers' own generation."""

import pytest
import torch
import transformers

import fp4pass
from fp4pass import Decoder
from tests.support.checkpoints import tiny_model
from tests.support.helpers import DEVICES

PROMPT = [5, 9, 2, 41]


def quantized(family="llama", **settings):
    return fp4pass.quantize(tiny_model(family, **settings), "nvfp4")


def generated(model, prompt, count, **sampling):
    ids = torch.tensor([prompt], device=model.device)
    out = model.generate(ids, max_new_tokens=count, do_sample=bool(sampling), **sampling)
    return out[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("llama", {}, marks=pytest.mark.quick),
        ("gpt_oss", {"sliding_window": 3, "num_hidden_layers": 2}),
        ("mixtral", {"sliding_window": 6}),
        ("qwen3_5_text", {}),
        ("deepseek_v3", {"num_key_value_heads": 2}),
    ],
)
def test_one_graph_serves_every_step_of_every_prompt(family, settings, graphs):
    """The first prompt is longer than one window, and the answers pass the other."""
    model = quantized(family, **settings)
    decoder = Decoder(model, 16, fusions="all")
    for prompt in (PROMPT, [7]):
        assert list(decoder.generate(prompt, 12)) == generated(model, prompt, 12)
    assert len(graphs) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_through_inductor(device):
    """In float32 no choice is near enough to a tie to depend on the order of a sum."""
    model = quantized("qwen3").to(device)
    decoder = Decoder(model, 16, fusions="all")
    for prompt in (PROMPT, [7]):
        assert list(decoder.generate(prompt, 12)) == generated(model, prompt, 12)


@pytest.mark.gpu
def test_the_host_never_waits_for_the_whole_stream():
    decoder = Decoder(quantized().to("cuda", torch.bfloat16), 32)
    tokens = decoder.generate(PROMPT, 16, temperature=0.8, top_k=20, top_p=0.9)
    warm = [next(tokens) for _ in range(6)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len([*warm, *tokens]) == 16
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_each_step_starts_before_the_last_token_is_handed_over():
    model, steps = quantized(), []
    model.register_forward_hook(lambda *args: steps.append(None))
    tokens = Decoder(model, 16, compile=False).generate(PROMPT, 4)
    assert [len(steps) for _ in tokens] == [2, 3, 4, 4]


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.5}, {"top_k": 20, "top_p": 0.8}])
def test_sampling_draws_what_transformers_draws(filters):
    model = quantized()
    torch.manual_seed(1)
    expected = generated(model, PROMPT, 20, temperature=1.7, **{"top_k": None, **filters})
    torch.manual_seed(1)
    tokens = Decoder(model, 24, compile=False).generate(PROMPT, 20, temperature=1.7, **filters)
    assert list(tokens) == expected != generated(model, PROMPT, 20)


def test_stop_tokens():
    model = quantized()
    whole, decoder = generated(model, PROMPT, 8), Decoder(model, 12, compile=False)
    assert whole[2] not in whole[:2]
    assert list(decoder.generate(PROMPT, 8, stop_tokens=[whole[2]])) == whole[:3]
    for ends in (whole[0], [99, whole[0]]):
        model.generation_config.eos_token_id = ends
        assert list(decoder.generate(torch.tensor([PROMPT]), 8)) == whole[:1]
    assert list(decoder.generate(PROMPT, 8, stop_tokens=())) == whole


def test_an_abandoned_answer_neither_disturbs_the_next_nor_goes_on():
    model = quantized()
    decoder = Decoder(model, 16, compile=False)
    first, second = decoder.generate(PROMPT, 8), decoder.generate([7], 8)
    start = [next(first), next(second)]
    with pytest.raises(fp4pass.Error, match="another answer"):
        next(first)
    assert [start[1], *second] == generated(model, [7], 8)


def test_decoders_do_not_share_dynamos_limit(graphs):
    model = quantized()
    with torch._dynamo.config.patch(recompile_limit=1):
        for length in (8, 9):
            list(Decoder(model, length).generate(PROMPT, 2))
    assert len(graphs) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": "Hello"}, "must be token ids"),
        ({"prompt": [1.5]}, "one sequence of ids"),
        ({"prompt": [[1], [2]]}, "one sequence of ids"),
        ({"prompt": [64]}, "vocabulary of 64"),
        ({"prompt": [-1]}, "vocabulary of 64"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"max_new_tokens": 5}, "max_length of 8"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_k": 5}, "need a temperature"),
        ({"temperature": 1, "top_k": 0}, "top_k must be"),
        ({"temperature": 1, "top_p": 1.5}, "top_p must be"),
    ],
)
def test_a_bad_request_is_refused_at_once(arguments, message):
    decoder = Decoder(tiny_model(), 8, compile=False)
    with pytest.raises(fp4pass.Error, match=message):
        decoder.generate(**{"prompt": PROMPT, "max_new_tokens": 2, **arguments})


def test_bad_models_and_options():
    mamba = transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)
    for model, options, message in (
        (torch.nn.Linear(2, 2), {}, "causal language model"),
        (transformers.MambaForCausalLM(mamba), {}, "takes no position_ids"),
        (tiny_model(), {"fusion": "all"}, "did you mean 'fusions'"),
        (tiny_model(), {"fusions": "all", "compile": False}, "when the step is compiled"),
    ):
        with pytest.raises(fp4pass.Error, match=message):
            Decoder(model, 8, **options)
