"""Blocks of experts on weights that plain torch code dequantizes."""

import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from transformers.integrations import moe
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

import fp4pass
from fp4pass.graph.nodes import CASTS, RESHAPES
from tests.support import spellings as s
from tests.support.helpers import random_routing, random_weight, relative_error
from tests.support.tracing import Module, both_tracers, check, lower

E, H, WIDTH, TOP_K = 4, 64, 32, 2
FORWARDS = {"grouped": moe.grouped_mm_experts_forward, "batched": moe.batched_mm_experts_forward}
both_forwards = pytest.mark.parametrize("forward", FORWARDS)


def inputs(tokens=5, top_k=TOP_K, dtype=torch.float32):
    return torch.randn(tokens, H, dtype=dtype), *random_routing(tokens, E, top_k)


def packed(function, format="nvfp4", **shapes):
    buffers = {}
    for name, shape in shapes.items():
        w = random_weight(format, E, *shape)
        factor = torch.ones(E) if w.global_scale is None else w.global_scale
        buffers |= {name: w.data, f"{name}_scale": w.scale, f"{name}_factor": factor}
        buffers[f"{name}_bias"] = torch.randn(E, shape[0])
    return s.spell(Module(function, **buffers))


def weight(m, name, ids=slice(None)):
    data, scale, factor = (getattr(m, name + part)[ids] for part in ("", "_scale", "_factor"))
    return s.dequantize(m, data, scale) * factor[..., None, None]


class Experts:
    """What transformers' functions expect of a module of experts."""

    num_experts, is_transposed, has_post_expert_norm = E, False, False

    def __init__(self, m, dtype):
        self.gate_up_proj = self.up_proj = weight(m, "up").to(dtype)
        self.gate_up_proj_bias = self.up_proj_bias = m.up_bias
        self.down_proj, self.down_proj_bias = weight(m, "down").to(dtype), m.down_bias
        self.has_gate, self.has_bias, self._is_expert_parallel = m.has_gate, m.has_bias, m.parallel
        self.act_fn = self._apply_gate = m.activation


def as_transformers(m, x, ids, weights):
    return m.implementation(Experts(m, x.dtype), x, ids, weights)


def halves(function):
    return lambda y: function(*y.chunk(2, -1))


swiglu = halves(lambda gate, up: F.silu(gate) * up)


def transformers_block(forward, activation=swiglu, gated=True, bias=False, parallel=False):
    m = packed(as_transformers, up=(WIDTH * (1 + gated), H), down=(H, WIDTH))
    m.implementation, m.activation = FORWARDS[forward], activation
    m.has_gate, m.has_bias, m.parallel = gated, bias, parallel
    return m


def activation_of(found):
    assert found.ops.count("lowered_experts") == 1, found.reasons
    (op,) = [n for n in found.graphs[0].graph.nodes if "lowered_experts" in str(n.target)]
    return op.args[-4]


def without_reshapes(text):
    """Nor casts. Releases of transformers differ in those."""
    names, lines = {}, []
    for line in text.splitlines():
        name, _, call = line.rpartition(" = ")
        call = re.sub(r"%\d+", lambda used: names[used[0]], call)
        op, _, args = call.partition("(")
        if op in RESHAPES | CASTS:
            names[name] = re.match(r"[%\w]+", args)[0]
        else:
            names[name] = f"%{len(lines)}"
            lines.append(f"{names[name]} = {call}" if name else call)
    return "\n".join(lines)


@both_tracers
def test_golden_graph(tracer):
    found = check(transformers_block("grouped"), *inputs(), tracer=tracer)
    text = without_reshapes(found.text)
    assert_expected_inline(
        text,
        """\
%0 = slice(up_scale, 1, 0, 32, 1)
%1 = slice(up, 1, 0, 32, 1)
%2 = slice(up_scale, 1, 32, 64, 1)
%3 = slice(up, 1, 32, 64, 1)
%4 = lowered_experts(x, args_1, args_2, %1, %0, up_factor, None, None, %3, %2, up_factor, None, None, down, down_scale, down_factor, None, None, silu, nvfp4, cpu, 1:reference/16bit)
return %4""",
    )


@pytest.mark.quick
@both_tracers
@both_forwards
def test_transformers_block_is_one_op_for_any_number_of_tokens(forward, tracer):
    model, tokens = transformers_block(forward, bias=True), {0: torch.export.Dim.DYNAMIC}
    dynamic = True if tracer == "compile" else ((tokens,) * 3,)
    found = check(model, *inputs(), tracer=tracer, dynamic=dynamic)
    assert activation_of(found) == "silu"
    args = inputs(11)
    with torch.no_grad():
        assert relative_error(found.run(*args), model(*args)) < 1e-5
    assert len(found.graphs) == 1
    assert not {"sort", "stack", "bmm", "sum"} & set(found.ops)


