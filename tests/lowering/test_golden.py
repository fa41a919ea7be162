"""The rewritten graph for each format, op and architecture. EXPECTTEST_ACCEPT=1 updates them."""

import pytest
import torch
from expecttest import assert_expected_inline

import fp4pass
from fp4pass.graph import text
from fp4pass.lowering.formats import FORMATS
from tests.support.helpers import random_experts, random_routing, random_weight
from tests.support.tracing import golden

pytestmark = pytest.mark.quick
TARGETS = ("sm80", "sm90", "sm100", "sm110", "sm120")
# What each format's usual checkpoints declare.
DECLARED = {
    "nvfp4": {"input_scale": 0.01},
    "mxfp4": {"input_scheme": "mxfp4"},
    "mxfp8": {"input_scheme": "mxfp8"},
    "fp8_tensor": {"input_scale": 0.01},
    "fp8_channel": {"input_scheme": "fp8_token"},
    "fp8_block": {"input_scheme": "fp8_group"},
}
X = torch.zeros(4, 256, dtype=torch.bfloat16)


def lowered(module, *args):
    """The graph for the first target, then for each the part that differs: its last arguments."""
    reports = [fp4pass.explain(module, *args, target=t, assume_installed=True) for t in TARGETS]
    calls = [golden(report).removesuffix("\nreturn %0") for report in reports]
    common = calls[0].partition(" sm80")[0]
    assert all(call.startswith(common) for call in calls)
    return "\n".join([common, *(f"   {call.removeprefix(common)}" for call in calls)])


def linear(format):
    weight = random_weight(format, 128, 256, **DECLARED[format])
    return lowered(fp4pass.QuantLinear(weight, torch.zeros(128)), X)


def experts(format):
    module = random_experts(format, 8, 256, 128, **DECLARED[format])
    return lowered(module, X, *random_routing(4, 8, 2))


def test_every_format_is_covered():
    assert set(DECLARED) == set(FORMATS)
    assert all(
        f"test_{op}_{format}" in globals() for op in ("linear", "experts") for format in FORMATS
    )


def test_linear_nvfp4():
    assert_expected_inline(
        linear("nvfp4"),
        """\
%0 = lowered_linear(x, weight, weight_scale, weight_scale_2, input_scale, bias, nvfp4,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit)
    sm100, 1:direct/16bit 17:triton/nvfp4 128:cutlass/nvfp4/tiled)
    sm110, 1:direct/16bit 17:triton/nvfp4 128:cutlass/nvfp4/tiled)
    sm120, 1:direct/16bit 17:triton/nvfp4 128:cutlass/nvfp4/tiled)""",
    )


def test_linear_mxfp4():
    assert_expected_inline(
        linear("mxfp4"),
        """\
%0 = lowered_linear(x, weight, weight_scale, None, None, bias, mxfp4,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit)
    sm100, 1:direct/16bit 17:triton/mxfp4 128:cublas/mxfp4/tiled)
    sm110, 1:direct/16bit 17:triton/mxfp4)
    sm120, 1:direct/16bit 17:triton/mxfp4)""",
    )


def test_linear_mxfp8():
    assert_expected_inline(
        linear("mxfp8"),
        """\
%0 = lowered_linear(x, weight, weight_scale, None, None, bias, mxfp8,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit)
    sm100, 1:direct/16bit 17:triton/mxfp8 128:cublas/mxfp8/tiled)
    sm110, 1:direct/16bit 17:triton/mxfp8)
    sm120, 1:direct/16bit 17:triton/mxfp8 128:cublas/mxfp8/tiled)""",
    )


def test_linear_fp8_tensor():
    assert_expected_inline(
        linear("fp8_tensor"),
        """\
%0 = lowered_linear(x, weight, weight_scale, None, input_scale, bias, fp8_tensor,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit 17:cublas/fp8_tensor)
    sm100, 1:direct/16bit 17:cublas/fp8_tensor)
    sm110, 1:direct/16bit 17:cublas/fp8_tensor)
    sm120, 1:direct/16bit 17:cublas/fp8_tensor)""",
    )


def test_linear_fp8_channel():
    assert_expected_inline(
        linear("fp8_channel"),
        """\
%0 = lowered_linear(x, weight, weight_scale, None, None, bias, fp8_channel,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit 17:cublas/fp8_token)
    sm100, 1:direct/16bit 17:cublas/fp8_token)
    sm110, 1:direct/16bit 17:triton/fp8_token)
    sm120, 1:direct/16bit 17:cublas/fp8_token)""",
    )


def test_linear_fp8_block():
    assert_expected_inline(
        linear("fp8_block"),
        """\
%0 = lowered_linear(x, weight, weight_scale, None, None, bias, fp8_block,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit 17:deepgemm/fp8_group)
    sm100, 1:direct/16bit 17:triton/fp8_group)
    sm110, 1:direct/16bit 17:triton/fp8_group)
    sm120, 1:direct/16bit 17:triton/fp8_group)""",
    )


