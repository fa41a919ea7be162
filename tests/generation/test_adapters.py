"""`Decoder` follows a model's adapters, against passes of the model itself without a cache."""

import pytest
import torch

import fp4pass
from tests.support.adapters import gradients, lora, peft, quantized
from tests.support.generation import generated, uncached
from tests.support.helpers import DEVICES

PROMPT = [5, 9, 2, 41, 7]


@pytest.fixture
def model():
    model = peft.get_peft_model(quantized(num_hidden_layers=2), lora(lora_dropout=0.5))
    model.add_adapter("b", lora(["q_proj", "down_proj"], r=2, lora_alpha=20))
    model.add_adapter("c", lora(["q_proj", "v_proj"], r=1, lora_alpha=20))
    return model.eval()


def checked_answer(decoder, model, prompt=PROMPT):
    answer = list(decoder.generate(prompt, 8))
    assert answer == uncached(model, prompt, 8)
    return tuple(answer)


def test_switching_compiles_nothing(model, graphs, caplog):
    decoder, answers = fp4pass.Decoder(model, 32), set()
    for names in ("default", "b", "c", ["b", "c"]):
        model.base_model.set_adapter(names)
        answers.add(checked_answer(decoder, model))
    model.set_adapter("b")
    with peft.helpers.rescale_adapter_scale(model, -1):
        answers.add(checked_answer(decoder, model))
    with model.disable_adapter():
        answers.add(checked_answer(decoder, model))
    assert len(answers) == 6 and len(graphs) == 2 and not caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_a_switch_reaches_the_logits(model, device):
    """On a GPU, through CUDA graphs that were recorded with another adapter."""
    decoder = fp4pass.Decoder(model.to(device, torch.float16), 32, compile=device == "cuda")
    for name in ("default", "b"):
        model.set_adapter(name)
        tokens = PROMPT + list(decoder.generate(PROMPT, 3))[:2]
        with torch.no_grad():
            expected = model(torch.tensor([tokens], device=device)).logits[0, -1]
        torch.testing.assert_close(decoder._engine.runner.logits[0], expected, rtol=0, atol=0.05)


def test_new_weights_are_followed_and_only_then_is_the_cache_dropped(model, graphs, tmp_path):
    from peft.utils.hotswap import hotswap_adapter

    other = peft.get_peft_model(quantized(num_hidden_layers=2), lora(lora_dropout=0.5))
    other.save_pretrained(tmp_path)
    decoder, prompt = fp4pass.Decoder(model, 64), PROMPT

    def train():
        gradients(model)
        torch.optim.SGD(model.parameters(), lr=1).step()

    for change in (lambda: hotswap_adapter(model, tmp_path, "default", "cpu"), train):
        prompt = [*prompt, *checked_answer(decoder, model, prompt)]
        decoder._engine.begin()
        assert decoder._engine.runner._prompts
        change()
        decoder._engine.begin()
        assert not decoder._engine.runner._prompts
    checked_answer(decoder, model, prompt)
    assert len(graphs) == 2


def test_what_needs_a_new_shadow_gets_one(model):
    decoder, answers = fp4pass.Decoder(model, 32, compile=False), set()
    model.base_model.set_adapter(["default", "b"])  # whose ranks add up to more than the largest
    answers.add(checked_answer(decoder, model))
    model.add_adapter("d", lora(["embed_tokens"], modules_to_save=["lm_head"]))
    for name in ("d", "b"):
        model.set_adapter(name)
        model.eval()
        answers.add(checked_answer(decoder, model))
    assert len(answers) == 3


def test_dropout_is_off_for_a_model_that_is_being_trained(model, caplog):
    expected = uncached(model, PROMPT, 8)
    assert list(fp4pass.Decoder(model.train(), 32, compile=False).generate(PROMPT, 8)) == expected
    assert model.training and not caplog.text


def test_a_model_that_is_decoded_as_a_whole(graphs, caplog):
    model = quantized("deepseek_v3", "fp8_channel", num_key_value_heads=2)
    for name in "ab":
        model.add_adapter(lora(["o_proj"], lora_dropout=0.5), name)
    decoder, answers = fp4pass.Decoder(model.train(), 32), set()
    for name in "aba":
        model.train().set_adapter(name)
        answer = list(decoder.generate(PROMPT, 8))
        assert all(module.training for module in model.modules())
        assert answer == uncached(model.eval(), PROMPT, 8)
        answers.add(tuple(answer))
    assert len(answers) == len(graphs) == 2 and "as a whole" in caplog.text


def test_through_generate(model):
    for name in ("default", "b"):
        model.set_adapter(name)
        ours = generated(model, PROMPT, 8, custom_generate=fp4pass.generate, disable_compile=True)
        assert ours == uncached(model, PROMPT, 8)


@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PromptTuning"),
        (lora(["q_proj"], alora_invocation_tokens=[9]), "alora_invocation_tokens"),
    ],
)
def test_adapters_that_would_be_left_out_are_refused(config, message):
    model = peft.get_peft_model(quantized(ignore=["*q_proj"]), config)
    with pytest.raises(fp4pass.Error, match=message):
        fp4pass.Decoder(model, 32)
    with pytest.raises(fp4pass.Error, match=message):
        generated(model, PROMPT, 8, custom_generate=fp4pass.generate)
