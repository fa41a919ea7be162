"""Other spellings of a call: as a function or an ATen op, and with keywords."""

import ast

import torch

from tests.search.program import parse

OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.MatMult: "matmul",
    ast.Pow: "pow",
    ast.BitAnd: "bitwise_and",
    ast.RShift: "bitwise_right_shift",
}


def respell(chooser, expression):
    """A guess from one of the op's schemas, which may not run. None for what is no ATen op."""
    node = parse(expression)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        home, name, operands, named = None, OPERATORS[type(node.op)], [node.left, node.right], []
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        home, name, named = ast.unparse(node.func.value), node.func.attr, node.keywords
        operands = node.args
        if home not in ("torch", "F"):
            home, operands = None, [node.func.value, *operands]
    else:
        return None
    op = getattr(torch.ops.aten, name, None)
    if op is None:
        return None
    operands = list(map(ast.unparse, operands))
    callee = chooser.pick(home or "torch", home or "torch", "torch.ops.aten", None)
    schema = getattr(op, chooser.pick(*op.overloads()))._schema
    keys = [parameter.name for parameter in schema.arguments]
    if len(keys) < len(operands) or not operands:
        return None
    if callee != "torch.ops.aten":
        synonyms = {"self": "input", "dim": chooser.pick("dim", "dim", "axis")}
        keys = [synonyms.get(key, key) for key in keys]
    first = int(callee is None)
    positional = chooser.pick(first, chooser.rng.randint(first, len(operands)))
    given = operands[first:positional]
    given += [f"{keys[i]}={operands[i]}" for i in range(positional, len(operands))]
    return (
        f"{callee or f'({operands[0]})'}.{name}({', '.join(given + list(map(ast.unparse, named)))})"
    )
