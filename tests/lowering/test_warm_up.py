"""Building and tuning, with FlashInfer's real builder, tuner and files.

There is no GPU here: the kernel is a stand-in that asks the tuner for a tile as `mm_fp4` does, and
the times of its tiles are made up.
"""

import os
import shutil
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp4pass
from fp4pass.generation import building
from fp4pass.kernels.runtime import aside
from fp4pass.lowering import providers, warm_up

flashinfer = pytest.importorskip("flashinfer")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="replaces torch.cuda's answers")


class Gemm(flashinfer.autotuner.TunableRunner):
    """Tile 1 is the faster from 1024 tokens on. The default is -1."""

    def get_valid_tactics(self, inputs, profile):
        return [0, 1]

    def forward(self, inputs, tactic=-1, **kwargs):
        return tactic


def tile_for(tokens, n=256):
    a, b = (torch.zeros(rows, 64, dtype=torch.uint8) for rows in (tokens, n))
    scales = (torch.zeros(-(-rows // 128) * 128, 8, dtype=torch.uint8) for rows in (tokens, n))
    out, workspace = torch.zeros(tokens, n), torch.zeros(8)
    inputs = [a, b.T, next(scales), next(scales).T, torch.ones(1), None, out, 16, True, workspace]
    config = flashinfer.gemm.gemm_base._MM_FP4_TUNING_CONFIG_128x4

    def kernel():
        tuner = flashinfer.autotuner.AutoTuner.get()
        return tuner.choose_one("fp4_gemm", [Gemm()], config, inputs)[1]

    return warm_up.call(kernel, ("linear", n), a)


@pytest.fixture
def new_process(monkeypatch):
    def forget():
        monkeypatch.setattr(warm_up, "_ready", set())
        monkeypatch.setattr(flashinfer.autotuner.AutoTuner, "_instance", None)

    monkeypatch.setattr(providers, "library", lambda backend: flashinfer)
    forget()
    return forget


@pytest.fixture
def timed(new_process, tmp_path, monkeypatch):
    """The token counts at which a tile has been timed."""
    counts = []

    def measure(tuner, runner, inputs, tactic, *args, **kwargs):
        counts.append(len(inputs[0]))
        return 1.0 if tactic == (len(inputs[0]) >= 1024) else 2.0

    tuner = flashinfer.autotuner.AutoTuner
    monkeypatch.setattr(tuner, "_profile_single_kernel", measure)
    monkeypatch.setattr(tuner, "_prepare_input_tensors_with_batches", lambda _, x, *rest: [x])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setenv("FP4PASS_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FP4PASS_TUNE", raising=False)
    return counts


def test_the_first_call_tunes_for_every_length_and_draws_no_random_numbers(timed):
    state = torch.get_rng_state()
    assert tile_for(40) == 0
    assert (min(timed), max(timed)) == (1, 8192) and torch.equal(torch.get_rng_state(), state)
    timed.clear()
    assert [tile_for(tokens) for tokens in (17, 700, 1500, 8000)] == [0, 0, 1, 1] and not timed


def test_the_result_is_kept_on_disk_and_made_again_if_damaged(timed, new_process, tmp_path):
    tile_for(40)
    timed.clear()
    new_process()
    assert tile_for(2000) == 1 and not timed
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    new_process()
    assert tile_for(2000) == 1 and timed


def test_a_result_from_other_libraries_is_replaced(timed, new_process, monkeypatch):
    for version, tunes in (("13.1", True), ("13.2", True), ("13.2", False)):
        monkeypatch.setattr(flashinfer.autotuner.autotuner, "_get_cublas_version", version.strip)
        new_process()
        timed.clear()
        assert tile_for(2000) == 1 and bool(timed) == tunes


def test_nothing_is_tuned_during_a_capture_for_samples_or_when_turned_off(timed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(aside, "is_capturing", lambda device: True)
        assert tile_for(2000) == -1
    with monkeypatch.context() as patch:
        patch.setenv("FP4PASS_TUNE", "0")
        assert tile_for(2000) == -1
    with warm_up.untuned():
        assert tile_for(2000) == -1
    assert not timed
    assert tile_for(2000) == 1


def test_decoders_threads_that_build_kernels_leave_the_tuning_until_they_are_done(timed):
    with building.dry_run(), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(tile_for, (40, 2000))) == [-1, -1] and not timed
    assert timed
    timed.clear()
    assert tile_for(2000) == 1 and not timed


def test_a_postponed_tuning_is_not_lost_to_an_error(timed):
    with pytest.raises(ZeroDivisionError), warm_up.tuning_afterwards():
        tile_for(40)
        raise ZeroDivisionError
    assert not timed and tile_for(2000) == 1


def test_tuning_that_fails_is_a_warning_unless_it_broke_the_gpu(timed, monkeypatch, caplog):
    monkeypatch.setattr(Gemm, "get_valid_tactics", lambda *args: 1 / 0)
    assert tile_for(2000) == -1
    assert "keeps its default tiles, as tuning failed: ZeroDivisionError" in caplog.text
    monkeypatch.setattr(aside, "context_fault", lambda device: "an illegal memory access")
    with pytest.raises(fp4pass.Error, match=r"illegal memory access.*FP4PASS_TUNE=0"):
        tile_for(2000, n=512)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_build_is_announced_and_counted(new_process, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)  # for ninja
    jit, bars = flashinfer.jit, []

    class Bar:
        def __init__(self, total, **rest):
            self.n, self.total, self.closed = 0, total, False
            bars.append(self)

        def update(self, count):
            self.n += count

        def close(self):
            self.closed = True

    monkeypatch.setattr("tqdm.auto.tqdm", Bar)
    monkeypatch.setattr(jit.env, "FLASHINFER_JIT_DIR", tmp_path)
    monkeypatch.setattr(jit.cpp_ext, "get_cuda_path", lambda: str(tmp_path))  # C++ needs no nvcc
    monkeypatch.setattr(jit.core.current_compilation_context, "TARGET_CUDA_ARCHS", {(12, "0f")})
    monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "12.0f")
    sources = [tmp_path / f"{name}.cpp" for name in ("one", "two")]
    for source in sources:
        source.write_text(f"int {source.stem}() {{ return 0; }}\n")
    for name in ("cuda", "cudart"):  # empty, as it links these and calls nothing in them
        (tmp_path / f"lib{name}.a").write_text("!<arch>\n")

    def kernel():
        module = jit.core.gen_jit_spec("small", sources, extra_ldflags=[f"-L{tmp_path}"])
        if not module.is_compiled:
            module.write_ninja()
            time.sleep(1.5)  # a real module takes long enough to be seen
            module.build()

    with warm_up.untuned():
        for _ in range(2):
            new_process()
            monkeypatch.setattr(jit.jit_spec_registry, "_specs", {})
            warm_up.call(kernel, "small", torch.zeros(1))
    assert [(bar.n, bar.total, bar.closed) for bar in bars] == [(2, 2, True)]
    assert caplog.text.count("FlashInfer is compiling small, which takes minutes") == 1
