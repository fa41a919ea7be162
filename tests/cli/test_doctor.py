import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from fp4pass.cli import app
from fp4pass.doctor import Check
from fp4pass.kernels.runtime import aside
from fp4pass.lowering.backends import BACKENDS

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="counts the CPU's kernels")


def test_doctor_passes():
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0, result.output
    assert (
        "no GPU (cpu)" in result.output
        and f"torch {torch.__version__.split('+')[0]}" in result.output
    )
    assert "52 of 52 kernels match" in result.output


def test_doctor_reports_a_wrong_kernel_and_a_failing_one_and_goes_on(monkeypatch):
    kernels = BACKENDS["reference"].kernels
    linear, experts = kernels["linear"].run, kernels["experts"].run

    def wrong(x, *args):
        factor = torch.nan if args[0].format.name == "mxfp8" else 1.02
        return linear(x, *args) * (1 if x.dtype == torch.float32 else factor)

    def failing(hidden, ids, weights, block, *args):
        if block.down.format.name == "mxfp4":
            raise RuntimeError("no kernel image")
        return experts(hidden, ids, weights, block, *args)

    monkeypatch.setitem(kernels, "linear", replace(kernels["linear"], run=wrong))
    monkeypatch.setitem(kernels, "experts", replace(kernels["experts"], run=failing))
    result = CliRunner().invoke(app, ["doctor", "--json"])
    assert result.exit_code == 1
    table = result.stderr
    assert table.count("WRONG") == 12 and "FAILED  RuntimeError: no kernel image" in table
    assert "37 of 52 kernels match" in table

    found = json.loads(result.stdout, parse_constant=pytest.fail)  # NaN is not JSON
    assert (found["passed"], found["gpu_fault"]) == (False, None)
    assert found["machine"]["device"] == "no GPU (cpu)" and found["tensorrt"]["status"] == "skipped"
    rows = {(row["op"], row["format"], row["case"]): row for row in found["checks"]}
    assert rows["experts", "mxfp4", "gpt-oss"] == {
        "backend": "reference",
        "op": "experts",
        "format": "mxfp4",
        "input": "16bit",
        "case": "gpt-oss",
        "evidence": "executed",
        "status": "failed",
        "error": None,
        "bound": 0.01,
        "detail": "RuntimeError: no kernel image",
    }
    off, not_a_number = (rows["linear", format, "large"] for format in ("nvfp4", "mxfp8"))
    assert (off["status"], off["error"]) == ("wrong", pytest.approx(0.02, abs=0.002))
    assert (not_a_number["status"], not_a_number["error"]) == ("wrong", None)
    assert rows["experts", "nvfp4", "large"]["status"] == "ok"


def test_doctor_stops_at_a_kernel_that_breaks_the_gpu(monkeypatch):
    monkeypatch.setattr(Check, "error", lambda check: 1.0)
    monkeypatch.setattr(aside, "context_fault", lambda device: "an illegal memory access")
    result = CliRunner().invoke(app, ["doctor", "--json"])
    found = json.loads(result.stdout)
    assert result.exit_code == 1 and "so the rest were not run" in result.stderr
    assert len(found["checks"]) == 1 and found["gpu_fault"] == "an illegal memory access"
