"""Linears that are dequantized by plain torch code."""

import io
import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fp4pass
from fp4pass.kernels.tiling import tile_scales, untile_scales
from fp4pass.recognise import slices
from tests.support import spellings as s
from tests.support.helpers import random_weight, relative_error
from tests.support.spellings import plain_linear
from tests.support.tracing import Module, both_tracers, check, lower

X = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(1))


@pytest.mark.quick
@both_tracers
def test_golden_graph(tracer):
    found = check(plain_linear(decode=s.arithmetic, unpack=s.strided), X.bfloat16(), tracer=tracer)
    assert_expected_inline(
        found.text,
        """\
%0 = lowered_linear(x, data, scale, factor, None, None, nvfp4, cpu, 1:reference/16bit)
return %0""",
    )


def test_golden_graph_with_a_divisor_and_a_bias_after_the_matmul():
    model = plain_linear(factor="over after")
    model.register_buffer("bias", torch.randn(24))
    model.after = lambda m, y: y / m.inverse + m.bias
    assert_expected_inline(
        check(model, X).text,
        """\
%0 = reciprocal(inverse)
%1 = lowered_linear(x, data, scale, %0, None, bias, nvfp4, cpu, 1:reference/16bit)
return %1""",
    )


def random_spelling(rng):
    return {
        "format": rng.choice(["nvfp4", "mxfp4"]),
        "n": rng.choice([1, 24, 64]),
        "decode": rng.choice(s.DECODERS),
        "unpack": rng.choice([*s.UNPACKERS, s.high_first]),
        "scaler": rng.choice(s.SCALERS),
        "product": rng.choice(list(s.PRODUCTS)),
        "factor": rng.choice(list(s.GLOBALS)),
    }


def patch_one(m, w):
    w[-1, 37] = 0.25
    return w


def swap_two_columns(m, w):
    return torch.cat([w[:, :40], w[:, 41:42], w[:, 40:41], w[:, 42:]], 1)


MUTATIONS = {  # and part of the reason
    "int4": ({"decode": s.literal, "values": s.INT4}, "do not decode"),
    "normal float": ({"decode": s.buffer, "values": s.NORMAL}, "do not decode"),
    "one entry": ({"decode": s.embedded, "values": [*s.E2M1[:13], -3.01, -4, -6]}, "do not decode"),
    "halves": ({"unpack": s.halves}, "row by row"),
    "scale order": ({"scaler": s.tiled_instead}, "its scales are not"),
    "zero point": ({"edit": lambda m, w: w - m.factor}, "because of its sub"),
    "offset": ({"edit": lambda m, w: w + 1e-3, "factor": "times after"}, "do not decode"),
    "far clamp": ({"edit": lambda m, w: w.clamp(-1e30, 1e30)}, "because of its clamp"),
    "relu": ({"edit": lambda m, w: w.relu(), "factor": "times"}, "because of its relu"),
    "rounded": (
        {"edit": lambda m, w: w.to(torch.float8_e5m2).float(), "factor": "over"},
        "product",
    ),
    "patched": ({"edit": patch_one}, "not all computed in the same way"),
    "columns": ({"edit": swap_two_columns}, "do not decode"),
    "rows": ({"edit": lambda m, w: w.flip(0), "n": 24}, "row by row"),
    "rolled": ({"edit": lambda m, w: w.roll(1, 0)}, "roll"),
    "centred": ({"edit": lambda m, w: w - w.mean()}, "mean"),
}


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), *range(1, 36)])
def test_any_spelling_is_rewritten(seed):
    rng = random.Random(seed)
    spelling = random_spelling(rng)
    x = X.to(rng.choice([torch.float32, torch.bfloat16]))
    found = check(plain_linear(**spelling), x, tracer=("compile", "export")[seed % 2])
    assert found.layers == [("linear", spelling["format"])], (spelling, found.reasons)
    assert not {"stack", "cat", "setitem", "copy_", "where", "index"} & set(found.ops)


@both_tracers
@pytest.mark.parametrize("name", MUTATIONS)
def test_any_mutation_is_left_alone(name, tracer):
    change, reason = MUTATIONS[name]
    spelling = random_spelling(random.Random(name + tracer)) | change
    found = check(plain_linear(**spelling), X, tracer=tracer)
    assert found.layers == []
    assert reason in found.reasons


