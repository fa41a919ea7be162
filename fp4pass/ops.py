"""The torch ops.

    fp4pass::linear(*operands, input_scheme, preferences)      canonical: says what to compute
    fp4pass::lowered_linear(*operands, target, plan)           emitted: says which kernels do it
    fp4pass::fused_linear(*operands, target, backend)          emitted for several, by fusion
    fp4pass::fp8_linear(*operands, target, backend)            emitted where the graph quantizes
    fp4pass::attention(*operands, target)                      emitted for one new position

and the first two for `experts`. A canonical op makes the choice when it is called, so eager mode
gets the same kernels as a compiled graph. Exported programs store these schemas: they may gain
arguments with defaults, and must not change otherwise.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp4pass.calls import Call, ExpertsCall, Fp8Call, FusedCall, LinearCall
from fp4pass.kernels.errors import Error
from fp4pass.lowering import plan as plans
from fp4pass.lowering.choice import Choice
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import CPU, Arch, Target, arch_of
from fp4pass.options import Preferences

log = logging.getLogger("fp4pass")

# torch.library.custom_op would double the cost of an eager call.
_library = torch.library.Library("fp4pass", "DEF")


def choose(problem: Problem, target: Target, preferences: Preferences) -> Choice:
    """The choice, with a warning when a GPU is left to plain torch unasked."""
    choice = preferences.choose(problem, target)
    unasked = target.arch != CPU and preferences.allowed_backends is None
    if unasked and choice.steps[0].backend == "reference":
        reasons = "; ".join(f"{name}: {reason}" for name, reason in choice.rejected)
        _warn_once(f"no kernel fits, so {problem.format.name} layers run slowly ({reasons})")
    return choice


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("fp4pass: %s", message)


@functools.cache
def _eager_plan(problem: Problem, arch: Arch, preferences: str) -> str:
    return plans.encode(choose(problem, Target.of(arch), Preferences.decode(preferences)))


def _arch_as_lowered(device: torch.device, target: str) -> Arch:
    arch = arch_of(device)
    if arch.name != target:
        where = "the CPU" if arch == CPU else f"{device}, which is {arch.name}"
        raise Error(
            f"this graph was lowered for {target}, but its tensors are on {where}; "
            "move them, or lower it again without the target option"
        )
    return arch


@dataclass(frozen=True)
class Op:
    """A canonical op, the op that it is lowered to, and the reader of their operands."""

    canonical: Any
    lowered: Any
    parse: Callable[[Sequence[Any]], Call]


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4pass::{name}", fake, lib=_library)
    return getattr(torch.ops.fp4pass, name).default


def _register(
    name: str, operands: str, parse: Callable[[Sequence[Any]], Call], trainable: Sequence[str]
) -> Op:
    """`trainable` names the operands that `Call.gradients` answers for."""
    names = [operand.split()[1] for operand in operands.split(", ")]

    def run_canonical(*args: Any) -> Tensor:
        *operands, input_scheme, preferences = args
        call = parse(operands)
        arch = arch_of(call.x.device)
        return call.run(_eager_plan(call.problem(input_scheme), arch, preferences), arch)

    def run_lowered(*args: Any) -> Tensor:
        *operands, target, plan = args
        call = parse(operands)
        return call.run(plan, _arch_as_lowered(call.x.device, target))

    def fake(*args: Any) -> Tensor:
        return parse(args[:-2]).empty()

    # The backward pass is an op too, so that Inductor never sees an FP8 tensor: it cannot compile
    # one for a GPU that lacks the type.
    backward_op = _define(
        f"{name}_backward",
        f"(Tensor grad, {operands}) -> Tensor[]",
        lambda grad, *args: [g.contiguous() for g in parse(args).gradients(grad)],
        lambda grad, *args: [(t := args[names.index(n)]).new_empty(t.shape) for n in trainable],
    )

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*(arg for arg in inputs if not isinstance(arg, str)))
        ctx.texts = [arg for arg in inputs[:-2] if isinstance(arg, str)]

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = dict(zip(trainable, backward_op(grad, *ctx.saved_tensors, *ctx.texts), strict=True))
        if "bias" in names and ctx.needs_input_grad[names.index("bias")]:
            grads["bias"] = grad.reshape(-1, grad.shape[-1]).sum(0)
        return (*(grads.get(name) for name in names), None, None)

    canonical = f"({operands}, str input_scheme, str preferences) -> Tensor"
    lowered = f"({operands}, str target, str plan) -> Tensor"
    op = Op(
        _define(name, canonical, run_canonical, fake),
        _define(f"lowered_{name}", lowered, run_lowered, fake),
        parse,
    )
    for overload in (op.canonical, op.lowered):
        torch.library.register_autograd(overload, backward, setup_context=save, lib=_library)
    return op


def _projection(prefix: str = "", optional: bool = False) -> str:
    kind = "Tensor?" if optional else "Tensor"
    required = [f"{kind} {prefix}{field}" for field in ("data", "scale")]
    rest = [f"Tensor? {prefix}{field}" for field in ("global_scale", "input_scale", "bias")]
    return ", ".join(required + rest)


LINEAR = _register("linear", f"Tensor x, {_projection()}, str format", LinearCall.parse, ["x"])
EXPERTS = _register(
    "experts",
    f"Tensor x, Tensor topk_ids, Tensor topk_weights, {_projection('gate_', optional=True)}, "
    f"{_projection('up_', optional=True)}, {_projection('down_')}, str activation, str format",
    ExpertsCall.parse,
    ["x", "topk_weights"],
)
CANONICAL = {op.canonical: op for op in (LINEAR, EXPERTS)}


def _refuse_backward(ctx: Any, grads: Sequence[Tensor]) -> None:
    raise Error("fused ops have no gradient; rewrite the program with gradients enabled")


def _register_fused(
    name: str, operands: str, result: str, parse: Callable[[Sequence[Any]], FusedCall | Fp8Call]
) -> Any:
    def run(*args: Any) -> Tensor | list[Tensor]:
        *values, target, backend = args
        return parse(values).run(backend, _arch_as_lowered(values[0].device, target))

    schema = f"({operands}, str target, str backend) -> {result}"
    op = _define(name, schema, run, lambda *args: parse(args[:-2]).empty())
    torch.library.register_autograd(op, _refuse_backward, lib=_library)
    return op


FUSED_LINEAR = _register_fused(
    "fused_linear",
    "Tensor x, Tensor[] data, Tensor[] scale, Tensor?[] global_scale, Tensor?[] bias, str format, "
    "Tensor? norm_weight, float norm_eps, float norm_offset, str activation, Tensor? residual",
    "Tensor[]",
    FusedCall.parse,
)
FP8_LINEAR = _register_fused(
    "fp8_linear",
    "Tensor x, Tensor x_scale, Tensor data, Tensor scale, Tensor? global_scale, Tensor? bias, "
    "str format, str scheme, ScalarType dtype",
    "Tensor",
    Fp8Call.parse,
)


def _run_attention(*args: Any) -> Tensor:
    from fp4pass.kernels.triton.attention import attend

    *operands, target = args
    _arch_as_lowered(operands[0].device, target)
    return attend(*operands)


ATTENTION = _define(
    "attention",
    "(Tensor query, Tensor keys, Tensor values, Tensor? mask, float scale, str target) -> Tensor",
    _run_attention,
    lambda query, *args: query.new_empty(query.shape),
)
torch.library.register_autograd(ATTENTION, _refuse_backward, lib=_library)
