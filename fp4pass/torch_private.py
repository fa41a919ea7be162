"""Every use of torch's private API. tests/test_torch_private.py fails when torch changes one.

The compiler's modules take seconds to import, so each is imported by the function that needs it.
"""

import contextlib
import functools
import importlib
import inspect
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx, nn
from torch._guards import TracingContext, tracing
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides, dtype
ADD_TO_EACH = torch.ops.aten._foreach_add_.Scalar
ZERO_EACH = torch._foreach_zero_
DispatchMode = TorchDispatchMode
ASSERT_OP = torch.ops.aten._assert_async.msg
REQUIRED = inspect.Parameter.empty


class Parameter(NamedTuple):
    """A parameter of an op's schema or of a Python function."""

    name: str
    default: Any = REQUIRED
    keyword_only: bool = False
    is_list: bool = False
    aliased: bool = False  # `Tensor(a)` or `Tensor(a!)`
    written: bool = False  # `Tensor(a!)`


def _key_bits(*names: str) -> int:
    keys = (torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name)) for name in names)  # type: ignore[arg-type]
    return functools.reduce(operator.or_, (key.raw_repr() for key in keys))


_ORDINARY_KEYS = _key_bits(
    *("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"),
    *("ADInplaceOrView", "BackendSelect"),
)


def can_skip_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the dispatcher would do nothing with an op on these tensors but call its kernel.

    It has more to do for autograd, a tensor subclass, a mode, a transform, a tracer or a profiler.
    """
    if torch.overrides.has_torch_function(tensors):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    with_gradients = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None:
            keys |= torch._C._dispatch_keys(tensor).raw_repr()
            if with_gradients and tensor.requires_grad:
                return False
    return not (keys & ~_ORDINARY_KEYS or torch.autograd.profiler._is_profiler_enabled)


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


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def children(module: nn.Module) -> dict[str, Any]:
    """The dict itself, with every name of a child that has several."""
    return module._modules


def tables(module: nn.Module) -> tuple[Mapping[Any, Any], ...]:
    """The dicts in which a module keeps its children, its tensors and its forward hooks."""
    held = module._modules, module._parameters, module._buffers
    return *held, module._forward_pre_hooks, module._forward_hooks


def allow_dynamic(tensor: Tensor, axis: int) -> None:
    """Asks Dynamo to compile for any size of this axis."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, axis)


def with_recompile_limit(compiled: Callable[..., Any], limit: int) -> Callable[..., Any]:
    """Past its limit of graphs for one function, Dynamo would run the rest in eager mode."""
    from torch._dynamo import config

    def run(*args: Any) -> Any:
        with config.patch(recompile_limit=max(limit, config.recompile_limit)):
            return compiled(*args)

    return run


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
    return bool(write_count(node.meta["example_value"]))


def write_count(value: Any) -> int:
    """Grows with each write to a tensor, except through `.data` and under `inference_mode`."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def write_counter(tensors: Sequence[Tensor]) -> Callable[[], int]:
    """Adds up the `write_count` of thousands of tensors, without a Python call for each."""
    counted = [tensor for tensor in tensors if not tensor.is_inference()]
    return lambda: sum(map(operator.attrgetter("_version"), counted))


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


def operator_name(target: Any) -> str | None:
    """Such as "aten::mul", for any overload of it; None for a Python function."""
    if isinstance(target, HigherOrderOperator):
        return f"higher_order::{target.name()}"
    if isinstance(target, OpOverload):
        target = target.overloadpacket
    return str(target._qualified_op_name) if isinstance(target, OpOverloadPacket) else None


@functools.lru_cache(4096)
def overloads(op: Any) -> tuple[Any, ...]:
    """The overloads of an op, or of the ATen op of that name, except those for lists and names."""
    if isinstance(op, str):
        op = getattr(torch.ops.aten, op, None) if op.isidentifier() else None
    if not isinstance(op, OpOverloadPacket):
        return (op,) if isinstance(op, OpOverload) else ()
    found = (getattr(op, name) for name in op.overloads())
    dispatched = [each for each in found if torch._C._dispatch_has_kernel(each.name())]
    named = [each for each in dispatched if re.search(r"\bstr\S* (dim|names)", str(each._schema))]
    return tuple(each for each in dispatched if each not in named)


@functools.lru_cache(4096)
def parameters(overload: Any) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(
            each.name,
            each.default_value if each.has_default_value() else REQUIRED,
            each.kwarg_only,
            is_list=isinstance(each.type, torch.ListType),
            aliased=each.alias_info is not None,
            written=each.alias_info is not None and each.alias_info.is_write,
        )
        for each in overload._schema.arguments
    )


def declares_writes(overload: Any) -> bool:
    """Whether an op's schema marks all that it writes to. `set_` also makes its inputs aliases."""
    if overload.namespace != "aten":
        return True
    has_statistics = any(each.name == "running_mean" for each in parameters(overload))
    rebinds = operator_name(overload) in ("aten::set_", "aten::set_data")
    return not (has_statistics or rebinds or torch.Tag.maybe_aliasing_or_mutating in overload.tags)


