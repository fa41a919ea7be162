"""Lists of layer names, wildcards and regular expressions, matched within a budget of time."""

import fnmatch
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

import regex

from fp4pass.kernels.errors import Error

_MAX_LENGTH = 4096
_MAX_REPEATS = 1000
_MAX_PATTERNS = 10_000
_SECONDS = 5.0


class Patterns:
    """Matches layer names against a list of names and regular expressions.

    A regular expression starts with `re:`, and matches from a name's start. Unless `exact`, a name
    may hold shell wildcards, and matches any run of whole dotted parts: so `mlp.gate` covers
    `layers.0.mlp.gate` and what is below it, but not `layers.0.mlp.gate_proj`.
    """

    def __init__(self, entries: Iterable[object], exact: bool = False) -> None:
        self._exact = exact
        self._names: set[str] = set()
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._seconds_left = _SECONDS
        for entry in entries:
            if not isinstance(entry, str):
                raise Error(f"a list of layers holds {entry!r:.80}, which is not a name")
            if entry.startswith("re:") or (not exact and any(c in entry for c in "*?[")):
                start = time.thread_time()
                self._compiled[entry] = _compile(entry)
                self._spend(start, entry)
            else:
                self._names.add(entry)
            if len(self._compiled) > _MAX_PATTERNS:
                raise Error(f"a list of layers has more than the limit of {_MAX_PATTERNS} patterns")
        self._by_anchor: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for position, entry in enumerate(self._compiled):
            self._by_anchor[_anchor(entry)].append((position, entry))
        self._anchor_lengths = {len(anchor) for anchor in self._by_anchor}

    def find(self, names: Sequence[str]) -> str | None:
        """The first entry that matches one of a layer's names. Plain names come before patterns."""
        for name in names:
            for candidate in [name] if self._exact else _runs(name):
                if candidate in self._names:
                    return candidate
        dotted = [f".{name}." for name in names]
        for entry in self._candidates(dotted):
            pattern, texts = self._compiled[entry], names if entry.startswith("re:") else dotted
            start = time.thread_time()
            try:
                found = any(pattern.match(text, timeout=self._seconds_left) for text in texts)
            except TimeoutError:
                raise _too_slow(entry) from None
            self._spend(start, entry)
            if found:
                return entry
        return None

    def _candidates(self, dotted: Sequence[str]) -> list[str]:
        """The patterns whose anchor is in one of the names, found without trying each pattern."""
        pieces = {
            text[start : start + length]
            for text in (dotted if self._compiled else ())
            for start, character in enumerate(text)
            if character == "."
            for length in self._anchor_lengths
        }
        found = (pair for piece in pieces for pair in self._by_anchor.get(piece, ()))
        return [entry for _, entry in sorted(found)]

    def _spend(self, start: float, entry: str) -> None:
        self._seconds_left -= time.thread_time() - start
        if self._seconds_left <= 0:
            raise _too_slow(entry)


def _anchor(entry: str) -> str:
    """The longest text from a dot on that a name must hold to match; empty if none is known."""
    if entry.startswith("re:"):
        return ""
    before_any_set = f".{entry}.".partition("[")[0]
    return str(max(re.findall(r"\.[^*?]*", before_any_set), key=len))


def _too_slow(entry: str) -> Error:
    return Error(f"matching layers took over the limit of {_SECONDS:g} s, at {entry!r:.200}")


def _runs(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[i:j]) for j in range(len(parts), 0, -1) for i in range(j)]


def _compile(entry: str) -> "regex.Pattern[str]":
    if len(entry) > _MAX_LENGTH:
        raise Error(f"the pattern {entry!r:.80} is over the limit of {_MAX_LENGTH} characters")
    is_regex = entry.startswith("re:")
    text = entry.removeprefix("re:") if is_regex else fnmatch.translate(f"*.{entry}.*")
    # Compiling unrolls counted repeats, and has no timeout. Verbose mode could hide a count.
    repeats = math.prod(max(1, int(count)) for count in regex.findall(r"\{(\d+)", text))
    if is_regex and (repeats > _MAX_REPEATS or regex.search(r"\(\?\w*x", text)):
        raise Error(f"the pattern {entry!r:.200} is verbose, or repeats over {_MAX_REPEATS} times")
    try:
        return regex.compile(text)
    except (regex.error, RecursionError) as error:
        raise Error(f"{entry!r:.200} is not a valid regular expression: {error}") from None
