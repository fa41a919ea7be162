"""The config and the model class of transformers that a checkpoint's `config.json` stands for."""

import contextlib
import copy
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from fp4pass.kernels.errors import Error

log = logging.getLogger("fp4pass")

# Limits on the counts in a config that transformers loops over, by the pattern of their key.
_LIMITS = {
    r"(n|num)_\w*(layers?|blocks)|(en|de)coder_layers|depth": 1024,
    r"(\w+_)?(n|num)_\w*experts": 16384,
    r"num_labels": 1 << 20,
}
# Keys that transformers must not see. We handle quantization, and the others would let an
# untrusted config choose code, files or a parallel plan.
_DROPPED = re.compile(
    r"(quantization|compression|fusion)_config|auto_map|transformers_weights"
    r"|_.*|(attn|experts)_implementation|base_model_\w+_plan",
    re.IGNORECASE,
)
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


@dataclass(frozen=True)
class Wanted:
    """What a caller asks for in place of the checkpoint's own model."""

    model_class: Any = None  # a model's class, or an auto class
    config: PreTrainedConfig | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def may_be_a_part(self) -> bool:
        """Whether the model may lack whole modules of the checkpoint, such as its last layers."""
        changes = self.overrides.keys() - _IMPLEMENTATIONS
        return self.model_class is not None or self.config is not None or bool(changes)


def config_of(fields: Mapping[str, Any], method: str) -> PreTrainedConfig:
    clean = _sanitised(fields)
    kind = _config_class(clean, method)
    clean["model_type"] = kind.model_type
    with building(kind.model_type):
        return kind.from_dict(clean)


def _config_class(fields: Mapping[str, Any], method: str) -> type[PreTrainedConfig]:
    """That of `model_type`; if transformers lacks it, that of a class in `architectures`."""
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        raise Error("config.json has no model_type")
    if (model_type := model_type.strip().lower()) in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    if kind := named_config(fields):
        log.warning(
            "fp4pass: reading model_type %r as %s, which is that of its class",
            model_type,
            kind.model_type,
        )
        return kind
    raise Error(
        f"this {method} checkpoint has model_type {model_type!r:.80}, which transformers "
        f"{transformers.__version__} does not know; a newer one may. "
        "Code that comes with a checkpoint is never run"
    )


def named_config(fields: Mapping[str, Any]) -> type[PreTrainedConfig] | None:
    return next((cls.config_class for cls in _named(fields.get("architectures"))), None)


def takes(config: PreTrainedConfig, key: str) -> bool:
    """Whether `key` is a setting of the config, or of its language model."""
    values = (getattr(part, key, takes) for part in (config, config.get_text_config()))
    return key in _IMPLEMENTATIONS or not all(map(callable, values))


def resolve(config: PreTrainedConfig, wanted: Wanted) -> tuple[Any, Any]:
    """The model's class, and a config for it that declares no quantization."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    asked = wanted.model_class
    model_class = _own_class(config) if asked is None else _wanted_class(config, asked)
    for key, value in wanted.overrides.items():
        if key in _IMPLEMENTATIONS:
            setattr(config, f"_{key}", value)
        else:
            for part in (config, config.get_text_config()):
                if hasattr(part, key):
                    setattr(part, key, value)
    if model_class.config_class is config.sub_configs.get("text_config"):
        whole, config = config, config.get_text_config()
        config.dtype = whole.dtype or config.dtype
    # Some families derive the count from a list or a string.
    _check_limit("num_hidden_layers", getattr(config.get_text_config(), "num_hidden_layers", 0))
    return model_class, config


@contextlib.contextmanager
def building(model_type: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # a bad value can surface as any exception
        raise Error(
            f"transformers cannot build a {model_type} model from config.json: "
            f"{type(error).__name__}: {' '.join(str(error).split())}"
        ) from error


def _sanitised(fields: Mapping[str, Any]) -> dict[str, Any]:
    clean = {}
    for key, value in fields.items():
        _check_limit(key, value)
        if not _DROPPED.fullmatch(key):
            clean[key] = _sanitised(value) if isinstance(value, dict) else value
    return clean


def _check_limit(key: str, value: object) -> None:
    counts = value if isinstance(value, list) else [value]
    for pattern, limit in _LIMITS.items():
        applies = len(key) < 100 and re.fullmatch(pattern, key)
        if applies and any(isinstance(n, int | float) and n > limit for n in counts):
            raise Error(f"config.json has {key}={value!r:.80}, over the limit of {limit}")


def _named(architectures: object) -> list[Any]:
    names = architectures if isinstance(architectures, list) else []
    found = (getattr(transformers, name, None) for name in names if isinstance(name, str))
    return [cls for cls in found if _is_model(cls) and getattr(cls, "config_class", None)]


def _is_model(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, PreTrainedModel)


def _wanted_class(config: Any, wanted: Any) -> Any:
    found: Any
    if _is_model(wanted):
        kinds = (type(config), config.sub_configs.get("text_config"))
        found = wanted if wanted.config_class in kinds else None
    elif hasattr(wanted, "_model_mapping"):
        found = wanted._model_mapping.get(type(config), None)
    else:
        raise Error(f"model_class must be a model or auto class of transformers, not {wanted!r}")
    if found is None:
        raise Error(f"{wanted.__name__} cannot hold a {config.model_type} model")
    return found[0] if isinstance(found, tuple) else found


def _own_class(config: Any) -> Any:
    """The class that the config names, or its text model if that knows to skip the vision tower.

    If the name is not one of transformers', this is the class that generates text.
    """
    classes = [cls for cls in _named(config.architectures) if cls.config_class is type(config)]
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal is not None:
        skips_vision = any("vis" in key for key in causal._keys_to_ignore_on_load_unexpected or ())
        prefer = skips_vision and all(cls.can_generate() for cls in classes)
        classes.insert(0 if prefer else len(classes), causal)
    for mapping in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    ):
        if not classes and type(config) in mapping:
            classes.append(mapping[type(config)])
    if not classes:
        raise Error(
            f"transformers has no {config.model_type} model for architectures="
            f"{config.architectures!r:.200}; give load a model_class"
        )
    return classes[0]