@both_forwards
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (1, 2), (3, 1)])
def test_few_tokens_in_bfloat16(forward, tokens, top_k):
    model, (x, *routing) = transformers_block(forward), inputs(tokens, top_k, torch.bfloat16)
    found = check(model, x, *routing, expected=model(x.float(), *routing).bfloat16())
    assert activation_of(found) == "silu"


def test_ids_past_the_last_expert_give_nothing():
    x, ids, weights = inputs()
    ids[1:3, 0] = E
    found = check(transformers_block("grouped", bias=True, parallel=True), x, ids, weights)
    assert activation_of(found) == "silu"


@pytest.mark.parametrize(
    ("name", "gated", "function"),
    [
        ("silu", True, halves(lambda up, gate: up * gate / (1 + torch.exp(-gate)))),
        ("gelu", True, halves(lambda gate, up: F.gelu(gate) * up)),
        ("gelu_tanh", True, halves(lambda gate, up: F.gelu(gate, approximate="tanh") * up)),
        ("relu2", False, lambda up: F.relu(up) ** 2),
    ],
)
def test_activations_are_told_by_their_values(name, gated, function):
    found = check(transformers_block("batched", function, gated), *inputs())
    assert activation_of(found) == name


@both_forwards
@pytest.mark.parametrize(
    "function",
    [
        halves(lambda gate, up: F.silu(gate.clamp(max=1e4)) * up),
        halves(lambda gate, up: F.silu(gate) * up.flip(-1)),
        halves(lambda gate, up: F.softmax(gate, -1) * up),
    ],
)
def test_another_activation_runs_between_packed_projections(forward, function):
    found = check(transformers_block(forward, function, bias=True), *inputs())
    assert found.ops.count("lowered_experts") == 2
    assert "one projection at a time" in found.reasons


@both_forwards
def test_gpt_oss_as_transformers_dequantizes_it(forward):
    config = GptOssConfig(num_local_experts=E, hidden_size=H, intermediate_size=WIDTH)
    config._experts_implementation = f"{forward}_mm"

    class Packed(GptOssExperts):
        def __getattr__(self, name):
            if name not in ("gate_up_proj", "down_proj") or name + "_blocks" not in self._buffers:
                return super().__getattr__(name)
            stored = (self._buffers[name + part] for part in ("_blocks", "_scales"))
            return convert_moe_packed_tensors(*stored, dtype=torch.float32)

    model = Packed(config).requires_grad_(False)
    for name, shape in (("gate_up_proj", (2 * WIDTH, H)), ("down_proj", (H, WIDTH))):
        w = random_weight("mxfp4", E, *shape)
        delattr(model, name)
        getattr(model, name + "_bias").normal_()
        model.register_buffer(name + "_blocks", w.data.unflatten(-1, (-1, 16)))
        model.register_buffer(name + "_scales", w.scale + 2)
    found = check(model, *inputs(), tracer="export")
    assert activation_of(found) == "swiglu_oss"


def with_einsum(m, x, ids, weights):
    gate, up = (torch.einsum("ti,taoi->tao", x, weight(m, name, ids)) for name in ("gate", "up"))
    gate, up = m.adapt(m, x, ids, gate, up)
    out = torch.einsum("tao,taio->tai", F.silu(gate) * up, weight(m, "down")[ids])
    return m.combine(out, weights)


def einsum_block(format="nvfp4"):
    m = packed(with_einsum, format, gate=(WIDTH, H), up=(WIDTH, H), down=(H, WIDTH))
    m.adapt = lambda m, x, ids, gate, up: (gate, up)
    m.combine = lambda out, weights: torch.einsum("tai,ta->ti", out, weights)
    return m


@both_tracers
def test_golden_graph_of_a_gather_with_einsum(tracer):
    x, ids, weights = inputs()
    found = check(einsum_block("mxfp4"), x, ids - E * (ids % 2), weights, tracer=tracer)
    assert_expected_inline(
        found.text,
        """\
%0 = remainder(args_1, 4)
%1 = lowered_experts(x, %0, args_2, gate, gate_scale, gate_factor, None, None, up, up_scale, up_factor, None, None, down, down_scale, down_factor, None, None, silu, mxfp4, cpu, 1:reference/16bit)
return %1""",
    )


@pytest.mark.parametrize(
    ("combine", "count"),
    [
        (lambda out, weights: (out * weights[..., None]).sum(1), 1),
        (lambda out, weights: torch.bmm(weights[:, None], out), 1),
        (lambda out, weights: (out * weights.flip(0)[..., None]).sum(-2), 1),
        (lambda out, weights: (out.flip(1) * weights[..., None]).sum(1), 3),
        (lambda out, weights: (out * weights[..., None] + 1).sum(1), 3),
        (lambda out, weights: ((out * weights[..., None]).sum(1), out), 3),
        (lambda out, weights: (out * weights[..., None]).mean(1), 3),
    ],
)
def test_only_a_weighted_sum_ends_a_block(combine, count):
    model = einsum_block()
    model.combine = combine
    assert check(model, *inputs()).ops.count("lowered_experts") == count


