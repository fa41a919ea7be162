"""Modules that hold packed weights and call the canonical ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import fp4pass.ops  # noqa: F401 (defines torch.ops.fp4pass)
from fp4pass.kernels.errors import Error
from fp4pass.kernels.reference import ACTIVATIONS
from fp4pass.lowering.formats import QuantWeight

Operands = tuple[Tensor | None, ...]
_ABSENT: Operands = (None,) * 5


class PackedWeight(nn.Module):
    """A `QuantWeight` and its bias as module state, under the names that ModelOpt gives them."""

    weight: Tensor
    weight_scale: Tensor
    weight_scale_2: Tensor | None
    input_scale: Tensor | None
    bias: nn.Parameter | None

    def __init__(self, weight: QuantWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weight, QuantWeight):
            raise Error(f"expected a QuantWeight, not {type(weight).__name__}")
        if bias is not None and (bias.shape != weight.shape[:-1] or not bias.is_floating_point()):
            raise Error(
                f"bias must be floating point of shape {list(weight.shape[:-1])}, "
                f"not {bias.dtype} of shape {list(bias.shape)}"
            )
        self.format = weight.format
        self.input_scheme = weight.input_scheme
        self.out_features, self.in_features = weight.shape[-2:]
        self.register_buffer("weight", weight.data)
        self.register_buffer("weight_scale", weight.scale)
        self.register_buffer("weight_scale_2", weight.global_scale)
        self.register_buffer("input_scale", weight.input_scale)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)

    def operands(self) -> Operands:
        return self.weight, self.weight_scale, self.weight_scale_2, self.input_scale, self.bias

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format}, input={self.input_scheme}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to(dtype)` and `.half()` cast every floating-point buffer, which would round scales."""
        packed = {id(buffer) for buffer in self.buffers(recurse=False)}

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if id(tensor) not in packed:
                return fn(tensor)
            as_integers = tensor.view(torch.int32 if tensor.itemsize == 4 else torch.uint8)
            moved = fn(as_integers)
            if moved.dtype != as_integers.dtype:
                raise Error(f"packed weights cannot become {moved.dtype}; use .to(dtype)")
            return tensor if moved is as_integers else moved.view(tensor.dtype)

        return super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]


def _autocast(x: Tensor) -> Tensor:
    """Do as `nn.Linear` does under `torch.autocast`."""
    device = x.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and x.is_floating_point():
        return x.to(torch.get_autocast_dtype(device))
    return x


class QuantLinear(PackedWeight):
    """`nn.Linear` on a packed weight: [..., K] to [..., N]."""

    def __init__(self, w: QuantWeight, bias: Tensor | None = None) -> None:
        super().__init__(w, bias)
        if len(w.shape) != 2:
            raise Error(f"QuantLinear takes one matrix, not a stack of shape {list(w.shape)}")
        self.preferences = ""

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = torch.ops.fp4pass.linear.default(
            _autocast(x), *self.operands(), self.format, self.input_scheme, self.preferences
        )
        return out


class QuantExperts(nn.Module):
    """A block of experts, each `down(activation(gate(x), up(x)))`, summed by routing weight.

    The weights are stacks with a leading E, and `gate` is None for experts without one.
    `activation` is a name from docs/formats.md, which the kernels fuse, or a function of
    `(gate, up)`, which runs between the projections.
    """

    def __init__(
        self,
        gate: QuantWeight | None,
        up: QuantWeight,
        down: QuantWeight,
        activation: str | Callable[[Any, Tensor], Tensor] = "silu",
        *,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = None if gate is None else PackedWeight(gate, gate_bias)
        self.up_proj = PackedWeight(up, up_bias)
        self.down_proj = PackedWeight(down, down_bias)
        _check_experts(gate, up, down)
        if not callable(activation) and activation not in ACTIVATIONS:
            raise Error(f"unknown activation {activation!r}; they are {', '.join(ACTIVATIONS)}")
        if gate is None and (activation == "swiglu_oss" or gate_bias is not None):
            raise Error("swiglu_oss and gate_bias need a gate, but gate is None")
        self.requires_grad_(False)  # the op has no gradient for its biases
        self.activation = activation
        self.num_experts = down.shape[0]
        self.preferences = ""

    def forward(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """[T, H], [T, top_k], [T, top_k] to [T, H]. An id outside [0, E) contributes nothing."""
        hidden = _autocast(hidden)
        if isinstance(self.activation, str):
            gate = _ABSENT if self.gate_proj is None else self.gate_proj.operands()
            operands = (*gate, *self.up_proj.operands(), *self.down_proj.operands())
            return self._call(hidden, topk_ids, topk_weights, operands, self.activation)

        def project(weight: PackedWeight, x: Tensor, factors: Tensor) -> Tensor:
            operands = (*_ABSENT, *_ABSENT, *weight.operands())
            return self._call(x, topk_ids.reshape(-1, 1), factors.reshape(-1, 1), operands, "")

        rows = hidden.repeat_interleave(topk_ids.shape[1], 0)  # one for each (token, slot)
        ones = torch.ones_like(topk_weights)
        gated = None if self.gate_proj is None else project(self.gate_proj, rows, ones)
        rows = self.activation(gated, project(self.up_proj, rows, ones)).to(hidden.dtype)
        out = project(self.down_proj, rows, topk_weights)
        return out.view(*topk_ids.shape, out.shape[1]).sum(1, dtype=hidden.dtype)

    def _call(
        self, x: Tensor, ids: Tensor, weights: Tensor, operands: Operands, activation: str
    ) -> Tensor:
        format, scheme = self.down_proj.format, self.down_proj.input_scheme
        out: Tensor = torch.ops.fp4pass.experts.default(
            x, ids, weights, *operands, activation, format, scheme, self.preferences
        )
        return out

    def extra_repr(self) -> str:
        name = self.activation if isinstance(self.activation, str) else "its own"
        return f"num_experts={self.num_experts}, activation={name}"


def _check_experts(gate: QuantWeight | None, up: QuantWeight, down: QuantWeight) -> None:
    named = {name: w for name, w in (("gate", gate), ("up", up), ("down", down)) if w is not None}
    stacks = all(len(w.shape) == 3 for w in named.values())
    if not stacks or up.shape[:2] != down.shape[::2] or (gate and gate.shape != up.shape):
        shapes = ", ".join(f"{name} {list(w.shape)}" for name, w in named.items())
        raise Error(f"experts need gate and up of [E, I, H] and down of [E, H, I], not {shapes}")
    if len({(w.format, w.input_scheme) for w in named.values()}) > 1:
        kinds = ", ".join(f"{n} {w.format} with {w.input_scheme} input" for n, w in named.items())
        raise Error(f"the projections of experts must be quantized alike, not {kinds}")
