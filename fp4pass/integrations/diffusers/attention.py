"""Refuses `fuse_qkv_projections`, which would join packed codes and leave out their scales."""

import functools
from typing import Any

from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention
from torch import nn

from fp4pass.kernels.errors import Error
from fp4pass.state import QuantLayer


def _guard(kind: Any) -> None:
    """Wrap `fuse_projections` in a class and in its subclasses, some of which have their own."""
    for subclass in kind.__subclasses__():
        _guard(subclass)
    if (theirs := vars(kind).get("fuse_projections")) is None:
        return

    @functools.wraps(theirs)
    def fuse_projections(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, QuantLayer) for module in self.modules()):
            raise Error(
                "fuse_qkv_projections cannot join packed layers, each of which has scales of its "
                "own; leave it out, or call it before fp4pass.quantize"
            )
        return theirs(self, *args, **kwargs)

    kind.fuse_projections = fuse_projections


_guard(Attention)
_guard(AttentionModuleMixin)
AttentionModuleMixin.__init_subclass__ = classmethod(_guard)  # most models are imported later
