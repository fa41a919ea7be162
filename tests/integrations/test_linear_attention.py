"""Gated delta nets that call the ops, against the same models on transformers' own functions."""

import contextlib
import copy
import inspect
import pickle
import sys

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from torch.utils._python_dispatch import TorchDispatchMode

import fp4pass
from fp4pass.generation.layer_cache import Batch, Slot, SlotCache
from fp4pass.integrations import linear_attention
from fp4pass.integrations.linear_attention import HeldState, bind, is_bound
from tests.support.checkpoints import tiny_model
from tests.support.helpers import relative_error

IDS = torch.arange(140).view(2, 70) * 7 % 64  # more than a chunk
BOTH = ["causal_conv", "delta_rule"]
SAME = 1e-5  # float32, summed in another order


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def bound_copy(model):
    bind(copied := copy.deepcopy(model))
    return copied


def net_of(model):
    return model.model.layers[0].linear_attn


class Calls(TorchDispatchMode):
    """The two ops' calls: their names, and their last operands."""

    def __init__(self):
        super().__init__()
        self.names, self.preferences = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (name := op.name().removeprefix("fp4pass::")) in BOTH:
            self.names.append(name)
            self.preferences.add(args[-1])
        return op(*args, **kwargs or {})


def calls(module, *args, **kwargs):
    with Calls() as seen:
        module(*args, **kwargs)
    return seen


@pytest.mark.parametrize(
    "family", [pytest.param("qwen3_5_text", marks=pytest.mark.quick), "qwen3_next"]
)
def test_prompts_continuations_and_decode_steps_match(family):
    model = tiny_model(family)
    net_of(model).A_log.copy_(torch.tensor([-4.0, 1.0]))
    bound, mask = bound_copy(model), torch.ones_like(IDS)
    mask[1, :3] = 0

    def logits(model):
        cache, found = None, []
        for start, stop in ((0, 65), (65, 66), (66, 69), (69, 70)):
            out = model(IDS[:, start:stop], attention_mask=mask[:, :stop], past_key_values=cache)
            cache = out.past_key_values
            found.append(out.logits)
        return torch.cat(found, 1)

    with Calls() as seen:
        assert relative_error(logits(bound), logits(model)) < SAME
    assert seen.names == 4 * BOTH  # and none from the model that was not bound


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}])
def test_generate(options):
    model = tiny_model("qwen3_5_text")
    tokens = (
        m.generate(IDS[:, :3], max_new_tokens=4, **options) for m in (model, bound_copy(model))
    )
    assert torch.equal(*tokens)


@pytest.mark.quick
def test_a_state_that_the_caller_may_keep_is_not_written():
    """Speculative decoding keeps the state after each token, to go back to one of them."""
    scope = inspect.unwrap(type(net_of(bound_copy(tiny_model("qwen3_5_text")))).forward).__globals__
    sample = next(linear_attention._samples("torch_recurrent_gated_delta_rule"))
    before = sample["initial_state"].clone()
    _, after = scope["torch_recurrent_gated_delta_rule"](**sample)
    assert torch.equal(sample["initial_state"], before) and not torch.equal(after, before)


