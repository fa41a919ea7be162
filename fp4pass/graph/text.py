"""A graph as short, stable text, which reads the same whichever tracer made it.

%0 = lowered_linear(x, weight, weight_scale, None, None, None, mxfp4, sm90, 1:direct/16bit)
%1 = silu(%0)
return %1
"""

import re
from typing import Any

from torch import fx
from torch.fx import Node

from fp4pass.graph.nodes import is_metadata_check, op_name

# What tracers add to the path of an input: `L_self_modules_up_buffers_weight_`, `b_up_weight`.
_DECORATION = re.compile(
    r"^[lbpc]_(self_|fn_|fp4pass_root_)?|(?<![^_])(modules|buffers|parameters)_|_$"
)


def show(module: fx.GraphModule) -> str:
    """A line for each call. Each subgraph follows under its name."""
    lines = _lines(module.graph)
    for name, child in module.named_modules():
        if name and isinstance(child, fx.GraphModule):
            lines += [f"{name}:", *(f"  {line}" for line in _lines(child.graph))]
    return "\n".join(lines)


def _lines(graph: fx.Graph) -> list[str]:
    names: dict[Node, str] = {}
    inputs: set[str] = set()
    lines: list[str] = []

    def text(arg: Any) -> str:
        if isinstance(arg, Node):
            return names[arg]
        if isinstance(arg, list | tuple):
            return f"[{', '.join(map(text, arg))}]"
        if isinstance(arg, slice):
            ends = (arg.start, arg.stop, *([] if arg.step is None else [arg.step]))
            return ":".join("" if end is None else text(end) for end in ends)
        return "..." if arg is Ellipsis else str(arg).removeprefix("torch.") or "''"

    for node in graph.nodes:
        name = op_name(node).rpartition("::")[2]
        if node.op in ("placeholder", "get_attr"):
            short = _DECORATION.sub("", node.name.lower())
            names[node] = node.name if short in inputs else short
            inputs.add(short)
        elif name in ("getattr", "access_subclass_inner_tensor"):
            names[node] = f"{text(node.args[0])}.{node.args[1]}"
        elif node.op == "output":
            results: list[Node] = []
            fx.map_arg(node.args, results.append)
            lines.append(f"return {', '.join(map(text, results))}".rstrip())
        elif not is_metadata_check(node):
            args = list(map(text, _arguments(name, node)))
            args += [
                f"{key}={text(arg)}" for key, arg in node.kwargs.items() if key != "pin_memory"
            ]
            names[node] = f"%{len(lines)}"
            called = node.target if node.op == "call_module" else name
            lines.append(f"{names[node]} = {called}({', '.join(args)})")
    return lines


def _arguments(name: str, node: Node) -> tuple[Any, ...]:
    """Python takes a shape as a list or size by size, and ATen only as a list."""
    if (
        name in ("view", "reshape")
        and len(node.args) == 2
        and isinstance(node.args[1], list | tuple)
    ):
        return (node.args[0], *node.args[1])
    return node.args
