"""All that Hopper can execute of what other GPUs get."""

import pytest
import torch

from fp4pass import doctor, samples
from fp4pass.kernels import reference
from fp4pass.kernels.runtime import driver
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.targets import ARCHS, arch_of
from fp4pass.ops import OPS
from tests.support.helpers import relative_error
from tests.support.standing_in import RUNS, runs_offer, standing_in

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def on_hopper():
    if not arch_of(DEVICE).has("wgmma"):
        pytest.skip("only Hopper stands in for other GPUs")


def parts():
    """Each format of a run, and then the ops that have none of those."""
    for run in RUNS:
        for format in (*run.formats, *([] if run.arch == "sm75" else ["other"])):
            name = f"{run.backend}-{run.arch}x{run.multiprocessors}-{format}"
            yield pytest.param(run, format, id=name)


@pytest.mark.parametrize(("run", "format"), list(parts()))
def test_the_ops_as_another_gpu_runs_them(run, format, monkeypatch):
    binaries, launch = set(), driver.Kernel.launch
    monkeypatch.setattr(
        driver.Kernel, "launch", lambda *args: binaries.add(args[0].binary) or launch(*args)
    )
    with standing_in(run):
        checks = [
            check
            for op in OPS.values()
            for check in doctor.checks_of(op, DEVICE)
            if (check.format if check.format in FORMATS else "other") == format
            and check.backend == run.backend
            and runs_offer(format, check.offer.scheme)
        ]
        assert checks
        for check in checks:
            assert check.error() < check.bound, (check.op.name, check.offer)
    assert all(binary.startswith("compute_") for binary in binaries)
    assert binaries or run.backend == "triton"


@pytest.mark.parametrize(
    ("format", "scheme"), [("mxfp4", "mxfp4"), ("mxfp4", "mxfp8"), ("mxfp8", "mxfp8")]
)
def test_block_scaled_products_in_tritons_emulation(format, scheme):
    """This shows our operands and indexing. Triton does not emulate NVFP4."""
    from fp4pass.kernels.triton import scaled

    x, arch = torch.randn(300, 512, device=DEVICE).bfloat16(), ARCHS["sm120"]
    weight = samples.random_projection(format, 384, 512, dtype=x.dtype, device=DEVICE)
    expected = reference.linear(x.float(), weight, scheme)
    assert relative_error(scaled.linear(x, weight, scheme, arch), expected) < samples.ROUNDING_BOUND

    block = samples.random_block(format, 4, 512, 256, "silu", device=DEVICE)
    routing = samples.random_routing(300, 4, 2, DEVICE)
    expected = reference.experts(x.float(), *routing, block, scheme)
    error = relative_error(scaled.experts(x, *routing, block, scheme, arch), expected)
    assert error < (0.08 if scheme == "mxfp4" else 0.025)  # as the op's own tolerances
