"""What a mutation knows of a program, and how it edits a copy of it."""

import re
from typing import NamedTuple

import torch

from tests.search.draft import Chooser
from tests.search.program import Line, arguments, load, new_model

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Site(NamedTuple):
    """A tensor that the body can name, and the positions between which it is in use."""

    name: str
    value: torch.Tensor
    first: int
    last: int

    @property
    def is_float(self):
        return self.value.dtype in FLOATS


def observe(program):
    """The program's sites. It raises unless eager mode runs the program at every size."""
    module = load(program.source())
    model = new_model(module)
    given = dict(zip(program.parameters, arguments(module, 0, program.sizes[0]), strict=True))
    names = (line.target for line in program.state if line.target)
    stored = {name: getattr(model, name.removeprefix("self.")) for name in names}
    found = [(name, value, 0) for name, value in (given | stored).items()]
    scope = {**vars(module), **given, "self": model}
    for position, line in enumerate(program.body):
        _refuse_empty_attention(line, scope)
        exec(line.code, scope)
        if line.target in scope:
            found.append((line.target, scope[line.target], position + 1))
    for n in set(program.sizes[1:]):
        model(*module.arguments(n))
    if program.changes:
        model.change()
    last = dict.fromkeys(program.outputs, len(program.body))
    for position, line in reversed(list(enumerate(program.body))):
        for name in re.findall(r"(?:self\.)?\w+", line.expression):
            last.setdefault(name, position)
    return [
        Site(name, value, first, last[name])
        for name, value, first in found
        if isinstance(value, torch.Tensor) and first <= last.get(name, -1)
    ]


def _refuse_empty_attention(line, scope):
    """torch's CPU kernel divides by zero on some, which ends the process."""
    operands = [scope.get(name) for name in re.findall(r"\w+", line.expression)]
    is_empty = any(isinstance(x, torch.Tensor) and not x.numel() for x in operands)
    if is_empty and "scaled_dot_product_attention" in line.expression:
        raise ValueError("attention over an empty tensor")


class Editor(Chooser):
    """Choosing from nothing raises IndexError, which means that the mutation does not apply."""

    def __init__(self, rng, program, sites, origin):
        super().__init__(rng)
        self.program, self.sites, self.origin = program.copy(), sites, origin

    def site(self, fits=lambda site: True):
        """Half the time an activation, of which there are fewer than parts of weights."""
        sites = [site for site in self.sites if fits(site)]
        activations = [site for site in sites if self.has_tokens(site) and site.is_float]
        return self.pick(*(activations if activations and self.maybe(0.5) else sites))

    def has_tokens(self, site):
        tokens = self.sites[0].value.shape[0]
        return site.value.dim() > 1 and site.value.shape[0] in (tokens, 2 * tokens)

    def position(self, site):
        return self.rng.randint(site.first, site.last)

    def line(self, code):
        return Line(code, self.origin)

    def insert(self, position, code):
        self.program.body.insert(position, self.line(code))

    def replace(self, site, template, **fields):
        """From some point on, the site's readers get `template`, in which it is `{v}`."""
        position, name = self.position(site), site.name
        if name.startswith("self."):
            name = self.program.fresh("v")
            self.rename(site.name, name, position)
        self.insert(position, f"{name} = {template.format(v=site.name, **fields)}")

    def rename(self, old, new, start=0):
        body = self.program.body
        body[start:] = [line.substituted(old, new) for line in body[start:]]
        self.program.outputs = [new if name == old else name for name in self.program.outputs]

    def buffer(self, expression):
        name = "self." + self.program.fresh("extra")
        self.program.state.append(self.line(f"{name} = nn.Buffer({expression})"))
        return name

    def argument(self, expression):
        name = self.program.fresh("given")
        self.program.inputs.append(self.line(f"{name} = {expression}"))
        return name

    def buffers(self):
        """The index and the tensor's expression of each line that makes a buffer.

        ModelOpt's weights and ranges are not among them, since a rewrite packs those for good.
        """
        return [
            (index, line.expression.removeprefix("nn.Buffer(")[:-1])
            for index, line in enumerate(self.program.state)
            if line.expression.startswith("nn.Buffer(") and "calibrated" not in line.code
        ]

    def zero_when_traced(self):
        """An integer that is 0 in the first call only: an argument's value, or its size."""
        traced = self.program.sizes[0]
        if self.maybe(0.6):
            return f"({self.argument('n')} - {traced})"
        return f"({self.argument('torch.zeros(n)')}.shape[0] - {traced})"
