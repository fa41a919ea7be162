"""`fp4pass doctor`."""

import contextlib
import dataclasses
import importlib.metadata
import json
import math
import platform
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer

from fp4pass.cli.terminal import printable
from fp4pass.doctor import Check, case_checks, checks
from fp4pass.kernels.runtime import aside
from fp4pass.lowering import providers
from fp4pass.lowering.targets import arch_of
from fp4pass.lowering.toolchain import installed_toolchain, show
from fp4pass.tensorrt.selftest import self_test

_PACKAGES = ("fp4pass", "torch", "triton", "transformers", "vllm", "flashinfer-python")
_WIDTHS = {"backend": 10, "op": 18, "format": 13, "input": 17, "case": 15, "evidence": 10}


def doctor(
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, and the table on standard error.")
    ] = False,
) -> None:
    """Describe this machine, and run every kernel that is legal on it against the reference."""
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        findings = _examine()
    if as_json:
        print(json.dumps(findings, indent=2))
    if not findings["passed"]:
        raise typer.Exit(1)


def _examine() -> dict[str, Any]:
    """Run the checks, and print each as it goes."""
    gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
    machine = _machine(device)
    for name, value in machine.items():
        print(f"{name:<10}{printable(value)}")
    print(f"\n{_columns({name: name for name in _WIDTHS})}result")
    torch.manual_seed(0)
    rows, fault = [], None
    for check in _every_check(device):
        rows.append(_run(check))
        if rows[-1]["status"] != "ok" and (fault := aside.context_fault(device)):
            print(f"The GPU cannot go on in this process ({fault}), so the rest were not run.")
            break
    matching = sum(row["status"] == "ok" for row in rows)
    print(f"\n{matching} of {len(rows)} kernels match the reference")
    print("TensorRT engine: ", end="", flush=True)
    engine = self_test()
    print(f"{engine.status}; {printable(engine.detail)}")
    return {
        "passed": matching == len(rows) and engine.status != "failed",
        "machine": machine,
        "checks": rows,
        "gpu_fault": fault,
        "tensorrt": dataclasses.asdict(engine),
    }


def _every_check(device: torch.device) -> Iterator[Check]:
    yield from checks(device)
    yield from case_checks(device)


def _machine(device: torch.device) -> dict[str, str]:
    tools = installed_toolchain()
    cuda = {"driver": tools.driver, "NVRTC": tools.nvrtc, "Triton's ptxas": tools.ptxas}
    found = (d for name in _PACKAGES for d in list(importlib.metadata.distributions(name=name))[:1])
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    return {
        "device": f"{card} ({arch_of(device).name})",
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "packages": ", ".join(f"{d.name} {d.version}" for d in found),
        "CUDA": ", ".join(f"{name} {show(v) if v else 'none'}" for name, v in cuda.items()),
        **{name: providers.load_fault(name) or "loaded" for name in providers.NAMES},
    }


def _columns(row: dict[str, Any]) -> str:
    return "".join(f"{row[name]:<{width}}" for name, width in _WIDTHS.items())


def _run(check: Check) -> dict[str, Any]:
    row = {
        "backend": check.backend,
        "op": check.op.name,
        "format": check.format,
        "input": check.offer.scheme,
        "case": f"{check.case}+graph" if check.in_graph else check.case,
        "evidence": check.offer.evidence,
    }
    # The name goes out first, so that it is there even if the kernel takes the process down.
    print(_columns(row), end="", flush=True)
    try:
        error = check.error()
    except Exception as failure:  # any failure is a result to report
        cause = printable(" ".join(str(failure).split()))[:400]
        error, status, detail = math.nan, "FAILED", f"{type(failure).__name__}: {cause}"
    else:
        status, detail = "ok", f"error {error:.4f}"
        if not error < check.bound:
            status, detail = "WRONG", f"{detail}, over {check.bound}"
    print(f"{status:<8}{detail}")
    measured = {"error": error if math.isfinite(error) else None, "bound": check.bound}
    return {**row, "status": status.lower(), **measured, "detail": detail}
