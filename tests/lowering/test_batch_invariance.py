"""With `batch_invariant`, a token's result does not depend on its batch (vLLM PR 36488)."""

import pytest
import torch

import fp4pass
from tests.support.helpers import random_experts, random_routing, random_weight, relative_error

BACKENDS = [
    pytest.param("cpu", "reference", marks=pytest.mark.quick),
    pytest.param("cuda", "direct", marks=pytest.mark.gpu),
    pytest.param("cuda", "triton", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
@pytest.mark.parametrize("op", ["linear", "experts"])
def test_a_token_alone_and_among_others(op, device, backend):
    size = 512 if device == "cuda" else 128
    inputs = [
        torch.randn(513, size, device=device).to(
            torch.bfloat16 if device == "cuda" else torch.float32
        )
    ]
    if op == "linear":
        layer = fp4pass.QuantLinear(random_weight("nvfp4", size, size, device=device))
    else:
        layer = random_experts("mxfp4", 8, size, size, device=device)
        inputs += random_routing(513, 8, 2, device)
    usual = layer(*inputs)
    whole = fp4pass.prepack(layer, batch_invariant=True, allowed_backends=[backend])(*inputs)
    assert relative_error(whole, usual) < 0.008
    for start, count in [(500, 1), (3, 1), (497, 7), (440, 64)]:
        rows = slice(start, start + count)
        assert torch.equal(layer(*(tensor[rows] for tensor in inputs)), whole[rows])


def test_the_plan_has_one_kernel_and_refuses_a_scale_taken_from_the_batch():
    layer, x = (
        fp4pass.QuantLinear(random_weight("nvfp4", 128, 128, input_scheme="nvfp4")),
        torch.zeros(2, 128).half(),
    )
    options = {"target": "sm120", "assume_installed": True, "batch_invariant": True}
    program, report = fp4pass.rewrite(torch.export.export(layer, (x,)), **options)
    assert "'1:direct/16bit@16'" in program.graph_module.code
    assert "rest of the batch" in report.to_dict()["layers"][0]["rejected"]["cutlass"]
    with pytest.raises(fp4pass.Error, match="no allowed backend"):
        fp4pass.explain(layer, x, activations="checkpoint", **options)