@pytest.mark.parametrize("fused", [True, False])
def test_einsum_with_every_size_dynamic(fused):
    model = einsum_block()
    if not fused:
        model.combine = lambda out, weights: out
    found, args = check(model, *inputs(), dynamic=True), inputs(7)
    assert found.ops.count("lowered_experts") == (1 if fused else 3), found.reasons
    assert relative_error(found.run(*args), model(*args)) < 1e-5


def test_scales_after_the_matmuls_go_into_the_op():
    model = einsum_block()
    model.adapt = lambda m, x, ids, gate, up: (gate / m.up_bias[ids], up * m.extra[ids][..., None])
    model.register_buffer("extra", torch.rand(E))
    model.up_bias.abs_().add_(1)
    assert activation_of(check(model, *inputs())) == "silu"


def test_gradients_reach_the_input_and_the_routing_weights():
    model, (x, ids, weights) = transformers_block("grouped"), inputs()
    args = x.requires_grad_(), ids, weights.requires_grad_()
    found = lower(model, *args)
    assert activation_of(found) == "silu"
    reference = transformers_block("batched")
    reference.load_state_dict(model.state_dict())
    gradients = [
        torch.autograd.grad(f(*args).square().sum(), args[::2]) for f in (found.run, reference)
    ]
    assert max(map(relative_error, *gradients)) < 1e-5


def test_g3_an_adapter_on_gate_and_up_is_kept():
    def adapt(m, x, ids, gate, up):
        extra = torch.einsum("tr,taor->tao", x @ m.a.T, m.b[ids])
        return gate + extra, up - extra

    model, args = einsum_block(), inputs()
    model.a = torch.nn.Parameter(torch.randn(8, H) / 8)
    model.b, model.adapt = torch.nn.Parameter(torch.zeros(E, WIDTH, 8)), adapt
    found = lower(model, *args)
    assert found.ops.count("lowered_experts") == 3
    with torch.no_grad():
        model.b.normal_()
    outputs = [run(*args) for run in (found.run, model)]
    assert relative_error(*outputs) < 1e-5
    assert relative_error(*(torch.autograd.grad(y.sum(), model.b)[0] for y in outputs)) < 1e-5


def test_ids_that_change_between_projections_are_followed():
    def forward(m, x, ids, weights):
        hidden = F.silu(torch.einsum("ti,taoi->tao", x, weight(m, "up", ids)))
        others = ids.clone()
        others -= 1
        out = torch.einsum("tao,taio->tai", hidden, weight(m, "down", others))
        return (out * weights[..., None]).sum(1)

    found = check(packed(forward, up=(WIDTH, H), down=(H, WIDTH)), *inputs())
    assert found.ops.count("lowered_experts") == 2


def test_scales_from_other_experts_are_left_alone():
    def forward(m, x, ids, weights):
        w = s.dequantize(m, m.up[ids], m.up_scale[ids.flip(1)])
        return torch.einsum("ti,taoi->tao", x, w)

    found = check(packed(forward, up=(WIDTH, H)), *inputs())
    assert found.layers == []
    assert "one expert id per row" in found.reasons


@both_forwards
@pytest.mark.parametrize("width", [256, 192])
def test_block_fp8_is_split_only_between_blocks(forward, width):
    model = transformers_block(forward)
    model.unpack = lambda m, data, decode: data.float()
    model.scaler = lambda codes, scale: (
        codes
        * (
            scale.repeat_interleave(128, 1).repeat_interleave(128, 2)[
                :, : codes.shape[1], : codes.shape[2]
            ]
        )
    )
    for name, shape in (("up", (2 * width, H)), ("down", (H, width))):
        w = random_weight("fp8_block", E, *shape)
        setattr(model, name, w.data)
        setattr(model, f"{name}_scale", w.scale)
        getattr(model, f"{name}_factor").fill_(1)
    found = check(model, *inputs())
    assert found.ops.count("lowered_experts") == (1 if width == 256 else 2), found.reasons


def test_a_block_that_counts_its_ids_as_integers():
    """transformers does so on every device but the CPU, which has no such kernel."""
    model = transformers_block("grouped").to("meta")
    model.decode = s.arithmetic
    args = [arg.to("meta") for arg in inputs(dtype=torch.bfloat16)]
    with torch.no_grad():
        report = fp4pass.explain(model, *args, target="sm90").to_dict()
    assert (len(report["layers"]), report["skipped"]) == (1, [])
