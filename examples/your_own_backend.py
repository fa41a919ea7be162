"""Pin the pass's result with a golden graph, and run the pass inside a backend of your own."""

from collections import OrderedDict

import torch
from torch import nn

import fp4pass

model = nn.Sequential(OrderedDict(up=nn.Linear(256, 512, bias=False), act=nn.SiLU())).bfloat16()
fp4pass.quantize(model, "mxfp4")
x = torch.randn(1, 256).bfloat16()


def test_the_activation_is_fused_on_an_h100():
    """It only traces, so it needs no GPU."""
    assert fp4pass.explain(model, x, target="h100").graph == (
        "%0 = fused_linear(args_0, [up_weight], [up_weight_scale], [None], [None], mxfp4, "
        "None, 0.0, 0.0, silu, None, sm90, direct)\n"
        "%1 = getitem(%0, 0)\n"
        "return %1"
    )


def my_backend(graph_module, example_inputs):
    report = fp4pass.lower(graph_module, example_inputs)
    print(report.graph)
    return graph_module.forward  # or run more passes, and hand it to any compiler


with torch.no_grad():
    test_the_activation_is_fused_on_an_h100()
    assert torch.equal(torch.compile(model, backend=my_backend)(x), model(x))
