"""The backend, `rewrite`, `explain` and the options."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

import fp4pass
from fp4pass import torch_private
from fp4pass.lowering.formats import FORMATS
from tests.support.helpers import DEVICES, random_experts, random_routing, random_weight


def stack(*formats, width=128):
    layers = (
        fp4pass.QuantLinear(random_weight(f, width, width), torch.randn(width)) for f in formats
    )
    return torch.nn.Sequential(*layers).bfloat16()


X = torch.randn(2, 3, 128, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.quick
def test_the_entry_point_needs_no_import_and_importing_touches_nothing():
    code = """
import sys, torch
assert "fp4pass" in torch.compiler.list_backends() and "fp4pass" not in sys.modules
assert torch.compile(lambda x: x, backend="fp4pass")(torch.ones(1)).item() == 1
import fp4pass
assert not {"transformers", "vllm", "flashinfer", "tensorrt"} & set(sys.modules)
assert not torch.cuda.is_initialized()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.quick
@pytest.mark.parametrize("device", DEVICES)
def test_token_counts_do_not_recompile(device):
    """compressed-tensors PR 741 reached the limit of 8, and fell back to eager."""
    widths = range(128, 128 + 32 * 13, 32)
    shapes = zip([*FORMATS] * 2, widths[1:], widths, strict=False)
    model = torch.nn.Sequential(*(fp4pass.QuantLinear(random_weight(*shape)) for shape in shapes))
    compiled = torch.compile(model.to(device), backend="fp4pass", fullgraph=True, dynamic=True)
    counters.clear()
    for leading in [(), (1,)]:
        for tokens in (2, 7, 1, 16, 17, 33, 64, 65, 129, 512):
            x = torch.randn(*leading, tokens, 128).to(device, torch.bfloat16)
            assert torch.equal(compiled(x), model(x))
    assert counters["stats"]["unique_graphs"] == 4  # for each rank: one token, and any number


@pytest.mark.parametrize("device", DEVICES)
def test_experts_compile_with_dynamic_tokens_and_gradients(device):
    model = random_experts("mxfp4", 8, 128, 64, "swiglu_oss", bias=True).to(device, torch.bfloat16)
    compiled = torch.compile(model, backend="fp4pass", fullgraph=True, dynamic=True)
    counters.clear()
    for tokens in (3, 5, 100):
        x = torch.randn(tokens, 128).to(device, torch.bfloat16).requires_grad_()
        routing = random_routing(tokens, 8, 2, device)
        outputs = [module(x, *routing) for module in (compiled, model)]
        assert torch.equal(*outputs)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in outputs))
    assert counters["stats"]["unique_graphs"] == 1


def test_instances_share_a_graph_and_follow_reloaded_weights():
    first, second = stack("nvfp4"), stack("nvfp4")
    counters.clear()
    for model in (first, second):
        assert torch.equal(torch.compile(model, backend="fp4pass")(X), model(X))
    first.load_state_dict(second.state_dict())
    assert torch.equal(torch.compile(first, backend="fp4pass")(X), second(X))
    assert counters["stats"]["unique_graphs"] == 1


def test_the_cache_keys_on_the_options(tmp_path):
    """PyTorch issue 185449: a second process got the first one's kernel."""
    code = """
import sys, json, torch, fp4pass
from torch._dynamo.utils import counters
weight = fp4pass.QuantWeight(torch.ones(1, 16).to(torch.float8_e4m3fn), torch.ones(()), "fp8_tensor", None, 1.0)
for options in json.loads(sys.argv[1]):
    torch.compiler.reset()
    compiled = torch.compile(fp4pass.QuantLinear(weight), backend="fp4pass", options=options)
    try:
        print(compiled(torch.full((1, 16), 17.0).bfloat16()).item(), end=" ")
    except fp4pass.Error:
        print("refused", end=" ")
print(counters["inductor"]["fxgraph_cache_hit"])
"""

    def run(*options):
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", code, json.dumps(options)]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert run({}) == ["272.0", "0"]
    assert run({"activations": "checkpoint"}, {"target": "sm90"}, {}) == [
        "256.0",
        "refused",
        "272.0",
        "1",
    ]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm90"}, "lowered for sm90, but its tensors are on the CPU"),
        ({"allowed_backends": ["direct"]}, "^0: no allowed backend .* needs a GPU"),
        ({"allowed_backend": ["direct"]}, "did you mean 'allowed_backends'"),
        ({"allowed_backends": ["exllama"]}, "unknown backend 'exllama'"),
        ({"allowed_backends": []}, "is empty"),
        ({"activations": "int8"}, "activations must be one of"),
        ({"mode": "fast"}, "mode must be one of"),
        ({"assume_installed": "no"}, "True or False"),
    ],
)
def test_errors_reach_the_caller_unwrapped(options, message):
    with pytest.raises(fp4pass.Error, match=message):
        torch.compile(stack("nvfp4"), backend="fp4pass", options=options)(X)


