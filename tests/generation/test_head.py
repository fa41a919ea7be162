"""The final norm and the head as one graph."""

import pytest
import torch
from torch import nn

import fp4pass
from fp4pass.generation.head import Head, head_forward
from fp4pass.graph.nodes import op_name
from tests.support.checkpoints import tiny_model


def test_a_decode_step_ends_in_one_fused_launch(graphs):
    model, prompt = fp4pass.quantize(tiny_model("qwen3"), "nvfp4"), [3, 1, 4, 1, 5]
    expected = list(fp4pass.Decoder(model, 32, compile=False).generate(prompt, 8))
    decoder = fp4pass.Decoder(model, 32, fusions="all", allowed_backends=["reference"])
    assert list(decoder.generate(prompt, 8)) == expected
    calls = [op_name(node) for node in graphs[-1].graph.nodes if node.op.startswith("call")]
    assert calls == ["to", "fp4pass::fused_linear", "getitem"]  # the cast is from float32 to itself


class Ending(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.norm, self.head, self.between = nn.RMSNorm(8), nn.Linear(8, 5), between

    def get_output_embeddings(self):
        return self.head

    def forward(self, x):
        return self.head(self.between(self, self.norm(x)))


@pytest.mark.parametrize(
    ("between", "is_joined"),
    [
        pytest.param(lambda m, h: h[:, -1:], True, id="the only token"),
        pytest.param(lambda m, h: h / 3, False, id="scaled"),
        pytest.param(lambda m, h: h.div_(3), False, id="scaled in place"),
        pytest.param(lambda m, h: h[:1], False, id="a part"),
        pytest.param(lambda m, h: m.norm(h + 1), False, id="the norm twice"),
    ],
)
@torch.no_grad()
def test_the_norm_waits_only_if_nothing_lies_between(between, is_joined):
    model, head, x = Ending(between), Head(), torch.randn(2, 1, 8)
    with head.joining(model):
        expected = model(x)
    head.code = head_forward
    assert head.is_joined == is_joined and torch.equal(model(x), expected)
