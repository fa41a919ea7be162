"""What holds for every op, whichever there are."""

import pytest
import torch

from fp4pass import doctor, torch_private
from fp4pass.kernels.runtime import driver, nvrtc
from fp4pass.lowering import plan
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.targets import CPU, Target, arch_of
from fp4pass.ops import OPS
from fp4pass.ops.op import LayerOp
from tests.support.helpers import DEVICES

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@pytest.mark.quick
@each_op
def test_the_schema_and_the_traced_result_are_true_to_the_definition(op):
    sample = next(iter(op.samples(torch.device("cpu"), torch.float32)))
    offer = BACKENDS["reference"].offers(sample.problem, Target(CPU))[0]
    how = plan.of_one("reference", offer) if isinstance(op, LayerOp) else "reference"
    operands = sample.calls[0]
    has_fp8 = any(
        getattr(x, "dtype", None) == torch.float8_e4m3fn for x in torch_private.leaves(operands)
    )
    # torch's check of a schema compares the operands before and after, which it cannot for FP8.
    checks = ["test_faketensor"] if has_fp8 else ["test_faketensor", "test_schema"]
    results = torch.library.opcheck(op.emitted, (*operands, "cpu", how), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
@each_op
def test_every_kernel_matches_the_definition(op, device):
    checks = list(doctor.checks_of(op, torch.zeros(1, device=device).device))
    assert checks or (device == "cuda" and not arch_of(torch.device(device)).has("fp8"))
    for check in checks:
        assert check.error() < check.bound, (check.backend, check.format, check.offer)


@each_op
def test_what_an_op_writes_is_never_optional(op):
    """Inductor fails on a call that is given None for all that it may write."""
    written = [argument for argument in op.emitted._schema.arguments if argument.is_write]
    assert all(isinstance(argument.type, torch.TensorType) for argument in written)


def test_every_kernel_is_for_an_op():
    assert {name for backend in BACKENDS.values() for name in backend.kernels} == set(OPS)


@pytest.mark.gpu
def test_the_samples_reach_every_cuda_kernel_and_height_of_tile(monkeypatch):
    device, launched, real = torch.device("cuda", 0), [], driver.Kernel.launch
    if not arch_of(device).has("wgmma"):
        pytest.skip("only Hopper runs them all")
    monkeypatch.setattr(
        driver.Kernel, "launch", lambda *args: launched.append(args[0]) or real(*args)
    )
    for check in doctor.checks(device):
        if check.backend == "direct" or check.offer.widens:
            check.error()
    assert {f"{k.name}.cu" for k in launched} == {n for n in nvrtc._sources() if n.endswith(".cu")}
    for name, heights in {"project": {1, 2}, "fused": {1, 2, 4}}.items():
        assert {k.macros["TOKEN_TILES"] for k in launched if k.name == name} == heights
