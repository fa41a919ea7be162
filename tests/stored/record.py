"""Records what users store, as the importable fp4pass writes it: `python -m tests.stored.record DIR`.

Run it on a release, into a folder named after its commit. Never record into an old folder again.
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fp4pass
from fp4pass import samples
from fp4pass.parallel.collectives import Link
from fp4pass.parallel.cuts import Cut
from tests.support import checkpoints

FORMATS = ("nvfp4", "mxfp4", "mxfp8", "fp8_tensor", "fp8_channel", "fp8_block")


def linear(format, **declared):
    weight = samples.random_weight(format, 32, 32, **declared)
    return fp4pass.QuantLinear(weight, torch.randn(32).bfloat16())


def layers():
    """Every format, and experts."""
    named = {format: linear(format) for format in FORMATS}
    return nn.ModuleDict({**named, "experts": samples.random_experts("nvfp4", 2, 32, 32)})


def run_layers(layers, x, ids, weights):
    return torch.stack([*(layers[f](x) for f in FORMATS), layers["experts"](x, ids, weights)])


class Block(nn.Module):
    """Something for every op that a program can hold."""

    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = (
            nn.RMSNorm(32, 1e-6).bfloat16(),
            linear("nvfp4"),
            linear("nvfp4"),
        )
        self.plain, self.fp8 = linear("mxfp4"), linear("fp8_channel", input_scheme="fp8_token")
        self.experts = samples.random_experts("mxfp4", 2, 32, 32)
        self.register_buffer("codes", torch.randn(32, 32).to(torch.float8_e4m3fn))
        self.register_buffer("scale", torch.tensor(0.1))

    def forward(self, x, ids, weights, cache):
        h = self.norm(x)
        h = self.fp8(self.plain(F.silu(self.gate(h)) * self.up(h)))
        given = x.to(torch.float8_e4m3fn)  # by no scheme, so it is decoded again
        h = h + torch._scaled_mm(given, self.codes.T, self.scale, self.scale, out_dtype=x.dtype)
        query = self.experts(h, ids, weights).view(2, 2, 1, 16)
        return F.scaled_dot_product_attention(query, cache, cache)


def record_state(folder, inputs):
    model = layers()
    expected = run_layers(model, *inputs)
    torch.save(model.state_dict(), folder / "state.pt")
    fp4pass.prepack(model["nvfp4"], target="sm80", allowed_backends="marlin", assume_installed=True)
    model["nvfp4"].preferences = "activations=16bit"
    model["weight"] = nn.Identity()
    model["weight"].held = samples.random_weight("nvfp4", 16, 16)
    # With one part, this link adds no hook that needs other processes.
    Link(Cut("N", (range(32),), paired=True), 0, "0").attach(model["mxfp4"])
    torch.save(model, folder / "layers.pt")
    return expected


def record_model(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "hidden_act": "gelu_10"}
    with tempfile.TemporaryDirectory() as source:
        checkpoints.write(Path(source), family="mixtral", **sizes)
        model = fp4pass.load(source, "cpu", torch.float32)
    model.name_or_path = model.config.name_or_path = "tiny"
    torch.save(model, folder / "model.pt")
    return checkpoints.logits(model)


def record_programs(folder, inputs):
    canonical = torch.export.export(Block(), inputs)
    rewrites = {
        "lowered": {"activations": "checkpoint"},
        "fused": {"activations": "checkpoint", "fusions": "all"},
        "fused_sm90": {"fusions": "all", "target": "sm90", "assume_installed": True},
    }
    programs = {name: fp4pass.rewrite(canonical, **given)[0] for name, given in rewrites.items()}
    programs["canonical"] = canonical
    for name, program in programs.items():
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which has this machine's paths
        torch.export.save(program, folder / f"{name}.pt2")
    programs["fused_sm90"] = fp4pass.rewrite(canonical, fusions="all")[0]  # the same, on the CPU
    return {name: program.module()(*inputs) for name, program in programs.items()}


@torch.no_grad()
def record(folder):
    torch.manual_seed(0)
    folder.mkdir()
    inputs = torch.randn(2, 32).bfloat16(), *samples.random_routing(2, 2, 2)
    cache = torch.randn(2, 2, 5, 16).bfloat16()
    results = {"layers": record_state(folder, inputs), "model": record_model(folder)}
    results |= record_programs(folder, (*inputs, cache))
    torch.save({"inputs": (*inputs, cache), **results}, folder / "expected.pt")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
