from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from fp4pass.cli import app
from fp4pass.lowering.backends import BACKENDS

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="counts the CPU's kernels")


def test_doctor_passes():
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0, result.output
    assert (
        "no GPU (cpu)" in result.output
        and f"torch {torch.__version__.split('+')[0]}" in result.output
    )
    assert "25 of 25 kernels match" in result.output


def test_doctor_reports_a_wrong_kernel_and_a_failing_one_and_goes_on(monkeypatch):
    kernels = BACKENDS["reference"].kernels
    linear, experts = kernels["linear"].run, kernels["experts"].run

    def wrong(x, *args):
        return linear(x, *args) * (1 if x.dtype == torch.float32 else 1.02)

    def failing(hidden, ids, weights, block, *args):
        if block.down.format.name == "mxfp4":
            raise RuntimeError("no kernel image")
        return experts(hidden, ids, weights, block, *args)

    monkeypatch.setitem(kernels, "linear", replace(kernels["linear"], run=wrong))
    monkeypatch.setitem(kernels, "experts", replace(kernels["experts"], run=failing))
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 1
    assert (
        result.output.count("WRONG") == 6
        and "FAILED  RuntimeError: no kernel image" in result.output
    )
    assert "18 of 25 kernels match" in result.output
