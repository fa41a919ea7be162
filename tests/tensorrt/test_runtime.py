"""The code around a running engine: `load_tensorrt`, `torch.compile` and the self-test.

Only the test marked `gpu` executes one. The others use `pretend_the_cpu_is`.
"""

import gc
import threading

import pytest
import torch
from torch import nn
from torch.export import Dim
from typer.testing import CliRunner

import fp4pass
from fp4pass import cli
from fp4pass.tensorrt import compat, engine, experts, messages, projection, recurrence
from fp4pass.tensorrt.manifest import Binding
from fp4pass.tensorrt.network import Network
from fp4pass.tensorrt.selftest import self_test
from tests.support.checkpoints import tiny_model
from tests.support.helpers import random_weight, relative_error
from tests.support.tensorrt_helpers import needs_tensorrt, pretend_the_cpu_is

pytestmark = needs_tensorrt


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = fp4pass.QuantLinear(random_weight("nvfp4", 32, 32), torch.randn(32))

    def forward(self, x, past):
        y = self.proj(x)
        return y, torch.cat([past, y])


def compiled(model, **kwargs):
    return torch.compile(model, backend="fp4pass", options={"compiler": "tensorrt"}, **kwargs)


def assert_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert relative_error(*pair) < 1e-6


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    """An engine stores its kernels as it goes, so it must go while the CPU still pretends."""
    monkeypatch.setenv("FP4PASS_CACHE_DIR", str(tmp_path / "cache"))
    yield
    torch.compiler.reset()
    gc.collect()


@pytest.fixture
def built(monkeypatch):
    return pretend_the_cpu_is("sm120", monkeypatch)


def test_a_loaded_engine_is_called_like_its_model(built, tmp_path):
    model, x, past = Block(), torch.randn(3, 32), torch.randn(4, 32)
    dims = [{0: Dim("new", min=1, max=8)}, {0: Dim("old", min=0, max=8)}]
    fp4pass.export_tensorrt(model, (x, past), tmp_path / "e", dynamic_shapes=dims)
    loaded = fp4pass.load_tensorrt(tmp_path / "e")
    assert_same(loaded(x, past), model(x, past))
    strided = torch.randn(32, 5).T
    assert_same(loaded(strided, past=past[:0]), model(strided, past[:0]))
    for args, message in [
        ((x,), "takes x, past, not 1 arguments"),
        ((x, 3), "past must be a tensor"),
        ((x.half(), past), "x must be torch.float32 on cpu, not torch.float16"),
        ((torch.randn(9, 32), past), r"\[9, 32\], but the engine was built for \[1, 32\] to \[8,"),
        ((x[0], past), r"has shape \[32\]"),
    ]:
        with pytest.raises(fp4pass.Error, match=message):
            loaded(*args)


def test_named_sizes_must_agree():
    shapes = [("a", "b"), ("a", "c"), ("a", "b + c")]
    inputs = [Binding(f"x{i}", torch.float32, s, (0, 0), (9, 9)) for i, s in enumerate(shapes)]

    def bind(*sizes):
        return engine._bind(inputs, [torch.empty(size) for size in sizes], {}, torch.device("cpu"))

    assert len(bind((2, 3), (2, 0), (2, 3))) == 3
    with pytest.raises(fp4pass.Error, match="a is 1 in x1, but 2 before it"):
        bind((2, 3), (1, 4), (2, 7))
    with pytest.raises(fp4pass.Error, match=r"b \+ c must be 7 long, not 3"):
        bind((2, 3), (2, 4), (2, 3))


