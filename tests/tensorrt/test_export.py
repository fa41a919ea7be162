"""`export_tensorrt` and `fp4pass export`, with the real builder."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import fp4pass
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import arch_named
from fp4pass.tensorrt import compat, support
from fp4pass.tensorrt.network import Network
from tests.support.helpers import random_weight, relative_error
from tests.support.tensorrt_helpers import define, evaluate, needs_tensorrt, record_builds
from tests.support.tensorrt_layers import E2M1


class Apply(nn.Module):
    """A quantized layer named `proj`, inside a function of it."""

    def __init__(self, function=lambda proj, x: proj(x), **kwargs):
        super().__init__()
        self.proj = fp4pass.QuantLinear(random_weight("nvfp4", 32, 32, **kwargs))
        self.function = function

    def forward(self, x):
        return self.function(self.proj, x)


def check_recognised(model, x, format):
    definition = define(model, (x,), "sm120")
    assert [layer["format"] for layer in definition.program.report.to_dict()["layers"]] == [format]
    assert relative_error(evaluate(definition, x)[0], model(x)) < 8e-3  # bfloat16


@needs_tensorrt
def test_plain_torch_dequantization_is_recognised():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            weight = random_weight("mxfp4", 32, 64)
            for name, tensor in {"data": weight.data, "scale": weight.scale, "table": E2M1}.items():
                self.register_buffer(name, tensor)

        def forward(self, x):
            codes = torch.stack((self.data & 15, self.data >> 4), -1).flatten(-2)
            scales = torch.exp2(self.scale.float() - 127).repeat_interleave(32, 1)
            return x @ (self.table[codes.long()] * scales).to(x.dtype).T

    check_recognised(Plain(), torch.randn(3, 64).bfloat16(), "mxfp4")


@needs_tensorrt
def test_torchao_is_recognised():
    mx_formats = pytest.importorskip("torchao.prototype.mx_formats")
    from torchao.quantization import quantize_

    model = nn.Sequential(nn.Linear(64, 32, dtype=torch.bfloat16))
    quantize_(model, mx_formats.NVFP4WeightOnlyConfig())
    check_recognised(model, torch.randn(3, 64).bfloat16(), "nvfp4")


@needs_tensorrt
def test_outputs_that_are_inputs_repeats_or_nested():
    model = Apply(lambda proj, x: {"a": (y := proj(x), y, None), "b": x, "c": (y > 0) & (x > 0)})
    x = torch.randn(3, 32)
    first, second, same, positive = evaluate(define(model, (x,), "sm120"), x)
    assert relative_error(first, model.proj(x)) < 1e-6 and torch.equal(first, second)
    assert torch.equal(same, x) and torch.equal(positive, (first > 0) & (x > 0))


@needs_tensorrt
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64], ids=str
)
def test_where_keeps_its_type(dtype):
    """Torch-TensorRT's own converter takes bfloat16 and int64 through int32."""
    model = Apply(lambda proj, x: (torch.where(x > 0, x, x[0] * 3), x.masked_fill(x < 0, 7)))
    x = (torch.randn(3, 32) * (1 if dtype.is_floating_point else 2**40)).to(dtype)
    assert all(map(torch.equal, evaluate(define(model, (x,), "sm120"), x), model(x)))


@needs_tensorrt
def test_a_converter_that_turns_fractions_into_integers_is_refused(monkeypatch):
    monkeypatch.setattr(Network, "where", lambda net, condition, x, other: net.cast(x, "INT32"))
    model, x = Apply(lambda proj, x: torch.where(x > 0, x, x * 3)), torch.randn(3, 32).bfloat16()
    with pytest.raises(fp4pass.Error, match=r"would compute aten\.where\.self in integers"):
        define(model, (x,), "sm120")


@needs_tensorrt
def test_integers_divide_into_fractions():
    model, x = Apply(lambda proj, x: (x / 4, x / (x.abs() + 1), 1 / (x + 9))), torch.arange(-4, 8)
    for pair in zip(evaluate(define(model, (x,), "sm120"), x), model(x), strict=True):
        torch.testing.assert_close(*pair)


@needs_tensorrt
def test_writes_to_slices_where_sizes_vary():
    def written(proj, x):
        y = x.clone()
        y[..., 1::3] = x[..., :3] * 2
        y[:, 1:] = y[:, :-1] + 1
        return y

    model, shapes = Apply(written), [{0: Dim("batch", max=4), 1: Dim("tokens", min=3, max=9)}]
    definition, x = define(model, (torch.randn(2, 5, 8),), "sm120", shapes), torch.randn(3, 7, 8)
    assert torch.equal(evaluate(definition, x)[0], model(x))


@needs_tensorrt
def test_slices_from_the_end_of_an_axis_that_varies():
    model = Apply(lambda proj, x: (x[:, -2:], torch.cat([x, x], 1)[:, -x.shape[1] :] + x))
    shapes = [{0: Dim("batch", max=4), 1: Dim("tokens", min=3, max=9)}]
    definition, x = define(model, (torch.randn(2, 5, 8),), "sm120", shapes), torch.randn(3, 7, 8)
    assert all(map(torch.equal, evaluate(definition, x), model(x)))