def with_adapter(model, size=0.0):
    model.a = torch.nn.Parameter(torch.randn(8, 64) / 8)
    model.b = torch.nn.Parameter(size * torch.randn(24, 8))
    return model


@both_tracers
def test_a_merged_adapter_is_left_alone_even_while_it_is_zero(tracer):
    found = check(with_adapter(plain_linear(edit=lambda m, w: w + m.b @ m.a)), X, tracer=tracer)
    assert found.layers == []
    assert "merged adapter" in found.reasons


@pytest.mark.quick
def test_g3_an_adapter_beside_the_base_is_kept_and_trained():
    model = with_adapter(plain_linear())
    model.function = lambda m, x: s.plain_forward(m, x) + x @ m.a.T @ m.b.T
    x = X.clone().requires_grad_()
    found = lower(model, x)
    assert found.layers == [("linear", "nvfp4")]
    with torch.no_grad():
        model.b.normal_()
    outputs = [run(x) for run in (found.run, model)]
    assert relative_error(*outputs) < 1e-5
    gradients = [torch.autograd.grad(y.square().sum(), (x, model.a, model.b)) for y in outputs]
    assert max(map(relative_error, *gradients)) < 1e-5


@both_tracers
@pytest.mark.parametrize("factor", ["times", "times after"])
def test_a_trained_scale_keeps_its_gradient(factor, tracer):
    model = plain_linear(factor=factor)
    model.factor = torch.nn.Parameter(model.factor)
    found = lower(model, X, tracer=tracer)
    assert ("needs a gradient" in found.reasons) == (factor == "times")
    gradients = [torch.autograd.grad(run(X).sum(), model.factor)[0] for run in (found.run, model)]
    assert relative_error(*gradients) < 1e-4


@both_tracers
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("source", ["input", "parameter"])
def test_a_computed_scale_keeps_its_gradient(source, autocast, tracer):
    def forward(m, x):
        with torch.autocast("cpu", enabled=autocast):
            factor = m.factor * (x.mean() if source == "input" else m.gain)
            return F.linear(x, s.dequantize(m, m.data, m.scale) * factor)

    model, x = plain_linear(decode=s.arithmetic), X.clone().requires_grad_()
    model.function, model.gain = forward, torch.nn.Parameter(torch.tensor(2.0))
    found = lower(model, x if tracer == "compile" else X, tracer=tracer)
    assert found.layers == []
    assert "needs a gradient" in found.reasons


def weight_of(m):
    return s.dequantize(m, m.data, m.scale) * m.factor


def returned_too(m, x):
    w = weight_of(m)
    return F.linear(x, w), w


def written_afterwards(m, x):
    w = weight_of(m)
    y = F.linear(x, w)
    w[0] = 1
    return y + F.linear(x, w)


def written_through_a_view(m, x):
    w = weight_of(m)
    F.relu(w[3:5], True)
    return F.linear(x, w)


def renormed(m, x):
    w = weight_of(m)
    F.embedding(torch.tensor([0]), w, max_norm=0.01)
    return F.linear(x, w)


def codes_change_in_between(m, x):
    w = weight_of(m)
    m.data.bitwise_not_()
    y = F.linear(x, w)
    m.data.bitwise_not_()
    return y


@both_tracers
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (returned_too, "used again"),
        (written_afterwards, "written to"),
        (written_through_a_view, "because of its relu"),
        (codes_change_in_between, "written to"),
    ],
)
def test_a_weight_with_other_uses_is_left_alone(function, reason, tracer):
    model = plain_linear()
    model.function = function
    found = check(model, X, tracer=tracer)
    assert found.layers == []
    assert reason in found.reasons


ALIASES = {
    "dropout": lambda w: F.dropout(w, training=False),
    "type_as": lambda w: w.type_as(w),
    "sum_to_size": lambda w: w.sum_to_size(w.shape),
    "_unsafe_view": lambda w: torch.ops.aten._unsafe_view(w, [-1]),
    "data": lambda w: w.data,
}


@pytest.mark.parametrize(
    ("alias", "tracer"),
    [(a, t) for a in ALIASES for t in ("compile", "export") if (a, t) != ("data", "export")],
)
def test_a_weight_that_is_written_through_an_undeclared_alias_is_left_alone(alias, tracer):
    def forward(m, x):
        w = weight_of(m)
        ALIASES[alias](w).relu_()
        return F.linear(x, w)

    model = plain_linear()
    model.function = forward
    assert check(model, X, tracer=tracer).layers == []


