"""What only Inductor can show: the code that it generates around a recognised layer."""

import pytest
import torch
from torch._inductor import compile_fx as inductor
from torch._inductor.utils import run_and_get_code

from fp4pass import torch_private
from fp4pass.backend import backend
from fp4pass.recognise import assert_in_graph
from tests.recognise import test_expert_blocks as blocks
from tests.recognise import test_scaled_mm as scaled
from tests.support import spellings as s
from tests.support.helpers import DEVICES, relative_error

X = torch.randn(3, 64, generator=torch.Generator().manual_seed(1)).bfloat16()


def compiled(model, *args, **options):
    with torch.no_grad():
        run = torch.compile(model, backend=backend, fullgraph=True, options=options)
        actual, (code,) = run_and_get_code(run, *args)
    return actual, code[code.index("def call(") :], code


def generates_kernels(call):
    return "_fused_" in call


@pytest.mark.quick
@pytest.mark.parametrize("device", DEVICES)
def test_a_linear_is_the_op_alone(device):
    model, x = s.plain_linear("mxfp4", unpack=s.strided).to(device), X.to(device)
    model.scale, model.scaler = model.scale.view(torch.float8_e8m0fnu), s.broadcast
    actual, call, _ = compiled(model, x)
    assert relative_error(actual, model(x)) < 2**-7
    assert "lowered_linear" in call
    assert not generates_kernels(call)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "activation", [blocks.swiglu, lambda y: torch.nn.functional.silu(y[:, ::2]) * y[:, 1::2]]
)
def test_gate_and_up_are_not_copied_out_of_their_weight(activation, device):
    model = blocks.transformers_block("grouped", activation).to(device)
    x, *routing = (arg.to(device) for arg in blocks.inputs(dtype=torch.bfloat16))
    actual, call, _ = compiled(model, x, *routing)
    assert relative_error(actual, model(x.float(), *routing)) < 2**-7
    assert call.count("lowered_experts.default(") == 1
    assert not generates_kernels(call)


def torchao_linear(device="cpu"):
    formats = pytest.importorskip("torchao.prototype.mx_formats", reason="needs test-sources")
    from torchao.quantization import quantize_

    model = torch.nn.Linear(64, 144, dtype=torch.bfloat16, device=device)
    quantize_(model, formats.NVFP4WeightOnlyConfig())
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_torchao_scales_are_not_copied(device):
    model, x = torchao_linear(device), X.to(device)
    actual, call, _ = compiled(model, x)
    assert relative_error(actual, model(x)) < 2**-7
    assert "lowered_linear" in call
    assert not generates_kernels(call)


@torch.no_grad()
@torch._functorch.config.patch(enable_autograd_cache=False)
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_gets_a_torchao_weight_as_plain_static_tensors(dynamic, monkeypatch):
    given, static, compile_fx = [], [], inductor.compile_fx

    def inner(module, inputs, **settings):
        static.extend(tuple(inputs[i].shape) for i in settings["static_input_idxs"])
        return inductor.compile_fx_inner(module, inputs, **settings)

    def outer(module, inputs, config_patches):
        given.extend(type(x).__name__ for x in inputs)
        return compile_fx(module, inputs, inner_compile=inner)

    monkeypatch.setattr(inductor, "compile_fx", outer)
    run = torch.compile(lambda model, x: model(x), backend=backend, dynamic=dynamic)
    for model in (torchao_linear(), torchao_linear()):
        assert relative_error(run(model, X), model(X)) < 2**-7
    assert "NVFP4Tensor" not in given
    assert sorted(static) == sorted([(144, 32), tuple(model.weight.scale.shape), (), (144,)])


