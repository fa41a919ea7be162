"""The norms, the RoPE and the gate around `cached_attention` become part of its launch."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import fp4pass
from fp4pass.fusion import FUSIONS
from fp4pass.graph.nodes import argument, op_name
from fp4pass.ops import attention_layer, cached_attention
from tests.support.checkpoints import tiny_model
from tests.support.families import tiny_family
from tests.support.generation import answers, uncached
from tests.support.helpers import DEVICES
from tests.support.tracing import both_tracers, lower

STEPS = {"query_weight": "q", "key_weight": "k", "cos": "rope", "gate": "gate"}
ALL = "q k rope gate"


def fused_steps(graph):
    calls = [n for n in graph.graph.nodes if n.target is attention_layer.OP.emitted]
    return " ".join(s for n in calls for name, s in STEPS.items() if argument(n, name) is not None)


def swapped(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def halves(x, cos, sin):
    return x * cos + swapped(x) * sin


def chunks(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[..., 2:6], sin[..., :4]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def neighbours(x, cos, sin):
    cos, sin = (table[..., :4].repeat_interleave(2, -1) for table in (cos, sin))
    return sin * torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) + cos * x


def partly(width):
    def turn(x, cos, sin):
        turned = halves(x[..., :width], cos[..., :width], sin[..., :width])
        return torch.cat((turned, x[..., width:]), -1)

    return turn


class Layer(torch.nn.Module):
    """Two query heads of 8 values on one key head. `event` sees the tensors at two moments."""

    def __init__(self, rope=halves, key_rope=None, gated=None, norm=None, before=None, after=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8))
        self.rope, self.key_rope = rope, key_rope or rope
        self.gated = gated or (lambda out, gate: out * gate.sigmoid())
        self.norm = norm or (lambda x, weight: F.rms_norm(x, [8], weight, 0.1))
        self.before, self.after = before, after

    def forward(self, x, key, value, cos, sin, keys, values, rows):
        query, gate = x.chunk(2, -1)
        cos, sin, seen = cos.unsqueeze(1), sin.unsqueeze(1), []
        q = self.rope(self.norm(query, self.weight).transpose(1, 2), cos, sin).transpose(1, 2)
        k = self.key_rope(self.norm(key, self.weight).transpose(1, 2), cos, sin).transpose(1, 2)
        if self.before:
            self.before(q=q, key=key, cos=cos)
        batch = rows, rows + 2, rows * 0 + 1
        out = cached_attention.OP.canonical(
            q, k, value, keys, values, *batch, None, 0.3, 0.0, 0, ""
        )
        if self.after:
            seen.append(self.after(out=out, k=k, keys=keys, value=value))
        return self.gated(out.flatten(2), gate.flatten(2)), *seen


def inputs(batch=2, tokens=1, table_rows=None):
    torch.manual_seed(batch)
    new = (torch.randn(batch, tokens, *shape) for shape in ((2, 16), (1, 8), (1, 8)))
    tables = (torch.randn(table_rows or batch, tokens, 8) for _ in range(2))
    return [*new, *tables, *(torch.randn(batch, 1, 9, 8) for _ in range(2)), torch.arange(batch)]


@torch.no_grad()
def checked(layer, make=inputs, **options):
    """The results and all inputs must end as in eager mode."""
    found = lower(layer, *make(), fusions="attention_layer", **options)
    ours, theirs = make(), make()
    torch.testing.assert_close((found.run(*ours), ours), (layer(*theirs), theirs))
    return found


GOLDEN = """\
%0 = chunk(x, 2, -1)
%1 = getitem(%0, 0)
%2 = getitem(%0, 1)
%3 = add(rows, 2)
%4 = mul(rows, 0)
%5 = add(%4, 1)
%6 = slice(cos, -1, 2, 6, 1)
%7 = reshape(%6, -1, 4)
%8 = slice(sin, -1, 0, 4, 1)
%9 = reshape(%8, -1, 4)
%10 = attention_layer(%1, key, value, keys, values, rows, %3, %5, None, 0.3, 0.0, 0, weight, 0.1, 0.0, weight, 0.1, 0.0, %7, %9, 8, False, %2, cpu, reference)
%11 = reshape(%10, -1, 1, 16)
return %11"""


def test_the_golden_graph():
    assert checked(Layer(chunks)).text == GOLDEN


@both_tracers
@pytest.mark.parametrize("rope", [halves, chunks, neighbours, partly(4), partly(8)])
def test_each_spelling_of_rope(rope, tracer):
    found = checked(Layer(rope), tracer=tracer)
    assert fused_steps(found.graphs[0]) == ALL
    assert not {"cat", "rms_norm", "sigmoid", "neg", "sub", "stack"} & set(found.ops)


def test_one_table_may_serve_all_sequences():
    assert fused_steps(checked(Layer(), lambda: inputs(table_rows=1)).graphs[0]) == ALL


@both_tracers
@torch.no_grad()
def test_the_batch_may_be_dynamic(tracer):
    layer, given = Layer(), inputs(3)
    for x in given:
        torch._dynamo.mark_dynamic(x, 0)
    dynamic = [{0: torch.export.Dim.AUTO}] * len(given) if tracer == "export" else None
    found = lower(layer, *given, tracer=tracer, dynamic=dynamic, fusions="attention_layer")
    torch.testing.assert_close(found.run(*inputs(5)), layer(*inputs(5)))
    assert list(map(fused_steps, found.graphs)) == [ALL]


def by_head(x, cos, sin):
    return halves(x, cos.transpose(0, 1), sin.transpose(0, 1))[:, : x.shape[1]]


def two_sequences_mixed(x, cos, sin):
    return x * cos + swapped(x.flip(0)) * sin


NEAR_MISSES = {  # with the steps that are still fused
    "turned backwards": ({"rope": lambda x, c, s: x * c - swapped(x) * s}, "gate"),
    "no minus": ({"rope": lambda x, c, s: x * c + torch.cat(x.chunk(2, -1)[::-1], -1) * s}, "gate"),
    "scaled sum": ({"rope": lambda x, c, s: torch.add(x * c, swapped(x) * s, alpha=2)}, "gate"),
    "another sequence's mates": ({"rope": two_sequences_mixed}, "gate"),
    "a table for each head": ({"rope": by_head}, "gate"),
    "one entry for all": ({"rope": lambda x, c, s: halves(x, c[..., :1], s[..., :1])}, "gate"),
    "the rest negated": (
        {"rope": lambda x, c, s: torch.cat((partly(4)(x, c, s)[..., :4], -x[..., 4:]), -1)},
        "gate",
    ),
    "the key's tables swapped": ({"key_rope": lambda x, c, s: halves(x, s, c)}, "gate"),
    "the key's pairs differ": ({"key_rope": neighbours}, "gate"),
    "no RoPE": ({"rope": lambda x, c, s: x}, "q k gate"),
    "a norm over all heads": (
        {
            "norm": lambda x, w: F.rms_norm(
                x.flatten(2), [8 * x.shape[2]], w.repeat(x.shape[2]), 0.1
            ).view(x.shape)
        },
        "k rope gate",
    ),
    "a layer norm": ({"norm": lambda x, w: F.layer_norm(x, [8], w)}, "rope gate"),
    "another gate": ({"gated": lambda out, gate: out * F.silu(gate)}, "q k rope"),
    "one gate for all": ({"gated": lambda out, gate: out * gate[..., :1].sigmoid()}, "q k rope"),
    "a wider gate": ({"gated": lambda out, gate: out * gate.double().sigmoid()}, "q k rope"),
    "a table is written": ({"before": lambda cos, **_: cos.mul_(2)}, "gate"),
    "the query is written": ({"before": lambda q, **_: q[:, :, 0].zero_()}, "gate"),
    "a norm's input is written": ({"before": lambda key, **_: key.add_(1)}, "q rope gate"),
    "the value is written": ({"after": lambda value, **_: value.add_(1) * 1}, "q k rope"),
    "the cache is read": ({"after": lambda keys, **_: keys.sum(2)}, "q k rope"),
    "the result is read": ({"after": lambda out, **_: out * 2}, "q k rope"),
    "the key is read": ({"after": lambda k, **_: k * 2}, ALL),
}


@pytest.mark.parametrize(("changes", "left"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_what_is_not_proved_stays_and_the_rest_is_fused(changes, left):
    assert fused_steps(checked(Layer(**changes)).graphs[0]) == left


def test_a_query_and_a_gate_that_lie_in_the_cache_are_read_first():
    class Aliased(Layer):
        def forward(self, x, key, value, cos, sin, keys, values, rows):
            x = values[:, :, :4].view(2, 1, 2, 16)
            return super().forward(x, key, value, cos, sin, keys, values, rows)

    assert fused_steps(checked(Aliased()).graphs[0]) == "k rope"


def test_several_tokens_and_gradients_are_left_alone():
    assert "attention_layer" not in checked(Layer(), lambda: inputs(tokens=2)).ops
    assert "attention_layer" not in lower(Layer(), *inputs(), tracer="export", fusions="all").ops


@torch.no_grad()
def test_it_runs_on_the_backend_that_attention_had():
    given = [x.half() if x.is_floating_point() else x for x in inputs()]
    program, report = fp4pass.rewrite(
        torch.export.export(Layer().half(), tuple(given)), target="sm90", fusions="all"
    )
    (call,) = (n for n in program.graph.nodes if n.target is attention_layer.OP.emitted)
    assert call.args[-2:] == ("sm90", "triton")
    assert ["attention_layer"] in [list(each["fusions"]) for each in report.to_dict()["fused"]]


FAMILIES = {
    "llama": "rope",
    "qwen3": "q k rope",
    "qwen3_moe": "q k rope",
    "qwen3_5_text": ALL,
    "gpt_oss": "rope",
    "gemma3_text": "q k rope",
    "glm4": "rope",
    "phi3": "rope",
}
VIEWS = {"view", "reshape", "transpose", "getitem", "chunk", "slice", "contiguous"}
VIEWS |= {"to", "float"}  # as the models are in float32


def model_of(family):
    if family == "qwen3_5_text":
        model = tiny_model(family, layer_types=["full_attention"], num_hidden_layers=1)
    else:
        model = tiny_family(family, **({"sliding_window": 3} if family == "gpt_oss" else {}))
    for name, parameter in model.named_parameters():
        if "self_attn" in name:  # so that attention is neither uniform nor negligible
            parameter.data.normal_(std=0.2 if parameter.dim() > 1 else 0.7)
    return model


def only_steps_compiled(monkeypatch):
    monkeypatch.setattr("fp4pass.generation.layered.LayeredRunner._prepare_prefill", lambda _: None)


@pytest.mark.parametrize(("family", "steps"), FAMILIES.items())
def test_a_models_step_has_only_views_around_the_op(family, steps, graphs, monkeypatch):
    only_steps_compiled(monkeypatch)
    model, prompts = model_of(family), [[5, 9, 2, 41], [7]]
    fusions = [name for name in FUSIONS if name != "plain_linears"]  # the linears are the landmarks
    options = {"fusions": fusions, "allowed_backends": ["reference"]}
    decoder = fp4pass.Decoder(model, 16, max_batch=2, **options)
    assert answers(decoder, prompts, 8) == [uncached(model, prompt, 8) for prompt in prompts]
    *layers, head = graphs
    assert {fused_steps(graph) for graph in layers} == {steps} and not fused_steps(head)
    for graph in layers:
        names = list(map(op_name, graph.graph.nodes))
        call = names.index("fp4pass::attention_layer")
        around = names[names.index("linear") : names.index("linear", call)]
        assert set(around) - VIEWS == {"linear", "fp4pass::attention_layer"}


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_copies_nothing_between_the_linears(device, monkeypatch):
    only_steps_compiled(monkeypatch)
    model = fp4pass.quantize(model_of("qwen3_5_text").to(device, torch.bfloat16), "nvfp4")
    decoder = fp4pass.Decoder(model, 16, max_batch=2, fusions="all", mode="default")
    _, codes = run_and_get_code(answers, decoder, [[5, 9], [7]], 2)
    (code,) = (code for code in codes if "fp4pass.attention_layer" in code)
    lines = code[code.index("def call(") :].splitlines()
    calls = [line for line in lines if "(" in line and not line.lstrip().startswith("#")]
    launches = [line for line in calls if any(s in line for s in ("torch.ops.", "cpp_", ".run("))]
    launches = [line.split("(")[0].split()[-1] for line in launches if "assert_" not in line]
    ours = (
        f"torch.ops.fp4pass.{name}.default"
        for name in ("fused_linear", "attention_layer", "fused_linear")
    )
    assert launches[:3] == list(ours)
