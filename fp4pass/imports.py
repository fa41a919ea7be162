"""Imports an integration once its library is in use, without importing the library for it."""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@functools.cache
def import_after(library: str, integration: str) -> None:
    """Import `integration` now if `library` is imported already, and otherwise when it is."""
    if sys.modules.get(library):
        importlib.import_module(integration)
    else:
        sys.meta_path.insert(0, _Finder(library, integration))


class _Finder:
    """Finds a library as the other finders do, and gives it a `_Loader`."""

    def __init__(self, library: str, integration: str) -> None:
        self._library, self._integration = library, integration

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._library:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._integration)
        return spec


class _Loader(Loader):
    def __init__(self, loader: Loader, integration: str) -> None:
        self._loader, self._integration = loader, integration

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        importlib.import_module(self._integration)