def test_a_torchao_weight_with_another_use_stays_whole():
    weights = {"once": torchao_linear().weight.data, "twice": torchao_linear().weight.data}
    linear = torch.nn.functional.linear
    model = s.Module(
        lambda m, x: linear(x, m.once) + linear(x, m.twice) * m.twice.dequantize().max(), **weights
    )
    actual, call, _ = compiled(model, X)
    assert call.count("lowered_linear.default(") == 2
    assert relative_error(actual, model(X)) < 2**-7


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("target", ["sm80", "sm86"])
def test_f3_a_skipped_layer_compiles_without_the_e4m3_type(target, device):
    model = s.plain_linear(n=128, k=128, values=s.INT4).to(device)
    model.function = lambda m, x: (
        x @ (s.stacked(m, m.data, s.literal) * m.scale.repeat_interleave(16, 1).float())
    )
    x = torch.randn(4, 128, device=device)
    actual, call, code = compiled(model, x, target=target)
    assert relative_error(actual, model(x)) < 1e-5
    assert generates_kernels(call)
    assert "Float8_e4m3fn*" not in code and "*fp8e4nv" not in code


def test_lowered_ops_compile_beside_a_skipped_layer_without_e4m3(monkeypatch):
    monkeypatch.setattr("fp4pass.backend._lacks_e4m3", lambda *args: True)
    model = torch.nn.Sequential(s.plain_linear(n=64), s.plain_linear(values=s.INT4))
    actual, call, code = compiled(model, X.float())
    assert relative_error(actual, model(X.float())) < 1e-5
    assert "lowered_linear" in call and "Float8_e4m3fn*" not in code


def test_e4m3_is_left_to_inductor_where_it_exists():
    model = s.Module(lambda m, x: x * m.scale.float(), scale=X.to(torch.float8_e4m3fn))
    assert "Float8_e4m3fn*" in compiled(model, X, target="sm89")[2]


def test_the_assertion_that_guards_tables_on_a_gpu():
    def guarded(module, inputs):
        assert_in_graph(module, {0: inputs[0].clone(), 1: inputs[1].clone()})
        return torch_private.compile_with_inductor(module, inputs, {})

    run = torch.compile(lambda a, b: a.sum() * b.sum(), backend=guarded)
    first, second = torch.arange(16.0), torch.arange(16).view(2, 8)
    assert run(first, second) == 120 * 120
    second.data[1, 3] = 0
    with pytest.raises(RuntimeError, match="a look-up table no longer holds"):
        run(first, second)


@pytest.mark.gpu
def test_cuda_graphs_follow_each_instance_and_its_table():
    run = torch.compile(s.plain_forward, backend=backend, mode="reduce-overhead")
    tables = (s.E2M1, s.E2M1, s.NORMAL)
    models = [s.plain_linear(decode=s.buffer, values=values).cuda() for values in tables]
    x = X.cuda()
    with torch.no_grad():
        for step in range(4):
            if step == 3:
                models[1].table.mul_(2)
            for model in models:
                assert relative_error(run(model, x), model(x)) < 2**-7


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [scaled.per_token, scaled.with_a_margin])
def test_scaled_mm_matches_the_tensor_cores(quantize):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the source needs FP8 tensor cores")
    model, x = scaled.fp8_linear("fp8_channel", quantize)[0].cuda(), scaled.X.bfloat16().cuda()
    actual, call, _ = compiled(model, x, activations="checkpoint")
    assert "lowered_linear" in call
    # Inductor's division rounds differently from eager mode's, which moves a few E4M3 values.
    assert relative_error(actual, model(x)) < 2**-6


@pytest.mark.gpu
@blocks.both_forwards
def test_experts_with_an_activation_of_their_own(forward):
    model = blocks.transformers_block(forward, blocks.halves(lambda a, b: a.tanh() * b)).cuda()
    x, *routing = (arg.cuda() for arg in blocks.inputs(dtype=torch.bfloat16))
    actual, call, _ = compiled(model, x, *routing)
    assert call.count("lowered_experts.default(") == 2
    assert relative_error(actual, model(x.float(), *routing)) < 2**-7
