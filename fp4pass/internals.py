"""Every use of torch's private API, but for the recognisers' in recognise/private.py."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

ADD_TO_EACH = torch.ops.aten._foreach_add_.Scalar


def inductor_modes() -> dict[str, dict[str, Any]]:
    """The settings that each of `torch.compile`'s modes stands for."""
    from torch._inductor import list_mode_options

    return list_mode_options()


def inductor_keys() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any]
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    compiled = compile_fx(module, inputs, config_patches=dict(settings))
    assert callable(compiled)
    return compiled


def leaving_e4m3_to_aten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings under which Inductor generates no code that reads or writes an E4M3 tensor."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._ops import OpOverload

    key = "post_grad_custom_post_pass"
    given = settings.get(key, getattr(config, key)) or []
    earlier = list(given) if isinstance(given, list | tuple) else [given]

    class LeaveE4M3(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            for other in earlier:
                other(graph)
            for node in graph.nodes:
                values = leaves([n.meta.get("val") for n in (node, *node.all_input_nodes)])
                e4m3 = any(getattr(v, "dtype", None) == torch.float8_e4m3fn for v in values)
                if e4m3 and isinstance(node.target, OpOverload):
                    node.meta["should_fallback"] = True

        def uuid(self) -> str | None:
            others = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in earlier]
            return None if None in others else f"fp4pass: e4m3 in ATen {others}"

    return {**settings, key: LeaveE4M3()}


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def leaves(nested: Any) -> list[Any]:
    from torch.utils._pytree import tree_leaves

    return tree_leaves(nested)


def traced_value(node: fx.Node) -> Any:
    """The fake tensor that export or Dynamo recorded for a node."""
    return node.meta["val"] if "val" in node.meta else node.meta["example_value"]


def module_path(node: fx.Node) -> str:
    """The dotted name of the module that made a node; empty for the root.

    Dynamo records the expression that reached it, such as `L['self']._modules['mlp'].layers[0]`.
    """
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    path, _ = list(stack.values())[-1]
    path = re.sub(r"[LG]\['\w+'\]|getattr\(|\._modules|^fp4pass_root", "", path)
    return ".".join(re.findall(r"[\w-]+", path))


def has_hooks(module: nn.Module) -> bool:
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, name) for name in hooks)


def size_range(size: Any, ranges: Mapping[Any, Any]) -> tuple[int, int, int | None]:
    """The least, the example's and the greatest value of a traced size; None if it has no bound."""
    from torch.utils._sympy.value_ranges import bound_sympy

    if isinstance(size, int):
        return size, size, size
    bounds = bound_sympy(size.node.expr, dict(ranges))
    high = int(bounds.upper) if bounds.upper < 2**31 else None
    return int(bounds.lower), int(size.node.hint), high


def spell_size(size: Any, names: Mapping[str, str]) -> int | str:
    """A traced size as a number, or as its formula with `names` in place of the symbols."""
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    spelled = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(size))
    return names.get(str(size), spelled)


def is_module_state(node: fx.Node) -> bool:
    """Whether a placeholder of Dynamo's is a parameter or buffer that its graph only reads."""
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(marked) and not is_mutated(node)


def is_mutated(node: fx.Node) -> bool:
    """Whether a graph of Dynamo's writes to this placeholder."""
    return bool(write_count(traced_value(node)))


def write_count(value: Any) -> int:
    """How often a tensor has been changed in place, where torch counts that."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def all_reduce(tensor: torch.Tensor, group: str) -> torch.Tensor:
    """The sum over the process group of that name, as functional collectives that Dynamo traces."""
    ops = torch.ops._c10d_functional
    total: torch.Tensor = ops.wait_tensor(ops.all_reduce(tensor, "sum", group))
    return total


def all_gather(tensor: torch.Tensor, world_size: int, group: str) -> torch.Tensor:
    """Every rank's tensor, joined along the first axis."""
    ops = torch.ops._c10d_functional
    joined: torch.Tensor = ops.wait_tensor(ops.all_gather_into_tensor(tensor, world_size, group))
    return joined
