"""diffusers' adapters, offloading and fused projections on packed models, and TensorRT."""

import copy
import subprocess
import sys

import accelerate
import pytest
import torch
from torch import nn

import fp4pass
from fp4pass.kernels import codec
from tests.support import tensorrt_helpers
from tests.support.diffusion import diffusers, inputs, packed_formats, pipeline_of, run, tiny
from tests.support.helpers import DEVICES, ROOT, relative_error

TARGETS = ("transformer_blocks.0.attn.to_q", "single_transformer_blocks.0.proj_out", "x_embedder")


def packed_and_plain(family, format="nvfp4"):
    """A packed model, and one with the same weights in float32."""
    packed, plain = fp4pass.quantize(tiny(family), format), tiny(family)
    for name in packed_formats(packed):
        weight = codec.dequantize(packed.get_submodule(name).projection())
        plain.get_submodule(name).weight.data = weight
    return packed, plain


def adapter_for(model, targets):
    pytest.importorskip("peft")
    state = {}
    for name in targets:
        layer = model.get_submodule(name)
        state[f"transformer.{name}.lora_A.weight"] = torch.randn(4, layer.in_features) / 4
        state[f"transformer.{name}.lora_B.weight"] = torch.randn(layer.out_features, 4) / 4
    return state


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_a_pipeline_loads_weighs_and_unloads_adapters(graphs, tmp_path, format):
    packed, plain = packed_and_plain("flux", format)
    base, pipelines = run(packed), [pipeline_of(packed), pipeline_of(plain)]
    adapters = {name: adapter_for(plain, TARGETS) for name in "ab"}
    for pipeline in pipelines:
        for name, state in adapters.items():
            pipeline.load_lora_weights(dict(state), adapter_name=name)
        pipeline.set_adapters(["a", "b"], [0.5, 1.5])
    assert relative_error(run(packed), run(plain)) < 1e-4 < 0.1 < relative_error(run(packed), base)
    with pytest.raises(fp4pass.Error, match="cannot be merged"):
        pipelines[0].fuse_lora()
    with pytest.raises(fp4pass.Error, match="has an adapter"):
        packed.save_pretrained(tmp_path)
    packed.compile_repeated_blocks(backend="fp4pass", fullgraph=True)
    assert relative_error(run(packed), run(plain)) < 1e-4
    pipelines[0].unload_lora_weights()
    assert relative_error(run(packed), base) < 1e-5


def test_an_adapter_that_widens_a_packed_layer_is_refused():
    packed, plain = packed_and_plain("flux")
    plain.x_embedder = nn.Linear(32, 64)
    with pytest.raises(NotImplementedError, match=r"x_embedder.* has an incompatible shape"):
        pipeline_of(packed).load_lora_weights(adapter_for(plain, TARGETS))


def test_a_model_loads_an_adapter_itself():
    packed, plain = packed_and_plain("wan")
    base, state = run(packed), adapter_for(plain, ["blocks.0.attn1.to_v", "blocks.1.ffn.net.2"])
    for model in (packed, plain):
        model.load_lora_adapter(dict(state))
    assert relative_error(run(packed), run(plain)) < 1e-4 < 0.01 < relative_error(run(packed), base)


def packed_devices(model):
    return {model.get_submodule(name).weight.device.type for name in packed_formats(model)}


