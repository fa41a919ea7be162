"""A gated delta net between its projections is one op."""

import itertools
import re
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from expecttest import assert_expected_inline
from torch._inductor.utils import run_and_get_code

import fp4pass
from fp4pass.generation.layer_cache import Batch, Slot, SlotCache
from fp4pass.graph.nodes import op_name
from fp4pass.integrations.linear_attention import bind
from fp4pass.ops import causal_conv, delta_rule
from tests.support.families import tiny_family
from tests.support.generation import answers
from tests.support.helpers import DEVICES, relative_error
from tests.support.tracing import both_tracers, check, lower

KEY_HEADS, HEADS, WIDTH = 2, 4, 8
SIZES = [KEY_HEADS * WIDTH, KEY_HEADS * WIDTH, HEADS * WIDTH]
FUSED = {"fusions": "delta_layer", "allowed_backends": ["reference"]}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def heads_of(mixed):
    return [part.unflatten(2, (-1, WIDTH)) for part in mixed.split(SIZES, -1)]


def repeated(mixed):
    q, k, v = heads_of(mixed)
    return q.repeat_interleave(2, dim=2), k.repeat_interleave(2, dim=2), v


def normed(m, out, z):
    wide = out.reshape(-1, WIDTH).float()
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (m.norm * wide.to(out.dtype) * F.silu(z.reshape(-1, WIDTH).float())).to(out.dtype)


@dataclass
class Spelling:
    """The parts of a layer, for a test to replace. `meanwhile` may return more results."""

    activation: str = "silu"
    normalize: bool = True
    heads: object = repeated
    g: object = lambda m, a: -m.a_log.float().exp() * F.softplus(a.float() + m.dt_bias)
    beta: object = lambda b: b.sigmoid()
    counts: object = lambda counts: counts
    state: object = lambda state: state
    meanwhile: object = lambda m, seen: None
    norm: object = normed


class Layer(torch.nn.Module):
    def __init__(self, dtype=torch.float32, **parts):
        super().__init__()
        self.parts = replace(Spelling(), **parts)
        shapes = {"taps": (sum(SIZES), 4), "a_log": (HEADS,), "dt_bias": (HEADS,), "norm": (WIDTH,)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.randn(shape).to(dtype))

    def forward(self, x, a, b, z, window, state, rows, counts):
        parts, x, window, state = self.parts, x * 1, window * 1, state * 1
        mixed = causal_conv.OP.canonical(
            x, self.taps, None, window, rows, counts, parts.activation, ""
        )
        inputs, given = (*parts.heads(mixed), parts.g(self, a), parts.beta(b)), parts.state(state)
        out = delta_rule.OP.canonical(
            *inputs, given, rows, parts.counts(counts), parts.normalize, ""
        )
        seen = {"x": x, "window": window, "state": state, "given": given}
        seen |= {"mixed": mixed, "g": inputs[3], "out": out}
        more = parts.meanwhile(self, seen)
        return parts.norm(self, out, z), window, state, *([] if more is None else [more])


def inputs(batch=3, length=2, dtype=torch.float32):
    shapes = [(batch, length, n) for n in (sum(SIZES), HEADS, HEADS, HEADS * WIDTH)]
    tensors = [torch.randn(shape).to(dtype) for shape in (*shapes, (6, sum(SIZES), 4))]
    counts = (torch.arange(batch) + length) % (length + 1)
    return *tensors, torch.randn(6, HEADS, WIDTH, WIDTH), 5 - torch.arange(batch), counts


def is_fused(found):
    is_gone = not {"lowered_causal_conv", "lowered_delta_rule"} & set(found.ops)
    assert is_gone == ("delta_layer" in found.ops)
    return is_gone


def test_golden():
    found = lower(Layer(torch.bfloat16), *inputs(dtype=torch.bfloat16), **FUSED)
    assert_expected_inline(
        found.text,
        """\
%0 = mul(x, 1)
%1 = mul(window, 1)
%2 = mul(state, 1)
%3 = reshape(z, 3, 2, 4, 8)
%4 = delta_layer(%0, taps, None, %1, a, a_log, dt_bias, b, %2, %3, norm, 1e-06, rows, counts, cpu, reference)
%5 = reshape(%4, 24, 8)
return %5, %1, %2""",
    )


def test_switch():
    assert not is_fused(check(Layer(), *inputs(), **FUSED | {"fusions": "kv_heads"}))


def sliced(mixed):
    by_head = mixed.transpose(1, 2)[:, :, -2:].transpose(1, 2).view(3, 2, -1, WIDTH)
    return by_head[:, :, :2], by_head[:, :, 2:4], by_head[:, :, 4:]


def copied_back(m, seen):
    seen["state"].copy_(seen["given"])


