"""The disk cache of the CUDA kernels."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from fp4pass import Error
from fp4pass.kernels.launchers import stream_builds
from fp4pass.kernels.launchers.arguments import Shape
from fp4pass.kernels.operands import NVFP4
from fp4pass.kernels.runtime import nvrtc
from fp4pass.lowering.targets import ARCHS

pytestmark = pytest.mark.skipif(nvrtc.version() is None, reason="this torch brings no NVRTC")
FORK = multiprocessing.get_context("fork")


def kernel(arch="sm80"):
    return stream_builds.project_kernel(
        Shape(NVFP4, 8, 128, torch.bfloat16), True, 4, ARCHS[arch], 1
    )[0]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FP4PASS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def build(_):
    return kernel().build()


@pytest.mark.quick
@pytest.mark.parametrize(
    "executor",
    [ThreadPoolExecutor, partial(ProcessPoolExecutor, mp_context=FORK)],
    ids=["threads", "processes"],
)
def test_concurrent_builds_leave_one_entry_which_is_then_used(executor, cache, monkeypatch):
    with executor(4) as pool:
        (image,) = set(pool.map(build, range(4)))
    assert image.startswith(b"\x7fELF") and len(list(cache.iterdir())) == 1
    assert kernel("sm90").build() != image
    monkeypatch.delattr(nvrtc, "compile_source")
    assert kernel().build() == image


@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: b"", lambda b: b[:-1] + b"!"])
def test_a_damaged_entry_is_rebuilt(cache, damage):
    image = kernel().build()
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert kernel().build() == image and entry.read_bytes() == whole


def killed_halfway_through_writing():
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    Path.write_bytes = write_half
    kernel().build()


def test_a_kill_during_a_write_leaves_no_entry(cache):
    process = FORK.Process(target=killed_halfway_through_writing)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert not list(cache.glob("project-*"))
    assert kernel().build().startswith(b"\x7fELF")
    assert len(list(cache.glob("project-*"))) == 1


def test_an_unwritable_cache_is_a_warning(cache, caplog):
    cache.write_text("a file where the folder should be")
    assert kernel().build().startswith(b"\x7fELF")
    assert "set FP4PASS_CACHE_DIR" in caplog.text


def test_a_failed_build_shows_the_compilers_message(cache):
    with pytest.raises(Error, match='identifier "BITS" is undefined'):
        nvrtc.build("project.cu", {}, "sm_80")
