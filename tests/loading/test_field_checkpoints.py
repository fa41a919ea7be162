"""Tiny checkpoints in the layouts of published ones, against the logits of their real weights."""

import pytest
import torch
from safetensors.torch import load_file

import fp4pass
from fp4pass import planner, report
from fp4pass.options import Options
from tests.support.checkpoints import logits, packed_layers, resident_bytes
from tests.support.helpers import SHARED, TEST_ALL, needs_shared, relative_error

pytestmark = needs_shared

FOLDER = SHARED / "field-checkpoints"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/expected.safetensors"))
# Those with a stand-in that the others lack. For the rest, building C++ would take many minutes.
THROUGH_INDUCTOR = ("llama4_modelopt_stacked", "nvfp4_awq")


def expected(name):
    tensors = load_file(FOLDER / name / "expected.safetensors")
    return tensors["input_ids"], tensors["logits_weight_only"]


@pytest.mark.parametrize("name", NAMES)
def test_logits_eager_and_compiled(name, request):
    if name not in THROUGH_INDUCTOR and not TEST_ALL:
        request.getfixturevalue("graphs")
    model = fp4pass.load(FOLDER / name, "cpu", torch.float32, activations="16bit")
    ids, oracle = expected(name)
    assert relative_error(logits(model, ids), oracle) < 1e-4
    model.compile(backend="fp4pass")
    assert relative_error(logits(model, ids), oracle) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_the_large_weights_stay_packed(name):
    model = fp4pass.load(FOLDER / name, "cpu", torch.bfloat16)
    leaves = {layer.rpartition(".")[2] for layer, _ in report.dequantized(model)}
    assert leaves == ({"weights_proj"} if name == "quantized_indexer_weights" else set())
    assert resident_bytes(model) <= 1.1 * (FOLDER / name / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", NAMES)
def test_on_hopper_the_plan_has_our_kernels(name):
    options = Options.parse({"target": "h100", "activations": "16bit", "assume_installed": True})
    layers = next(planner.ranks(str(FOLDER / name), options)).report.to_dict()["layers"]
    assert {layer["choices"][0]["backend"] for layer in layers} == {"direct"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(name):
    ours = {"activations": "16bit", "allowed_backends": ["direct", "triton"]}
    model = fp4pass.load(FOLDER / name, "cuda", torch.float16, **ours)
    ids, oracle = expected(name)
    # A near tie in a router can go the other way in 16 bits, and moves a whole token.
    errors = (logits(model, ids).cpu() - oracle).norm(dim=-1) / oracle.norm(dim=-1)
    assert errors.median() < 0.01
    assert packed_layers(model)
    out = model.generate(ids[:1, :4].cuda(), min_new_tokens=4, max_new_tokens=4, do_sample=False)
    assert out.shape == (1, 8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", NAMES)
def test_in_16_bits_the_packed_layers_are_given_16_bits(name, dtype):
    model, given = fp4pass.load(FOLDER / name, "cpu", dtype), set()
    for layer in model.modules():
        if isinstance(layer, fp4pass.QuantLinear | fp4pass.QuantExperts):
            layer.register_forward_pre_hook(lambda _, args: given.add(args[0].dtype))
    assert logits(model, expected(name)[0]).isfinite().all()
    assert given == {dtype}
