"""What a quantization config says about each layer, whichever producer wrote it.

The tensors decide which layers are quantized. Only the config says how activations are quantized,
and it is all that a plan can go by when there are no weights.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from fp4pass.kernels.errors import Error
from fp4pass.loading.patterns import Patterns
from fp4pass.loading.stored import Stored

T = TypeVar("T")
Kind = Literal["linear", "head", "experts"]
Tensors = Mapping[str, Stored]


class Unsupported(Error):
    """The config declares a scheme that fp4pass has no format for."""


@dataclass(frozen=True)
class Scheme:
    format: str
    input_scheme: str = "16bit"
    static: bool = False  # the input's scale is stored beside the weight


@dataclass(frozen=True)
class Declaration:
    """A parsed config."""

    method: str
    # Takes all of a layer's names, and gives None if it is 16-bit.
    scheme: Callable[[Sequence[str], Kind], Scheme | None]
    # Gives the producer's tensors the names and layouts that `layouts` knows.
    normalise: Callable[[Tensors], Tensors] = dict


class Entries:
    """A config's schemes for single layers or groups of them, by name or pattern.

    One that is not supported is an error only when a layer has it: a config may describe layers
    that the model never builds, such as those for multi-token prediction.
    """

    def __init__(self, entries: Mapping[str, T], parse: Callable[[T], Scheme | None]) -> None:
        self._parsed: dict[str, Scheme | Unsupported | None] = {}
        for name, entry in entries.items():
            try:
                self._parsed[name] = parse(entry)
            except Unsupported as error:
                self._parsed[name] = error
        if entries and all(isinstance(parsed, Unsupported) for parsed in self._parsed.values()):
            self.get(next(iter(entries)))

    def get(self, name: str | None) -> Scheme | None:
        parsed = None if name is None else self._parsed.get(name)
        if isinstance(parsed, Unsupported):
            raise parsed
        return parsed


class Fields:
    """A JSON object whose values are checked as they are read. Letter case is not significant."""

    def __init__(self, fields: object, where: str) -> None:
        if not isinstance(fields, Mapping):
            raise Error(f"{where} must be an object, not {fields!r:.80}")
        self.values = {key.lower(): value for key, value in fields.items() if value is not None}
        self.where = where

    @staticmethod
    def parse(text: str | bytes, where: str) -> "Fields":
        try:
            return Fields(json.loads(text), where)
        except (ValueError, RecursionError) as error:
            raise Error(f"{where} cannot be read as JSON: {error}") from None

    def get(self, key: str, default: T) -> T:
        value = self.values.get(key, default)
        if not isinstance(value, type(default)):
            kind = type(default).__name__
            raise Error(f"{key} in {self.where} must be of type {kind}, not {value!r:.80}")
        return value

    def word(self, key: str, default: str = "") -> str:
        return self.get(key, default).strip().lower()

    def child(self, key: str) -> "Fields":
        return Fields(self.values.get(key, {}), f"{self.where}: {key}")

    def children(self, key: str) -> dict[str, "Fields"]:
        """The objects in the object `key`, whose names keep their letter case."""
        entries = self.get(key, dict[str, Any]()).items()
        return {name: Fields(entry or {}, f"{key}: {name!r:.200}") for name, entry in entries}

    def patterns(self, *keys: str, exact: bool = False) -> Patterns:
        return Patterns((entry for key in keys for entry in self.get(key, list[Any]())), exact)
