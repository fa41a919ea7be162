"""The layers that the converters emit: TensorRT builds them, and they compute the reference."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fp4pass
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.targets import arch_named
from fp4pass.tensorrt import compat
from tests.support import tensorrt_evaluator as evaluator
from tests.support.helpers import random_experts, random_routing, random_weight, relative_error
from tests.support.tensorrt_helpers import define, evaluate, needs_tensorrt
from tests.support.tensorrt_layers import memory_of

pytestmark = needs_tensorrt

TOKENS = Dim("tokens", min=1, max=64)
# In float32 only the order of sums differs. In 16 bits, weights and results are rounded to the type.
TOLERANCE = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# Each format with its native types and through a table.
FORMS = [(format, target) for format in FORMATS for target in ("sm120", "sm86")]
SCHEMES = [
    ("nvfp4", "nvfp4", 0.002, "sm120"),
    ("nvfp4", "fp8_tensor", 0.01, "sm120"),
    ("mxfp4", "mxfp8", None, "sm120"),
    ("mxfp8", "mxfp8", None, "sm121"),
    ("fp8_tensor", "fp8_tensor", 0.005, "sm89"),  # small enough to saturate
    ("fp8_channel", "fp8_token", None, "sm89"),
]


def check(layer, args, target, dynamic_shapes=None):
    layer.preferences = "activations=checkpoint"
    definition = define(layer, args, target, dynamic_shapes)
    assert definition.build(arch_named(target), compat.RTX, print).nbytes > 0
    (actual,) = evaluate(definition, *args)
    assert actual.dtype == args[0].dtype
    assert relative_error(actual, layer(*args)) < TOLERANCE[actual.dtype]
    return definition


def constants(definition, type):
    layers = evaluator.layers(compat.tensorrt(), definition.network)
    return [c for kind, c in layers if kind == "CONSTANT" and c.get_output(0).dtype.name == type]


@pytest.mark.parametrize(("format", "target"), FORMS)
def test_linear(format, target):
    """N and K leave partial blocks of FP8, and each row has a global scale of its own."""
    weight = random_weight(format, 200, 160, global_scale=torch.randn(200) / 64)
    layer = fp4pass.QuantLinear(weight, torch.randn(200) / 64)
    check(layer, (torch.randn(2, 5, 160),), target, [{1: TOKENS}])


@pytest.mark.parametrize(("format", "target"), FORMS)
def test_experts(format, target):
    block = random_experts(format, 4, 160, 96, "swiglu_oss", bias=True)
    check(block, (4 * torch.randn(7, 160), *random_routing(7, 4, 2)), target, [{0: TOKENS}] * 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("target", ["sm120", "sm89"])
def test_16_bit_types(dtype, target):
    x = torch.randn(7, 128, dtype=dtype)
    check(fp4pass.QuantLinear(random_weight("nvfp4", 64, 128), torch.randn(64)), (x,), target)
    check(random_experts("nvfp4", 4, 128, 64), (x, *random_routing(7, 4, 2)), target)


@pytest.mark.parametrize(("format", "scheme", "scale", "target"), SCHEMES)
def test_quantized_inputs(format, scheme, scale, target):
    x = torch.randn(7, 128)
    weight = random_weight(format, 64, 128, input_scheme=scheme, input_scale=scale)
    for dtype in TOLERANCE:
        check(fp4pass.QuantLinear(weight), (x.to(dtype),), target, [{0: TOKENS}])
    each = scale and scale * (1 + torch.rand(4))
    block = random_experts(format, 4, 128, 64, input_scheme=scheme, input_scale=each)
    check(block, (x, *random_routing(7, 4, 2)), target, [{0: TOKENS}] * 3)


@pytest.mark.parametrize(("format", "scheme"), [("nvfp4", "nvfp4"), ("fp8_tensor", "fp8_tensor")])
def test_an_input_scale_taken_from_the_whole_input(format, scheme):
    layer = fp4pass.QuantLinear(random_weight(format, 64, 128, input_scheme=scheme))
    definition = check(layer, (torch.randn(2, 3, 128),), "sm120")
    assert not evaluate(definition, torch.zeros(2, 3, 128))[0].any()


@pytest.mark.parametrize("shape", [(64,), (2, 3, 5, 64)])
def test_other_ranks(shape):
    layer = fp4pass.QuantLinear(random_weight("nvfp4", 32, 64, input_scale=0.002))
    check(layer, (torch.randn(shape),), "sm120", [{2: TOKENS}] if len(shape) > 1 else None)


def test_a_width_that_tensorrt_cannot_infer():
    class Heads(fp4pass.QuantLinear):
        def forward(self, x):
            return super().forward(x.reshape(*x.shape[:2], -1))

    layer = Heads(random_weight("nvfp4", 32, 64, input_scale=0.002))
    check(layer, (torch.randn(2, 3, 4, 16),), "sm120", [{0: Dim("batch", max=4), 1: TOKENS}])


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu2", lambda g, u: F.tanh(g) * u])
def test_expert_activations(activation):
    """`relu2` has no gate, and a function makes each projection an op with only `down`."""
    block = random_experts("nvfp4", 4, 64, 32, activation)
    check(block, (torch.randn(7, 64), *random_routing(7, 4, 2)), "sm120", [{0: TOKENS}] * 3)


def test_ids_that_repeat_or_are_out_of_range():
    ids = torch.tensor([[1, 1], [-1, 2], [4, 99]], dtype=torch.int32)
    weights = torch.tensor([[0.25, 0.5], [torch.nan, 1.0], [0.5, 0.5]])
    check(random_experts("nvfp4", 4, 64, 32), (torch.randn(3, 64), ids, weights), "sm120")


def test_an_expert_that_was_not_chosen_may_overflow():
    block = random_experts("nvfp4", 2, 64, 32, bias=True)
    block.up_proj.bias[1] = 6e4
    ids, weights = torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1)
    check(block, (torch.randn(3, 64).half(), ids, weights), "sm120")


@pytest.mark.parametrize(("format", "k"), [("nvfp4", 16), ("mxfp8", 32), ("fp8_block", 100)])
def test_a_weight_of_one_block(format, k):
    check(fp4pass.QuantLinear(random_weight(format, 1, k)), (torch.randn(8, k),), "sm120")


@pytest.mark.parametrize(
    ("op", "layout"),
    [("linear", "tiled"), ("linear", "marlin"), ("experts", "marlin"), ("experts", "cutlass")],
)
def test_prepacked_layouts_are_undone(op, layout):
    layer, args = fp4pass.QuantLinear(random_weight("nvfp4", 200, 160)), (torch.randn(3, 160),)
    if op == "experts":
        layer, args = random_experts("nvfp4", 4, 160, 96), (*args, *random_routing(3, 4, 2))
    expected = layer(*args)
    layer.set_layout(layout)
    assert relative_error(evaluate(define(layer, args, "sm120"), *args)[0], expected) < 1e-6


def test_blocks_and_rows_of_zeros():
    for format in ("fp8_block", "fp8_channel"):
        layer = fp4pass.QuantLinear(random_weight(format, 256, 128))
        layer.weight_scale[0] = 0
        check(layer, (torch.randn(3, 128),), "sm89")


@pytest.mark.parametrize(
    ("target", "codes", "scales"), [("sm120", "FP4", "FP8"), ("sm89", "INT4", "INT8")]
)
@pytest.mark.parametrize("fault", ["nibbles", "one scale"])
def test_the_check_notices_a_fault_in_the_network(target, codes, scales, fault):
    layer, x = fp4pass.QuantLinear(random_weight("nvfp4", 64, 128)), torch.randn(5, 128)
    expected, definition = layer(x), check(layer, (x,), target)
    (constant,) = constants(definition, codes if fault == "nibbles" else scales)
    memory = memory_of(constant)
    if fault == "nibbles":
        memory.copy_(memory >> 4 | memory << 4)
    else:
        memory[17] += 1  # one of 512 scales, by one step
    assert relative_error(evaluate(definition, x)[0], expected) > 100 * TOLERANCE[x.dtype]


@pytest.mark.parametrize("target", ["sm120", "sm89"])
@pytest.mark.parametrize("input_scale", [None, 0.002])
def test_an_nvfp4_engine_is_under_45_percent_of_a_float16_one(target, input_scale, tmp_path):
    if input_scale and target == "sm120" and compat.tensorrt().__version__.startswith("1.6."):
        pytest.skip("TensorRT-RTX 1.6 adds 128 KiB to an engine with FP4 inputs")

    def size(layer):
        x, path = torch.randn(32, 1024).half(), tmp_path / "layer.engine"
        fp4pass.export_tensorrt(layer, (x,), path, target, [{0: TOKENS}])
        return path.stat().st_size

    dense = size(torch.nn.Linear(1024, 1024, bias=False).half())
    weight = random_weight("nvfp4", 1024, 1024, input_scale=input_scale)
    assert weight.data.nbytes < size(fp4pass.QuantLinear(weight)) < 0.45 * dense
