"""Modules that hold packed weights and call the canonical ops."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4pass import torch_private
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Experts
from fp4pass.kernels.reference import ACTIVATIONS
from fp4pass.lowering.formats import QuantWeight
from fp4pass.lowering.problem import Problem
from fp4pass.ops import linear
from fp4pass.ops.op import plan_canonical
from fp4pass.state import Operands, PackedWeight, QuantLayer

log = logging.getLogger("fp4pass")

_ABSENT: Operands = (None,) * 5


def _autocast(x: Tensor) -> Tensor:
    """Do as `nn.Linear` does under `torch.autocast`."""
    device = x.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and x.is_floating_point():
        return x.to(torch.get_autocast_dtype(device))
    return x


def _keep_16_bits_if_uncalibrated(layer: QuantLayer, weights: list[QuantWeight]) -> None:
    """Quantizing by an input scale of zero would give NaN for just the tokens that reach it."""
    unset = sorted({index for weight in weights for index in weight.uncalibrated()})
    if unset and weights[0].input_scheme != "16bit":
        whose = f" for experts {', '.join(map(str, unset))}" if len(weights) > 1 else ""
        log.warning("fp4pass: no usable input scale%s, so the activations stay in 16 bits", whose)
        for holder in layer.holders().values():
            holder.input_scheme = "16bit"


class QuantLinear(PackedWeight, QuantLayer):
    """`nn.Linear` on a packed weight: [..., K] to [..., N]."""

    def __init__(self, w: QuantWeight, bias: Tensor | None = None) -> None:
        super().__init__(w, bias)
        if len(w.shape) != 2:
            raise Error(f"QuantLinear takes one matrix, not a stack of shape {list(w.shape)}")
        _keep_16_bits_if_uncalibrated(self, [w])

    def forward(self, x: Tensor) -> Tensor:
        tensors = _autocast(x), *self.operands()
        texts = self.format_operand, self.input_scheme, self.preferences
        # The way through the dispatcher to a kernel in Python costs more than the launch.
        if not torch.compiler.is_compiling() and torch_private.can_skip_dispatcher(tensors):
            return linear.OP.run(plan_canonical, *tensors, *texts)
        out: Tensor = torch.ops.fp4pass.linear.default(*tensors, *texts)
        return out

    def holders(self) -> dict[str, PackedWeight]:
        return {"": self}

    def problems(self, dtype: torch.dtype, top_k: int = 1) -> list[Problem]:
        return [Problem.of_linear(self.projection(), dtype, self.input_scheme)]


class QuantExperts(QuantLayer):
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
        _keep_16_bits_if_uncalibrated(self, [w for w in (gate, up, down) if w is not None])

    def forward(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """[T, H], [T, top_k], [T, top_k] to [T, H]. An id outside [0, E) contributes nothing."""
        hidden = _autocast(hidden)
        if isinstance(self.activation, str):
            gate = _ABSENT if self.gate_proj is None else self.gate_proj.operands()
            first = (*gate, *self.up_proj.operands())
            return self._call(
                hidden, topk_ids, topk_weights, first, self.down_proj, self.activation
            )

        def project(weight: PackedWeight, x: Tensor, factors: Tensor) -> Tensor:
            routing = topk_ids.reshape(-1, 1), factors.reshape(-1, 1)
            return self._call(x, *routing, 2 * _ABSENT, weight, "")

        rows = hidden.repeat_interleave(topk_ids.shape[1], 0)  # one for each (token, slot)
        ones = torch.ones_like(topk_weights)
        gated = None if self.gate_proj is None else project(self.gate_proj, rows, ones)
        rows = self.activation(gated, project(self.up_proj, rows, ones)).to(hidden.dtype)
        out = project(self.down_proj, rows, topk_weights)
        return out.view(*topk_ids.shape, out.shape[1]).sum(1, dtype=hidden.dtype)

    def _call(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_and_up: Operands,
        down: PackedWeight,
        activation: str,
    ) -> Tensor:
        out: Tensor = torch.ops.fp4pass.experts.default(
            *(x, ids, weights, *gate_and_up, *down.operands()),
            *(activation, down.format_operand, down.input_scheme, self.preferences),
        )
        return out

    def holders(self) -> dict[str, PackedWeight]:
        named = {"down_proj.": self.down_proj, "up_proj.": self.up_proj}
        return named if self.gate_proj is None else {**named, "gate_proj.": self.gate_proj}

    def problems(self, dtype: torch.dtype, top_k: int = 1) -> list[Problem]:
        scheme, weights = self.down_proj.input_scheme, self.projections()
        if isinstance(self.activation, str):
            block = Experts(None, None, weights[0], self.activation).of(weights)
            return [Problem.of_experts(block, top_k, dtype, scheme)]
        singles = (Experts(None, None, weight, "") for weight in reversed(weights))
        return [Problem.of_experts(block, 1, dtype, scheme) for block in singles]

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
