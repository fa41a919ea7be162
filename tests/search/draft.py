"""Writing a program with one op to a line, so that a mutation can go between any two."""

import ast
import itertools
import textwrap

from tests.search.program import Line, Program

_OPS = (ast.Call, ast.BinOp, ast.Subscript, ast.Compare)


class Chooser:
    def __init__(self, rng):
        self.rng = rng

    def pick(self, *choices):
        return self.rng.choice(choices)

    def weighted(self, shares):
        return self.rng.choices(list(shares), shares.values())[0]

    def maybe(self, probability):
        return self.rng.random() < probability


class Draft(Chooser):
    """A program in the making. Its layers take and give [tokens, width] of one dtype."""

    def __init__(self, rng, dtype, width, tokens):
        super().__init__(rng)
        self.dtype, self.width, self.tokens = dtype, width, tokens
        self.program, self.origin = Program(), ""
        self._numbers = itertools.count(1)

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def attribute(self, prefix, expression):
        name = f"self.{self.name(prefix)}"
        self.program.state.append(Line(f"{name} = {expression}", self.origin))
        return name

    def buffer(self, prefix, expression):
        return self.attribute(prefix, f"nn.Buffer({expression})")

    def argument(self, prefix, expression):
        name = self.name(prefix)
        self.program.inputs.append(Line(f"{name} = {expression}", self.origin))
        return name

    def random(self, *shape):
        return f"torch.randn({', '.join(map(str, shape))}).to({self.dtype})"

    def let(self, code):
        """Adds statements that end in an expression, and returns the name of its value.

        Variables that the statements bind are local to them.
        """
        flattener = _Flattener(self)
        for statement in ast.parse(textwrap.dedent(code).strip()).body:
            result = flattener.statement(statement)
        return result

    def emit(self, code):
        self.program.body.append(Line(code, self.origin))


class _Flattener(ast.NodeTransformer):
    def __init__(self, draft):
        self.draft, self.variables = draft, {}

    def statement(self, node):
        value = self.visit(node.value)
        if isinstance(node, ast.Assign):
            (target,) = node.targets
            if isinstance(target, ast.Name):
                self.variables[target.id] = value
            else:
                self.draft.emit(f"{ast.unparse(self.visit(target))} = {ast.unparse(value)}")
        return ast.unparse(value)

    def visit(self, node):
        if isinstance(node, ast.Name):
            return self.variables.get(node.id, node)
        node = self.generic_visit(node)
        if not isinstance(node, _OPS) or isinstance(getattr(node, "ctx", None), ast.Store):
            return node
        name = self.draft.name("v")
        self.draft.emit(f"{name} = {ast.unparse(node)}")
        return ast.Name(name)
