"""Binding a call's arguments to its parameters, so that all spellings of the call read alike.

`x.transpose(1, 2)`, `torch.transpose(input=x, dim1=2, dim0=1)` and ATen's `transpose.int` have one
signature. It comes from the op's schema, or from the Python function.
"""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from fp4pass import torch_private
from fp4pass.torch_private import REQUIRED, Parameter

Signature = tuple[Parameter, ...]

# What torch's Python bindings accept in place of a schema's names.
_SYNONYMS = {"input": "self", "x": "self", "a": "self", "x1": "self", "x2": "other"}
_SYNONYMS |= {"axis": "dim", "keepdims": "keepdim"}
_INPUT_SYNONYMS = {"x": "input", "a": "input", "x1": "input"}


def bind(
    target: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[Parameter, Any]]:
    """Each parameter with its argument or default. Arguments that fit no parameter come last."""
    kwargs = {key: arg for key, arg in kwargs.items() if key != "out" or arg is not None}
    signature = _closest(target, name, len(args), tuple(kwargs))
    positional = [p for p in signature if not p.keyword_only]
    if _takes_varargs(signature, len(args)):
        first = len(positional) - 1
        if not isinstance(args[first], list | tuple | None):
            args = [*args[:first], list(args[first:])]
    given = {p.name: arg for p, arg in zip(positional, args, strict=False)}
    given |= {f"#{i}": args[i] for i in range(len(positional), len(args))}
    given |= {_name_in(signature, key): arg for key, arg in kwargs.items()}
    bound = [
        (p, given.pop(p.name, None if p.default is REQUIRED else p.default)) for p in signature
    ]
    return bound + [(Parameter(key), arg) for key, arg in given.items()]


def overloads(target: Any, name: str) -> Sequence[Any]:
    """The ops that a call may reach. torch's functions and methods have their ATen op's name."""
    is_op = torch_private.operator_name(target) is not None
    return torch_private.overloads(target if is_op else name)


@functools.lru_cache(4096)
def _closest(target: Any, name: str, count: int, keywords: tuple[str, ...]) -> Signature:
    def misfit(signature: Signature) -> tuple[int, ...]:
        positional = [p.name for p in signature if not p.keyword_only]
        named = {_name_in(signature, key) for key in keywords}
        free = {p.name for p in signature}.difference(positional[:count])
        surplus = max(count - len(positional), 0)
        missing = sum(p.default is REQUIRED and p.name in free - named for p in signature)
        homeless = 0 if _takes_varargs(signature, count) else surplus
        return homeless, len(named - free), missing, surplus

    return min(_signatures(target, name), key=misfit, default=())


def _signatures(target: Any, name: str) -> list[Signature]:
    if inspect.isfunction(target):
        found = inspect.signature(target).parameters.values()
        if not any(p.kind == p.VAR_POSITIONAL for p in found):
            own = (p for p in found if p.kind != p.VAR_KEYWORD)
            return [tuple(Parameter(p.name, p.default, p.kind == p.KEYWORD_ONLY) for p in own)]
    return list(map(torch_private.parameters, overloads(target, name)))


def _takes_varargs(signature: Signature, count: int) -> bool:
    """Whether the arguments reach a final list, which `x.permute(1, 0)` gives item by item."""
    positional = [p for p in signature if not p.keyword_only]
    return 0 < len(positional) <= count and positional[-1].is_list


def _name_in(signature: Signature, key: str) -> str:
    names = {p.name for p in signature}
    return next((n for n in (key, _SYNONYMS.get(key), _INPUT_SYNONYMS.get(key)) if n in names), key)
