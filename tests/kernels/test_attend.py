"""Attention for one position, on a GPU or in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from fp4pass.kernels.triton import attention
from tests.support.helpers import relative_error
from tests.support.under_test import INTERPRETING, halves

pytestmark = [] if INTERPRETING else pytest.mark.gpu
DEVICE = "cpu" if INTERPRETING else "cuda"


@pytest.fixture(params=[torch.float16] if INTERPRETING else [torch.float16, torch.bfloat16])
def dtype(request, monkeypatch):
    if INTERPRETING:
        monkeypatch.setattr(attention, "multiprocessors", lambda device: 4)
    return request.param


def attended(query, keys, values, mask, dtype):
    operands = (t.to(DEVICE, dtype) for t in (query, keys, values))
    return attention.attend(*operands, None if mask is None else mask.to(DEVICE), 0.3).cpu()


def exact(query, keys, values, mask):
    return F.scaled_dot_product_attention(query, keys, values, mask, scale=0.3, enable_gqa=True)


@pytest.mark.parametrize(
    ("group", "length", "width"),
    [(1, 1, 8), (3, 700, 80), (20, 70, 256), (4, 300 if INTERPRETING else 9000, 128)],
)
def test_matches_torch(group, length, width, dtype):
    """The weights and the result are each rounded once. The keys are stored by position."""
    query, values = halves(2, 2 * group, 1, width), halves(2, 2, length, width)
    keys = halves(2, length, 2, width).transpose(1, 2)
    for mask in (None, torch.rand(2, 1, 1, length) < 0.5 + 1 / length):
        actual = attended(query, keys, values, mask, dtype)
        assert relative_error(actual, exact(query, keys, values, mask)) < torch.finfo(dtype).eps


def test_what_is_hidden_is_not_read(dtype):
    query, keys, values = halves(2, 4, 1, 16), halves(2, 2, 400, 16), halves(2, 2, 400, 16)
    mask = torch.zeros(2, 1, 1, 400, dtype=torch.bool)
    mask[0, ..., 330:335] = True
    expected = exact(query, keys, values, mask)
    keys, values = (t.masked_fill(~mask.mT, torch.nan) for t in (keys, values))
    actual = attended(query, keys, values, mask, dtype)
    assert relative_error(actual, expected) < torch.finfo(dtype).eps
    assert not actual[1].any()


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_from_zero(sign, dtype):
    query, values = torch.full((1, 1, 1, 16), 64.0), halves(1, 1, 200, 16)
    keys = sign * (100 + torch.arange(200.0) % 128)[:, None].expand(1, 1, -1, 16)
    actual = attended(query, keys, values, None, dtype)
    assert relative_error(actual, exact(query, keys, values, None)) < torch.finfo(dtype).eps
