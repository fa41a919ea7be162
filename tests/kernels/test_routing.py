"""The routing kernel against the op's definition, and that against the formula."""

import pytest
import torch

from fp4pass.kernels.launchers.routing import route
from fp4pass.kernels.moe import Router
from fp4pass.ops.routing import definition
from tests.support.moe import each_place, launch
from tests.support.under_test import to_device

FLOAT, INF, NAN = torch.float32, torch.inf, torch.nan
# Each has its experts, whether its logits are float32, its bias's type, and its settings.
ROUTERS = {
    "qwen": (256, False, None, Router(8, "softmax", None, True)),
    "plain softmax": (60, False, None, Router(6, "softmax", FLOAT, scale=16.0)),
    "softmax with an eps": (1024, True, None, Router(32, "softmax", None, True, 0.25)),
    "plain sigmoid": (5, False, None, Router(5, "sigmoid", None)),
    "glm": (160, True, torch.bfloat16, Router(8, "sigmoid", FLOAT, True, 1e-20, 2.5)),
    "deepseek": (256, True, FLOAT, Router(8, "sigmoid", FLOAT, True, 1e-20, 2.5, 8, 4, -INF)),
    "odd groups": (72, False, FLOAT, Router(7, "sigmoid", None, True, 0.0, 1.0, 3, 2, 0.0)),
    "more picks than kept": (8, True, None, Router(3, "sigmoid", FLOAT, False, 0, 1, 4, 1, -INF)),
}


def hard_logits(experts):
    """Random rows, rows with many ties, and rows that are not finite or underflow."""
    logits = 2 * torch.randn(23, experts + 3)[:, 1:-2]
    logits[4:10] = logits[4:10].round().clamp(0, 2)
    logits[10], logits[11], logits[12], logits[13] = 0.5, -INF, INF, NAN
    logits[14] = torch.tensor([-0.0, 0.0]).repeat(experts)[:experts]
    logits[15, -1], logits[16, 1::2], logits[17, 3], logits[18, 1:] = NAN, -NAN, INF, -INF
    logits[19, 2] = 3000
    logits[20] = -logits[20].abs() - 200
    return logits


@each_place
@pytest.mark.parametrize("name", ROUTERS)
def test_the_kernel_matches_the_definition(name, device, dtype):
    experts, is_wide, bias_dtype, router = ROUTERS[name]
    router, logits = router._replace(dtype=router.dtype or dtype), hard_logits(experts)
    logits = logits if is_wide else logits.to(dtype)
    # Few values, so that the sums tie too.
    bias = bias_dtype and (torch.randint(-3, 2, (experts,)) * 0.37).to(bias_dtype)
    weights, ids = launch(route, device, logits, bias, router)
    # A sigmoid's last bit differs between devices, and can decide between two sums.
    operands = to_device((logits, bias), "cpu" if bias is None else device)
    expected = definition(*operands, router._replace(dtype=FLOAT))
    expected_weights, expected_ids = to_device(expected, "cpu")
    assert torch.equal(ids, expected_ids) and weights.dtype == router.dtype
    assert all(len(set(row) & set(range(experts))) == router.top_k for row in ids.tolist())
    rounding = max(torch.finfo(router.dtype).eps / 2, 2e-6)
    torch.testing.assert_close(
        weights.float(), expected_weights, rtol=1.01 * rounding, atol=6e-8, equal_nan=True
    )


def test_no_tokens():
    weights, ids = launch(route, "cpu", torch.empty(0, 8), None, Router(2, "softmax", FLOAT))
    assert weights.shape == ids.shape == (0, 2)


def picks(logits, router, bias=None):
    weights, ids = definition(torch.tensor([logits]), bias and torch.tensor(bias), router)
    return ids[0].tolist(), weights[0].tolist()


def test_ties_go_to_the_lower_id():
    assert picks([1.0, 2, 1, 2, 1], Router(3, "softmax", FLOAT))[0] == [1, 3, 0]
    assert picks([-0.0, 0.0, -0.0], Router(2, "softmax", FLOAT, True)) == ([0, 1], [0.5, 0.5])
    grouped = Router(2, "sigmoid", FLOAT, groups=3, top_groups=1, masked=-INF)
    assert picks([0.0, 0, 1, 2, 2, 1], grouped)[0] == [3, 2]


def test_scores_that_underflow_are_told_apart_by_their_logits():
    assert picks([-300.0, -200, 0, -250], Router(2, "softmax", FLOAT)) == ([2, 1], [1, 0])


def test_nan_is_the_largest_unless_its_group_is_masked():
    assert picks([1.0, INF, NAN, 2], Router(2, "sigmoid", FLOAT))[0] == [2, 1]
    grouped = Router(3, "sigmoid", FLOAT, groups=2, top_groups=1, masked=-INF)
    assert picks([0.0, NAN, 1, NAN], grouped)[0] == [1, 0, 2]


def test_the_bias_changes_the_picks_and_not_the_weights():
    router = Router(1, "sigmoid", FLOAT, scale=3.0)
    assert picks([0.0, 1.0], router, bias=[1.0, 0.0]) == ([0], [1.5])
