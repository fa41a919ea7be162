"""Finding the optional libraries and their tools, on machines that the tests lay out."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import fp4pass
from fp4pass.kernels.runtime import driver
from fp4pass.lowering import providers
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import ARCHS, Target, arch_of
from fp4pass.preferences import Preferences
from tests.support.helpers import projection, random_weight

VLLM = ("__init__.py", *providers._MARLIN_LIBRARIES, "third_party/deep_gemm/_C_extension.abi3.so")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Installs stand-ins for providers in front of any real ones."""

    def install(distribution, version, files):
        files[f"{distribution.replace('-', '_')}-{version}.dist-info/METADATA"] = (
            f"Name: {distribution}\nVersion: {version}\n"
        )
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    providers._attempt.cache_clear()
    yield install
    providers._attempt.cache_clear()


@pytest.fixture
def installed(site):
    site("vllm", "0.35.0", {f"vllm/{name}": "not a library" for name in VLLM})
    site("flashinfer-python", "0.7.8", {})


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Makes the home of a CUDA toolkit. PATH starts with only ninja on it."""

    def program(path, output):
        path.parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\necho '{output}'\n")
        path.chmod(0o755)
        return path

    for name in ("CUDA_HOME", "CUDA_PATH", "DG_JIT_NVCC_COMPILER", "DJ_JIT_NVCC_COMPILER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(program(tmp_path / "tools/ninja", "1.13").parent))

    def make(release):
        program(tmp_path / release / "bin/nvcc", f"Cuda compilation tools, release {release}, V1")
        return tmp_path / release

    return make


def test_an_old_provider_is_refused_with_the_command_that_mends_it(site):
    site("vllm", "0.20.1", {"vllm/__init__.py": ""})
    site("flashinfer-python", "0.4.0", {})
    assert "pip install --no-deps 'vllm==0.35.*'" in providers.faults()["marlin"]
    assert "pip install --upgrade flashinfer-python" in providers.faults()["cutlass"]


def test_a_provider_that_does_not_load_is_passed_over(installed):
    problem = Problem.of_linear(projection(random_weight("nvfp4", 128, 128)), torch.bfloat16)
    preferences = Preferences(allowed_backends=("marlin", "triton"))
    choice = preferences.choose(problem, Target(ARCHS["sm80"], is_here=True))
    assert [step.backend for step in choice.steps] == ["triton"]
    assert "does not load" in dict(choice.rejected)["marlin"]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_library_for_another_cuda_is_not_to_be_installed_again(installed, tmp_path):
    def link(name, *flags):
        command = ["g++", "-shared", "-o", tmp_path / name, "-xc++", os.devnull, *flags]
        subprocess.run(command, check=True)

    link("libruntime.so", "-Wl,-soname,libcudart.so.99")
    link(f"vllm/{VLLM[1]}", f"-L{tmp_path}", "-Wl,--no-as-needed", "-lruntime")
    fault = providers.load_fault("marlin")
    assert "built for CUDA 99, so install torch for that CUDA" in fault and "pip" not in fault


def test_an_old_nvcc_is_known_before_the_first_call(installed, toolkit, monkeypatch):
    monkeypatch.setenv("PATH", str(toolkit("12.8") / "bin"), prepend=os.pathsep)
    assert "needs nvcc 12.9" in providers.faults()["deepgemm"]
    assert providers.flashinfer_nvcc() == (12, 8)
    monkeypatch.setenv("DG_JIT_NVCC_COMPILER", str(toolkit("12.9") / "bin/nvcc"))
    assert providers.faults() == {} and providers.flashinfer_nvcc() == (12, 8)


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_a_named_toolkit_hides_the_one_on_path(variable, installed, toolkit, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(toolkit("13.0") / "bin"), prepend=os.pathsep)
    assert providers.faults() == {}
    monkeypatch.setenv(variable, str(tmp_path / "empty"))
    for backend in ("cutlass", "deepgemm"):
        assert f"{tmp_path}/empty/bin/nvcc, which does not run" in providers.faults()[backend]


def test_we_look_for_nvcc_where_flashinfer_does(toolkit, monkeypatch):
    find = pytest.importorskip("flashinfer.jit.cpp_ext").get_cuda_path.__wrapped__
    monkeypatch.setenv("PATH", f"{toolkit('12.4')}/bin:{os.defpath}")
    assert str(providers._nvcc()) == f"{find()}/bin/nvcc"
    for variable, release in (("CUDA_PATH", "12.8"), ("CUDA_HOME", "12.9")):
        monkeypatch.setenv(variable, str(toolkit(release)))
        assert str(providers._nvcc()) == f"{find()}/bin/nvcc"


def test_flashinfer_needs_ninja_unless_it_comes_prebuilt(installed, site, toolkit, monkeypatch):
    monkeypatch.setenv("PATH", str(toolkit("12.9") / "bin"))
    assert "ninja, which is not on PATH" in providers.faults()["cutlass"]
    site("flashinfer-jit-cache", "0.7.8", {})
    assert providers.faults() == {} and providers.flashinfer_nvcc() is None


def test_a_gpu_on_windows_gets_a_clear_message(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        assert driver.version() is None
        assert arch_of.__wrapped__(torch.device("cpu")).name == "cpu"
        with pytest.raises(fp4pass.Error, match=r"only on Linux.*WSL 2"):
            arch_of.__wrapped__(torch.device("cuda", 0))
