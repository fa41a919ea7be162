"""A program as lines of Python, which print as a standalone module."""

import ast
import functools
import re
import types
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

IMPORTS = {  # by the text that needs them
    "torch.": "import torch",
    "F.": "import torch.nn.functional as F",
    "nn.": "from torch import nn",
    "fp4pass.": "import fp4pass",
    "ao.": "import torchao.quantization as ao",
    "ao_workflows.": "import torchao.quantization.quantize_.workflows as ao_workflows",
    "ao_float8.": "import torchao.float8.inference as ao_float8",
    "mx.": "import torchao.prototype.mx_formats.mx_tensor as mx",
    "nvfp4.": "import torchao.prototype.mx_formats.nvfp4_tensor as nvfp4",
    "mtq.": "import modelopt.torch.quantization as mtq",
    "torch.ops.fp4pass.": "import fp4pass.ops",
    "torch.ops.transformers.": "import transformers.integrations.moe",
    "torch.ops.tensorrt.": "import modelopt.torch.quantization",
}
TEMPLATE = """\
{imports}

SIZES = {sizes}  # n in each call; the first is traced
OPTIONS = {options}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
{state}
    def forward(self, {parameters}):
{body}        return [{outputs}]
{change}

def arguments(n):
{inputs}    return [{parameters}]
"""
CHANGE = """
    def change(self):  # before the last call
{}"""
SECTIONS = ("state", "inputs", "body", "changes")


class Line(NamedTuple):
    code: str
    origin: str  # the pattern or mutation that wrote it

    @property
    def target(self):
        """The variable or attribute that it binds, if any."""
        found = re.match(r"([\w.]+) = ", self.code)
        return found and found[1]

    @property
    def expression(self):
        return self.code.partition(" = ")[2] if self.target else self.code

    def reads(self, name):
        return bool(whole(name).search(self.expression))

    def substituted(self, name, replacement):
        return self._replace(code=whole(name).sub(replacement, self.code))

    def binding(self, expression):
        return self._replace(code=f"{self.target} = {expression}")


@dataclass
class Program:
    state: list = field(default_factory=list)  # the lines of Model.__init__
    inputs: list = field(default_factory=list)  # of arguments(n)
    body: list = field(default_factory=list)  # of Model.forward
    changes: list = field(default_factory=list)  # of Model.change
    outputs: list = field(default_factory=list)
    sizes: list = field(default_factory=list)
    options: dict = field(default_factory=dict)
    patterns: list = field(default_factory=list)  # the names of those that it was composed of

    def copy(self):
        return Program(**{name: part.copy() for name, part in vars(self).items()})

    @property
    def lines(self):
        return [line for section in SECTIONS for line in getattr(self, section)]

    @property
    def parameters(self):
        return list(dict.fromkeys(line.target for line in self.inputs if line.target))

    @property
    def origins(self):
        return sorted({line.origin for line in self.lines if line.origin})

    def fresh(self, prefix):
        """A name that no line has."""
        text = " ".join(line.code for line in self.lines)
        taken = map(int, re.findall(rf"\b{prefix}(\d+)", text))
        return f"{prefix}{max(taken, default=0) + 1}"

    def source(self):
        def block(lines, depth):
            return "".join(f"{'    ' * depth}{line.code}\n" for line in lines)

        text = "torch. " + " ".join(line.code for line in self.lines)
        needed = (
            statement
            for use, statement in IMPORTS.items()
            if use in text and re.search(rf"(?<![\w.]){re.escape(use)}", text)
        )
        return TEMPLATE.format(
            imports="\n".join(needed),
            sizes=self.sizes,
            options=self.options,
            state=block(self.state, 2),
            parameters=", ".join(self.parameters),
            body=block(self.body, 2),
            outputs=", ".join(self.outputs),
            change=CHANGE.format(block(self.changes, 2)) if self.changes else "",
            inputs=block(self.inputs, 1),
        )


@functools.lru_cache(4096)
def whole(name):
    """Matches a variable or `self.attribute`, but no keyword or longer name."""
    return re.compile(rf"(?<![\w.]){re.escape(name)}(?![\w=])")


def parse(expression):
    return ast.parse(expression, mode="eval").body


def load(source):
    module = types.ModuleType(__name__)  # Dynamo imports the module that a class names
    exec(compile(source, "<program>", "exec"), vars(module))
    return module


def new_model(module):
    torch.default_generator.manual_seed(0)
    return module.Model()


def calls(module, model):
    """The arguments of each call. They are the same on every run, as is the model's state."""
    for index, n in enumerate(module.SIZES):
        if index == len(module.SIZES) - 1 and hasattr(model, "change"):
            model.change()
        yield arguments(module, index, n)


def arguments(module, index, n):
    torch.default_generator.manual_seed(index + 1)
    return module.arguments(n)