@pytest.mark.quick
def test_the_mode_and_inductors_options_pass_through(monkeypatch, caplog):
    seen = []
    monkeypatch.setattr(torch_private, "compile_with_inductor", lambda m, _, s: seen.append(s) or m)
    model = torch.nn.Sequential(stack("nvfp4"))
    with caplog.at_level(logging.INFO, "fp4pass"):
        torch.compile(model, backend="fp4pass", mode="reduce-overhead")(X)
    torch.compile(
        model, backend="fp4pass", options={"mode": "reduce-overhead", "epilogue_fusion": False}
    )(X)
    assert seen == [
        {"triton.cudagraphs": True},
        {"triton.cudagraphs": True, "epilogue_fusion": False},
    ]
    assert "\n0.0 " in caplog.text, "the report names the layer by its path"


@pytest.mark.quick
def test_options_given_to_a_layer_hold_unless_the_compile_overrides_them():
    weight = random_weight("nvfp4", 128, 128, input_scale=0.01)
    layer = fp4pass.prepack(fp4pass.QuantLinear(weight), activations="16bit")

    def last_precision(**options):
        report = fp4pass.explain(layer, X, target="sm120", assume_installed=True, **options)
        return report.to_dict()["layers"][0]["choices"][-1]["activations"]

    assert (last_precision(), last_precision(activations="auto")) == ("16bit", "fp4")


@pytest.mark.quick
def test_rewrite_leaves_the_original_and_survives_saving(tmp_path):
    model = stack("nvfp4", "fp8_block")
    program = torch.export.export(model, (X,), dynamic_shapes=({1: torch.export.Dim("tokens")},))
    lowered, _ = fp4pass.rewrite(program)
    assert "lowered_linear" in str(lowered.graph) and "lowered_linear" not in str(program.graph)
    assert lowered.state_dict["0.weight"].data_ptr() == model[0].weight.data_ptr()
    torch.export.save(lowered, tmp_path / "model.pt2")
    x = torch.randn(2, 40, 128).bfloat16()
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


@pytest.mark.quick
def test_the_report():
    model = torch.nn.Sequential(stack("nvfp4", "nvfp4")).to("meta")
    report = fp4pass.explain(model, X.to("meta"), target="a100", assume_installed=True)
    data = json.loads(json.dumps(report.to_dict()))
    assert (data["target"], [layer["name"] for layer in data["layers"]]) == ("sm80", ["0.0", "0.1"])
    assert data["layers"][0]["choices"] == [
        {"min_tokens": 1, "backend": "direct", "activations": "16bit", "evidence": "compiled"},
    ]
    assert data["layers"][0]["rejected"]["cutlass"] == "sm80 has no FP4 tensor cores"
    lines = [line.split() for line in str(report).splitlines()]
    assert ["*.*", "(x2)", "linear", "nvfp4", "1-16", "direct.stream", "16bit", "compiled"] in lines


@pytest.mark.parametrize(
    ("format", "options", "expected"),
    [
        ("nvfp4", {}, {1: "direct.stream", 17: "direct.pipeline"}),
        ("nvfp4", {"batch_invariant": True}, {1: "direct.stream"}),
        (
            "mxfp4",
            {"activations": "fp8"},
            {1: "direct.stream", 17: "direct.pipeline", 1024: "cublas"},
        ),
        ("mxfp8", {}, {1: "direct.stream", 17: "direct.tiled"}),
        ("mxfp8", {"allowed_backends": "triton"}, {1: "triton"}),
    ],
)
def test_the_report_names_the_kernels(format, options, expected):
    report = fp4pass.explain(stack(format), X, target="h100", assume_installed=True, **options)
    (layer,) = report.to_dict()["layers"]
    assert {kernel["min_tokens"]: kernel["name"] for kernel in layer["kernels"]} == expected
    assert all(name in str(report) for name in expected.values())


def test_float32_on_a_gpu_warns_that_it_is_slow(caplog):
    fp4pass.explain(stack("mxfp8"), X.float(), target="sm86", assume_installed=True)
    assert "needs bfloat16 or float16 activations, not float32" in caplog.text
