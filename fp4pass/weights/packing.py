"""`prepack`: convert weights once to the layout that their backends want."""

from typing import Any, TypeVar

import torch
from torch import nn

from fp4pass.integrations import linear_attention
from fp4pass.kernels.errors import Error
from fp4pass.options import Options
from fp4pass.preferences import Preferences
from fp4pass.state import QuantLayer

Model = TypeVar("Model", bound=nn.Module)


def prepack(model: Model, **options: Any) -> Model:
    """Convert each quantized layer's weights, in place, for the kernels that `options` lead to.

    The layers keep the options that steer the choice, for eager calls and for compiling.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"prepack takes a module, not {type(model).__name__}")
    parsed, decisions = Options.parse(options), []
    parsed.warn_unused("prepack", fuses=False)
    dtypes = {p.dtype for p in model.parameters()} & {torch.bfloat16, torch.float16}
    for name, layer in model.named_modules():  # decide all first, so that an error changes nothing
        if isinstance(layer, QuantLayer):
            preferences = parsed.preferences.over(Preferences.decode(layer.preferences))
            target = parsed.target(layer.projections()[0].data.device)
            half = dtypes == {torch.float16} or not (dtypes or target.arch.has("bf16"))
            dtype = torch.float16 if half else torch.bfloat16
            try:
                decisions.append(
                    (layer, preferences, preferences.layout(layer.problems(dtype), target))
                )
            except Error as error:
                raise Error(f"{name or type(layer).__name__}: {error}") from None
    for layer, preferences, layout in decisions:
        layer.preferences = preferences.encode()
        layer.set_layout(layout)
    linear_attention.bind(model)
    return model