SPELLINGS = {
    "heads are shared": {"heads": heads_of},
    "slices": {"heads": sliced},
    "other orders": {
        "g": lambda m, a: F.softplus(m.dt_bias + a) * torch.exp(m.a_log).neg(),
        "norm": lambda m, out, z: F.silu(z.view(out.shape)) * F.rms_norm(out, [WIDTH], m.norm, 0.1),
    },
    "one part of a split and of a join": {
        "beta": lambda b: b.sigmoid().tensor_split([2], 1)[0],
        "norm": lambda m, out, z: normed(m, torch.cat([out], 1), z),
    },
    "a gate has another reader": {"meanwhile": lambda m, seen: seen["g"] + 1},
    "the state is copied back": {"state": torch.clone, "meanwhile": copied_back},
    "the state's copy is dropped": {"state": torch.clone},
}


@both_tracers
@pytest.mark.parametrize("parts", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings(parts, tracer):
    found = check(Layer(**parts), *inputs(), tracer=tracer, **FUSED)
    assert is_fused(found) and "copy_" not in found.ops


@both_tracers
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_it_rounds_less(weights, tracer):
    model, given = Layer(weights), inputs(dtype=torch.bfloat16)
    found, unfused = lower(model, *given, tracer=tracer, **FUSED), model(*given)
    fused = found.run(*given)
    exact = model.float()(*(x.float() if x.is_floating_point() else x for x in given))
    assert is_fused(found) and torch.equal(fused[1], unfused[1])
    for i in (0, 2):
        assert fused[i].dtype == unfused[i].dtype
        assert relative_error(fused[i], exact[i]) < relative_error(unfused[i], exact[i])


def test_the_batch_stays_dynamic():
    model, given, other = Layer(), inputs(), inputs(batch=5)
    for tensor in given:
        torch._dynamo.mark_dynamic(tensor, 0)
    found = check(model, *given, **FUSED)
    torch.testing.assert_close(found.run(*other), model(*other))
    assert is_fused(found) and len(found.graphs) == 1


def written(name):
    def write(m, seen):
        seen[name].mul_(2)

    return {"meanwhile": write}


def read(name):
    return {"meanwhile": lambda m, seen: seen[name] + 1}


def read_and_copied_back(m, seen):
    before = seen["state"] + 1
    copied_back(m, seen)
    return before


def with_heads(change):
    return {"heads": lambda mixed: change(*heads_of(mixed))}


NEAR_MISSES = {
    "no activation": {"activation": "none"},
    "no normalisation": {"normalize": False},
    "other counts": {"counts": lambda counts: counts - 1},
    "keys first": with_heads(lambda q, k, v: (k, q, v)),
    "keys as queries": with_heads(lambda q, k, v: (k, k, v)),
    "one key head": with_heads(lambda q, k, v: (q[:, :, :1], k[:, :, :1], v)),
    "heads as tokens": with_heads(lambda q, k, v: (q.transpose(1, 2), k, v)),
    "interleaved values": with_heads(lambda q, k, v: (q, k, v.view(3, 2, 8, 4).transpose(2, 3))),
    "a copy in another order": with_heads(lambda q, k, v: (q, k, v[[2, 1, 0]])),
    "tiled heads": with_heads(lambda q, k, v: (q.repeat(1, 1, 2, 1), k.repeat(1, 1, 2, 1), v)),
    "another softplus": {"g": lambda m, a: -m.a_log.exp() * F.softplus(a + m.dt_bias, 2)},
    "a scaled bias": {"g": lambda m, a: -m.a_log.exp() * F.softplus(a.add(m.dt_bias, alpha=2))},
    "one decay": {"g": lambda m, a: -m.a_log[:1].exp() * F.softplus(a + m.dt_bias)},
    "twice beta": {"beta": lambda b: 2 * b.sigmoid()},
    "beta in float64": {"beta": lambda b: b.double().sigmoid()},
    "a norm of two heads": {
        "norm": lambda m, out, z: (
            F.rms_norm(out.view(-1, 16), [16], z[0, 0, :16], 0.1) * F.silu(z.view(-1, 16))
        )
    },
    "one gate for all heads": {
        "norm": lambda m, out, z: F.rms_norm(out, [8], m.norm, 0.1) * F.silu(z[:, :, None, :8])
    },
    "the gate is the result": {"norm": lambda m, out, z: normed(m, out, out)},
    "tokens as sequences": {"norm": lambda m, out, z: normed(m, out.transpose(0, 1), z)},
    **{f"{name} is read": read(name) for name in ("mixed", "out", "window", "state")},
    **{f"{name} is written": written(name) for name in ("x", "out", "window", "state")},
    "the old state is read": {"state": torch.clone, "meanwhile": read_and_copied_back},
}


@pytest.mark.parametrize("parts", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses(parts):
    assert not is_fused(check(Layer(**parts), *inputs(), **FUSED))


def test_a_state_that_is_also_an_operand_is_left_alone():
    def layer(m, x, a, b, z, window, state, rows, counts):
        mixed = causal_conv.OP.canonical(x, window[5], None, window, rows, counts, "silu", "")
        given = (*heads_of(mixed), m.parts.g(m, a), b.sigmoid(), state, rows, counts)
        return normed(m, delta_rule.OP.canonical(*given, True, ""), z)

    assert "something else reads or writes" in refusal(
        type("Aliased", (Layer,), {"forward": layer})(), *inputs()
    )


def refusal(model, *given, **options):
    program = torch.export.export(model, given)
    return " ".join(fp4pass.rewrite(program, **FUSED | options)[1].to_dict()["hints"])


def test_the_report_says_why_not():
    assert "1 to 8 tokens a sequence, not 9" in refusal(Layer(), *inputs(length=9))
    on_gpu = {"target": "sm90", "allowed_backends": None}
    assert "triton: needs bfloat16 or float16" in refusal(Layer(), *inputs(), **on_gpu)
    with torch.enable_grad():
        model = Layer()
        model.norm = torch.nn.Parameter(model.norm)
        assert "gradients are enabled" in refusal(model, *inputs())


def tiny_net(family, **settings):
    kinds = ["linear_attention", "full_attention"]
    model = tiny_family(family, num_hidden_layers=2, layer_types=kinds, **settings)
    net = model.model.layers[0].linear_attn
    for parameter in (net.norm.weight, net.dt_bias, net.A_log):  # else they are all alike
        parameter.uniform_(-1.5, 1.5)
    return model, net


def calls_around_the_op(module):
    """The calls between the linears before it and the one after it."""
    names = [op_name(node) for node in module.graph.nodes if node.op.startswith("call")]
    at = names.index("fp4pass::delta_layer")
    before, after = (
        itertools.takewhile(lambda name: not name.endswith("linear"), side)
        for side in (reversed(names[:at]), names[at + 1 :])
    )
    return {*before, *after} - {"_log_api_usage_once"}


VIEWS = {"reshape", "transpose", "squeeze", "getitem", "float", "to"}  # in a float32 model
REORDERING = {"view", "split", "cat"}


@pytest.mark.parametrize(
    ("family", "others"),
    [("qwen3_5_text", VIEWS), ("qwen3_5_moe_text", VIEWS), ("qwen3_next", VIEWS | REORDERING)],
    ids=["dense", "moe", "next"],
)
def test_a_decoder(family, others, graphs):
    model, prompts = tiny_net(family)[0], [[5, 6, 7, 8, 9], [41, 9], [3]]
    fp4pass.quantize(model, "nvfp4")
    decoders = [
        fp4pass.Decoder(model, 16, max_batch=4, **options)
        for options in ({"compile": False}, FUSED | {"fusions": "all"})
    ]
    plain, fused = (answers(decoder, prompts, 4, stop_tokens=()) for decoder in decoders)
    assert fused == plain
    logits = (decoder._engine.runner.logits[:3] for decoder in decoders)
    assert relative_error(*logits) < 1e-5
    (step,) = (graph for graph in graphs if "fp4pass.delta_layer" in graph.code)
    assert calls_around_the_op(step) <= others


def transformers_cache(model, net, device):
    return transformers.DynamicCache(config=model.config)


def decoders_cache(model, net, device):
    net.layer_idx = Slot(batch := Batch(4, 8, ""))
    batch.rows, batch.counts = torch.tensor([[3, 0, 1], [8, 8, 8]], device=device)
    for tensor in (batch.rows, batch.counts):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return SlotCache(8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("new_cache", "length"), [(transformers_cache, 1), (decoders_cache, 2)])
def test_inductor_adds_no_kernel_and_copies_no_state(new_cache, length, device):
    model, net = tiny_net("qwen3_5_text")
    bind(model.to(device, torch.float16))
    x = torch.randn(3, 3 * length, model.config.hidden_size, device=device).half()
    expected, cache = net(x), new_cache(model, net, device)
    prompt, first, second = (part.contiguous() for part in x.chunk(3, 1))
    torch._dynamo.maybe_mark_dynamic(first, 0)
    options = FUSED if device == "cpu" else {"fusions": "delta_layer"}
    options = {**options, "shape_padding": False}  # or Inductor copies the narrow linears' operands
    step = torch.compile(net, backend="fp4pass", fullgraph=True, options=options)
    prompt = net(prompt, cache)
    first, (code,) = run_and_get_code(step, first, cache)
    calls = code[code.index("def call(") : code.index("def benchmark_compiled_module")]
    assert "fp4pass.delta_layer" in calls
    assert not re.search(r"copy_\(|clone\(", calls)
    # A newer transformers' cache also counts its tokens.
    counting = {"add", "add_copy"} if new_cache is transformers_cache else set()
    assert set(re.findall(r"(?:cpp|triton)\w*_fused_(\w*?)_*\d+\b", calls)) <= counting
    actual = torch.cat((prompt, first, step(second, cache)), 1)
    assert relative_error(actual, expected) < 4 * torch.finfo(torch.float16).eps
