"""Forward hooks that add the all-reduce or all-gather to a layer that is split over ranks.

They leave each layer its name and its class, and Dynamo traces them into the graph.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp4pass import torch_private
from fp4pass.kernels.errors import Error
from fp4pass.modules import QuantExperts
from fp4pass.parallel.cuts import Cut

_ATTRIBUTE = "fp4pass_link"


class Link:
    """The hooks that join one rank's part of a layer to the others.

    `group` names the process group.
    """

    def __init__(self, cut: Cut, rank: int, group: str) -> None:
        self.axis, self.paired, self.group = cut.axis, cut.paired, group
        self.start, self.stop = cut.parts[rank].start, cut.parts[rank].stop
        self.sizes = tuple(map(len, cut.parts))
        self.handles: list[Any] = []

    def attach(self, module: nn.Module) -> None:
        setattr(module, _ATTRIBUTE, self)
        self.handles = []
        if self.axis == "E":
            self.handles.append(module.register_forward_pre_hook(self._route))
        if self.axis == "K" and not self.paired:
            self.handles.append(module.register_forward_pre_hook(self._take))
        if self.axis != "N":
            self.handles.append(module.register_forward_hook(self._add))
        elif not self.paired:
            self.handles.append(module.register_forward_hook(self._gather))

    def _route(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, ids, weights = args
        ids = ids - self.start
        if isinstance(module, QuantExperts):  # which passes over the ids that it does not have
            return hidden, ids, weights
        held = ids.clamp(0, self.stop - self.start - 1)
        return hidden, held, weights * (held == ids)

    def _take(self, module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return args[0][..., self.start : self.stop].contiguous()

    def _add(self, module: nn.Module, args: Any, out: Tensor) -> Tensor:
        return torch_private.all_reduce(_sendable(out), self.group)

    def _gather(self, module: nn.Module, args: Any, out: Tensor) -> Tensor:
        padded = F.pad(out, (0, max(self.sizes) - out.shape[-1]))
        each = torch_private.all_gather(_sendable(padded[None]), len(self.sizes), self.group)
        return torch.cat([each[rank, ..., :size] for rank, size in enumerate(self.sizes)], -1)


def _sendable(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        raise Error("a model that is split over ranks has no gradients; use torch.no_grad()")
    return tensor.contiguous()


def whole_size(module: nn.Module) -> int | None:
    """The length of the axis that this layer is cut on; None if it is not cut."""
    link: Link | None = getattr(module, _ATTRIBUTE, None)
    return None if link is None else sum(link.sizes)


@contextlib.contextmanager
def lifted(model: nn.Module) -> Iterator[None]:
    """Remove the hooks for a block of code, then attach them to the layers with the same names."""
    links = {n: getattr(m, _ATTRIBUTE) for n, m in model.named_modules() if hasattr(m, _ATTRIBUTE)}
    for link in links.values():
        for handle in link.handles:
            handle.remove()
    try:
        yield
    finally:
        for name, link in links.items():
            link.attach(model.get_submodule(name))
