"""`fp4pass.Decoder`, against transformers' own generation and against passes without a cache."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import transformers

import fp4pass
from fp4pass import Decoder
from fp4pass.generation import building, layered
from tests.support.checkpoints import tiny_model
from tests.support.generation import answers, generated, uncached
from tests.support.helpers import DEVICES

PROMPT = [5, 9, 2, 41]
# Each has windows shorter than the longest prompt, if it has any.
KINDS = {
    "llama": {"num_hidden_layers": 2},
    "gpt_oss": {"sliding_window": 3, "num_hidden_layers": 4},
    "mixtral": {"sliding_window": 6},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
    },
}
RAGGED = [list(range(3, 32)), [7], PROMPT, list(range(40, 49))]
each_kind = pytest.mark.parametrize("family", KINDS)


def quantized(family="llama", **settings):
    return fp4pass.quantize(tiny_model(family, **KINDS.get(family, {}) | settings), "nvfp4")


@pytest.fixture
def passes(monkeypatch):
    """The B and T of each pass, and its real tokens."""
    found, real = [], layered.LayeredRunner._pass

    def noting(self, size, tokens, *args, **kwargs):
        found.append((size, tokens, int(self._selection[1].sum())))
        real(self, size, tokens, *args, **kwargs)

    monkeypatch.setattr(layered.LayeredRunner, "_pass", noting)
    return found


@pytest.mark.parametrize(
    ("family", "kinds"),
    [pytest.param("llama", 1, marks=pytest.mark.quick), ("gpt_oss", 2), ("qwen3_5_text", 2)],
)
def test_each_kind_of_layer_has_a_graph_for_prompts_and_one_for_steps(
    family, kinds, graphs, padded
):
    model = quantized(family)
    decoder = Decoder(model, 48, fusions="all")
    for prompt in RAGGED:
        assert list(decoder.generate(prompt, 8)) == generated(model, prompt, 8)
    assert len(graphs) == 2 * kinds + 1  # and one for the head


def test_without_padding_a_new_length_does_not_compile_either(graphs):
    decoder = Decoder(quantized(), 48)
    for prompt in RAGGED:
        list(decoder.generate(prompt, 2))
    assert len(graphs) == 2


def test_another_model_has_one_graph_for_every_step(graphs, caplog):
    model = quantized("deepseek_v3", num_key_value_heads=2)
    decoder = Decoder(model, 16, max_batch=2, fusions="all")
    expected = [generated(model, prompt, 12) for prompt in (PROMPT, [7])]
    assert answers(decoder, [PROMPT, [7]], 12) == expected
    assert len(graphs) == 1 and "is decoded as a whole" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_through_inductor(device):
    """In float32 no choice is near enough to a tie to depend on the order of a sum."""
    model = quantized("qwen3").to(device)
    decoder = Decoder(model, 16, fusions="all")
    for prompt in (PROMPT, [7]):
        assert list(decoder.generate(prompt, 12)) == generated(model, prompt, 12)


def test_the_model_is_left_as_it_was():
    model = tiny_model("qwen3_5_text")

    def state():
        modules = [(type(m), sorted(vars(m)), vars(m).get("layer_idx")) for m in model.modules()]
        return modules, model.config._attn_implementation

    before = state()
    list(Decoder(model, 8, compile=False).generate(PROMPT, 2))
    assert state() == before


@each_kind
@pytest.mark.parametrize("max_batch", [3, 4])
def test_a_ragged_batch_in_padded_chunks(family, max_batch, padded):
    model = quantized(family)
    whole = [uncached(model, prompt, 9) for prompt in RAGGED]
    stops = {whole[0][2], whole[2][5]}
    ends = [next((i + 1 for i, token in enumerate(each) if token in stops), 9) for each in whole]
    decoder = Decoder(model, 40, max_batch=max_batch, compile=False)
    assert len(set(ends)) > 1
    found = answers(decoder, RAGGED, 9, stop_tokens=stops)
    assert found == [each[:end] for each, end in zip(whole, ends, strict=True)]
    assert answers(decoder, RAGGED[::-1], 9) == whole[::-1]


@each_kind
def test_a_dry_run_makes_each_kind_of_call_once_and_changes_no_sequence(family, monkeypatch):
    model, calls = quantized(family), []
    decoder, real = Decoder(model, 16, compile=False), building._call
    tokens = decoder.generate(PROMPT, 6)
    first = next(tokens)
    monkeypatch.setattr(building, "_call", lambda *args: calls.append(args) or real(*args))
    with torch.no_grad():
        decoder._engine.runner.build_kernels()
    kinds = [(op, *map(building.kind_of, args)) for op, args, _ in calls]
    assert len(set(kinds)) == len(kinds) > 4
    assert {"linear", "cached_attention"} <= {
        op.name().removeprefix("fp4pass::") for op, *_ in calls
    }
    assert [first, *tokens] == uncached(model, PROMPT, 6)


def test_no_prompts_have_no_answers():
    assert answers(Decoder(quantized(), 8, compile=False), [], 2) == []


def test_chunks_hold_the_prompt_and_waste_little():
    assert layered.chunks(8192, layered.BUCKETS) == [8192]
    assert layered.chunks(2100, layered.BUCKETS) == [2048, 128]
    for tokens in range(1, 20000, 37):
        *full, last = layered.chunks(tokens, layered.BUCKETS)
        assert sum(full) < tokens <= sum(full) + last <= max(2 * tokens, 128)


@each_kind
@pytest.mark.parametrize("stopped", [False, True])
def test_a_conversation_is_read_once(family, stopped, passes):
    """The last token of an answer was read only if the step after it had been queued."""
    model = quantized(family)
    decoder, first = Decoder(model, 40, compile=False), uncached(model, PROMPT, 6)
    first = list(decoder.generate(PROMPT, 6, stop_tokens=first[3:4] * stopped))
    longer = [*PROMPT, *first, 11, 12, 13]
    passes.clear()
    assert list(decoder.generate(longer, 4)) == uncached(model, longer, 4)
    assert passes[0][2] == (3 if stopped else 4)


@pytest.mark.parametrize(("family", "read"), [("llama", 2), ("mixtral", 8), ("qwen3_5_text", 8)])
def test_a_conversation_that_drops_part_of_the_answer(family, read, passes):
    """Only a plain cache can go back."""
    model = quantized(family)
    decoder = Decoder(model, 40, compile=False)
    answer = list(decoder.generate(PROMPT, 8))
    edited = [*PROMPT, *answer[:2], (answer[2] + 1) % 64, 3]
    passes.clear()
    assert list(decoder.generate(edited, 4)) == uncached(model, edited, 4)
    assert passes[0][2] == read


@pytest.mark.parametrize("change", ["in place", "assigned", "cast", "replaced", "hooked"])
def test_it_follows_a_changed_model(change):
    model, other = quantized(), quantized()
    decoder = Decoder(model, 16, compile=False)
    longer = [*PROMPT, *decoder.generate(PROMPT, 4), 1]
    before = uncached(model, longer, 5)
    if change in ("in place", "assigned"):
        model.load_state_dict(other.state_dict(), assign=change == "assigned")
    elif change == "cast":
        model.half().float().model.norm.weight.data = -model.model.norm.weight.data
    elif change == "replaced":
        model.model.layers[0].mlp = other.model.layers[0].mlp
    else:
        model.model.layers[0].register_forward_hook(lambda *call: -call[2])
    assert list(decoder.generate(longer, 5)) == uncached(model, longer, 5) != before


def test_a_decoder_frees_its_cache_at_once():
    decoder = Decoder(quantized(), 16, compile=False)
    cache = weakref.ref(next(s.keys for s in decoder._engine.runner._slots if s.keys is not None))
    gc.disable()
    try:
        del decoder
        assert cache() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_the_host_never_waits_for_the_whole_stream():
    decoder = Decoder(quantized().to("cuda", torch.bfloat16), 32, max_batch=2)
    settings = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 3}
    settings["repetition_penalty"] = 1.2
    warm = answers(decoder, [PROMPT, [7]], 16, **settings)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert answers(decoder, [PROMPT, [7]], 16, **settings) == warm
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert answers(decoder, [PROMPT, [7]], 16, **settings | {"seed": 4}) != warm
    unseeded = [answers(decoder, [PROMPT, [7]], 16, temperature=1.0) for _ in range(2)]
    assert unseeded[0] != unseeded[1] and not decoder._engine.whole_because


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_is_not_recorded(monkeypatch):
    model = quantized().to("cuda", torch.bfloat16)
    norm = type(model.model.norm)
    real = norm.forward
    monkeypatch.setattr(norm, "forward", lambda self, x: real(self, x * float(x.isfinite().all())))
    assert "waits for the GPU" in Decoder(model, 32)._engine.whole_because


def test_each_step_starts_before_the_last_token_is_handed_over(passes):
    tokens = Decoder(quantized(), 16, compile=False).generate(PROMPT, 4)
    passes.clear()
    assert [len(passes) for _ in tokens] == [2, 3, 4, 4]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 3},
        {"top_p": 0.5},
        {"min_p": 0.3},
        {"top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 3.0},
    ],
)
def test_sampling_draws_what_transformers_draws(settings):
    model = quantized()
    torch.manual_seed(1)
    expected = generated(
        model, PROMPT, 20, do_sample=True, temperature=1.7, **{"top_k": None, **settings}
    )
    torch.manual_seed(1)
    tokens = Decoder(model, 24, compile=False).generate(PROMPT, 20, temperature=1.7, **settings)
    assert list(tokens) == expected != generated(model, PROMPT, 20)


def test_a_repetition_penalty_counts_only_a_rows_own_tokens():
    model = quantized()
    decoder = Decoder(model, 48, max_batch=4, compile=False)
    expected = [generated(model, prompt, 12, repetition_penalty=5.0) for prompt in RAGGED]
    assert answers(decoder, RAGGED[::-1], 12) != expected[::-1]
    assert answers(decoder, RAGGED, 12, repetition_penalty=5) == expected


def test_a_seed_repeats_an_answer_and_leaves_torchs_generator_alone():
    decoder, before = Decoder(quantized(), 24, compile=False), torch.get_rng_state()
    first, other, again = (
        answers(decoder, [PROMPT] * 2, 20, temperature=1.0, seed=s) for s in (7, 8, 7)
    )
    assert first == again and len({tuple(each) for each in (*first, *other)}) == 4
    assert torch.equal(torch.get_rng_state(), before)


def test_stop_tokens():
    model = quantized(num_hidden_layers=1)
    whole, decoder = generated(model, PROMPT, 8), Decoder(model, 12, compile=False)
    assert whole[2] not in whole[:2]
    for stops in ([whole[2]], whole[2], torch.tensor(whole[2])):
        assert list(decoder.generate(PROMPT, 8, stop_tokens=stops)) == whole[:3]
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


def test_an_answer_that_begins_during_another_threads_step_is_right(monkeypatch):
    model = quantized()
    decoder, inside, begun = Decoder(model, 16, compile=False), threading.Event(), threading.Event()
    first, real = decoder.generate(PROMPT, 8), layered._layer_forward
    next(first)

    def stalling(*args):
        if threading.current_thread() is thread and not inside.is_set():
            inside.set()
            begun.wait(1)  # in vain, since the other answer has to wait for this step
        return real(*args)

    monkeypatch.setattr(layered, "_layer_forward", stalling)
    decoder._engine.runner._passes.clear()
    (thread := threading.Thread(target=next, args=(first,))).start()
    assert inside.wait(60)
    second = decoder.generate([7], 8)
    start = next(second)
    begun.set(), thread.join()
    assert [start, *second] == generated(model, [7], 8)


def test_a_step_that_fails_leaves_nothing_to_be_reused(monkeypatch):
    model = quantized("qwen3_5_text")
    decoder = Decoder(model, 16, compile=False)
    tokens = decoder.generate(PROMPT, 8)
    longer = [*PROMPT, next(tokens), 1, 2]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(type(model.model.norm), "forward", lambda *args: 1 / 0)
        next(tokens)
    assert list(decoder.generate(longer, 6)) == uncached(model, longer, 6)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_inference_mode_may_come_and_go(family):
    model = quantized(family, num_key_value_heads=2)
    with torch.inference_mode():
        decoder = Decoder(model, 16, compile=False)
        first = list(decoder.generate(PROMPT, 4))
    assert list(decoder.generate(PROMPT, 4)) == first == generated(model, PROMPT, 4)


def test_decoders_do_not_share_dynamos_limit(graphs):
    model = quantized("gpt_oss", num_hidden_layers=2)
    with torch._dynamo.config.patch(recompile_limit=1):
        for length in (8, 9):
            list(Decoder(model, length).generate(PROMPT, 2))
    assert len(graphs) == 8


def test_compiled_code_does_not_depend_on_the_size_of_the_cache(graphs):
    """So Inductor's cache on disk serves a decoder of any `max_length`."""
    model = quantized()
    for length in (40, 50):
        list(Decoder(model, length).generate(PROMPT, 2))
    texts = [graph.print_readable(print_output=False) for graph in graphs]
    assert texts[:2] == texts[2:]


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
        ({"min_p": 0.1}, "need a temperature"),
        ({"temperature": 1, "top_k": 0}, "top_k must be"),
        ({"temperature": 1, "top_p": 1.5}, "top_p must be"),
        ({"temperature": 1, "min_p": -1}, "min_p must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"seed": 1.5}, "seed must be"),
        ({"stop_tokens": ["</s>"]}, "stop_tokens must be token ids"),
    ],
)
def test_a_bad_request_is_refused_at_once(arguments, message):
    decoder = Decoder(tiny_model(), 8, compile=False)
    with pytest.raises(fp4pass.Error, match=message):
        decoder.generate(**{"prompt": PROMPT, "max_new_tokens": 2, **arguments})