def test_weights_that_are_read_through_data():
    model = plain_linear()
    model.function = lambda m, x: F.linear(x, s.dequantize(m, m.data.data, m.scale.data))
    assert check(model, X).layers == [("linear", "nvfp4")]


@both_tracers
def test_a_weight_that_is_renormed_in_place_is_left_alone(tracer):
    model = plain_linear()
    model.function = renormed
    assert check(model, X, tracer=tracer).layers == []


def test_writes_are_seen_in_a_program_read_from_disk():
    def roundtrip(model):
        torch.export.save(torch.export.export(model, (X,)), file := io.BytesIO())
        return fp4pass.rewrite(torch.export.load(file))

    model = plain_linear(unpack=s.strided, scaler=s.in_place)
    program, report = roundtrip(model)
    assert len(report.to_dict()["layers"]) == 1
    assert relative_error(program.module()(X), model(X)) < 1e-5
    model.function = written_through_a_view
    assert roundtrip(model)[1].to_dict()["layers"] == []


@pytest.mark.parametrize("unpack", [s.stacked, s.strided])
def test_a_program_decomposed_to_core_aten(unpack):
    model = plain_linear(unpack=unpack, decode=s.signed)
    program, report = fp4pass.rewrite(torch.export.export(model, (X,)).run_decompositions())
    assert report.to_dict()["skipped"] == []
    assert "lowered_linear" in program.graph_module.code
    assert relative_error(program.module()(X), model(X)) < 1e-5


def test_an_input_that_changes_before_the_scale_is_read_in_time():
    def forward(m, x):
        x = x.clone()
        y = F.linear(x, s.dequantize(m, m.data, m.scale))
        x.zero_()
        return y * m.factor

    model = plain_linear()
    model.function = forward
    assert check(model, X).layers == [("linear", "nvfp4")]


@pytest.mark.parametrize(("unpack", "first"), [(s.stacked, 0.5), (s.high_first, 1.0)])
def test_g4_nibbles_are_read_in_the_order_that_the_code_declares(unpack, first):
    model = plain_linear(n=384, k=256, unpack=unpack)
    model.register_buffer("bias", torch.randn(384))
    model.after = lambda m, y: y + m.bias
    model.data.fill_(0x21)
    model.scale.fill_(1)
    model.factor.fill_(1)
    x = torch.zeros(2, 77, 256)
    x[0, :, 0] = x[1, :, 1] = 1
    found = lower(model, x)
    assert found.layers == [("linear", "nvfp4")]
    codes = torch.tensor([first, 1.5 - first])[:, None, None]
    torch.testing.assert_close(found.run(x), (codes + model.bias).expand(2, 77, 384))


def block_scaled(m):
    return m.data.float() * m.scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :160]


FP8 = {
    "fp8_tensor": lambda m, x: F.linear(x, m.data.to(x.dtype) * m.scale),
    "fp8_channel": lambda m, x: (x @ m.data.t().float()) * m.scale,
    "fp8_block": lambda m, x: F.linear(x, block_scaled(m)),
    "mxfp8": lambda m, x: F.linear(x, s.broadcast(m.data.float(), s.scale_values(m.scale))),
}


@both_tracers
@pytest.mark.parametrize("format", FP8)
def test_fp8_with_partial_blocks(format, tracer):
    w = random_weight(format, 200, 160)
    found = check(
        Module(FP8[format], data=w.data, scale=w.scale), torch.randn(3, 160), tracer=tracer
    )
    assert (found.layers, found.ops) == ([("linear", format)], ["lowered_linear"])


def test_a_column_major_weight_is_viewed_and_a_transposed_one_is_left():
    w = random_weight("fp8_tensor", 24, 64)
    model = Module(lambda m, x: x @ (m.data.float() * m.scale), data=w.data.t(), scale=w.scale)
    assert check(model, X).ops == ["permute", "lowered_linear"]
    model.data = w.data.t().contiguous()
    assert "row by row" in check(model, X).reasons


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.int8])
def test_other_bytes_are_left_alone(dtype):
    data = (8 * torch.randn(24, 64)).to(dtype)
    found = check(Module(FP8["fp8_tensor"], data=data, scale=torch.tensor(0.1)), X)
    assert "do not decode" in found.reasons


