"""`load` and diffusers' `from_pretrained`, on folders that ModelOpt exported."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import fp4pass
from tests.support.diffusion import (
    FAMILIES,
    diffusers,
    export_with_modelopt,
    packed_formats,
    run,
    tiny,
)
from tests.support.helpers import relative_error

CONFIGS = {"nvfp4": "NVFP4_DEFAULT_CFG", "fp8_tensor": "FP8_DEFAULT_CFG"}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A pipeline's folder with only a transformer in it, and that transformer's output."""
    folder = tmp_path_factory.mktemp("pipeline")
    (folder / "model_index.json").write_text("{}")
    part = folder / "transformer"
    return folder, run(export_with_modelopt("flux", CONFIGS["nvfp4"], part, max_shard_size="99KB"))


@pytest.mark.parametrize("format", CONFIGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_matches_modelopts_dequantization(tmp_path, graphs, family, format):
    expected = run(export_with_modelopt(family, CONFIGS[format], tmp_path, max_shard_size="40KB"))
    assert (tmp_path / "diffusion_pytorch_model.safetensors.index.json").exists()
    model = fp4pass.load(tmp_path, "cpu")
    layers = [model.get_submodule(name) for name in packed_formats(model)]
    assert {(layer.format, layer.input_scheme) for layer in layers} == {(format, format)}
    assert not model.training and relative_error(run(model), expected) < 1e-4
    model.compile_repeated_blocks(backend="fp4pass", fullgraph=True)
    assert relative_error(run(model), expected) < 1e-4
    assert graphs and all("lowered_linear" in graph.code for graph in graphs)


@pytest.mark.parametrize("kind", ["FluxTransformer2DModel", "AutoModel"])
def test_from_pretrained_after_register(exported, registered, kind):
    folder, expected = exported
    model = getattr(diffusers, kind).from_pretrained(str(folder), subfolder="transformer")
    assert packed_formats(model) and relative_error(run(model), expected) < 1e-4


def test_from_pretrained_takes_diffusers_arguments_and_ours(exported, registered):
    folder, kind = exported[0] / "transformer", diffusers.FluxTransformer2DModel
    model, info = kind.from_pretrained(
        folder,
        torch_dtype=torch.bfloat16,
        activations="16bit",
        output_loading_info=True,
        axes_dims_rope=(16, 8, 8),
    )
    assert model.dtype == torch.bfloat16 and model.config.axes_dims_rope == (16, 8, 8)
    assert model.x_embedder.preferences == "activations=16bit" and not any(info.values())
    with pytest.raises(fp4pass.Error, match="takes no variant"):
        kind.from_pretrained(folder, variant="fp16")


def test_only_the_model_is_fetched_from_the_hub(exported, tmp_path, monkeypatch):
    def download(repository, allow_patterns, **kwargs):
        (tmp_path / "transformer").mkdir(exist_ok=True)
        for name in allow_patterns:
            if (exported[0] / name).exists():
                shutil.copy(exported[0] / name, tmp_path / name)
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model = fp4pass.load("someone/pipeline", "cpu", subfolder="transformer")
    assert relative_error(run(model), exported[1]) < 1e-4


def test_a_16_bit_model_loads_either_way(tmp_path, registered):
    (model := tiny("wan")).save_pretrained(tmp_path)
    for loaded in (type(model).from_pretrained(tmp_path), fp4pass.load(tmp_path, "cpu")):
        assert torch.equal(run(loaded), run(model))


def test_an_export_that_may_be_swizzled_needs_the_order(tmp_path):
    expected = export_with_modelopt("wan", CONFIGS["nvfp4"], tmp_path, enable_swizzle_layout=True)
    with pytest.raises(fp4pass.Error, match="Pass byte_order"):
        fp4pass.load(tmp_path, "cpu")
    model = fp4pass.load(tmp_path, "cpu", byte_order="modelopt_swizzled")
    assert relative_error(run(model), run(expected)) < 1e-4


def test_faults_are_named(exported, tmp_path):
    with pytest.raises(fp4pass.Error, match="it is a pipeline, so give subfolder"):
        fp4pass.load(exported[0])
    export_with_modelopt("flux", CONFIGS["fp8_tensor"], tmp_path)
    file, config = tmp_path / "diffusion_pytorch_model.safetensors", tmp_path / "config.json"
    tensors = {
        k: t.clone()
        for k, t in load_file(file).items()
        if not k.startswith("x_embedder.") or "scale" not in k
    }
    save_file(tensors, file)
    with pytest.raises(fp4pass.Error, match=r"x_embedder\.weight_scale is missing"):
        fp4pass.load(tmp_path, "cpu")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_class_name": "FluxPipeline"}))
    with pytest.raises(fp4pass.Error, match="'FluxPipeline' is not a model of diffusers"):
        fp4pass.load(tmp_path, "cpu")
