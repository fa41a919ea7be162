"""Prepares other libraries for packed layers once they are in use, without importing them."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@functools.cache
def prepare_libraries() -> None:
    """Called when the first packed layer is made. These modules build on the layers."""
    import_after("peft", "fp4pass.integrations.peft.wrappers")
    import_after("diffusers", "fp4pass.integrations.diffusers")
    importlib.import_module("fp4pass.saving").install()


@functools.cache
def import_after(library: str, integration: str) -> None:
    after(library, lambda: importlib.import_module(integration))


def after(library: str, action: Callable[[], object]) -> None:
    """Call `action` now if `library` is imported already, and otherwise when it is."""
    if sys.modules.get(library):
        action()
    else:
        sys.meta_path.insert(0, _Finder(library, action))


class _Finder:
    """Finds a library as the other finders do, and gives it a `_Loader`."""

    def __init__(self, library: str, action: Callable[[], object]) -> None:
        self._library, self._action = library, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._library:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._action)
        return spec


class _Loader(Loader):
    def __init__(self, loader: Loader, action: Callable[[], object]) -> None:
        self._loader, self._action = loader, action

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action()
