"""The model that a config describes, without weights, and the names of its parts on disk."""

import copy
import re
from collections.abc import Container, Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from fp4pass.kernels.errors import Error
from fp4pass.loading import experts
from fp4pass.loading.layers import is_layer
from fp4pass.loading.schemes import Declaration, Kind, Scheme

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
# Where a vision-language checkpoint may keep its language model.
_TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "model.")
_HEAD_NAMES = ("lm_head", "language_model.lm_head")


class Skeleton:
    def __init__(self, fields: Mapping[str, Any], declaration: Declaration) -> None:
        self.declaration = declaration
        self.model_class, self.config, self.model = _build(_sanitised(fields), declaration.method)
        self.modules: dict[str, nn.Module] = dict(self.model.named_modules(remove_duplicate=False))
        rules = get_model_conversion_mapping(self.model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._reversed = [rule.reverse_transform() for rule in reversed(self._renamings)]
        has_towers = any(name.endswith("language_model") for name in self.modules)
        self._text_prefixes = _TEXT_PREFIXES[:2] if has_towers else _TEXT_PREFIXES

    def layers(self) -> dict[str, nn.Module]:
        """The modules that a checkpoint may quantize."""
        return {name: module for name, module in self.modules.items() if is_layer(module)}

    def renamed(self, key: str) -> str:
        """What transformers calls a tensor of the checkpoint, before any merging or splitting."""
        for rule in self._renamings:
            key, _ = rule.rename_source_key(key)
        return key

    def converted(self, key: str) -> list[str]:
        """The parameters that transformers computes from tensor `key`; none if it loads as is."""
        renamed = self.renamed(key)
        for rule in self._converters:
            target, pattern = rule.rename_source_key(renamed)
            if pattern is not None:
                return [target.replace(rule.target_patterns[0], t) for t in rule.target_patterns]
        return []

    def locate(self, name: str, among: Container[str]) -> str | None:
        """Find `name` in `among`, with or without the prefix that base checkpoints lack."""
        prefix = f"{self.model.base_model_prefix}."
        return next(
            (n for n in (name, prefix + name, name.removeprefix(prefix)) if n in among), None
        )

    def scheme(self, name: str, role: str = "") -> Scheme | None:
        """What the config declares for a layer, or for one projection of a block of experts."""
        names = self._spellings(name)
        kind: Kind = "linear"
        if role:
            kind = "experts"
            leaves = [leaf for leaf, its_role in experts.ROLES.items() if its_role == role]
            names = [f"{block}.0.{leaf}" for block in names for leaf in leaves] + names
        elif self.modules[name] is self.model.get_output_embeddings():
            kind = "head"
        return self.declaration.scheme(names, kind)

    def _spellings(self, name: str) -> list[str]:
        """Every name that a config may use for a module."""
        on_disk = f"{name}.weight"
        for rule in self._reversed:
            on_disk, _ = rule.rename_source_key(on_disk)
        names = [on_disk.removesuffix(".weight"), name]
        for known in names[:2]:
            if prefix := next((p for p in self._text_prefixes if known.startswith(p)), None):
                names += [other + known.removeprefix(prefix) for other in _TEXT_PREFIXES]
        return list(dict.fromkeys([*names, *(_HEAD_NAMES if name in _HEAD_NAMES else ())]))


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


def _build(fields: dict[str, Any], method: str) -> tuple[Any, Any, Any]:
    """The model's class, its config, and an instance on the meta device."""
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        raise Error("config.json has no model_type")
    fields["model_type"] = model_type = model_type.strip().lower()
    if model_type not in transformers.CONFIG_MAPPING:
        raise Error(
            f"this {method} checkpoint has model_type {model_type!r:.80}, which transformers "
            f"{transformers.__version__} does not know; a newer one may. "
            "Code that comes with a checkpoint is never run"
        )
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(fields)
        model_class = _model_class(config)
        if model_class.config_class is config.sub_configs.get("text_config"):
            whole, config = config, config.get_text_config()
            config.dtype = whole.dtype or config.dtype
        # Some families derive the count from a list or a string.
        _check_limit("num_hidden_layers", getattr(config.get_text_config(), "num_hidden_layers", 0))
        with torch.device("meta"):
            return model_class, config, model_class(copy.deepcopy(config))
    except Error:
        raise
    except Exception as error:  # a bad value can surface as any exception
        raise Error(
            f"transformers cannot build a {model_type} model from config.json: "
            f"{type(error).__name__}: {' '.join(str(error).split())}"
        ) from error


def _model_class(config: Any) -> Any:
    """The class that the config names, or its text model if that knows to skip the vision tower."""
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    classes: list[Any] = [
        cls for cls in named if getattr(cls, "config_class", None) is type(config)
    ]
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal is not None:
        skips_vision = any("vis" in key for key in causal._keys_to_ignore_on_load_unexpected or ())
        prefer = skips_vision and all(cls.can_generate() for cls in classes)
        classes.insert(0 if prefer else len(classes), causal)
    if not classes:
        raise Error(
            f"transformers has no {config.model_type} model for architectures="
            f"{config.architectures!r:.200}"
        )
    return classes[0]
