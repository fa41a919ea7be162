"""`routing`: from a router's logits [T, E] to the weights and the ids of each token's experts.

    scores = softmax(logits)   or   sigmoid(logits)
    ids = the top_k of scores + bias, among the groups whose two best have the largest sums
    weights = scale * scores[ids] / (sum of scores[ids] + eps)

The bias, the groups and the division are optional. A softmax after the top-k is the same as one
before it with the division. Ids come best first, NaN is the largest, and ties go to the lower id.

Without a bias or groups the logits themselves are ranked. That is an order of the scores too, and
tells apart those that rounding or underflow has made equal.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp4pass import samples
from fp4pass.kernels.errors import Error
from fp4pass.kernels.moe import Router
from fp4pass.lowering.problem import Sizes
from fp4pass.ops.op import FusedOp, Sample
from fp4pass.ops.operands import DTYPES, check_device


def definition(logits: Tensor, bias: Tensor | None, router: Router) -> tuple[Tensor, Tensor]:
    ranked = logits.float().contiguous()
    scores = ranked.softmax(-1) if router.scoring == "softmax" else ranked.sigmoid()
    if bias is not None or router.groups > 1:
        ranked = scores if bias is None else scores + bias.float()
    if router.groups > 1:
        grouped = ranked.unflatten(1, (router.groups, -1))
        best = _largest(grouped.topk(2).values.sum(-1), router.top_groups)
        others = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
        ranked = grouped.masked_fill(others[..., None], router.masked).flatten(1)
    ids = _largest(ranked, router.top_k)
    weights = scores.gather(1, ids)
    if router.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + router.eps)
    return (weights * router.scale).to(router.dtype), ids


def _largest(values: Tensor, count: int) -> Tensor:
    """Their indices. Unlike `topk`, a stable sort settles ties."""
    order = values.argsort(dim=-1, descending=True, stable=True)
    return order[:, :count].clone(memory_format=torch.contiguous_format)


def problem(dtype: torch.dtype, experts: int, router: Router) -> Sizes:
    return Sizes.of(OP.name, dtype, experts=experts, picks=router.top_k, groups=router.groups)


def _parse(logits: Tensor, bias: Tensor | None, *settings: Any) -> Router:
    router = Router(*settings)
    check_device(logits, [bias])
    if logits.dim() != 2 or not {logits.dtype, router.dtype} <= set(DTYPES):
        raise Error(
            "routing takes logits [T, E] and gives weights, both floats of up to 32 bits, "
            f"not {logits.dtype} {list(logits.shape)} and {router.dtype}"
        )
    experts = logits.shape[1]
    if not 1 <= router.top_k <= experts:
        raise Error(f"cannot pick {router.top_k} of {experts} experts")
    if bias is not None and (bias.shape != (experts,) or bias.dtype not in DTYPES):
        raise Error(f"{experts} experts cannot have a bias of {bias.dtype} {list(bias.shape)}")
    is_plain = bias is None and router.groups == 1
    if router.scoring != "sigmoid" and not (router.scoring == "softmax" and is_plain):
        raise Error(f"scoring is sigmoid, or softmax with no bias or groups, not {router.scoring}")
    if (
        not 1 <= router.top_groups <= router.groups <= max(1, experts // 2)
        or experts % router.groups
    ):
        raise Error(
            f"cannot pick {router.top_groups} of {router.groups} equal groups of {experts} experts"
        )
    return router


def _empty(logits: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    router = _parse(logits, *operands)
    weights = logits.new_empty((logits.shape[0], router.top_k), dtype=router.dtype)
    return weights, weights.new_empty(weights.shape, dtype=torch.int64)


def _adapt(kernel: Callable[..., Any], logits: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    return kernel(logits, bias, _parse(logits, bias, *settings))


def _samples(device: torch.device, dtype: torch.dtype) -> Iterator[Sample]:
    """Softmax with and without the division, and sigmoid with groups. Many logits are equal."""
    grouped = Router(8, "sigmoid", torch.float32, True, 1e-20, 2.5, 8, 4, -torch.inf)
    for experts, router, bias in (
        (256, Router(8, "softmax", dtype, normalize=True), None),
        (60, Router(4, "softmax", dtype), None),
        (256, grouped, torch.randn(256, device=device) / 10),
    ):
        logits = (torch.randn(t, experts, device=device).mul(8).round() / 8 for t in (1, 7))
        calls = [(x.to(dtype), bias, *router) for x in logits]
        yield Sample(problem(dtype, experts, router), calls)


OP = FusedOp(
    name="routing",
    operands="Tensor logits, Tensor? bias, int top_k, str scoring, ScalarType dtype, "
    "bool normalize, float eps, float scale, int groups, int top_groups, float masked",
    result="(Tensor, Tensor)",
    definition=definition,
    empty=_empty,
    adapt=_adapt,
    samples=_samples,
    tolerance=lambda offer: samples.ROUNDING_BOUND,
)
