"""Finds model code that reads a layer's `.weight` directly, which breaks once that is packed."""

import bisect
import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType

from torch import nn


def weight_uses(
    model: nn.Module, name: str, parameter: str, at_inference: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield the name of each parent class that reads `parameter` of the layer `name`, and its use.

    The use is the attribute taken of the tensor: "float" for `self.dense.weight.float()`, and empty
    for the bare tensor. `at_inference` passes over the branches that a parent's flags rule out,
    such as `if self.training`.
    """
    *parents, leaf = name.split(".")
    # A bare index would match a member of any list.
    wanted = (*parents[-1:], leaf, parameter) if leaf.isdigit() else (leaf, parameter)
    for depth in range(len(parents) + 1):
        parent = model.get_submodule(".".join(parents[:depth]))
        flags = {k: v for k, v in vars(parent).items() if isinstance(v, bool)} | {"training": False}
        cls: type = type(parent)
        for chain in _attribute_chains(cls, frozenset(flags.items() if at_inference else ())):
            for end in range(len(wanted), len(chain) + 1):
                if chain[end - len(wanted) : end] == wanted:
                    yield cls.__name__, "".join(chain[end : end + 1])


@functools.cache
def _attribute_chains(cls: type, flags: frozenset[tuple[str, bool]]) -> set[tuple[str, ...]]:
    """Each `.a.b[0].c` in a class's `forward` and in the methods that it calls."""
    functions = [list(dis.get_instructions(code)) for code in _called_code(cls)]
    written = {s.argval for steps in functions for s in steps if s.opname == "STORE_ATTR"}
    constant = {name: value for name, value in flags if name not in written}
    chains = set()
    for steps in functions:
        dead = _reachable(steps, {}) - _reachable(steps, constant)
        live = [s for i, s in enumerate(steps) if i not in dead and s.opname != "EXTENDED_ARG"]
        for is_chain, run in itertools.groupby(_links(live), bool):
            if is_chain:
                chains.add(tuple(run))
    return chains


def _called_code(cls: type) -> Iterator[CodeType]:
    seen = {"forward"}
    pending = _method_code(cls, "forward")
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in set(code.co_names) - seen:
            pending += _method_code(cls, name)
        seen.update(code.co_names)


def _reachable(steps: Sequence[dis.Instruction], flags: Mapping[str, bool]) -> set[int]:
    """The indices of the instructions that can run, given the values of some `self.flag`."""
    offsets = [step.offset for step in steps]
    reached, pending = set(), [0]
    while pending:
        if (index := pending.pop()) in reached or index == len(steps):
            continue
        reached.add(index)
        step = steps[index]
        jumps = step.opcode in dis.hasjrel or step.opcode in dis.hasjabs
        goes_on = not re.fullmatch(r"JUMP_[A-Z]+|RETURN_(VALUE|CONST)|RAISE_VARARGS", step.opname)
        test = re.fullmatch(r"POP_JUMP\w*_IF_(TRUE|FALSE)", step.opname)
        if test and (flag := _flag_before(steps, index)) in flags:
            jumps = flags[flag] == (test[1] == "TRUE")
            goes_on = not jumps
        pending += [index + 1] if goes_on else []
        pending += [bisect.bisect_left(offsets, step.argval)] if jumps else []
    return reached


def _flag_before(steps: Sequence[dis.Instruction], index: int) -> str:
    """The `flag` of the `self.flag` that instruction `index` tests, or else an empty string."""
    recent = [steps[max(at, 0)] for at in range(index - 6, index + 1)]
    *_, owner, attribute, _ = (s for s in recent if s.opname not in ("EXTENDED_ARG", "TO_BOOL"))
    is_joined = any(step.is_jump_target for step in recent if step.offset > owner.offset)
    is_flag = owner.argval == "self" and attribute.opname == "LOAD_ATTR"
    return attribute.argval if is_flag and not is_joined else ""


def _links(steps: Sequence[dis.Instruction]) -> list[str]:
    """For each step, the attribute or constant index that it takes; empty if it does neither."""
    links: list[str] = []
    for before, step in itertools.pairwise([steps[0], *steps]):
        is_subscript = step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"
        if is_subscript and before.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            links[-1] = str(before.argval)
        else:
            links.append(step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else "")
    return links


def _method_code(cls: type, name: str) -> list[CodeType]:
    members = (vars(base).get(name) for base in cls.__mro__)
    functions = (m.fget if isinstance(m, property) else m for m in members)
    unwrapped = (inspect.unwrap(f) for f in functions if inspect.isfunction(f))
    return [f.__code__ for f in unwrapped if inspect.isfunction(f)]
