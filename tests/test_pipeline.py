"""The pass without our backend: `lower`, `explain`, and a program compiled ahead of time."""

import subprocess
import sys

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import fp4pass
from tests.support.helpers import random_weight, relative_error
from tests.support.tracing import Module, golden

X = torch.randn(2, 64)
GRAPH = """\
%0 = lowered_linear(x, weight, weight_scale, None, None, None, mxfp4, cpu, 1:reference/16bit)
return %0"""


def layer():
    return fp4pass.QuantLinear(random_weight("mxfp4", 32, 64))


def through_own_backend(model, **options):
    reports = []

    def backend(graph_module, example_inputs):
        reports.append(fp4pass.lower(graph_module, example_inputs, **options))
        return graph_module.forward

    return torch.compile(model, backend=backend, fullgraph=True), reports


@pytest.mark.quick
def test_a_backend_of_ones_own_gets_the_graph_that_explain_shows():
    model = layer()
    compiled, reports = through_own_backend(model)
    assert torch.equal(compiled(X), model(X))
    assert golden(reports[0]) == golden(fp4pass.explain(model, X)) == GRAPH


@torch.no_grad()
def test_lower_takes_the_options_of_the_pass():
    model = nn.Sequential(layer(), nn.SiLU())
    compiled, reports = through_own_backend(model, fusions="activation")
    assert relative_error(compiled(X), model(X)) < 1e-6
    assert [entry["fusions"] for entry in reports[0].to_dict()["fused"]] == [["activation"]]


@torch.no_grad()
def test_lower_guards_a_table_that_it_relies_on():
    def forward(m, x):
        codes = torch.stack((m.data & 15, m.data >> 4), -1).flatten(1)
        weight = m.table[codes.long()].unflatten(1, (-1, 16)) * m.scale.float()[..., None]
        return x @ weight.flatten(1).T

    weight, values = random_weight("nvfp4", 32, 64), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    model = Module(
        forward, data=weight.data, scale=weight.scale, table=torch.cat((values, -values))
    )
    compiled, reports = through_own_backend(model)
    assert relative_error(compiled(X), model(X)) < 1e-6
    assert "lowered_linear" in reports[0].graph
    model.table.mul_(2)
    with pytest.raises(RuntimeError, match="fp4pass: "):
        compiled(X)


@torch.no_grad()
def test_lower_takes_a_graph_from_make_fx():
    model = layer()
    graph_module = make_fx(model, tracing_mode="fake", _allow_non_fake_inputs=True)(X)
    assert "lowered_linear" in fp4pass.lower(graph_module, [X]).graph
    assert torch.equal(graph_module(X), model(X))


@pytest.mark.parametrize(
    ("trace", "inputs", "options", "message"),
    [
        (lambda model: model, [X], {}, "takes a torch.fx.GraphModule, not SiLU"),
        (fx.symbolic_trace, [X], {}, "records no shape for input"),
        (fx.symbolic_trace, [X, X], {}, "has 1 inputs, not 2"),
        (fx.symbolic_trace, [X], {"max_autotune": True}, "no use for max_autotune"),
    ],
)
def test_what_lower_refuses(trace, inputs, options, message):
    with pytest.raises(fp4pass.Error, match=message):
        fp4pass.lower(trace(nn.SiLU()), inputs, **options)


def test_explain_tells_the_models_keywords_from_its_own():
    class Model(nn.Sequential):
        def forward(self, x, *, target=None):
            return x if target is None else self[0](x) - target

    model = Model(layer())
    report = fp4pass.explain(model, X.half(), kwargs={"target": X[:, :32]}, target="sm90").to_dict()
    assert report["target"] == "sm90" and len(report["layers"]) == 1
    assert not fp4pass.explain(model, X).to_dict()["layers"]
    with pytest.raises(fp4pass.Error, match="kwargs must be a dict"):
        fp4pass.explain(model, X, kwargs=[X])


def test_a_call_says_which_options_it_has_no_use_for(caplog):
    fp4pass.prepack(layer(), activations="16bit")
    assert not caplog.text
    fp4pass.prepack(layer(), fusions="all", max_autotune=True)
    assert "prepack has no use for fusions, max_autotune" in caplog.text
    fp4pass.rewrite(torch.export.export(layer(), (X,)), fusions="all", max_autotune=True)
    assert "rewrite has no use for max_autotune" in caplog.text


@torch.no_grad()
def test_an_aotinductor_package_runs_where_fp4pass_is_imported(tmp_path):
    model = nn.Sequential(layer(), nn.SiLU())
    program, _ = fp4pass.rewrite(torch.export.export(model, (X,)))
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.save((X, model(X)), tmp_path / "case.pt")
    script = """if True:
        import torch, torch._inductor.codecache, fp4pass
        x, expected = torch.load("case.pt")
        torch.testing.assert_close(torch._inductor.aoti_load_package("model.pt2")(x), expected)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
