"""A linear's launch is bound once, and never outlives the tensors that it was bound to."""

import copy
import weakref

import pytest
import torch

import fp4pass
from fp4pass.kernels import reference
from fp4pass.kernels.launchers import hopper, stream, tiled
from fp4pass.kernels.runtime import driver
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.targets import ARCHS
from fp4pass.ops import linear, op
from tests.support import emulator
from tests.support.helpers import projection, random_weight, relative_error

BF16 = torch.bfloat16


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=emulator.needs_gcc),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """On the CPU, `direct` runs in the emulator."""
    monkeypatch.setattr(linear, "_bindings", {})
    if request.param == "cuda":
        yield "cuda"
        return
    monkeypatch.setattr(op, "arch_of", lambda device: ARCHS["sm80"])
    with emulator.emulating():
        yield "cpu"


@pytest.fixture
def binds(monkeypatch):
    found = []
    for module in (stream, tiled, hopper):
        real = module.bind_linear
        monkeypatch.setattr(
            module, "bind_linear", lambda *a, real=real: found.append(a[2]) or real(*a)
        )
    return found


def layer_on(device, bias=BF16):
    layer = fp4pass.QuantLinear(random_weight("nvfp4", 40, 64), torch.randn(40).to(bias))
    return fp4pass.prepack(
        layer.to(device), allowed_backends="direct", target="sm80", assume_installed=True
    )


def check(layer, *shape, x=None):
    x = torch.randn(*shape, 64).to(layer.weight.device, BF16) if x is None else x
    expected = reference.linear(x.float().reshape(-1, 64), layer.projection())
    assert relative_error(layer(x), expected.view(*x.shape[:-1], 40)) < 2**-8


def test_one_launch_serves_a_range_of_tokens(device, binds):
    layer = layer_on(device)
    for shape in ((1,), (2, 2), (), (5,), (8,), (3,), (17,), (2, 16), (33,), (18,)):
        check(layer, *shape)
    assert binds == [1, 5, 17, 33]


def test_it_is_bound_anew_after_a_move_a_reload_and_a_repack(device):
    layer, kept = layer_on(device), []

    def changed():
        """The old tensors are kept and spoilt, so that a stale address gives a wrong result."""
        check(layer, 3)
        now = {tensor.data_ptr() for tensor in layer.operands() if tensor is not None}
        for tensor in kept:
            if tensor.data_ptr() not in now:
                tensor.detach().flatten().view(torch.uint8).zero_()
        kept[:] = [tensor.detach() for tensor in layer.operands() if tensor is not None]
        check(layer, 3)

    changed()
    for assign in (False, True):
        layer.load_state_dict(layer_on(device).state_dict(), assign=assign)
        changed()
    layer.cpu().to(device)
    changed()
    layer.bias.data = torch.ones_like(layer.bias)
    changed()
    layer.set_layout("tiled")
    changed()
    check(copy.deepcopy(layer), 3)


def test_what_needs_a_copy_is_copied_on_every_call(device):
    layer = layer_on(device, bias=torch.float32)
    for _ in range(2):
        layer.bias.copy_(torch.randn(40).to(BF16))
        check(layer, 2)
    layer, pool = layer_on(device), torch.randn(64, 65).to(device, BF16)
    for x in (
        pool[:2, :64].contiguous(),
        pool[:2, :64],
        pool.flatten()[1:129].view(2, 64),
        pool.T[:2],
    ):
        check(layer, x=x)
    assert layer(pool[:0, :64]).shape == (0, 40)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("backend", ["direct", "triton"])
def test_bound_launches_give_what_unbound_ones_do(backend, format):
    weight = random_weight(format, 200, 256, device="cuda")
    layer = fp4pass.QuantLinear(weight, torch.randn(200, dtype=BF16, device="cuda"))
    fp4pass.prepack(layer, allowed_backends=[backend], activations="16bit")
    for tokens in (1, 16, 128, 65, 129, 250):
        x = torch.randn(tokens, 264, dtype=BF16, device="cuda")[:, :256]  # a view is never bound
        assert torch.equal(layer(x.clone(memory_format=torch.contiguous_format)), layer(x))


def test_a_binding_keeps_no_tensor_alive():
    layer = fp4pass.QuantLinear(random_weight("nvfp4", 40, 64))
    layer(torch.randn(2, 64))
    weight = weakref.ref(layer.weight)
    del layer
    assert weight() is None


def test_a_bound_layer_still_checks_its_input(device):
    check(layer := layer_on(device), 2)
    with pytest.raises(fp4pass.Error, match="takes K=64"):
        layer(torch.ones(4, 32, dtype=BF16, device=device))


@pytest.mark.parametrize("launcher", [stream, hopper])
@pytest.mark.parametrize("shape", [(512, 256), (34816, 5120)])
def test_a_range_holds_only_counts_that_get_the_same_launch(launcher, shape, monkeypatch):
    launches = []
    monkeypatch.setattr(driver.Kernel, "launch", lambda *args: launches.append(args))
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: 0)
    monkeypatch.setattr(hopper, "tensor_map", lambda *args: (0,) * 16)
    monkeypatch.setattr(launcher, "multiprocessors", lambda device: 132)
    row = projection(random_weight("nvfp4", 1, shape[1]))
    weight, x = row._replace(data=row.data.expand(shape[0], -1)), torch.empty(shape[1], dtype=BF16)

    def launched(bound, tokens):
        launches.clear()
        bound.launch(x.expand(tokens, -1), tokens, 0)
        return list(launches)

    for tokens in range(1, 600):
        own = launcher.bind_linear(weight, BF16, tokens, ARCHS["sm90"])
        first = launcher.bind_linear(weight, BF16, own.tokens[0], ARCHS["sm90"])
        assert tokens in own.tokens == first.tokens
        assert launched(own, tokens) == launched(first, tokens)