def test_tiled_scales_are_read_in_place():
    model = plain_linear(n=200, k=96)
    model.scale = tile_scales(model.scale).flatten()
    model.function = lambda m, x: F.linear(
        x, s.dequantize(m, m.data, untile_scales(m.scale.view(2, 2, 32, 4, 4), 200, 6))
    )
    assert check(model, torch.randn(3, 96)).ops == ["reshape", "lowered_linear"]


def test_rows_of_a_fused_weight_are_views():
    def forward(m, x):
        return [F.linear(x, s.dequantize(m, m.data[r], m.scale[r])) for r in m.parts]

    model = plain_linear()
    model.function, model.parts = forward, (slice(0, 8), slice(9, 24, 2))
    assert check(model, X).ops == ["slice", "slice", "lowered_linear"] * 2


def test_inference_mode_and_an_empty_input():
    with torch.inference_mode():
        model = plain_linear(decode=s.buffer, unpack=s.strided)
        assert check(model, X.clone()).layers == [("linear", "nvfp4")]
        assert lower(model, X[:0]).run(X[:0]).shape == (0, 3, 24)


def test_autocast_sets_the_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        assert check(plain_linear(), X).layers == [("linear", "nvfp4")]


@pytest.mark.quick
def test_one_graph_serves_other_weights_and_other_tables():
    first, second = plain_linear(decode=s.buffer), plain_linear(decode=s.buffer)
    other = plain_linear(decode=s.buffer, values=s.NORMAL)
    with torch._dynamo.config.patch(error_on_recompile=True):
        found = lower(s.plain_forward, first, X)
        for model in (second, first):
            assert relative_error(found.run(model, X), model(X)) < 1e-5
        assert (len(found.graphs), found.layers) == (1, [("linear", "nvfp4")])
        second.table.data[3] = 9
        for model in (other, second, first):
            assert relative_error(found.run(model, X), model(X)) < 1e-5
    assert "do not decode" in found.reasons


def test_a_rewritten_program_refuses_to_run_with_another_table():
    model = plain_linear(decode=s.buffer)
    found = check(model, X, tracer="export")
    model.table[3] = 9
    with pytest.raises(RuntimeError, match="look-up table no longer holds"):
        found.run(X)


@both_tracers
def test_the_number_of_tokens_stays_dynamic(tracer):
    model = plain_linear(unpack=s.strided, product="left")
    dynamic = True if tracer == "compile" else (({1: torch.export.Dim("tokens")},),)
    found = check(model, X, tracer=tracer, dynamic=dynamic)
    x = torch.randn(2, 9, 64)
    with torch.no_grad():
        assert relative_error(found.run(x), model(x)) < 1e-5
    assert found.layers == [("linear", "nvfp4")]


def test_a_weight_that_depends_on_the_number_of_tokens_is_left_alone():
    model = plain_linear()
    model.function = lambda m, x: F.linear(x, weight_of(m) / x.shape[1])
    assert "can change from call to call" in check(model, X, dynamic=True).reasons


def test_an_ordinary_model_is_untouched():
    model = torch.nn.TransformerEncoderLayer(64, 2, 32, batch_first=True, dropout=0)
    program = torch.export.export(model, (X,))
    rewritten, report = fp4pass.rewrite(program)
    assert rewritten.graph_module.code == program.graph_module.code
    assert report.to_dict()["skipped"] == []


def test_explain_names_the_layers():
    model = torch.nn.Sequential(plain_linear(n=64), plain_linear(values=s.INT4))
    report = fp4pass.explain(model, X.bfloat16(), target="sm90").to_dict()
    assert [[x["name"] for x in report[part]] for part in ("layers", "skipped")] == [["0"], ["1"]]


def test_layers_that_are_alike_are_traced_once_and_never_expanded(monkeypatch):
    traces, trace = [], slices.Slice.trace
    monkeypatch.setattr(slices.Slice, "trace", lambda piece: traces.append(piece) or trace(piece))
    layers = [plain_linear(decode=s.arithmetic).to("meta") for _ in range(6)]
    size = 1 << 20  # a terabyte each, if a weight were ever made
    for layer in layers:
        layer.data = layer.data.new_empty(size, size // 2)
        layer.scale = layer.scale.new_empty(size, size // 16)
    x = torch.empty(1, size, device="meta", dtype=torch.bfloat16)
    report = fp4pass.explain(torch.nn.Sequential(*layers), x, target="cpu")
    assert (len(report.to_dict()["layers"]), len(traces)) == (6, 1)
