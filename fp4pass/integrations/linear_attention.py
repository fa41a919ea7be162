"""Makes transformers' gated delta nets call the ops `causal_conv` and `delta_rule`.

Such a module's `forward` calls four functions that are globals of its file, some through a helper,
and that trace to thousands of nodes. `bind` gives the module a subclass whose `forward` and helpers
are the same code with other globals, so no other model changes. Each function is first compared
with its stand-in on sample values, and still runs for what the ops do not cover, such as gradients
and packed sequences.
"""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp4pass.kernels.errors import Error
from fp4pass.ops import causal_conv, delta_rule
from fp4pass.preferences import Preferences
from fp4pass.state import QuantLayer

log = logging.getLogger("fp4pass")

_STAND_INS = {  # for each of transformers' functions, a method of `_StandIn`
    "causal_conv1d_fn": "convolve",
    "causal_conv1d_update": "convolve_next",
    "torch_chunk_gated_delta_rule": "chunked_rule",
    "torch_recurrent_gated_delta_rule": "recurrent_rule",
}
_PACKING = ("cu_seqlens", "cu_seq_lens_q", "seq_idx")
_ACTIVATIONS = {None: "none", "silu": "silu", "swish": "silu"}
_CAUSAL_CONV, _DELTA_RULE = causal_conv.OP.canonical, delta_rule.OP.canonical


class HeldState:
    """What a cache may give a bound module in place of a state, to have it updated in place.

    `rows` and `counts` are the ops' operands; ops/sequences.py describes them.
    """

    rows: Tensor | None = None
    counts: Tensor | None = None
    preferences: str = ""  # these override the ones that the model's layers keep

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The states of all rows, [R, *shape]."""
        raise NotImplementedError


class Continued(NamedTuple):
    """What a cache's `update_conv_state` may return: the new inputs, [B, C, T], and their state."""

    x: Tensor
    state: HeldState


def bind(model: nn.Module) -> None:
    """Make each gated delta net of `model` call the ops, on the backends that its layers allow."""
    for module in model.modules():
        original = _original_class(module)
        if _can_bind(original):
            _set_class(module, _bound_class(original, _preferences(module, model)))


def is_bound(module: nn.Module) -> bool:
    """Whether this very module calls the ops, and so accepts a `HeldState`."""
    return _original_class(module) is not type(module)


@contextlib.contextmanager
def bound(model: nn.Module) -> Iterator[None]:
    """Bind `model` meanwhile."""
    classes = {module: type(module) for module in model.modules()}
    bind(model)
    try:
        yield
    finally:
        for module, cls in classes.items():
            if type(module) is not cls:
                _set_class(module, cls)


def _preferences(module: nn.Module, model: nn.Module) -> str:
    """The backends allowed for the module's first quantized layer, or else for the model's."""
    layers = (m for root in (module, model) for m in root.modules() if isinstance(m, QuantLayer))
    kept = Preferences.decode(next((layer.preferences for layer in layers), ""))
    return Preferences(allowed_backends=kept.allowed_backends).encode()


def _original_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_fp4pass_original", type(module))


def _set_class(module: Any, cls: Any) -> None:
    hooked = vars(module).get("_old_forward")  # accelerate's hook calls this, not the class
    if getattr(hooked, "__func__", None) is type(module).forward:
        module._old_forward = MethodType(cls.forward, module)
    module.__class__ = cls


@functools.cache
def _bound_class(original: Any, preferences: str) -> Any:
    theirs = inspect.unwrap(original.forward).__globals__
    ours = {name: _stand_in(name, theirs[name], preferences) for name in _STAND_INS}
    # Given a `__name__`, Dynamo would guard on the globals of that module instead of these.
    scope = {name: value for name, value in theirs.items() if name != "__name__"} | ours
    helpers = _helpers(inspect.unwrap(original.forward))
    scope |= {name: _with_globals(helper, scope) for name, helper in helpers.items()}

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_module, (original, preferences), module.__getstate__()

    members = {
        "forward": _with_globals(original.forward, scope),
        "_fp4pass_original": original,
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "__doc__": original.__doc__,
    }
    return type(original.__name__, (original,), members)


def _helpers(forward: Any) -> dict[str, Any]:
    """The functions of its file that `forward` calls, and that call any of the four in turn."""
    scope = forward.__globals__
    names = (name for name in forward.__code__.co_names if name not in _STAND_INS)
    called = {name: _in_plain_torch(scope[name]) for name in names if callable(scope.get(name))}
    return {
        name: function
        for name, function in called.items()
        if getattr(function, "__globals__", None) is scope
        and _STAND_INS.keys() & function.__code__.co_names
    }


