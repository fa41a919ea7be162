"""What the plan does with a provider's trial call.

Without a GPU the trial runs on the CPU, and the providers' kernels are stand-ins that read their
backend's layout. Only the last test says anything of the real kernels.
"""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

import fp4pass
from fp4pass import trial
from fp4pass.kernels import reference
from fp4pass.kernels.runtime import aside
from fp4pass.lowering import layouts, providers, targets
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import choose
from fp4pass.lowering.targets import ARCHS, Target
from fp4pass.lowering.toolchain import CURRENT
from fp4pass.preferences import Preferences
from tests.lowering.test_choice import problem
from tests.support import refusals
from tests.support.helpers import random_weight, rounding_experts

BF16 = torch.bfloat16
BLOCK_FP8 = problem("linear", "fp8_block", "fp8_group")
KINDS = [
    *(("marlin", "sm80", format, "16bit") for format in ("nvfp4", "mxfp4", "fp8_channel")),
    ("deepgemm", "sm90", "fp8_block", "fp8_group"),
    ("deepgemm", "sm100", "fp8_block", "fp8_group_ue8m0"),
    ("cutlass", "sm120", "nvfp4", "nvfp4"),
]


def linear(x, weight, scheme, arch):
    return reference.linear(x, *layouts.readable([weight]), scheme)


@pytest.fixture
def machine(monkeypatch):
    """Has every provider. `calls` are their kernels' calls, and `spoil` changes what those give."""
    found = SimpleNamespace(loaded=[], calls=[], spoil=lambda op, result: result)

    def stand_in(backend, op, right):
        def run(*args):
            found.calls.append((backend, op))
            return found.spoil(op, right(*args))

        return dataclasses.replace(BACKENDS[backend].kernels[op], run=run)

    for backend in providers.NAMES:
        for op, right in (("linear", linear), ("experts", rounding_experts)):
            monkeypatch.setitem(BACKENDS[backend].kernels, op, stand_in(backend, op, right))
    monkeypatch.setattr(providers, "load_fault", found.loaded.append)
    monkeypatch.setattr(targets, "installed_toolchain", lambda: CURRENT)
    monkeypatch.setattr(Target, "gpu", lambda target: torch.device("cpu"))
    monkeypatch.setattr(trial, "_results", {})
    return found


def raising(error):
    def spoil(op, result):
        raise error

    return spoil


def backends(asked=BLOCK_FP8, arch="sm90", **options):
    choice = Preferences(**options).choose(asked, Target.of(ARCHS[arch]))
    return [step.backend for step in choice.steps]


@pytest.mark.parametrize("op", ["linear", "experts"])
@pytest.mark.parametrize(("backend", "arch", "format", "scheme"), KINDS)
def test_a_right_kernel_is_tried_once_and_has_room_to_spare(
    op, backend, arch, format, scheme, machine, monkeypatch
):
    monkeypatch.setattr(trial, "_BOUNDS", {key: 0.6 * b for key, b in trial._BOUNDS.items()})
    for k in (512, 1024):
        asked = problem(op, format, scheme, k=k)
        assert backends(asked, arch, allowed_backends=(backend,)) == [backend]
    assert machine.calls == [(backend, op)]


@pytest.mark.parametrize("activation", ["", "relu2", "swiglu_oss"])
def test_experts_are_tried_with_their_own_activation(activation, machine):
    kind = {"activation": activation, "gated": activation == "swiglu_oss"}
    asked = dataclasses.replace(problem("experts", "mxfp4"), **kind)
    assert backends(asked, "sm80", allowed_backends=("marlin",)) == ["marlin"]
    assert [(tried.activation, tried.gated) for tried in trial._results] == [tuple(kind.values())]


BUILD = (
    "Ninja build failed.\n[1/9] nvcc -Werror -c gemm.cu\ngemm.cu(4): error: no cuda_fp4.h\n[2/9]"
)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (raising(RuntimeError("no kernel image\nSearch for it")), "failed (no kernel image);"),
        (raising(RuntimeError(BUILD)), "(Ninja build failed. gemm.cu(4): error: no cuda_fp4.h);"),
        (raising(AssertionError()), "failed (AssertionError);"),
        (lambda op, result: torch.zeros_like(result), "wrong result (relative error 1);"),
        (lambda op, result: result * 1.1, "wrong result (relative error 0.1);"),
        (lambda op, result: result * torch.nan, "wrong result (relative error nan);"),
    ],
)
def test_a_failure_is_a_refusal_with_its_remedy(spoil, reason, machine, caplog):
    machine.spoil = spoil
    choice = Preferences().choose(BLOCK_FP8, Target.of(ARCHS["sm90"]))
    assert [step.backend for step in choice.steps] == ["direct", "cublas"]
    refusal = dict(choice.rejected)["deepgemm"]
    assert reason in refusal and "CUDA_HOME" in refusal and refusal in choice.hints[0]
    with pytest.raises(fp4pass.Error, match="deepgemm: its trial call"):
        backends(allowed_backends=("deepgemm",))
    assert len(machine.calls) == caplog.text.count("deepgemm is passed over") == 1


