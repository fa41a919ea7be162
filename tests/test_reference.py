"""The reference is the oracle of exact comparisons, so only its input's values may matter."""

import pytest
import torch
from helpers import projection, random_weight

from fp4pass.kernels import reference
from fp4pass.kernels.operands import Fp8Input, Fused, Norm

pytestmark = pytest.mark.quick
K = 256


def quantized(x):
    return Fp8Input(x.to(torch.float8_e4m3fn), torch.tensor(0.3), "fp8_tensor", x.dtype)


OPS = {
    "linear": reference.linear,
    "rounded": lambda x, weight: reference.linear(x, weight, "fp8_tensor"),
    "fp8_linear": lambda x, weight: reference.fp8_linear(quantized(x), weight),
    "normed": lambda x, weight: reference.fused(x, Fused([weight], Norm(torch.ones(K), 1e-6)))[0],
}


@pytest.mark.parametrize("op", OPS)
def test_strides_change_no_bit(op):
    weight = projection(random_weight("fp8_tensor", 128, K))
    by_columns = torch.randn(K, 8).T  # float32, where no rounding hides the order of a sum
    assert torch.equal(OPS[op](by_columns, weight), OPS[op](by_columns.contiguous(), weight))