def test_a_static_cache_is_updated_in_the_caller_s_memory(built, tmp_path):
    model, ids = fp4pass.quantize(tiny_model("llama"), "mxfp4"), torch.randint(50, (2, 6))
    limits = {"max_tokens": 4, "max_cache": 12}
    fp4pass.export_tensorrt(model, (), tmp_path / "e", static_cache=True, **limits)
    loaded = fp4pass.load_tensorrt(tmp_path / "e")
    assert [b.alias for b in loaded.outputs[1:]] == [b.name for b in loaded.inputs[3:]]
    cache = [torch.zeros(2, *b.shape[1:]) for b in loaded.inputs[3:]]

    def step(start, stop, cache):
        positions, mask = torch.arange(start, stop).expand(2, -1), ids.new_ones(2, stop)
        return loaded(ids[:, start:stop], mask, positions, *cache)

    first, *returned = step(0, 4, cache)
    assert all(a is b and b[:, :, :4].all() for a, b in zip(returned, cache, strict=True))
    logits = torch.cat([first, step(4, 5, cache)[0], step(5, 6, cache)[0]], 1)
    assert relative_error(logits, model(ids).logits) < 1e-5
    with pytest.raises(fp4pass.Error, match=r"0\.key is updated in place, so it must be contig"):
        step(0, 4, [cache[0].mT.contiguous().mT, *cache[1:]])
    with pytest.raises(fp4pass.Error, match=r"cached \+ tokens must be at least 4 long, not 3"):
        loaded(ids[:, :4], ids.new_ones(2, 3), ids[:, :4], *cache)


def test_an_error_that_is_only_logged_is_raised(built, tmp_path, monkeypatch):
    layer, x, trt = Block().proj, torch.randn(3, 32), compat.tensorrt()
    fp4pass.export_tensorrt(layer, x, tmp_path / "e")
    loaded = fp4pass.load_tensorrt(tmp_path / "e")

    def launch(stream):
        report = trt.ILogger.ERROR, "a kernel did not compile"
        worker = threading.Thread(target=messages.logger(trt).log, args=report)
        worker.start()
        worker.join()
        return True

    with monkeypatch.context() as patch:
        patch.setitem(loaded._context._methods, "execute_async_v3", launch)
        with pytest.raises(fp4pass.Error, match=r"run the engine \(a kernel did not compile\)"):
            loaded(x)
    assert_same([loaded(x)], [layer(x)])


def test_the_runtime_s_kernels_are_kept_on_disk(built, tmp_path):
    fp4pass.export_tensorrt(Block().proj, torch.randn(3, 32), tmp_path / "e")
    ((_, definition),) = built
    for _ in range(2):
        fp4pass.load_tensorrt(tmp_path / "e")
    assert definition.compilations == 1
    gc.collect()
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    fp4pass.load_tensorrt(tmp_path / "e")
    assert definition.compilations == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_real_runtime_s_refusal_is_passed_on(tmp_path, monkeypatch):
    runtime = compat.tensorrt().Runtime
    pretend_the_cpu_is("sm120", monkeypatch)
    monkeypatch.setattr(compat.tensorrt(), "Runtime", runtime)
    fp4pass.export_tensorrt(Block().proj, torch.randn(3, 32), tmp_path / "e")
    with pytest.raises(fp4pass.Error, match=r"(?is)could not load this engine.*cuda"):
        fp4pass.load_tensorrt(tmp_path / "e")


def test_compile_builds_again_only_for_sizes_out_of_range(built):
    model = Block()
    fast, past = compiled(model, dynamic=True), torch.randn(4, 32)
    for tokens, builds in ((3, 1), (64, 1), (65, 2), (5, 2)):
        x = torch.randn(tokens, 32)
        assert_same(fast(x, past), model(x, past))
        assert len(built) == builds


def test_compile_follows_the_weights(built):
    """Dynamo gives both modules the same graph."""
    first, second, args = Block(), Block(), (torch.randn(3, 32), torch.randn(4, 32))
    run = compiled(lambda model, *args: model(*args))
    for model in (first, second, first):
        assert_same(run(model, *args), model(*args))
    assert len(built) == 2
    first.load_state_dict(Block().state_dict())
    assert_same(run(first, *args), first(*args))


def test_compile_lets_go_of_an_engine_with_its_model(built):
    def engines():
        gc.collect()
        return sum(type(found) is engine.Engine for found in gc.get_objects())

    model, before = Block(), engines()
    run = compiled(lambda model, *args: model(*args))
    run(model, torch.randn(3, 32), torch.randn(4, 32))
    assert engines() == before + 1
    built.clear()
    del model
    assert engines() == before


