"""The list of refusals that the GPU tests go by is right for every GPU, which takes no GPU."""

import dataclasses
import itertools

import pytest
import torch

from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import choose
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import ARCHS, GPUS, Target, arch_named
from fp4pass.lowering.toolchain import CURRENT, Toolchain
from fp4pass.samples import usual_scheme
from tests.lowering.test_backends import CASES, LAYERS
from tests.support import refusals

each_gpu = pytest.mark.parametrize("arch", [*GPUS, arch_named("sm130")], ids=lambda arch: arch.name)
OLD = Toolchain(
    torch=(2, 11),
    triton=(3, 6),
    ptxas=(12, 9),
    nvrtc=(12, 8),
    driver=(12, 8),
    deepgemm_has_sm120=False,
    flashinfer_nvcc=(12, 8),
)
KINDS = [
    *((format, scheme) for format in FORMATS for scheme in ("16bit", usual_scheme(format))),
    ("fp8_tensor", "fp8_token"),
    ("fp8_channel", "fp8_tensor"),
    ("fp8_block", "fp8_group_ue8m0"),
    ("mxfp4", "fp8_token"),
    ("nvfp4", "fp8_token"),
]
SHAPES = [(256, 128), (192, 128), (16, 256), (200, 608), (256, 80), (32, 8), (64, 12)]
EXPERTS = [("silu", True), ("swiglu_oss", True), ("relu2", False)]


def problems(backend):
    dtypes = torch.bfloat16, torch.float16
    for (name, scheme), (n, k), dtype in itertools.product(KINDS, SHAPES, dtypes):
        if FORMATS[name].is_mx and k % 32:
            continue
        linear = Problem("linear", FORMATS[name], n, k, dtype, scheme)
        yield linear
        if scheme.startswith("fp8") and "fp8_linear" in BACKENDS[backend].kernels:
            yield dataclasses.replace(linear, op="fp8_linear")
        for (activation, gated), static in itertools.product(EXPERTS, (False, True)):
            block = {"activation": activation, "gated": gated, "static_input": static}
            yield dataclasses.replace(linear, op="experts", **block)


@each_gpu
def test_backends_refuse_what_is_listed_and_nothing_else(arch):
    for backend in refusals.ALL.split():
        for problem, tools in itertools.product(problems(backend), (CURRENT, OLD)):
            refusals.offers_as_listed(backend, problem, Target(arch, tools))


@pytest.fixture(scope="module")
def cases():
    return {
        (op, backend, format, scheme, dtype): problem
        for op, build in LAYERS.items()
        for backend, format, scheme, dtype in CASES
        for problem in build(backend, format, scheme).problems(dtype)
    }


def is_listed(backend, problem, arch):
    reasons = refusals.listed_reasons(backend, problem, Target(arch))
    return reasons or refusals.only_rounds_weights(backend, problem, arch)


@each_gpu
def test_each_case_that_is_not_listed_gets_its_backend(arch, cases):
    for (_, backend, *_), problem in cases.items():
        if not is_listed(backend, problem, arch):
            steps = choose(problem, Target(arch), "checkpoint", (backend,)).steps
            assert {step.backend for step in steps} == {backend}


def test_the_cases_that_hopper_refuses(cases):
    refused = {
        case[:4] for case, problem in cases.items() if is_listed(case[1], problem, ARCHS["sm90"])
    }
    assert refused == {
        *itertools.product(LAYERS, ["cutlass", "cublas"], ["nvfp4"], ["nvfp4"]),
        ("experts", "cublas", "fp8_tensor", "fp8_tensor"),
        ("experts", "cublas", "fp8_tensor", "fp8_token"),
        ("experts", "cublas", "fp8_block", "fp8_group"),
        ("experts", "cublas", "fp8_channel", "fp8_token"),  # in float16
    }


@pytest.mark.parametrize(
    ("format", "answer", "message"),
    [
        ("fp8_channel", "would rather not", "is not listed"),
        ("mxfp8", "refuses for another reason", "is not listed"),
        ("mxfp8", [], "despite"),
    ],
)
def test_an_answer_that_is_not_listed_fails(format, answer, message, monkeypatch):
    monkeypatch.setattr(type(BACKENDS["cublas"]), "offers", lambda *_: answer)
    problem = Problem("linear", FORMATS[format], 128, 128, torch.bfloat16)
    with pytest.raises(AssertionError, match=message):
        refusals.offers_as_listed("cublas", problem, Target(ARCHS["sm90"]))