def _new_module(original: Any, preferences: str) -> Any:
    """An empty module, for `copy` and `pickle` to fill. Pickled models name this function."""
    return object.__new__(_bound_class(original, preferences) if _can_bind(original) else original)


def _with_globals(function: Any, scope: dict[str, Any]) -> Any:
    """A copy of `function`, and of its decorators, whose innermost code has other globals."""
    closure, inner = function.__closure__, getattr(function, "__wrapped__", None)
    attributes = dict(vars(function))
    if inner is not None:
        attributes["__wrapped__"] = copied = _with_globals(inner, scope)
        closure = tuple(CellType(copied) if c.cell_contents is inner else c for c in closure)
        scope = function.__globals__
    code = function.__code__.replace()  # Dynamo keeps its graphs with the code object
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(copy).update(attributes)
    return copy


def _is_copyable(function: Any) -> bool:
    """Whether each decorator holds what it wraps in its closure, as `_with_globals` needs."""
    if not inspect.isfunction(function):
        return False
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return True
    return any(c.cell_contents is inner for c in function.__closure__ or ()) and _is_copyable(inner)


@functools.cache
def _can_bind(cls: Any) -> bool:
    forward = inspect.unwrap(inspect.getattr_static(cls, "forward"))
    if not inspect.isfunction(forward):
        return False
    if not _STAND_INS.keys() <= forward.__globals__.keys():
        return False
    callers = (forward, *_helpers(forward).values())
    if not _STAND_INS.keys() <= {name for f in callers for name in f.__code__.co_names}:
        return False
    faults = [
        f"{name} is not the function that the op defines"
        for name in _STAND_INS
        if not _matches(name, forward.__globals__[name])
    ]
    if not _is_copyable(cls.forward):
        faults.append("its forward has a decorator that cannot be copied")
    if faults:
        log.warning("fp4pass: %s keeps its own, slower code: %s", cls.__name__, "; ".join(faults))
    return not faults


def _stand_in(name: str, theirs: Callable[..., Any], preferences: str) -> Any:
    count = len(_parameters(getattr(_StandIn, _STAND_INS[name]))) - 1
    unknown = [parameter for parameter, _ in _parameters(_in_plain_torch(theirs))[count:]]
    return getattr(_StandIn(theirs, preferences, (*_PACKING, *unknown)), _STAND_INS[name])


def _parameters(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    """The name and the default of each named parameter."""
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in parameters if p.kind is not p.VAR_KEYWORD]


def _in_plain_torch(function: Any) -> Any:
    """What transformers wraps to pick an installed library instead, which would need a GPU."""
    if isinstance(function, nn.Module):  # the package `kernels` wraps it once more
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


@functools.cache
def _matches(name: str, function: Callable[..., Any]) -> bool:
    """Whether it takes its stand-in's parameters, and gives and writes the same on samples."""
    theirs, ours = _in_plain_torch(function), _stand_in(name, function, "")
    if _parameters(theirs)[: len(_parameters(ours))] != _parameters(ours):
        return False
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for their_sample, our_sample in zip(_samples(name), _samples(name), strict=True):
            pairs = zip(_outcome(theirs, their_sample), _outcome(ours, our_sample), strict=False)
            if not all(a.shape == b.shape and (a - b).norm() <= 1e-4 * a.norm() for a, b in pairs):
                return False
    return True


def _outcome(function: Callable[..., Any], arguments: Mapping[str, Any]) -> list[Tensor]:
    """The result, and the new state if there is one."""
    result = function(**arguments)
    if isinstance(result, tuple):
        return list(result)
    return [result, *([arguments["conv_state"]] if "conv_state" in arguments else [])]


