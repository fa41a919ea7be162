"""Makes a model that is loaded without its vision or audio tower refuse that tower's inputs."""

import inspect
from typing import Any

from torch import nn

from fp4pass.kernels.errors import Error

_MEDIA = ("pixel_values", "image_features", "input_features", "input_values")


def guard(model: nn.Module) -> None:
    """A text model's `forward` takes any keyword, and would answer without looking."""
    if not any(name.startswith(_MEDIA) for name in inspect.signature(model.forward).parameters):
        model.register_forward_pre_hook(refuse_media, with_kwargs=True)


def refuse_media(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    for name, value in kwargs.items():
        if name.startswith(_MEDIA) and value is not None:
            raise Error(
                f"this {type(model).__name__} is the checkpoint's language model alone, and cannot "
                f"take {name}; load it with model_class=AutoModelForImageTextToText"
            )
