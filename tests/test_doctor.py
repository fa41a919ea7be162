"""The doctor's large batches, gpt-oss's experts and CUDA graphs. Only the last test runs kernels."""

from dataclasses import replace

import pytest
import torch

from fp4pass import doctor
from fp4pass.kernels import reference
from fp4pass.lowering import providers, targets
from fp4pass.lowering.targets import ARCHS
from fp4pass.lowering.toolchain import CURRENT
from fp4pass.ops.experts import ExpertsCall
from tests.support.helpers import relative_error, rounding_experts

CPU = torch.device("cpu")


@pytest.fixture
def listed(monkeypatch):
    """The checks for a GPU that has every provider, with their samples on the CPU."""
    monkeypatch.setattr(providers, "load_fault", lambda backend: None)

    def on(arch, tools=CURRENT):
        monkeypatch.setattr(targets, "installed_toolchain", lambda: tools)
        monkeypatch.setattr(doctor, "arch_of", lambda device: ARCHS[arch])
        return doctor.case_checks(CPU)

    return on


def test_a_kernel_that_rounds_the_weights_is_held_to_that_rounding(listed):
    """The reference keeps them exact, so it must fail."""
    checks = [c for c in listed("sm90") if c.offer.rounds_weights and not c.in_graph]
    assert [(c.op.name, c.format) for c in checks] == [("linear", "nvfp4"), ("experts", "nvfp4")]
    for check in checks:
        operands = check.sample.calls[0]
        (exact,) = check._outputs(doctor._widened(operands), "reference", check.offer)
        (rounded,) = check._defined(doctor._widened(operands))
        assert check.bound < relative_error(exact, rounded) < 3 * check.bound


def kinds(checks):
    return {(c.backend, c.op.name, c.format, c.case, c.in_graph) for c in checks}


@pytest.mark.parametrize("arch", ["sm100", "sm120"])
def test_blackwell_gets_deepgemm_and_flashinfers_harder_paths(arch, listed):
    wanted = [
        ("deepgemm", "linear", "fp8_block", "large"),
        ("deepgemm", "experts", "fp8_block", "large"),
        ("cutlass", "experts", "nvfp4", "large"),
        ("cutlass", "experts", "mxfp4", "gpt-oss"),
    ]
    checks = listed(arch)
    assert {(*kind, in_graph) for kind in wanted for in_graph in (False, True)} <= kinds(checks)
    for check in checks:
        tokens = [len(call[0]) for call in check.sample.calls]
        assert 1100 in tokens
        if check.backend == "deepgemm":
            scales = check.op.parse(check.sample.calls[0])[-1]
            for weight in getattr(scales, "projections", [scales]):
                assert (weight.scale.frexp().mantissa == 0.5).all()


def test_ada_is_not_made_to_hang_by_the_row_wise_kernel_of_torch_2_11(listed):
    row_wise = ("cublas", "linear", "fp8_channel", "large", True)
    assert row_wise in kinds(listed("sm89"))
    assert row_wise not in kinds(listed("sm89", replace(CURRENT, torch=(2, 11))))


def test_the_experts_have_odd_routings_and_gpt_oss_reaches_its_clamps():
    (check,) = (check for check in doctor.case_checks(CPU) if check.case == "gpt-oss")
    x, ids, _, block = ExpertsCall.parse(check.sample.calls[-1])
    assert (ids.min(), ids.max()) == (-1, block.num_experts) and (ids[:, 0] == ids[:, 1]).any()
    assert all(w.bias is not None and w.n % 128 == 2880 % 128 for w in block.projections)
    for weight in block.first:
        assert (reference.linear(x, weight.expert(0)) > reference.OSS_LIMIT).float().mean() > 0.01


def test_a_kernel_that_only_rounds_has_room_to_spare(listed):
    checks = [check for arch in ("sm90", "sm100") for check in listed(arch)]
    unlike = {(c.case, c.format, c.offer.scheme): c for c in checks if c.op.name == "experts"}
    for (*_, scheme), check in unlike.items():
        for operands in check.sample.calls:
            x, *rest = ExpertsCall.parse(operands)
            exact = reference.experts(x.float(), *rest, scheme)
            error = relative_error(rounding_experts(x, *rest, scheme, None), exact)
            assert error < 0.8 * check.bound, (check.case, check.format, scheme)


@pytest.mark.parametrize("runs", [{0, 1, 2}, {1, 2}, {0, 2}, {0, 1}])
def test_the_side_stream_and_each_replay_must_compute_the_result(runs, monkeypatch):
    class Recorder:
        """Of the call on the side stream and the two replays, it makes only those in `runs`."""

        def __init__(self, device):
            self.turns = iter(range(3))

        def record(self, action, generator):
            def turn():
                if next(self.turns) in runs:
                    action()

            turn()
            return turn

    monkeypatch.setattr(doctor, "Recorder", Recorder)
    check = doctor.case_checks(CPU)[0]
    check = replace(
        check, sample=check.sample._replace(calls=check.sample.calls[:1]), in_graph=True
    )
    assert (check.error() < check.bound) == (len(runs) == 3)


@pytest.mark.gpu
@pytest.mark.parametrize("in_graph", [False, True])
def test_every_kernel_passes_the_cases(in_graph):
    checks = [c for c in doctor.case_checks(torch.device("cuda", 0)) if c.in_graph == in_graph]
    assert checks
    for check in checks:
        assert check.error() < check.bound, (kinds([check]), check.offer)