def declares_aliases(overload: Any) -> bool:
    """Whether an op's schema marks all that it may return. A composite ATen op's need not."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return overload.namespace != "aten" or not overload.has_kernel_for_dispatch_key(composite)


def hint(size: Any) -> int:
    """The value that a size had when it was traced, without guarding on it; -1 if it had none."""
    if isinstance(size, int):
        return size
    return -1 if size.node.hint is None else int(size.node.hint)


def symbols(traced: Any) -> set[Any]:
    """The dynamic sizes and numbers that a traced value depends on."""
    from torch.fx.experimental.symbolic_shapes import free_symbols

    if isinstance(traced, Tensor):
        traced = list(traced.shape)
    return set(free_symbols(traced))


def symbols_of_ratio(a: Any, b: Any) -> set[Any]:
    """The symbols that the quotient of two dynamic sizes depends on."""
    ratio = a.node.expr / b.node.expr
    return set(ratio.cancel().free_symbols) if ratio.free_symbols else set()


def with_symbols_at(size: Any, number: int) -> int:
    """The value of a dynamic size if each of its symbols is `number`."""
    return int(size.node.expr.subs(dict.fromkeys(symbols(size), number)))


def can_guard(size: Any) -> bool:
    """Whether `int(size)` makes Dynamo guard the one symbol that a dynamic size depends on."""
    compiling = TracingContext.try_get() is not None and not size.node.shape_env.frozen
    return compiling and len(symbols(size)) == 1 and bool(size.node.expr.is_polynomial())


def marked_dynamic(tensor: Any) -> set[int]:
    """The axes given to `mark_dynamic`. A guard that fixes one is an error."""
    return set(getattr(tensor, "_dynamo_dynamic_indices", ()))


def marked_with_range(tensor: Any) -> set[int]:
    """Those of them that were given a `min` or a `max`. Any guard on one is an error."""
    ranges = getattr(tensor, "_dynamo_dynamic_range", ())
    return {each.dim for each in ranges if (each.min, each.max) != (None, None)}


def is_plain(traced: Any) -> bool:
    """Whether a traced value stands for an ordinary tensor, not for a subclass."""
    return isinstance(traced, FakeTensor)


def mode_of(traced: Tensor) -> FakeTensorMode:
    """The mode in which ops on a traced tensor give traced tensors."""
    assert isinstance(traced, FakeTensor)
    return traced.fake_mode


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Tensors are real in here, whatever is being compiled and whatever the defaults are."""
    is_default = torch.get_default_device().type == "cpu"  # entering a device slows every op
    with (
        tracing(None),
        unset_fake_temporarily(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        contextlib.nullcontext() if is_default else torch.device("cpu"),
    ):
        yield


def trace_to_aten(function: Callable[..., Any], layouts: Sequence[Layout]) -> fx.GraphModule:
    """Trace a function to a graph of ATen ops without writes. No tensor is allocated.

    `functionalize` misses a write through a composite op that returns its input, such as `type_as`.
    So a first trace decomposes those, and only a second one removes the writes.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    def trace(function: Callable[..., Any]) -> fx.GraphModule:
        with FakeTensorMode(allow_non_fake_inputs=True):
            inputs = [torch.empty_strided(shape, strides, dtype=t) for shape, strides, t in layouts]
        return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)

    module = trace(function)
    ops = (node.target for node in module.graph.nodes if isinstance(node.target, OpOverload))
    writes = any(each.written for op in ops for each in parameters(op))
    return trace(torch.func.functionalize(module)) if writes else module


def steps_of(
    formula: Callable[..., Tensor], operands: Sequence[fx.Node], result: fx.Node
) -> tuple[fx.Node, ...]:
    """The nodes of a post-grad graph by which `result` is `formula(*operands)`, if it is.

    The formula is decomposed as Inductor does it, which changes from release to release.
    """
    from torch._inductor import pattern_matcher

    values = [node.meta["val"] for node in operands]
    with mode_of(values[0]):
        traced = pattern_matcher.fwd_only(lambda *args: formula(*args), values)
    names = [node.name for node in operands]
    match = pattern_matcher.fx_to_pattern(traced, argnames=names).match(result)
    if pattern_matcher.is_match(match) and match.kwargs == dict(zip(names, operands, strict=True)):
        return tuple(match.nodes)
    return ()


def inner_names(traced: Any) -> list[str]:
    """The attributes in which a tensor subclass keeps its tensors."""
    return list(traced.__tensor_flatten__()[0]) if hasattr(traced, "__tensor_flatten__") else []


def inner_tensor_op() -> Any:
    """How an exported program reads a tensor inside a subclass."""
    importlib.import_module("torch.export.custom_ops")
    return torch.ops.export.access_subclass_inner_tensor.default


def copy_input(graph: fx.Graph, original: Any, inner: str | None = None) -> fx.Node:
    """An input of a Dynamo graph as one of `graph`, or else the tensor of that name inside it.

    That is static if its holder is: a CUDA graph would otherwise copy it on every call.
    """
    if inner is None:
        node: Any = graph.node_copy(original)
    else:
        node = graph.placeholder(f"{original.name}_{inner}")
        node.meta["example_value"] = getattr(original.meta["example_value"], inner)
        node.meta["tensor_dict"] = original.meta.get("tensor_dict", {})
    node._dynamo_source = None if inner else original._dynamo_source
    return cast(fx.Node, node)