def test_experts_nvfp4():
    assert_expected_inline(
        experts("nvfp4"),
        """\
%0 = lowered_experts(x, args_1, args_2, gate_proj_weight, gate_proj_weight_scale, gate_proj_weight_scale_2, gate_proj_input_scale, None, up_proj_weight, up_proj_weight_scale, up_proj_weight_scale_2, up_proj_input_scale, None, down_proj_weight, down_proj_weight_scale, down_proj_weight_scale_2, down_proj_input_scale, None, silu, nvfp4,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit)
    sm100, 1:direct/16bit 68:triton/nvfp4 512:cutlass/nvfp4/cutlass)
    sm110, 1:direct/16bit 68:triton/nvfp4 512:cutlass/nvfp4/cutlass)
    sm120, 1:direct/16bit 68:triton/nvfp4 512:cutlass/nvfp4/cutlass)""",
    )


def test_experts_mxfp4():
    assert_expected_inline(
        experts("mxfp4"),
        """\
%0 = lowered_experts(x, args_1, args_2, gate_proj_weight, gate_proj_weight_scale, None, None, None, up_proj_weight, up_proj_weight_scale, None, None, None, down_proj_weight, down_proj_weight_scale, None, None, None, silu, mxfp4,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit)
    sm100, 1:direct/16bit 68:triton/mxfp4 512:cutlass/mxfp8/cutlass)
    sm110, 1:direct/16bit 68:triton/mxfp4 512:cutlass/mxfp8/cutlass)
    sm120, 1:direct/16bit 68:triton/mxfp4 512:cutlass/mxfp8/cutlass)""",
    )


def test_experts_mxfp8():
    assert_expected_inline(
        experts("mxfp8"),
        """\
%0 = lowered_experts(x, args_1, args_2, gate_proj_weight, gate_proj_weight_scale, None, None, None, up_proj_weight, up_proj_weight_scale, None, None, None, down_proj_weight, down_proj_weight_scale, None, None, None, silu, mxfp8,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit)
    sm100, 1:direct/16bit 68:triton/mxfp8)
    sm110, 1:direct/16bit 68:triton/mxfp8)
    sm120, 1:direct/16bit 68:triton/mxfp8)""",
    )


def test_experts_fp8_tensor():
    assert_expected_inline(
        experts("fp8_tensor"),
        """\
%0 = lowered_experts(x, args_1, args_2, gate_proj_weight, gate_proj_weight_scale, None, gate_proj_input_scale, None, up_proj_weight, up_proj_weight_scale, None, up_proj_input_scale, None, down_proj_weight, down_proj_weight_scale, None, down_proj_input_scale, None, silu, fp8_tensor,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit 68:triton/fp8_tensor)
    sm100, 1:direct/16bit 68:triton/fp8_tensor)
    sm110, 1:direct/16bit 68:triton/fp8_tensor)
    sm120, 1:direct/16bit 68:triton/fp8_tensor)""",
    )


def test_experts_fp8_channel():
    assert_expected_inline(
        experts("fp8_channel"),
        """\
%0 = lowered_experts(x, args_1, args_2, gate_proj_weight, gate_proj_weight_scale, None, None, None, up_proj_weight, up_proj_weight_scale, None, None, None, down_proj_weight, down_proj_weight_scale, None, None, None, silu, fp8_channel,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit 17:cublas/fp8_token)
    sm100, 1:direct/16bit 68:triton/fp8_token)
    sm110, 1:direct/16bit 68:triton/fp8_token)
    sm120, 1:direct/16bit 68:triton/fp8_token)""",
    )


def test_experts_fp8_block():
    assert_expected_inline(
        experts("fp8_block"),
        """\
%0 = lowered_experts(x, args_1, args_2, gate_proj_weight, gate_proj_weight_scale, None, None, None, up_proj_weight, up_proj_weight_scale, None, None, None, down_proj_weight, down_proj_weight_scale, None, None, None, silu, fp8_block,
    sm80, 1:direct/16bit)
    sm90, 1:direct/16bit 68:triton/fp8_group 128:deepgemm/fp8_group)
    sm100, 1:direct/16bit 68:triton/fp8_group)
    sm110, 1:direct/16bit 68:triton/fp8_group)
    sm120, 1:direct/16bit 68:triton/fp8_group)""",
    )


def test_the_canonical_graph():
    module = fp4pass.QuantLinear(random_weight("nvfp4", 128, 256, input_scale=0.01))
    fp4pass.prepack(module, activations="16bit")
    assert_expected_inline(
        text.show(torch.export.export(module, (X,)).graph_module),
        """\
%0 = linear(x, weight, weight_scale, weight_scale_2, input_scale, None, nvfp4, nvfp4, activations=16bit)
return %0""",
    )


def test_prepacked_for_marlin():
    module = fp4pass.QuantLinear(random_weight("nvfp4", 100, 256))
    options = {"target": "sm80", "assume_installed": True}
    fp4pass.prepack(module, allowed_backends=["marlin"], **options)
    _, report = fp4pass.rewrite(torch.export.export(module, (X,)), **options)
    assert_expected_inline(
        report.graph,
        """\
%0 = lowered_linear(x, weight, weight_scale, weight_scale_2, None, None, nvfp4:marlin:100:256, sm80, 1:marlin/16bit/marlin)
return %0""",
    )
