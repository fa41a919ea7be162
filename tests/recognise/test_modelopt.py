"""The real ModelOpt, whose models trace only under torch.export."""

import io

import pytest
import torch
from expecttest import assert_expected_inline

import fp4pass
from tests.support.helpers import relative_error
from tests.support.tracing import golden

mtq = pytest.importorskip("modelopt.torch.quantization", reason="needs the test-sources extra")

from modelopt.torch.quantization.qtensor import NVFP4QTensor  # noqa: E402
from modelopt.torch.quantization.utils import export_torch_mode  # noqa: E402

X = torch.randn(8, 64, generator=torch.Generator().manual_seed(1))


def exported(config, x=X):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32, device=x.device))
    mtq.quantize(model, config, lambda model: model(x))
    with export_torch_mode(), torch.no_grad():
        return model, torch.export.export(model, (x,), strict=False)


def test_fp8():
    model, program = exported(mtq.FP8_DEFAULT_CFG)
    rewritten, report = fp4pass.rewrite(program, activations="checkpoint")
    assert_expected_inline(
        golden(report),
        """\
%0 = lowered_linear(x, 0_weight_packed, 0_weight_scale, None, 0_weight_input_scale, 0_bias, fp8_tensor, cpu, 1:reference/as_fp8_tensor)
return %0""",
    )
    assert relative_error(rewritten.module()(X), model(X)) < 1e-5
    assert relative_error(program.module()(X), model(X)) < 1e-5
    assert "0.weight" not in rewritten.state_dict
    torch.export.save(rewritten, file := io.BytesIO())
    assert relative_error(torch.export.load(file).module()(X), model(X)) < 1e-5


def test_nvfp4():
    """The op itself runs only on a GPU, so the oracle is ModelOpt's code for writing checkpoints."""
    model, program = exported(mtq.NVFP4_DEFAULT_CFG)
    rewritten, report = fp4pass.rewrite(program, activations="checkpoint")
    assert_expected_inline(
        golden(report),
        """\
%0 = lowered_linear(x, 0_weight_packed, 0_weight_scale, 0_weight_scale_2, 0_weight_input_scale, 0_bias, nvfp4, cpu, 1:reference/as_nvfp4)
return %0""",
    )

    def rounded(tensor):
        packed, scale, factor = NVFP4QTensor.quantize(tensor.detach(), 16)
        return packed.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})

    expected = rounded(X) @ rounded(model[0].weight).T + model[0].bias
    assert relative_error(rewritten.module()(X), expected) < 1e-5


@pytest.mark.gpu
def test_nvfp4_matches_the_op():
    model, program = exported(mtq.NVFP4_DEFAULT_CFG, X.cuda())
    rewritten, _ = fp4pass.rewrite(program, activations="checkpoint")
    assert relative_error(rewritten.module()(X.cuda()), model(X.cuda())) < 1e-5


def test_a_decomposed_program():
    model, program = exported(mtq.FP8_DEFAULT_CFG)
    rewritten, report = fp4pass.rewrite(program.run_decompositions(), activations="checkpoint")
    assert [layer["format"] for layer in report.to_dict()["layers"]] == ["fp8_tensor"]
    assert relative_error(rewritten.module()(X), model(X)) < 1e-5


def test_int8_is_left_alone():
    _, program = exported(mtq.INT8_DEFAULT_CFG)
    rewritten, report = fp4pass.rewrite(program)
    assert rewritten.graph_module.code == program.graph_module.code
    (skipped,) = report.to_dict()["skipped"]
    assert "other than FP8 or NVFP4" in skipped["reason"]