def _samples(name: str) -> Iterator[dict[str, Any]]:
    """Arguments with every option on, and with every option off. They are always the same."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    for on in (True, False):
        if name.startswith("causal_conv"):
            state = {"conv_state": random(2, 5, 4)} if name.endswith("update") else {}
            options = {"bias": random(5), "activation": "silu"} if on else {}
            yield {"hidden_states": random(2, 5, 6), "weight": random(5, 4), **state, **options}
        else:
            shape = (2, 70 if on and "chunk" in name else 3, 2)  # more than a chunk
            yield {
                "query": random(*shape, 4),
                "key": random(*shape, 4) / 4,
                "value": random(*shape, 3),
                "g": -random(*shape).abs() / 8,
                "beta": random(*shape).sigmoid(),
                "initial_state": random(2, 2, 4, 3) if on else None,
                "output_final_state": True,
                "use_qk_l2norm_in_kernel": on,
            }


@dataclass(frozen=True, eq=False)
class _StandIn:
    """Its methods have the parameters of transformers' functions, and one replaces `theirs`."""

    theirs: Callable[..., Any]
    preferences: str
    uncovered: tuple[str, ...]  # keywords that the ops have nothing for

    def convolve(
        self,
        hidden_states: Tensor | Continued,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **kwargs: Any,
    ) -> Any:
        x, state = hidden_states if isinstance(hidden_states, Continued) else (hidden_states, None)
        if not self._covers(activation in _ACTIVATIONS, (x, weight, bias), state, kwargs):
            return self.theirs(x, weight, bias, activation=activation, **kwargs)
        return self._convolve(x, weight, bias, state, activation)

    def convolve_next(
        self,
        hidden_states: Tensor,
        conv_state: Tensor | HeldState,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **kwargs: Any,
    ) -> Any:
        fits = activation in _ACTIVATIONS and (
            isinstance(conv_state, HeldState) or conv_state.shape[-1] == weight.shape[-1]
        )
        if not self._covers(fits, (hidden_states, weight, bias), conv_state, kwargs):
            return self.theirs(hidden_states, conv_state, weight, bias, activation, **kwargs)
        return self._convolve(hidden_states, weight, bias, conv_state, activation)

    def chunked_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,  # the result does not depend on it
        initial_state: Tensor | HeldState | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> Any:
        options = initial_state, output_final_state, use_qk_l2norm_in_kernel
        return self.recurrent_rule(query, key, value, g, beta, *options, **kwargs)

    def recurrent_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | HeldState | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> Any:
        """A tensor for a state stays as it is: a caller may keep it, to take tokens back later."""
        inputs, state = (query, key, value, g, beta), initial_state
        fits = query.dtype == key.dtype == value.dtype and query.shape[1] > 0
        if not self._covers(fits, inputs, state, kwargs):
            return self.theirs(
                query,
                key,
                value,
                g=g,
                beta=beta,
                initial_state=state,
                output_final_state=output_final_state,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
                **kwargs,
            )
        shape = (value.shape[2], key.shape[3], value.shape[3])
        if state is None:
            state = value.new_zeros((value.shape[0], *shape), dtype=torch.float32)
        elif isinstance(state, Tensor):
            state = state.to(value.device, torch.float32, copy=True)
        *held, preferences = self._operands(state, shape, torch.float32, value.device)
        out = _DELTA_RULE(*inputs, *held, use_qk_l2norm_in_kernel, preferences)
        return out, state if output_final_state else None

    def _convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor | HeldState | None,
        activation: str | None,
    ) -> Any:
        if state is None:
            state = x.new_zeros((x.shape[0], *weight.shape))
        *held, preferences = self._operands(state, tuple(weight.shape), x.dtype, x.device)
        tokens = x.transpose(1, 2)
        out = _CAUSAL_CONV(tokens, weight, bias, *held, _ACTIVATIONS[activation], preferences)
        return out.transpose(1, 2)

    def _operands(
        self,
        state: Tensor | HeldState,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, str]:
        """An op's state, rows, counts and preferences."""
        if not isinstance(state, HeldState):
            return state, None, None, self.preferences
        preferences = f"{self.preferences} {state.preferences}".strip()  # the later one holds
        return state.tensor(shape, dtype, device), state.rows, state.counts, preferences

    def _covers(
        self,
        fits: bool,
        inputs: tuple[Tensor | None, ...],
        state: Tensor | HeldState | None,
        kwargs: Mapping[str, Any],
    ) -> bool:
        """Whether the op can take a call. transformers' function cannot take a `HeldState`."""
        tensors = [tensor for tensor in (*inputs, state) if isinstance(tensor, Tensor)]
        given = [name for name in self.uncovered if kwargs.get(name) is not None]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            reason = "a gradient"
        elif given:
            reason = given[0]
        elif not fits:
            reason = "this model's activation or mix of dtypes"
        else:
            return True
        if isinstance(state, HeldState):
            raise Error(f"linear attention with fp4pass's cache does not support {reason}")
        return False
