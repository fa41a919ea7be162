"""The model that a config describes, without weights, and the names of its parts on disk."""

import copy
import re
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn

from fp4pass.loading import architecture, experts, files, producers
from fp4pass.loading.architecture import Wanted
from fp4pass.loading.conversions import Conversion, Conversions
from fp4pass.loading.layers import is_layer, slots
from fp4pass.loading.schemes import Declaration, Kind, Scheme

# Where a vision-language checkpoint may keep its language model.
_TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "model.")
_HEAD_NAMES = ("lm_head", "language_model.lm_head")


def read_config(folder: files.Folder) -> tuple[Any, Declaration]:
    """A checkpoint's config as transformers has it, and what it declares to be quantized."""
    fields = folder.json(files.CONFIG)
    declaration = producers.declaration(fields, folder.json(files.MODELOPT_CONFIG))
    return architecture.config_of(fields, declaration.method), declaration


class Skeleton:
    def __init__(self, config: Any, declaration: Declaration, wanted: Wanted) -> None:
        self.declaration, self.wanted = declaration, wanted
        with architecture.building(config.model_type), torch.device("meta"):
            self.model_class, self.config = architecture.resolve(config, wanted)
            self.model: Any = self.model_class(copy.deepcopy(self.config))
        self.modules: dict[str, nn.Module] = dict(self.model.named_modules(remove_duplicate=False))
        self.state = self.model.state_dict()
        self.blocks = {name for name, module in self.modules.items() if experts.has_stacks(module)}
        self.conversions = Conversions(self.model)
        has_towers = any(name.endswith("language_model") for name in self.modules)
        self._text_prefixes = _TEXT_PREFIXES[:2] if has_towers else _TEXT_PREFIXES

    def layers(self) -> dict[str, nn.Module]:
        """The modules that a checkpoint may quantize."""
        return {name: module for name, module in self.modules.items() if is_layer(module)}

    def is_in_new_head(self, key: str) -> bool:
        """Whether a parameter is of a head that the caller puts on, such as a classifier."""
        is_other = self.model_class.__name__ not in (self.config.architectures or ())
        has_head = self.model.base_model is not self.model and not self.model.can_generate()
        is_outside = not key.startswith(f"{self.model.base_model_prefix}.")
        return self.wanted.model_class is not None and is_other and has_head and is_outside

    def conversion(self, key: str) -> Conversion | None:
        return self.conversions.of(self.conversions.renamed(key))

    def targets(self, key: str) -> list[str]:
        """The parameters that transformers fills from tensor `key`."""
        renamed = self.conversions.renamed(key)
        conversion = self.conversions.of(renamed)
        for keys in (conversion.targets if conversion else [renamed], [key]):
            if found := [name for k in keys if (name := self.locate(k, self.state))]:
                return found
        return []

    def locate(self, name: str, among: Container[str]) -> str | None:
        """Find `name` in `among`, with or without the prefix that base checkpoints lack."""
        prefix = f"{self.model.base_model_prefix}."
        return next(
            (n for n in (name, prefix + name, name.removeprefix(prefix)) if n in among), None
        )

    def schemes(
        self, name: str, paths: Mapping[str, str] | None = None
    ) -> dict[str, Scheme | None]:
        """What the config declares for each projection of a layer, by role.

        `paths` has their names on disk, where those are known.
        """
        module, names, paths = self.modules[name], self._spellings(name), paths or {}
        if isinstance(module, nn.Embedding):  # no config describes one
            return {"": None}
        if name not in self.blocks:
            kind: Kind = "head" if module is self.model.get_output_embeddings() else "linear"
            return {"": self.declaration.scheme([*names, *paths.values()], kind)}
        schemes = {}
        for role in slots(module):
            leaves = [leaf for leaf, its_role in experts.ROLES.items() if its_role == role]
            own = [f"{block}.0.{leaf}" for block in names for leaf in leaves] + names
            if path := paths.get(role) or paths.get(experts.JOINED):
                own += [path, re.sub(r"(\.[0-9]+)?\.\w+$", "", path)]
            schemes[role] = self.declaration.scheme(own, "experts")
        return schemes

    def _spellings(self, name: str) -> list[str]:
        """Every name that a config may use for a module."""
        names = [*self.conversions.on_disk(name), name]
        for known in list(names):
            if prefix := next((p for p in self._text_prefixes if known.startswith(p)), None):
                names += [other + known.removeprefix(prefix) for other in _TEXT_PREFIXES]
        return list(dict.fromkeys([*names, *(_HEAD_NAMES if name in _HEAD_NAMES else ())]))
