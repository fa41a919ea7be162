"""A failing program, made as small as deleting and bypassing its lines can make it."""

import ast
import re
from typing import NamedTuple

from tests.search.check import Failure, check
from tests.search.program import SECTIONS, parse, whole


class Shrunk(NamedTuple):
    source: str
    origins: list  # the patterns and mutations that it still needs
    failure: Failure


def shrink(program, failure):
    """The small program fails in the same way and under the same tracer."""
    tried = set()

    def fails(candidate):
        nonlocal failure
        source = candidate.source()
        if source in tried:
            return False
        tried.add(source)
        found = check(source, [failure.tracer]).failures
        if found and found[0].kind == failure.kind:
            (failure,) = found
            return True
        return False

    while smaller := next(filter(fails, map(_pruned, _smaller(program))), None):
        program = smaller
    inlined = _inlined(program)
    return Shrunk((inlined if fails(inlined) else program).source(), program.origins, failure)


def _smaller(program):
    """The likeliest and largest cuts come first."""
    for origin in reversed(program.origins):
        yield _without(program, lambda line, origin=origin: line.origin == origin)
    if len(program.outputs) > 1:
        for output in program.outputs:
            yield _with(program, outputs=[output])
    for line in program.body:
        if line.target and [line.target] != program.outputs:
            yield _with(program, outputs=[line.target])
    for section in ("changes", "inputs", "body", "state"):
        lines = getattr(program, section)
        for i in reversed(range(len(lines))):
            yield _with(program, **{section: lines[:i] + lines[i + 1 :]})
    for i, line in reversed(list(enumerate(program.body))):
        for operand in _operands(line):
            body = [*program.body[:i], line.binding(operand), *program.body[i + 1 :]]
            yield _with(program, body=body)
    if len(program.sizes) > 1:
        yield _with(program, sizes=program.sizes[:-1])
    if "allowed_backends" in program.options:
        options = {
            key: value for key, value in program.options.items() if key != "allowed_backends"
        }
        yield _with(program, options=options)


def _operands(line):
    """The variables that a line could pass on unchanged."""
    if not line.target or isinstance(parse(line.expression), ast.Name):
        return []
    return list(dict.fromkeys(re.findall(r"(?<![\w.])[a-z]+\d+\b(?!=)", line.expression)))


def _with(program, **parts):
    changed = program.copy()
    vars(changed).update(parts)
    return changed


def _without(program, is_dropped):
    kept = {s: [line for line in getattr(program, s) if not is_dropped(line)] for s in SECTIONS}
    return _with(program, **kept)


def _pruned(program):
    """Without bindings that nothing reads. One that writes in place has to stay."""
    needed, body = set(program.outputs), []
    for line in reversed(program.body):
        if not line.target or line.target in needed or re.search(r"_\(", line.expression):
            needed.discard(line.target)
            needed.update(re.findall(r"(?:self\.)?\w+", line.expression))
            body.insert(0, line)
    program = _with(program, body=body)
    stored = {line.target for line in program.state + program.inputs} - {None, *program.outputs}
    readers = body + [line for line in program.state if line.target]
    unread = {name for name in stored if not any(line.reads(name) for line in readers)}
    return _without(program, lambda line: any(whole(name).match(line.code) for name in unread))


def _inlined(program):
    """A value that only the next line reads, and once, is written there."""
    body = []
    for i, line in enumerate(program.body):
        if body and (name := body[-1].target) and len(whole(name).findall(line.expression)) == 1:
            later = name in program.outputs or any(x.reads(name) for x in program.body[i + 1 :])
            text = whole(name).sub(f"({body[-1].expression})", line.expression)
            if line.target and (line.target == name or not later) and len(text) < 80:
                body.pop()
                line = line.binding(ast.unparse(parse(text)))
        body.append(line)
    return _with(program, body=body)