def test_the_module_looks_the_same_and_survives_copying():
    model = tiny_model("qwen3_5_text")
    bound, x = bound_copy(model), torch.randn(1, 3, model.config.hidden_size)
    net, cls = net_of(bound), type(net_of(bound))
    bind(bound)
    assert type(net) is cls and isinstance(net, type(net_of(model)))
    assert repr(bound) == repr(model) and bound.state_dict().keys() == model.state_dict().keys()
    assert vars(net).keys() == vars(net_of(model)).keys()
    for copied in (copy.copy(net), copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert type(copied) is cls and calls(copied, x).names == BOTH


def test_a_module_that_accelerate_has_hooked():
    model = tiny_model("qwen3_5_text")
    add_hook_to_module(net_of(model), ModelHook())
    with linear_attention.bound(model):
        assert calls(model, IDS).names == BOTH
    assert not calls(model, IDS).names


def test_quantize_binds_and_allowed_backends_reach_the_ops():
    model = fp4pass.quantize(tiny_model("qwen3_5_text"), "nvfp4")
    assert calls(model, IDS[:, :2]).preferences == {""}
    fp4pass.prepack(model, allowed_backends="reference", activations="16bit")
    assert calls(model, IDS[:, :2]).preferences == {"allowed_backends=reference"}


def test_gradients_and_packed_sequences_are_left_to_transformers():
    model = tiny_model("qwen3_5_text")
    nets = net_of(model), net_of(bound_copy(model))
    x = torch.randn(1, 5, model.config.hidden_size)
    with Calls() as seen, contextlib.suppress(ValueError):  # newer releases refuse them themselves
        nets[1](x, cu_seq_lens_q=torch.tensor([0, 2, 5]))
    assert not seen.names
    with torch.enable_grad():
        assert torch.equal(*(torch.autograd.grad(n(x).sum(), n.conv1d.weight)[0] for n in nets))


@pytest.mark.parametrize("name", linear_attention._STAND_INS)
def test_another_function_of_the_same_name_is_not_replaced(name, monkeypatch, caplog):
    model = tiny_model("qwen3_5_text")
    net = net_of(model)
    source = sys.modules[type(net).__module__]
    theirs = getattr(source, name)

    def other(**kwargs):
        scaled = "weight" if "conv" in name else "g"
        return theirs(**kwargs | {scaled: 1.01 * kwargs[scaled]})

    other.__signature__ = inspect.signature(theirs)
    monkeypatch.setattr(source, name, other)
    net.__class__ = type("Other", (type(net),), {})
    bind(model)
    assert not is_bound(net) and f"{name} is not the function" in caplog.text


class Held(HeldState):
    def __init__(self, *shape):
        self.states = torch.zeros(3, *shape)

    def tensor(self, shape, dtype, device):
        assert shape == self.states.shape[1:]
        return self.states


def holding_cache(net):
    """`Decoder`'s cache, on states that the test can see."""
    net.layer_idx = slot = Slot(Batch(3, 8, ""))
    slot.conv_states = [Held(net.conv_dim, 4)]
    slot.recurrent_states = [Held(net.num_v_heads, net.head_k_dim, net.head_v_dim)]
    return SlotCache(8)


def select(slot, rows, counts):
    for held in (*slot.conv_states, *slot.recurrent_states):
        held.rows, held.counts = torch.tensor(rows), torch.tensor(counts)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_ragged_batch_in_held_states(compiled):
    model = tiny_model("qwen3_5_text")
    net, x = net_of(bound_copy(model)), torch.randn(3, 6, model.config.hidden_size)
    cache, slot, expected = holding_cache(net), net.layer_idx, net_of(model)(x)
    run = torch.compile(net, backend="aot_eager", fullgraph=True) if compiled else net
    select(slot, [2, 99, 0], [5, 0, 2])
    prompts = run(x[:, :5], cache)
    select(slot, [0, 2], [1, 1])
    step = run(x[[2, 0], [2, 5]][:, None], cache)
    assert relative_error(torch.cat((prompts[0], step[1])), expected[0]) < SAME
    assert relative_error(torch.cat((prompts[2, :2], step[0])), expected[2, :3]) < SAME
    assert not slot.conv_states[0].states[1].any() and not slot.recurrent_states[0].states[1].any()


def test_a_held_state_refuses_a_gradient():
    net = net_of(bound_copy(tiny_model("qwen3_5_text")))
    with torch.enable_grad(), pytest.raises(fp4pass.Error, match="does not support a gradient"):
        net(torch.randn(1, 2, net.hidden_size), holding_cache(net))


def emitted(graph_module):
    nodes = (node for node in graph_module.graph.nodes if "fp4pass" in str(node.target))
    return [(str(node.target), *node.args[-3:]) for node in nodes if "linear" not in node.name]


@pytest.mark.quick
def test_layers_and_lengths_share_one_graph(graphs):
    model = tiny_model("qwen3_5_text", layer_types=["linear_attention"] * 2)
    for ours, theirs in zip(bound_copy(model).model.layers, model.model.layers, strict=True):
        compiled = torch.compile(ours.linear_attn, backend="fp4pass", fullgraph=True)
        for length in (5, 70):
            x = torch.randn(1, length, model.config.hidden_size)
            torch._dynamo.mark_dynamic(x, 1)
            assert relative_error(compiled(x), theirs.linear_attn(x)) < SAME
    assert [emitted(graph) for graph in graphs] == [
        [
            ("fp4pass.lowered_causal_conv.default", "silu", "cpu", "reference"),
            ("fp4pass.lowered_delta_rule.default", True, "cpu", "reference"),
        ]
    ]


def test_inductor_updates_a_cache_in_place():
    model = tiny_model("qwen3_5_text")
    net, x = net_of(bound_copy(model)), torch.randn(1, 4, model.config.hidden_size)
    cache = transformers.DynamicCache(config=model.config)
    step = torch.compile(net, backend="fp4pass", fullgraph=True, options={"fusions": "all"})
    parts = [net(x[:, :2], cache), step(x[:, 2:3], cache), step(x[:, 3:], cache)]
    assert relative_error(torch.cat(parts, 1), net_of(model)(x)) < SAME


def test_inductor_takes_a_call_without_a_cache():
    model = tiny_model("qwen3_5_text")
    x = torch.randn(1, 4, model.config.hidden_size)
    net = torch.compile(net_of(bound_copy(model)), backend="fp4pass", fullgraph=True)
    assert relative_error(net(x), net_of(model)(x)) < SAME


def test_an_exported_program_is_rewritten():
    model = tiny_model("qwen3_5_text")
    x = torch.randn(1, 5, model.config.hidden_size)
    program, _ = fp4pass.rewrite(torch.export.export(net_of(bound_copy(model)), (x,)))
    assert len(emitted(program.graph_module)) == 2
    assert relative_error(program.module()(x), net_of(model)(x)) < SAME
