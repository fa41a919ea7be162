"""How a transformers model is handed its key/value cache."""

import inspect
from typing import Any


def cache_keyword(model: Any) -> str:
    """transformers has renamed it, and a model's **kwargs would swallow the name it lacks."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