def on_host(device):
    """A packed model in host memory, the type that it runs in, and its output on `device`."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = fp4pass.quantize(tiny("flux").to(dtype), "nvfp4")
    return model, dtype, run(copy.deepcopy(model).to(device), dtype, device)


@pytest.mark.parametrize("device", DEVICES)
def test_sequential_offloading_takes_the_packed_weights_in_any_layout(monkeypatch, device):
    theirs = accelerate.cpu_offload  # diffusers would give it "cpu:0", which fails on any model
    monkeypatch.setattr(accelerate, "cpu_offload", lambda m, _, **kw: theirs(m, device, **kw))
    model, dtype, expected = on_host(device)
    model.transformer_blocks[0].attn.to_q.set_layout("tiled")
    pipeline_of(model).enable_sequential_cpu_offload(device=device)
    for _ in range(2):
        assert torch.equal(run(model, dtype, device), expected)
        assert packed_devices(model) == {"meta"}


@pytest.mark.parametrize("device", DEVICES)
def test_model_offloading(device):
    model, dtype, expected = on_host(device)
    (pipeline := pipeline_of(model)).enable_model_cpu_offload(device=device)
    assert torch.equal(run(model, dtype, device), expected)
    pipeline.maybe_free_model_hooks()
    assert packed_devices(model) == {"cpu"}


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", "memory"),
        ("cpu", "disk"),
        *(pytest.param("cuda", m, marks=pytest.mark.gpu) for m in ("memory", "disk", "stream")),
    ],
)
def test_group_offloading(tmp_path, device, mode, level):
    model, dtype, expected = on_host(device)
    options = {
        "use_stream": mode == "stream",
        "offload_to_disk_path": tmp_path if mode == "disk" else None,
    }
    model.enable_group_offload(
        torch.device(device), offload_type=level, num_blocks_per_group=1, **options
    )
    for _ in range(3):
        assert torch.equal(run(model, dtype, device), expected)
        assert packed_devices(model) == {"cpu"}


def test_a_group_with_a_stream_gives_back_its_packed_weights():
    """The stream is only said to be there; `test_group_offloading` has a real one on a GPU."""
    from diffusers.hooks.group_offloading import ModuleGroup

    block, cpu = on_host("cpu")[0].transformer_blocks[0], torch.device("cpu")
    group = ModuleGroup([block], cpu, cpu, block, record_stream=True)
    tensors = [*block.parameters(), *block.buffers()]
    group.stream, group.cpu_param_dict = object(), {t: t.data.clone() for t in tensors}
    group.keep_cpu_copies = True  # as diffusers has it from 0.44 on
    group.offload_()
    assert all(t.data_ptr() == kept.data_ptr() for t, kept in group.cpu_param_dict.items())


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_fusing_packed_projections_is_refused_but_fused_ones_can_be_packed(family):
    packed, plain = packed_and_plain(family, "fp8_channel")
    with pytest.raises(fp4pass.Error, match="fuse_qkv_projections cannot join packed layers"):
        packed.fuse_qkv_projections()
    assert relative_error(run(packed), run(plain)) < 1e-4
    (fused := tiny(family)).fuse_qkv_projections()
    fp4pass.quantize(fused, "fp8_channel")
    assert any(name.endswith("to_qkv") for name in packed_formats(fused))
    assert relative_error(run(fused), run(plain)) < 1e-4


def test_the_older_attention_class_refuses_too():
    attention = fp4pass.quantize(diffusers.models.attention_processor.Attention(32), "nvfp4")
    with pytest.raises(fp4pass.Error, match="cannot join packed layers"):
        attention.fuse_projections()


LATE = """
import sys, pytest, fp4pass
from fp4pass.samples import random_weight
fp4pass.QuantLinear(random_weight("nvfp4", 16, 16))
fp4pass.register()
assert "diffusers" not in sys.modules
from tests.support.diffusion import tiny
model = fp4pass.quantize(tiny("wan"), "nvfp4")
model.save_pretrained(sys.argv[1])
with pytest.raises(fp4pass.Error, match="cannot join"):
    type(model).from_pretrained(sys.argv[1]).fuse_qkv_projections()
"""


def test_diffusers_may_be_imported_last(tmp_path):
    subprocess.run([sys.executable, "-c", LATE, tmp_path], check=True, cwd=ROOT)


class Step(nn.Module):
    """Positions are constants, as FLUX computes its RoPE from them in float64."""

    def __init__(self, model, given):
        super().__init__()
        self.model, self.given = model, given
        self.names = [name for name in given if not name.endswith("_ids")]

    def forward(self, *tensors):
        return self.model(**self.given | dict(zip(self.names, tensors, strict=True))).sample


@tensorrt_helpers.needs_tensorrt
@pytest.mark.parametrize("family", ["flux", "wan"])
def test_tensorrt_builds_an_engine(tmp_path, monkeypatch, family):
    model = fp4pass.quantize(tiny(family).bfloat16(), "nvfp4")
    given, built = inputs(model, torch.bfloat16), tensorrt_helpers.record_builds(monkeypatch)
    step = Step(model, given)
    args = tuple(map(given.pop, step.names))
    report = fp4pass.export_tensorrt(step, args, tmp_path / "engine")
    assert len(report.to_dict()["layers"]) == len(packed_formats(model))
    [(plan, definition)] = built
    assert (tmp_path / "engine").read_bytes() == plan
    [out] = tensorrt_helpers.evaluate(definition, *args)
    assert relative_error(out, run(model, torch.bfloat16)) < 2**-5
