"""What an op consists of, and how it becomes torch ops.

    LayerOp    linear(*operands, input_scheme, preferences)    canonical: says what to compute
               lowered_linear(*operands, target, plan)         emitted: says which kernels do it
    BoundOp    cached_attention(*operands, preferences)        canonical
               lowered_cached_attention(*operands, target, backend)
    FusedOp    attention(*operands, target, backend)           emitted by a fusion

A canonical op makes the choice when it is called, so eager mode gets the same kernels as a compiled
graph. Exported programs store the schemas: they may gain arguments with defaults, and must not
change otherwise.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fp4pass.kernels.errors import Error
from fp4pass.lowering import plan as plans
from fp4pass.lowering.backends import backend_named
from fp4pass.lowering.problem import Offer, Problem, Sizes
from fp4pass.lowering.targets import CPU, Arch, Target, arch_of
from fp4pass.preferences import Preferences

# torch.library.custom_op would double the cost of a call.
_library = torch.library.Library("fp4pass", "DEF")


class Sample(NamedTuple):
    """Random operands, on which `fp4pass doctor` and the tests compare kernels with the definition.

    One token's error varies too much to judge by, so calls of one shape are judged together.
    """

    problem: Problem | Sizes
    calls: Sequence[tuple[Any, ...]]


@dataclass(frozen=True, kw_only=True)
class Op:
    name: str
    operands: str  # as in a schema
    definition: Callable[..., Any]  # in plain torch. Each kernel takes the same, and then the arch.
    samples: Callable[[torch.device, torch.dtype], Iterable[Sample]]  # that reach every kernel
    tolerance: Callable[[Offer], float]  # for the relative error on a sample

    def define(self) -> None:
        """Registers it with torch."""
        raise NotImplementedError

    def run_offer(self, operands: Sequence[Any], backend: str, offer: Offer) -> Any:
        """Calls the emitted op with one backend's kernel."""
        raise NotImplementedError


def _call_kernel(kernel: Callable[..., Any], *operands: Any) -> Any:
    return kernel(*operands)


@dataclass(frozen=True, kw_only=True)
class FusedOp(Op):
    """An op that only the pass emits, for one backend. It may write, and has no gradient."""

    result: str = "Tensor"
    empty: Callable[..., Any]  # from the operands to uninitialised results, for tracing
    # Only if kernels take the operands in another form: (kernel, *operands) to the results.
    adapt: Callable[..., Any] = _call_kernel
    default_backend: str = ""  # for programs that were stored before the op named its backend

    @property
    def emitted(self) -> Any:
        return _overload(self.name)

    def define(self) -> None:
        self._define_emitted(self.name)

    def _define_emitted(self, name: str) -> None:
        count = len(self.operands.split(", "))

        def run(*args: Any) -> Any:
            target, backend = (*args[count:], self.default_backend)[:2]  # torch drops a default
            return self._run(args[:count], backend, arch_as_lowered(args[0].device, target))

        default = f'="{self.default_backend}"' if self.default_backend else ""
        self._define_form(name, f"str target, str backend{default}", run)

    def _define_form(self, name: str, last: str, run: Callable[..., Any]) -> None:
        count = len(self.operands.split(", "))
        schema = f"({self.operands}, {last}) -> {self.result}"
        _define(name, schema, run, lambda *args: self.empty(*args[:count]))
        if "!" not in self.operands:  # torch takes no formula for an op that writes
            torch.library.register_autograd(_overload(name), _refuse_backward, lib=_library)

    def _run(self, operands: Sequence[Any], backend: str, arch: Arch) -> Any:
        kernel = backend_named(backend).kernel(self.name, self.definition).run
        return self.adapt(lambda *values: kernel(*values, arch), *operands)

    def run_offer(self, operands: Sequence[Any], backend: str, offer: Offer) -> Any:
        return self.emitted(*operands, arch_of(operands[0].device).name, backend)


@dataclass(frozen=True, kw_only=True)
class BoundOp(FusedOp):
    """An op that a model calls in place of its own code, which traces to something unmatchable.

    Where no allowed backend has a kernel, the definition runs, as the model's own code would have.
    """

    problem: Callable[..., Sizes]  # from the operands, which it checks

    @property
    def canonical(self) -> Any:
        return _overload(self.name)

    @property
    def emitted(self) -> Any:
        return _overload(f"lowered_{self.name}")

    def define(self) -> None:
        def run(*args: Any) -> Any:
            *operands, preferences = args
            arch = arch_of(operands[0].device)
            return self._run(
                operands, _eager_backend(self.problem(*operands), arch, preferences), arch
            )

        self._define_form(self.name, "str preferences", run)
        self._define_emitted(f"lowered_{self.name}")


