"""The calls to torch's scaled matmuls, against its own shape checks. It takes no GPU."""

import pytest
import torch
import triton

from fp4pass.kernels.runtime.driver import Kernel
from fp4pass.lowering import layouts
from fp4pass.lowering.backends import cublas
from fp4pass.lowering.targets import ARCHS
from tests.support.helpers import projection, random_weight


# Not native MXFP4, for which that check counts bytes along K where it should count elements.
@pytest.mark.skipif(not torch.__version__.startswith("2.11"), reason="later ones check on the GPU")
@pytest.mark.parametrize(
    ("format", "scheme"),
    [("nvfp4", "nvfp4"), ("mxfp8", "mxfp8"), ("mxfp4", "fp8_token"), ("nvfp4", "fp8_token")],
)
def test_the_operands_pass_the_meta_kernel(format, scheme, monkeypatch):
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: None)
    monkeypatch.setattr(Kernel, "launch", lambda *args: None)
    weight = projection(random_weight(format, 256, 512, input_scale=0.01))
    (tiled,) = layouts.convert([weight], "tiled")
    mode = torch._subclasses.FakeTensorMode()

    def on_a_gpu(value):
        if not isinstance(value, torch.Tensor):
            return [on_a_gpu(v) for v in value] if isinstance(value, list) else value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")

    def scaled_mm(*args, real=torch.nn.functional.scaled_mm, **kwargs):
        with mode:
            out = real(*map(on_a_gpu, args), **kwargs)
        return torch.empty(out.shape, dtype=out.dtype)

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", scaled_mm)
    x = torch.zeros(200, 512, dtype=torch.bfloat16)
    assert cublas.linear(x, tiled, scheme, ARCHS["sm100"]).shape == (200, 256)
    if format == scheme:
        with pytest.raises(RuntimeError, match="scal"):
            cublas.linear(x, tiled._replace(scale=tiled.scale[:1]), scheme, ARCHS["sm100"])
