"""`save_pretrained` of packed diffusers models, and reading them back."""

import re
import runpy

import pytest
import torch

import fp4pass
from fp4pass.lowering.formats import FORMATS
from tests.support.diffusion import export_with_modelopt, packed_formats, run, tiny
from tests.support.helpers import ROOT


def check_round_trip(model, folder, **options):
    model.save_pretrained(folder, **options)
    loaded = fp4pass.load(folder, "cpu")
    assert repr(loaded) == repr(model)  # with each layer's format and input scheme
    assert torch.equal(run(loaded), run(model))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_comes_back_exactly(tmp_path, format):
    check_round_trip(fp4pass.quantize(tiny("flux2"), format), tmp_path)


def test_formats_may_be_mixed_and_a_new_save_replaces_the_shards_of_the_last(tmp_path):
    export_with_modelopt("flux", "NVFP4_DEFAULT_CFG", tmp_path, max_shard_size="40KB")
    model = fp4pass.load(tmp_path, "cpu")
    fp4pass.quantize(model.single_transformer_blocks[0], "fp8_channel")
    assert set(packed_formats(model).values()) == {"nvfp4", "fp8_channel"}
    check_round_trip(model, tmp_path, max_shard_size="100KB")
    check_round_trip(model, tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"config.json", "diffusion_pytorch_model.safetensors"}


def test_diffusers_alone_refuses_the_folder(tmp_path):
    model = fp4pass.quantize(tiny("flux"), "fp8_tensor")
    model.save_pretrained(tmp_path)
    theirs = type(model).from_pretrained.__func__
    while hasattr(theirs, "loads_packed"):  # another test has registered
        theirs = theirs.__wrapped__
    with pytest.raises(ValueError, match="fp4pass"):
        theirs(type(model), tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"variant": "fp4"}, "takes no variant"), ({"safe_serialization": False}, "safetensors")],
)
def test_what_cannot_be_written_is_refused(tmp_path, options, message):
    with pytest.raises(fp4pass.Error, match=message):
        fp4pass.quantize(tiny("flux"), "nvfp4").save_pretrained(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_the_example(registered, graphs, capsys):
    runpy.run_path(str(ROOT / "examples/diffusion_pipeline.py"), run_name="__main__")
    found = re.search(r"format=nvfp4.*\nimage \(1, 3, 16, 16\), (\S+)%", capsys.readouterr().out)
    assert 0 < float(found[1]) < 10 and graphs
