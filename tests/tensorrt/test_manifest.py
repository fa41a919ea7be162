"""The files of an engine, which every later release must be able to open."""

import json
import multiprocessing
import os
import time
from dataclasses import replace

import pytest
import torch

import fp4pass
from fp4pass.tensorrt import manifest
from fp4pass.tensorrt.manifest import Binding, Manifest

pytestmark = pytest.mark.quick

# As release 0.1.0 wrote it. Never edit this: add the next version beside it.
VERSION_1 = """{
 "manifest_version": 1, "target": "sm120", "runtime": "tensorrt-rtx",
 "versions": {"fp4pass": "0.1.0", "tensorrt-rtx": "1.7.1.116"},
 "inputs": [{"name": "x", "dtype": "bfloat16", "shape": ["x.0", 64],
             "min_shape": [1, 64], "max_shape": [512, 64]}],
 "outputs": [{"name": "output_0", "dtype": "float32", "shape": []}],
 "engine": {"bytes": 3,
            "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"}}"""
MEANING = Manifest(
    "sm120",
    "tensorrt-rtx",
    {"fp4pass": "0.1.0", "tensorrt-rtx": "1.7.1.116"},
    [Binding("x", torch.bfloat16, ("x.0", 64), (1, 64), (512, 64))],
    [Binding("output_0", torch.float32, ())],
)


def stored(folder, engine=b"abc", **changes):
    (folder / "m.engine").write_bytes(engine)
    (folder / "m.engine.json").write_text(json.dumps(json.loads(VERSION_1) | changes))
    return folder / "m.engine"


def test_version_1_is_read_with_any_added_fields(tmp_path):
    assert manifest.load(stored(tmp_path, added="later")) == (b"abc", MEANING)


def test_version_1_is_written(tmp_path):
    manifest.save(tmp_path / "m.engine", memoryview(b"abc"), MEANING)
    assert sorted(os.listdir(tmp_path)) == ["m.engine", "m.engine.json"]
    assert json.loads((tmp_path / "m.engine.json").read_text()) == json.loads(VERSION_1)


def test_an_alias_makes_it_version_2(tmp_path):
    """A reader of version 1 would give that output memory of its own."""
    output = {"name": "y", "dtype": "bfloat16", "shape": ["x.0", 64], "alias": "x"}
    path = stored(tmp_path, manifest_version=2, outputs=[output])
    written = manifest.manifest_path(path).read_text()
    meaning = replace(MEANING, outputs=[Binding("y", torch.bfloat16, ("x.0", 64), alias="x")])
    assert manifest.load(path) == (b"abc", meaning)
    manifest.save(path, memoryview(b"abc"), meaning)
    assert json.loads(manifest.manifest_path(path).read_text()) == json.loads(written)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"manifest_version": 3}, "newer fp4pass"),
        ({"engine": b"abd"}, "is not the engine that its manifest describes"),
        ({"inputs": [{"name": "x"}]}, "not an engine's manifest"),
        ({"outputs": [{"name": "y", "dtype": "nn", "shape": []}]}, "'nn' is not a type"),
        ({"outputs": [{"name": "y", "dtype": "int8", "shape": [], "alias": "z"}]}, "not an input"),
        ({"runtime": "os"}, "'os' is not a TensorRT"),
    ],
)
def test_bad_files_are_refused(changes, message, tmp_path):
    with pytest.raises(fp4pass.Error, match=message):
        fp4pass.load_tensorrt(stored(tmp_path, **changes))


def test_a_missing_manifest_is_named(tmp_path):
    (tmp_path / "m.engine").write_bytes(b"abc")
    with pytest.raises(fp4pass.Error, match=r"cannot read .*m\.engine\.json"):
        fp4pass.load_tensorrt(tmp_path / "m.engine")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_loading_names_the_gpu_that_it_needs(tmp_path):
    with pytest.raises(fp4pass.Error, match="runs only on an sm120 GPU"):
        fp4pass.load_tensorrt(stored(tmp_path))


@pytest.mark.parametrize("failing_file", [0, 1])
def test_a_full_disk_leaves_the_old_files(failing_file, tmp_path, monkeypatch):
    path, calls = stored(tmp_path), iter(range(2))

    def fsync(descriptor):
        if next(calls) == failing_file:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(fp4pass.Error, match="No space left"):
        manifest.save(path, memoryview(b"new"), MEANING)
    assert len(os.listdir(tmp_path)) == 2 and manifest.load(path)[0] == b"abc"


def test_a_path_that_cannot_be_written_is_refused_early(tmp_path):
    for path in (tmp_path, stored(tmp_path) / "below a file"):
        with pytest.raises(fp4pass.Error, match="cannot write"):
            manifest.check_writable(path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_export_s_files_are_removed_and_a_running_one_s_are_not(tmp_path):
    context, path = multiprocessing.get_context("fork"), stored(tmp_path)
    (tmp_path / ".fp4pass-notes").touch()
    before, is_writing = set(tmp_path.iterdir()), context.Event()

    def export_slowly():
        os.fsync = lambda descriptor: (is_writing.set(), time.sleep(60))
        manifest.save(path, memoryview(b"new"), MEANING)

    export = context.Process(target=export_slowly, daemon=True)
    export.start()
    assert is_writing.wait(60)
    during = set(tmp_path.iterdir())
    manifest.check_writable(tmp_path / "other.engine")
    assert set(tmp_path.iterdir()) == during > before
    export.kill()
    export.join()
    manifest.check_writable(tmp_path / "other.engine")
    assert set(tmp_path.iterdir()) == before and manifest.load(path)[0] == b"abc"