def test_a_bad_batch_names_its_prompt():
    decoder = Decoder(tiny_model(), 8, compile=False)
    for prompts, message in (
        ([PROMPT, []], "prompt 1: .* empty"),
        (3, "list of prompts"),
        (PROMPT, "list of prompts"),
    ):
        with pytest.raises(fp4pass.Error, match=message):
            decoder.generate_batch(prompts, 2)


def test_bad_models_and_options():
    mamba = transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)
    for model, options, message in (
        (torch.nn.Linear(2, 2), {}, "causal language model"),
        (transformers.MambaForCausalLM(mamba), {}, "takes no position_ids"),
        (copy.deepcopy(tiny_model()).to("meta"), {}, "cannot run LlamaForCausalLM"),
        (tiny_model(), {"max_batch": 0}, "max_batch must be"),
        (tiny_model(), {"fusion": "all"}, "did you mean 'fusions'"),
        (tiny_model(), {"fusions": "all", "compile": False}, "when the step is compiled"),
    ):
        with pytest.raises(fp4pass.Error, match=message):
            Decoder(model, 8, **options)


def test_layers_are_of_one_kind_if_their_tensors_settings_and_inputs_are_alike():
    layers = [torch.nn.LayerNorm(4), torch.nn.LayerNorm(4), torch.nn.LayerNorm(4, eps=0.1)]
    layers += [torch.nn.LayerNorm(4, dtype=torch.half)]
    run = building.once_for_each_kind(lambda layer, args, kwargs: layers.index(layer))
    assert [run(layer, (torch.ones(2, 4),), {}) for layer in layers] == [0, 0, 2, 3]
    assert run(layers[1], (torch.ones(3, 4),), {}) == 1
