"""`fp4pass doctor`."""

import importlib.metadata
import platform

import torch
import typer

from fp4pass.cli.terminal import printable
from fp4pass.doctor import Check, checks
from fp4pass.lowering import providers
from fp4pass.lowering.targets import arch_of
from fp4pass.lowering.toolchain import installed_toolchain, show
from fp4pass.tensorrt.selftest import self_test

_PACKAGES = ("fp4pass", "torch", "triton", "transformers", "vllm", "flashinfer-python")


def doctor() -> None:
    """Describe this machine, and run every kernel that is legal on it against the reference."""
    gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
    for name, value in _machine(device).items():
        print(f"{name:<10}{printable(value)}")
    print(f"\n{'backend':<10}{'op':<14}{'format':<13}{'input':<12}{'evidence':<10}result")
    torch.manual_seed(0)
    results = []
    for check in checks(device):
        # The name goes out first, so that it is there even if the kernel takes the process down.
        row = f"{check.backend:<10}{check.op.name:<14}{check.format:<13}{check.offer.scheme:<12}"
        print(f"{row}{check.offer.evidence:<10}", end="", flush=True)
        passed, outcome = _outcome(check)
        print(outcome)
        results.append(passed)
        if not passed and gpu and (fault := _lost_context()):
            print(f"The GPU cannot go on in this process ({fault}), so the rest were not run.")
            break
    print(f"\n{sum(results)} of {len(results)} kernels match the reference")
    print("TensorRT engine: ", end="", flush=True)
    engine = self_test()
    print(f"{engine.status}; {printable(engine.detail)}")
    if not all(results) or engine.status == "failed":
        raise typer.Exit(1)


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
        **{
            name: providers.load_fault(name) or "loaded"
            for name in ("marlin", "cutlass", "deepgemm")
        },
    }


def _outcome(check: Check) -> tuple[bool, str]:
    try:
        error = check.error()
    except Exception as failure:  # any failure is a result to report
        cause = printable(" ".join(str(failure).split()))[:400]
        return False, f"FAILED  {type(failure).__name__}: {cause}"
    if error < check.bound:
        return True, f"ok      error {error:.4f}"
    return False, f"WRONG   error {error:.4f}, over {check.bound}"


def _lost_context() -> str | None:
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None