def test_linears_keep_a_provider_whose_experts_fail(machine):
    machine.spoil = lambda op, result: result * (op == "linear")
    assert "deepgemm" not in backends(problem("experts", "fp8_block", "fp8_group"))
    assert "deepgemm" in backends()


def test_weights_are_not_packed_for_a_provider_that_fails(machine):
    def packed():
        trial._results.clear()
        layer = fp4pass.QuantLinear(random_weight("nvfp4", 128, 128))
        return fp4pass.prepack(layer, target="sm75").layout

    assert packed() == "marlin"
    machine.spoil = raising(RuntimeError("no kernel image"))
    assert packed() == "checkpoint"


def test_a_failure_that_breaks_the_gpu_is_an_error(machine, monkeypatch):
    def wait(device):
        if machine.calls:
            raise RuntimeError("CUDA error: an illegal instruction was encountered\nCompile with")

    monkeypatch.setattr(aside, "wait", wait)
    with pytest.raises(fp4pass.Error, match=r"deepgemm left .*encountered\).*allowed_backends"):
        backends()
    with pytest.raises(RuntimeError, match="illegal instruction"):  # broken before it is tried
        backends()
    assert len(machine.calls) == 1


def test_a_full_gpu_is_not_held_against_the_provider(machine):
    right, machine.spoil = machine.spoil, raising(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        backends()
    machine.spoil = right
    assert "deepgemm" in backends()


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90"])
def test_a_provider_that_the_plan_does_not_name_is_not_even_loaded(arch, machine):
    """Before sm90 Marlin would serve prompts, if only a weight could have two layouts."""
    layer = fp4pass.QuantLinear(random_weight("nvfp4", 128, 128, input_scale=0.01))
    fp4pass.explain(fp4pass.prepack(layer, target=arch), torch.zeros(1, 128).to(BF16), target=arch)
    assert not machine.loaded and not machine.calls


def test_a_plan_for_another_machine_tries_nothing(machine, monkeypatch):
    choice = Preferences().choose(BLOCK_FP8, Target.of(ARCHS["sm90"], assume_installed=True))
    assert choice.at(100).backend == "deepgemm" and not machine.loaded
    monkeypatch.setattr(Target, "gpu", lambda target: None)
    assert "deepgemm" in backends() and not machine.calls


def test_nothing_is_tried_during_a_capture(machine, monkeypatch, caplog):
    def captured():
        with monkeypatch.context() as patch:
            patch.setattr(aside, "is_capturing", lambda device: True)
            return backends()

    assert captured() == ["direct", "cublas"] and not machine.calls
    assert "call the model once before" in caplog.text
    assert backends() == captured() == ["direct", "deepgemm"]


@pytest.mark.quick
@pytest.mark.parametrize("op", ["linear", "experts"])
def test_the_callers_modes_and_random_numbers_are_left_out_of_it(op, machine):
    state = torch.get_rng_state()
    torch.set_default_dtype(BF16)
    try:
        with torch._subclasses.FakeTensorMode(), torch.device("meta"), torch.autocast("cpu"):
            assert "deepgemm" in backends(problem(op, "fp8_block", "fp8_group"))
    finally:
        torch.set_default_dtype(torch.float32)
    assert machine.calls and torch.equal(torch.get_rng_state(), state)


def test_compiling_tries_the_provider_before_the_graph_names_it(machine, graphs):
    machine.spoil = raising(RuntimeError("no kernel image"))
    layer = fp4pass.QuantLinear(random_weight("fp8_block", 128, 128, input_scheme="fp8_group"))
    compiled = torch.compile(layer, backend="fp4pass", options={"target": "sm90"})
    with pytest.raises(fp4pass.Error, match="lowered for sm90"):
        compiled(torch.zeros(40, 128, dtype=BF16))
    assert "cublas" in graphs[0].code and "deepgemm" not in graphs[0].code


def test_the_gpu_is_the_tensors_or_the_one_most_in_use(monkeypatch):
    cards, reserved = ["sm86", "sm90", "sm90", "sm90"], [9, 0, 0, 0]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda gpu: reserved[gpu.index])
    monkeypatch.setattr(targets, "arch_of", lambda gpu: ARCHS[cards[gpu.index]])

    def index(device):
        return Target(ARCHS["sm90"], device=torch.device(device)).gpu().index

    assert (index("cuda:1"), index("cpu"), index("cuda:0")) == (1, 3, 3)
    reserved[2] = 5
    assert (index("cuda:1"), index("cpu")) == (1, 2)
    assert Target(ARCHS["sm120"]).gpu() is None


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["linear", "experts"])
@pytest.mark.parametrize(("backend", "format", "scheme"), [(b, *kind) for b, _, *kind in KINDS])
def test_the_real_providers_pass(op, backend, format, scheme):
    asked, target = problem(op, format, scheme), refusals.this_gpu(backend)
    refusals.require(backend, asked)
    (step,) = choose(asked, target, "auto", (backend,)).steps
    assert trial.refusal(step, asked, target) is None
    assert any(tried[:4] == (backend, op, format, scheme) for tried in trial._results)
