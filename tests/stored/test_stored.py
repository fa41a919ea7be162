"""What each release stored opens whole, and computes what it did then. record.py wrote the files."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from torch.export.passes import move_to_device_pass

from tests.stored import record
from tests.support import checkpoints
from tests.support.helpers import relative_error

RELEASES = [Path(__file__).with_name("c0c4606")]
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
ROUNDING = 2.0**-8  # of bfloat16, which another CPU's order of sums may tip
OPS = {
    "canonical": {"linear", "experts"},
    "lowered": {"lowered_linear", "lowered_experts", "decode_input"},
    "fused": {"lowered_linear", "lowered_experts", "decode_input", "fused_linear", "fp8_linear"},
    "fused_sm90": {
        "lowered_linear",
        "lowered_experts",
        "decode_input",
        "fused_linear",
        "attention",
    },
}


@pytest.fixture
def expected(release):
    return torch.load(release / "expected.pt")


def open_program(release, name):
    program = torch.export.load(release / f"{name}.pt2")
    assert set(re.findall(r"ops\.fp4pass\.(\w+)", program.graph_module.code)) == OPS[name]
    return program


@pytest.mark.quick
def test_a_state_dict(release, expected):
    layers = record.layers()
    layers.load_state_dict(torch.load(release / "state.pt"))
    actual = record.run_layers(layers, *expected["inputs"][:3])
    assert relative_error(actual, expected["layers"]) < ROUNDING


@pytest.mark.quick
def test_pickled_layers(release, expected):
    layers = torch.load(release / "layers.pt", weights_only=False)
    actual = record.run_layers(layers, *expected["inputs"][:3])
    assert relative_error(actual, expected["layers"]) < ROUNDING
    assert (layers["nvfp4"].layout, layers["nvfp4"].preferences) == ("marlin", "activations=16bit")
    assert layers["mxfp4"].fp4pass_link.sizes == (32,)
    assert layers["weight"].held.dequantize().shape == (16, 16)


def test_a_pickled_model(release, expected):
    model = torch.load(release / "model.pt", weights_only=False)
    assert model.hf_quantizer.is_compileable
    layers = checkpoints.packed_layers(model)
    if not transformers.__version__.startswith("5.17."):
        # Its own modules run only in the release that pickled them, so ours move to new ones.
        state, model = model.state_dict(), checkpoints.tiny_model("mixtral", hidden_size=32)
        for name, layer in layers.items():
            model.set_submodule(name, layer)
        model.load_state_dict(state)
    assert layers and relative_error(checkpoints.logits(model), expected["model"]) < 1e-5


@pytest.mark.quick
@pytest.mark.parametrize("name", ["canonical", "lowered", "fused"])
def test_an_exported_program(release, expected, name):
    actual = open_program(release, name).module()(*expected["inputs"])
    assert relative_error(actual, expected[name]) < ROUNDING


def test_a_program_for_a_gpu_opens_after_a_bare_import(release):
    open_program(release, "fused_sm90")
    code = "import sys, torch, fp4pass; [torch.export.load(path) for path in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", code, *release.glob("*.pt2")], check=True)


@pytest.mark.gpu
def test_a_program_for_a_gpu_runs(release, expected):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it was lowered for sm90")
    program = move_to_device_pass(open_program(release, "fused_sm90"), "cuda")
    actual = program.module()(*(tensor.cuda() for tensor in expected["inputs"]))
    assert relative_error(actual, expected["fused_sm90"]) < 4 * ROUNDING  # five products in a row


def test_no_file_names_a_path(release):
    for path in release.iterdir():
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
        assert not re.findall(rb"(?<![\w.])(?:/[\w.-]{3,}){2,}", content), path.name