class LayerCall(Protocol):
    """A layer's operands with their structure back, whether the tensors are real or traced.

    Eager mode and the pass thus put the same problem to the choice.
    """

    @property
    def x(self) -> Tensor: ...

    def problem(self, input_scheme: str) -> Problem: ...

    def empty(self) -> Tensor: ...

    def run(self, plan: str, arch: Arch) -> Tensor: ...

    def gradients(self, grad: Tensor) -> list[Tensor]: ...


# From a call and the op's last two arguments, to the plan and the architecture to run it on.
Planner = Callable[[LayerCall, str, str], tuple[str, Arch]]


def plan_canonical(call: LayerCall, input_scheme: str, preferences: str) -> tuple[str, Arch]:
    arch = arch_of(call.x.device)
    return _eager_plan(call.problem(input_scheme), arch, preferences), arch


def _plan_lowered(call: LayerCall, target: str, plan: str) -> tuple[str, Arch]:
    return plan, arch_as_lowered(call.x.device, target)


@dataclass(frozen=True, kw_only=True)
class LayerOp(Op):
    """A quantized layer, whose kernel depends on the number of tokens."""

    parse: Callable[[Sequence[Any]], LayerCall]  # checks the operands, too
    run: Callable[..., Tensor]  # (planner, *arguments) to the result
    trainable: Sequence[str]  # the operands that `gradients` answers for
    is_linear: bool = False  # in `x`, whose values the backward pass then need not keep

    @property
    def canonical(self) -> Any:
        return _overload(self.name)

    @property
    def emitted(self) -> Any:
        return _overload(f"lowered_{self.name}")

    def define(self) -> None:
        forms = (
            (self.name, "str input_scheme, str preferences", plan_canonical),
            (f"lowered_{self.name}", "str target, str plan", _plan_lowered),
        )
        for name, last, planner in forms:
            schema, run = (
                f"({self.operands}, {last}) -> Tensor",
                functools.partial(self.run, planner),
            )
            _define(name, schema, run, lambda *args: self.parse(args[:-2]).empty())
        self._define_backward()

    def run_offer(self, operands: Sequence[Any], backend: str, offer: Offer) -> Any:
        target = arch_of(operands[0].device).name
        return self.emitted(*operands, target, plans.of_one(backend, offer))

    def _define_backward(self) -> None:
        """It is an op too, as Inductor cannot compile an FP8 tensor for a GPU without the type."""
        names = [operand.split()[1] for operand in self.operands.split(", ")]
        trained = [names.index(name) for name in self.trainable]
        _define(
            f"{self.name}_backward",
            f"(Tensor grad, {self.operands}) -> Tensor[]",
            lambda grad, *args: [g.contiguous() for g in self.parse(args).gradients(grad)],
            lambda grad, *args: [args[i].new_empty(args[i].shape) for i in trained],
        )

        def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
            x, *others = (arg for arg in inputs if not isinstance(arg, str))
            ctx.save_for_backward(x.new_empty(()).expand_as(x) if self.is_linear else x, *others)
            ctx.texts = [arg for arg in inputs[:-2] if isinstance(arg, str)]

        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            found = _overload(f"{self.name}_backward")(grad, *ctx.saved_tensors, *ctx.texts)
            grads = dict(zip(self.trainable, found, strict=True))
            if "bias" in names and ctx.needs_input_grad[names.index("bias")]:
                grads["bias"] = grad.reshape(-1, grad.shape[-1]).sum(0)
            return (*(grads.get(name) for name in names), None, None)

        for overload in (self.canonical, self.emitted):
            torch.library.register_autograd(overload, backward, setup_context=save, lib=_library)


def arch_as_lowered(device: torch.device, target: str) -> Arch:
    arch = arch_of(device)
    if arch.name != target:
        where = "the CPU" if arch == CPU else f"{device}, which is {arch.name}"
        raise Error(
            f"this graph was lowered for {target}, but its tensors are on {where}; "
            "move them, or lower it again without the target option"
        )
    return arch


@functools.cache
def _eager_plan(problem: Problem, arch: Arch, preferences: str) -> str:
    return plans.encode(Preferences.decode(preferences).choose(problem, Target.of(arch)))


@functools.cache
def _eager_backend(problem: Sizes, arch: Arch, preferences: str) -> str:
    return Preferences.decode(preferences).choose_backend(problem, Target.of(arch))[0]


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4pass::{name}", fake, lib=_library)


def _overload(name: str) -> Any:
    return getattr(torch.ops.fp4pass, name).default


def _refuse_backward(ctx: Any, *grads: Any) -> None:
    raise Error("fused ops have no gradient; rewrite the program with gradients enabled")
