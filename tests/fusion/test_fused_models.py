"""Fusions in whole models, and in layers that fp4pass did not build."""

import pytest
import torch

import fp4pass
from fp4pass.cli.generation import through_generate
from fp4pass.graph.nodes import value
from fp4pass.kernels.launchers import stream
from fp4pass.lowering.backend import Kernel
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.targets import ARCHS
from tests.support import emulator
from tests.support.checkpoints import IDS, tiny_model
from tests.support.helpers import DEVICES, relative_error
from tests.support.tracing import both_tracers, check

ATTENTION = ["q_proj k_proj v_proj: shared_input norm", "o_proj: residual"]
MLP = ["up_proj gate_proj: activation norm", "down_proj: residual"]
BOUND = ["linear_attn: causal_conv", "linear_attn: delta_rule"]
LINEAR_ATTENTION = [
    "in_proj_qkv in_proj_z in_proj_b in_proj_a: shared_input norm",
    "out_proj: residual",
]


class Logits(torch.nn.Module):
    def __init__(self, family, **settings):
        super().__init__()
        self.model = fp4pass.quantize(tiny_model(family, **settings), "nvfp4")
        for name, parameter in self.model.named_parameters():
            if "norm" in name:  # else they are all alike
                parameter.data.uniform_(0.5, 1.5)

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def launches(found):
    return [
        f"{' '.join(name.rpartition('.')[2] for name in e['layers'])}: {' '.join(e['fusions'])}"
        for e in found.reports[0].to_dict()["fused"]
    ]


@both_tracers
@pytest.mark.parametrize(
    ("family", "expected"),
    [
        pytest.param("qwen3", ATTENTION + MLP, marks=pytest.mark.quick),
        ("qwen3_5_text", BOUND + LINEAR_ATTENTION + MLP + ATTENTION + MLP),
        ("gpt_oss", ATTENTION),
    ],
)
def test_every_linear_of_a_model_is_fused(family, expected, tracer):
    fusions = "shared_input,activation,residual,norm"
    found = check(Logits(family), IDS[:1, :2], tracer=tracer, fusions=fusions)
    assert launches(found) == expected
    assert found.ops.count("lowered_linear") == 1  # the head


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_decode_step_copies_no_heads(attention, graphs):
    model = Logits("qwen3", attn_implementation=attention).model
    for fusions in ("none", "kv_heads"):
        through_generate(model, True, fusions)(torch.tensor([[1, 2]]), 2, lambda token: None)
    expands = (graph.graph.find_nodes(op="call_method", target="expand") for graph in graphs)
    assert [sum(value(node).dim() == 5 for node in found) for found in expands] == [2, 0]


@pytest.mark.parametrize("device", DEVICES)
@emulator.needs_gcc
@torch.no_grad()
def test_the_cuda_kernel_in_a_compiled_model(device, monkeypatch):
    """On the CPU it is emulated. Its error is of the size that bf16 has without it."""
    model, ids = Logits("llama").bfloat16().to(device), IDS[:1, :3].to(device)
    unfused, launched = model(ids), []

    def kernel(x, layer, arch):
        launched.append(layer)
        if x.is_cuda:
            return stream.fused(x, layer, arch)
        with emulator.emulating():
            return stream.fused(x, layer, ARCHS["sm90"])

    for backend in (BACKENDS["direct"], BACKENDS["reference"]):
        offers = backend.kernel("fused_linear", None).offers
        monkeypatch.setitem(backend.kernels, "fused_linear", Kernel(offers, kernel))
    fused = torch.compile(model, backend="fp4pass", fullgraph=True, options={"fusions": "all"})(ids)
    exact = model.float()(ids)
    assert len(launched) == 4
    assert relative_error(fused, exact) < 1.5 * relative_error(unfused, exact)


@both_tracers
def test_recognised_layers_are_fused(tracer):
    formats = pytest.importorskip("torchao.prototype.mx_formats", reason="needs test-sources")
    from torchao.quantization import quantize_

    model = Logits("llama")
    model.model = tiny_model("llama", hidden_size=128).bfloat16()
    quantize_(model.model.model, formats.NVFP4WeightOnlyConfig())
    found = check(
        model, IDS[:1, :2], tracer=tracer, fusions="shared_input,activation,residual,norm"
    )
    assert launches(found) == ATTENTION + MLP


@torch.no_grad()
def test_what_is_fused_unasked():
    """Only what is compiled for a GPU and has a quantized layer."""
    model, ids = Logits("llama").bfloat16(), IDS[:1, :1]

    def fused(**options):
        return {
            name
            for e in fp4pass.explain(model, ids, **options).to_dict()["fused"]
            for name in e["fusions"]
        }

    assert {"shared_input", "norm", "attention"} <= fused(target="sm90")
    assert not fused() and not fused(target="sm90", fusions="none")
    assert not fp4pass.rewrite(torch.export.export(model, (ids,)), target="sm90")[1].to_dict()[
        "fused"
    ]
    model.model = tiny_model("llama").bfloat16()
    assert not fused(target="sm90") and "attention" in fused(target="sm90", fusions="all")
