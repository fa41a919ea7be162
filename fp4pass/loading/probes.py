"""Finds what a module with a `forward` of its own computes, by running a small copy of it."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass.loading import experts

_TOKENS = 5


def linear_groups(module: nn.Linear) -> int | None:
    """1 if this is a linear layer, G if it is one for each of G groups, and otherwise None."""
    if type(module).forward is nn.Linear.forward:
        return 1
    n, k = module.weight.shape
    others = module.state_dict().keys() - {"weight", "bias"}
    counts = {v for v in vars(module).values() if type(v) is int and 1 < v < min(n, 256)}
    for groups in [] if others else [1, *sorted(count for count in counts if n % count == 0)]:
        small = _miniature(module, {k: 8, n: 3 * groups, groups: groups})
        x = _values(_TOKENS, groups, small.weight.shape[1])
        out = torch.einsum("tgk,gnk->tgn", x, small.weight.unflatten(0, (groups, -1)))
        out = out if small.bias is None else out + small.bias.view(groups, -1)
        if _gives(out.squeeze(1), small, x.squeeze(1)):
            return groups
    return None


def is_batched(module: nn.Module) -> bool:
    """Whether experts take a row for each expert and token, rather than each token's choices."""
    return len(inspect.signature(module.forward).parameters) == 1


def are_experts(module: Any) -> bool:
    """Whether a module that `experts.described` guesses at computes what `QuantExperts` does."""
    stacks = experts.weights(experts.described(module))
    count, hidden, width = stacks["down"].shape
    if {stacks["gate"].shape, stacks["up"].shape} != {(count, width, hidden)}:
        return False
    small = _miniature(module, {count: 3, hidden: 10, width: 4, 2 * width: 8})
    described = experts.described(small)
    stacks, activation = experts.weights(described), experts.OwnActivation(described)
    count, hidden, _ = stacks["down"].shape
    x = _values(count, _TOKENS, hidden)
    x[0, 0] = 0
    x = x if is_batched(module) else x[:1].expand_as(x)
    each = activation(x @ stacks["gate"].mT, x @ stacks["up"].mT) @ stacks["down"].mT
    if is_batched(module):
        return not each[0, 0].any() and _gives(each.flatten(0, 1), small, x.flatten(0, 1))
    ids = torch.arange(count, device="cpu").expand(_TOKENS, count)
    weights = _values(_TOKENS, count)
    return _gives(torch.einsum("te,eth->th", weights, each), small, x[0], ids, weights)


def _miniature(module: nn.Module, sizes: Mapping[int, int]) -> Any:
    """A copy in float64 with random weights, in which each of `sizes` is replaced."""
    weights = {
        id(old): nn.Parameter(_values(*(sizes.get(size, size) for size in old.shape)), False)
        for name in ("weight", "bias", *experts.PARAMETERS)
        if (old := getattr(module, name, None)) is not None
    }
    small = copy.deepcopy(module, weights).eval()
    vars(small).update({k: sizes.get(v, v) for k, v in vars(small).items() if type(v) is int})
    return small


def _values(*shape: int) -> Tensor:
    """Random values, whose rows span several orders of magnitude so as to reach any clamp."""
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    return values * torch.logspace(-2, 3, values[..., 0].numel(), device="cpu").view(*shape[:-1], 1)


def _gives(expected: Tensor, function: Callable[..., Any], *inputs: Tensor) -> bool:
    try:
        actual = function(*(x.clone() for x in inputs))
    except (RuntimeError, TypeError, ValueError, IndexError):  # it takes other inputs
        return False
    alike = isinstance(actual, Tensor) and (actual.shape, actual.dtype) == (
        expected.shape,
        expected.dtype,
    )
    return alike and torch.allclose(actual, expected, rtol=1e-7, atol=0)
