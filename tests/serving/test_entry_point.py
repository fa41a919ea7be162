"""What the plugin costs, and does, for someone who has not asked for it."""

import subprocess
import sys
from importlib import metadata

import pytest

import fp4pass
import fp4pass_vllm
from fp4pass import serving
from tests.support.helpers import ROOT

pytestmark = pytest.mark.quick


def test_vllm_finds_it_and_loading_it_imports_nothing():
    (entry,) = metadata.entry_points(group="vllm.general_plugins", name="fp4pass")
    assert entry.load() is fp4pass_vllm.register
    code = "import sys, fp4pass_vllm; assert not {'fp4pass', 'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize("version", ["0.26.0", "0.36.0", "0.350.1", "1.35.0"])
def test_another_release_of_vllm_is_refused(monkeypatch, version):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    with pytest.raises(fp4pass.Error, match=f"needs vLLM 0.35, but this is {version}"):
        serving.quantization_config({"quant_method": "fp8"})