def test_compile_keeps_writes_and_numbers(built):
    class Running(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(32))

        def forward(self, x, gain, count):
            return self.total.add_(self.proj(x).sum(0) * gain) * count + x.shape[0]

    model, twin = Running(), Running()
    twin.load_state_dict(model.state_dict())
    fast = compiled(model, dynamic=True)
    for args in ((3, 0.5, 7), (4, 0.5, 7), (4, 0.25, 8)):
        args = (torch.randn(args[0], 32), *args[1:])
        assert_same([fast(*args), model.total], [twin(*args), twin.total])
    assert len(built) == 2


def test_compile_serves_both_of_transformers_caches(built):
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, StaticCache

    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 50}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = fp4pass.quantize(LlamaForCausalLM(config).eval(), "mxfp4")
    ids, fast = torch.randint(50, (1, 5)), compiled(model)
    expected = model(ids).logits
    assert_same([fast(ids, past_key_values=DynamicCache()).logits], [expected])
    cache = StaticCache(config, max_cache_len=8)
    with torch.no_grad():
        model(ids[:, :3], past_key_values=cache)
        steps = [fast(ids[:, i, None], past_key_values=cache).logits[0, 0] for i in (3, 4)]
    assert_same(steps, expected[0, 3:])
    assert len(built) == 2


def test_compile_refuses_a_backward_pass(built):
    with pytest.raises(fp4pass.Error, match="no backward pass"):
        compiled(Block().proj)(torch.randn(3, 32, requires_grad=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compiler": "tensorrt"}, "they are on cpu; fp4pass.export_tensorrt"),
        ({"compiler": "tensorrt", "allowed_backends": ["triton"]}, "takes only the options"),
        ({"compiler": "tvm"}, "compiler must be inductor or tensorrt"),
    ],
)
def test_compile_refuses(options, message):
    with pytest.raises(fp4pass.Error, match=message):
        torch.compile(Block().proj, backend="fp4pass", options=options)(torch.randn(3, 32))


@pytest.mark.parametrize("target", ["sm120", "sm89", "sm75"])
def test_the_self_test_passes_a_right_network(target, monkeypatch):
    pretend_the_cpu_is(target, monkeypatch)
    outcome = self_test()
    assert outcome.status == "passed", outcome.detail
    assert "attention" in outcome.detail and ("delta rule" in outcome.detail) == (target != "sm75")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (experts, "gathered"),
        (experts, "every"),
        (recurrence, "_invert"),
        (Network, "attention"),
        (Network, "update_cache"),
    ],
)
def test_the_self_test_fails_a_fault_in_each_form(owner, name, built, monkeypatch):
    right = getattr(owner, name)

    def wrong(net, first, second=None, *rest):
        if second is None:
            return right(net, net.mul(first, 3.0))
        if name == "update_cache":
            return right(net, first, net.mul(second, 1.1), *rest)
        return right(net, net.mul(first, 1.1), second, *rest)

    monkeypatch.setattr(owner, name, wrong)
    outcome = self_test()
    assert outcome.status == "failed" and "differs from the reference" in outcome.detail


def test_the_doctor_fails_a_wrong_scale(built, monkeypatch):
    right = projection._row_scales
    monkeypatch.setattr(projection, "_row_scales", lambda weight: 1.05 * right(weight))
    result = CliRunner().invoke(cli.app, ["doctor"])
    assert "TensorRT engine: failed; an sm120 engine differs" in result.output
    assert result.exit_code == 1


def test_the_self_test_says_why_it_skips(monkeypatch):
    pretend_the_cpu_is("sm90", monkeypatch)
    outcome = self_test()
    assert outcome.status == "skipped" and "not for sm90" in outcome.detail


@pytest.mark.gpu
def test_an_engine_executes():
    outcome = self_test()
    if outcome.status == "skipped":
        pytest.skip(outcome.detail)
    assert outcome.status == "passed", outcome.detail
