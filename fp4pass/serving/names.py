"""From the name of one of vLLM's layers back to the names that a checkpoint's config may use."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def spellings(name: str, mappers: Sequence[Any]) -> list[str]:
    """`name`, and what a model's `WeightsMapper`s would rename to it."""
    dotted = [f"{name}."]
    for mapper in mappers:
        dotted += _before(f"{name}.", mapper)
    return list(dict.fromkeys(spelling.removesuffix(".") for spelling in dotted))


def parts(name: str, merged: Mapping[str, Sequence[str]]) -> list[str]:
    """The layers that vLLM has merged into this one, such as q_proj, k_proj and v_proj."""
    leaf = name.rpartition(".")[2]
    return [name.removesuffix(leaf) + part for part in merged.get(leaf, [leaf])]


def _before(name: str, mapper: Any) -> Iterator[str]:
    """Undo one prefix and any substrings, and keep the guesses that map to `name` again."""
    guesses = [name] + [
        old + name.removeprefix(new)
        for old, new in mapper.orig_to_new_prefix.items()
        if name.startswith(new)
    ]
    for old, new in mapper.orig_to_new_substr.items():
        guesses += [guess.replace(new, old, 1) for guess in guesses if new in guess]
    return (guess for guess in guesses if mapper.map_name(guess) == name)
