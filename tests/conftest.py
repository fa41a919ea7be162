import gc
import logging
import os
import re

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# Vector code takes g++ much longer, and is no concern of the pass.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# Tracing makes many objects that live on, and each full collection walks all of torch.
gc.set_threshold(50_000)
# pytest gives a handler to each logger that does not propagate, and torch then prints every graph.
_trace_log = logging.getLogger("torch.__trace")
_trace_log.propagate, _trace_log.disabled, _trace_log.handlers = True, True, []

# What a test can be skipped for want of, as patterns of the reasons given. FP4PASS_TEST_REQUIRE
# lists the kinds that the machine should have, with commas, and makes such a skip a failure.
MISSING = {
    "data": r"no test data",
    "tools": r"needs g\+\+|needs Triton|no NVRTC",
    "extras": r"could not import|is not installed|needs .*(extra|test-sources)",
}
REQUIRED = [kind for kind in os.environ.get("FP4PASS_TEST_REQUIRE", "").split(",") if kind]


def pytest_configure():
    if unknown := set(REQUIRED) - set(MISSING):
        raise pytest.UsageError(f"FP4PASS_TEST_REQUIRE takes {list(MISSING)}, not {unknown}")


def is_forbidden_skip(reason, required):
    return any(re.search(MISSING[kind], reason) for kind in required)


def _fail_if_forbidden_skip(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if is_forbidden_skip(reason, REQUIRED):
            report.outcome, report.longrepr = "failed", f"FP4PASS_TEST_REQUIRE forbids: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_forbidden_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_forbidden_skip((yield))


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if "gpu" in item.keywords:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """What the backend would hand to Inductor. It runs as it is instead."""
    found = []

    def keep(module, inputs, settings):
        found.append(module)
        return module.forward

    monkeypatch.setattr("fp4pass.torch_private.compile_with_inductor", keep)
    return found


@pytest.fixture
def registered(monkeypatch):
    """`fp4pass.register()`, for one test."""
    import transformers

    import fp4pass

    for owner in (transformers.PreTrainedModel, transformers.AutoConfig):
        monkeypatch.setattr(owner, "from_pretrained", vars(owner)["from_pretrained"])
    fp4pass.register()
