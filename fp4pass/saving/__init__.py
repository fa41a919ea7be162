"""From a model with packed layers to a compressed-tensors checkpoint.

    joined      the linear layers that serving engines run as one
    names       what a model's layers are called on disk
    compressed  compressed-tensors' tensors and config for packed layers
    folder      writes the shards, and replaces an earlier save only when all are written
    model       `save_pretrained`
    diffusion   the same for a diffusers model, in a format of our own

A library's own `save_pretrained` would write codes that it reads back as values. No hook reaches a
model from a part of it that was quantized, so `install` wraps the method on the base class.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fp4pass import imports
from fp4pass.kernels.errors import Error
from fp4pass.parallel import collectives
from fp4pass.state import PackedWeight

# The module and name of each base class that can save a model.
_BASES = (
    ("transformers.modeling_utils", "PreTrainedModel"),
    ("diffusers.models.modeling_utils", "ModelMixin"),
    ("huggingface_hub.hub_mixin", "PyTorchModelHubMixin"),
)


def install() -> None:
    """Take over `save_pretrained` for packed models, in each library as it is imported."""
    for module, name in _BASES:
        imports.after(module, functools.partial(_take_over, module, name))


def _take_over(module: str, name: str) -> None:
    base = getattr(sys.modules[module], name)
    if not hasattr(base.save_pretrained, "knows_packed_layers"):
        base.save_pretrained = _wrap(base.save_pretrained, module.partition(".")[0])


def _wrap(theirs: Callable[..., Any], library: str) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        modules = dict(self.named_modules()) if isinstance(self, nn.Module) else {}
        if any(collectives.whole_size(module) for module in modules.values()):
            raise Error("save_pretrained cannot write one rank's part of a model; load it whole")
        packed = [name for name, module in modules.items() if isinstance(module, PackedWeight)]
        # Of a model with an adapter, transformers saves only the adapter.
        if not packed or (library == "transformers" and self._hf_peft_config_loaded):
            return theirs(self, *args, **kwargs)
        if library == "huggingface_hub":
            raise Error(
                f"save_pretrained cannot write this {type(self).__name__}: {packed[0]} is packed, "
                f"and {library} would read it back without its scales. Save its state_dict(), and "
                "load that into a model that is quantized the same way"
            )

        from fp4pass.saving import diffusion, model

        given = inspect.signature(theirs).bind(self, *args, **kwargs).arguments
        save = model.save if library == "transformers" else diffusion.save
        return save(given.pop("self"), **given.pop("kwargs", {}), **given)

    save_pretrained.knows_packed_layers = True  # type: ignore[attr-defined]
    return save_pretrained