@needs_tensorrt
def test_the_report_says_what_each_layer_became(tmp_path):
    def layer(target, **options):
        model, x = Apply(input_scale=0.002), torch.randn(3, 32)
        report = fp4pass.export_tensorrt(model, (x,), tmp_path / "e", target, **options)
        (entry,) = report.to_dict()["layers"]
        (choice,) = entry["choices"]
        return entry["name"], choice["backend"], choice["activations"], list(entry["rejected"])

    assert layer("rtx5090") == ("proj", "tensorrt", "fp4", [])
    assert layer("sm120", activations="16bit") == ("proj", "tensorrt", "16bit", [])
    assert layer("sm89") == ("proj", "tensorrt-table", "16bit", ["tensorrt", "nvfp4 activations"])


@needs_tensorrt
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Apply(), {"target": "h100"}, r"not for sm90; for that, .*pip install 'torch-tensorrt>="),
        (Apply(), {"target": "cpu"}, "no TensorRT engine for cpu"),
        (Apply(), {"target": "sm75"}, "proj: TensorRT has no 4-bit type on sm75.*FP8 checkpoint"),
        (Apply(input_scheme="mxfp4"), {"activations": "checkpoint"}, "proj: .*activations='auto'"),
        (nn.Sequential(Apply(lambda p, x: p(x).lgamma())), {}, "for aten.lgamma.default in 0;"),
        (Apply(lambda p, x: p(x.add_(1))), {}, "changes x in place"),
        (Apply(lambda p, x: (p(x), 3)), {}, "one tensor or more and nothing else"),
        (Apply(lambda p, x: p(x).double()), {}, "float64"),
        (Apply(lambda p, x: p(x) if x.sum() > 0 else x), {}, "could not be traced"),
        (Apply(), {"dynamic_shapes": [{0: Dim("rows")}]}, "upper bound for axis 0 of x"),
        (Apply(), {"max_batch": 2}, "only for causal language models"),
        (Apply(), {"static_cache": True}, "static_cache: only for causal language models"),
        (nn.Linear(32, 8), {"target": "sm75"}, "needs a float32 GEMM.*lacks on sm75; use float16"),
        (Apply(), {"activations": "fp2"}, "activations must be one of"),
        (torch.relu, {}, "takes a torch.nn.Module"),
    ],
)
def test_refused_before_the_build(model, options, message, tmp_path, monkeypatch):
    built = record_builds(monkeypatch)
    with pytest.raises(fp4pass.Error, match=message):
        fp4pass.export_tensorrt(model, (torch.randn(3, 32),), tmp_path / "e", **options)
    assert not built and not list(tmp_path.iterdir())


@needs_tensorrt
def test_weights_must_be_constants(tmp_path):
    class Loose(nn.Module):
        def forward(self, x, data, scale):
            return torch.ops.fp4pass.linear(x, data, scale, None, None, None, "mxfp4", "16bit", "")

    w = random_weight("mxfp4", 32, 32)
    with pytest.raises(fp4pass.Error, match="needs constant weights"):
        fp4pass.export_tensorrt(Loose(), (torch.randn(3, 32), w.data, w.scale), tmp_path / "e")


@needs_tensorrt
def test_a_failed_build_says_why_and_keeps_the_old_engine(tmp_path, monkeypatch):
    model, x, path = Apply(), torch.randn(3, 32), tmp_path / "e"
    fp4pass.export_tensorrt(model, (x,), path, "sm89")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(support, "_refuse_native", lambda problem, arch: None)
    with pytest.raises(fp4pass.Error, match=r"(?s)could not build for sm89.*fp4"):
        fp4pass.export_tensorrt(model, (x,), path, "sm89")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@needs_tensorrt
@pytest.mark.parametrize("target", support.RTX_TARGETS)
def test_every_target_builds(target, tmp_path):
    formats = [f for f in FORMATS if FORMATS[f].bits == 8 or target != "sm75"]
    model = nn.Sequential(*(fp4pass.QuantLinear(random_weight(f, 128, 128)) for f in formats))
    report = fp4pass.export_tensorrt(model, torch.randn(3, 128).half(), tmp_path / "e", target)
    assert [layer["format"] for layer in report.to_dict()["layers"]] == formats
    assert json.loads((tmp_path / "e.json").read_text())["target"] == target


def test_plain_tensorrt_builds_for_the_gpu_at_hand():
    hopper, problem = arch_named("sm90"), Problem("linear", FORMATS["nvfp4"], 64, 64, torch.half)
    support.check_target(hopper, compat.PLAIN, hopper)
    (step,) = support.choose(problem, hopper, compat.PLAIN, "auto").steps
    assert (step.backend, step.evidence) == ("tensorrt-table", "declared")
    with pytest.raises(fp4pass.Error, match=r"only for the GPU at hand \(sm90\).*tensorrt-rtx"):
        support.check_target(arch_named("sm120"), compat.PLAIN, hopper)


@pytest.mark.quick
def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "_version", lambda distribution: None)
    model, x = Apply(), torch.randn(3, 32)
    with pytest.raises(fp4pass.Error, match="pip install 'torch-tensorrt-rtx>="):
        fp4pass.export_tensorrt(model, (x,), tmp_path / "e")
    with pytest.raises(fp4pass.Error, match="pip install 'torch-tensorrt-rtx>="):
        torch.compile(model, backend="fp4pass", options={"compiler": "tensorrt"})(x)


@pytest.mark.quick
def test_importing_fp4pass_loads_neither_tensorrt_nor_transformers():
    code = "import sys, fp4pass; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fp4pass" in loaded
    assert not {"tensorrt", "tensorrt_rtx", "torch_tensorrt", "transformers"} & set(loaded)
