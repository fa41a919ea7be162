"""Finds model code that reads a layer's `.weight` directly, which breaks once that is packed."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType

from torch import nn


def weight_uses(model: nn.Module, name: str, parameter: str) -> Iterator[tuple[str, str]]:
    """Yield the name of each parent class that reads `parameter` of the layer `name`, and its use.

    The use is the attribute taken of the tensor: "float" for `self.dense.weight.float()`, and empty
    for the bare tensor.
    """
    *parents, leaf = name.split(".")
    for depth in range(len(parents) + 1):
        cls: type = type(model.get_submodule(".".join(parents[:depth])))
        for chain in _attribute_chains(cls):
            for index, pair in enumerate(itertools.pairwise(chain)):
                if pair == (leaf, parameter):
                    yield cls.__name__, "".join(chain[index + 2 : index + 3])


@functools.cache
def _attribute_chains(cls: type) -> set[tuple[str, ...]]:
    """Each `.a.b.c` in a class's `forward` and in the methods that it calls."""
    chains = set()
    seen = {"forward"}
    pending = _method_code(cls, "forward")
    while pending:
        code = pending.pop()
        steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        for is_chain, run in itertools.groupby(steps, _loads_attribute):
            if is_chain:
                chains.add(tuple(step.argval for step in run))
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in set(code.co_names) - seen:
            pending += _method_code(cls, name)
        seen.update(code.co_names)
    return chains


def _loads_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _method_code(cls: type, name: str) -> list[CodeType]:
    members = (vars(base).get(name) for base in cls.__mro__)
    functions = (m.fget if isinstance(m, property) else m for m in members)
    unwrapped = (inspect.unwrap(f) for f in functions if inspect.isfunction(f))
    return [f.__code__ for f in unwrapped if inspect.isfunction(f)]
