"""Packed weights as module state, which survives casts, moves, saving and loading."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass import imports
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Packing, Projection
from fp4pass.lowering import layouts
from fp4pass.lowering.formats import FORMATS, QuantWeight
from fp4pass.lowering.problem import Problem
from fp4pass.ops.operands import format_operand

Operands = tuple[Tensor | None, ...]
_PARTS = ("weight", "weight_scale", "weight_scale_2", "input_scale")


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
        self.packing: Packing | None = None
        self.format_operand = weight.format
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

    def projection(self) -> Projection:
        tensors = self.weight, self.weight_scale, self.weight_scale_2, self.input_scale, self.bias
        return Projection(FORMATS[self.format], *tensors, self.packing)

    def hold(self, weight: Projection) -> None:
        self.weight, self.weight_scale, self.packing = weight.data, weight.scale, weight.packing
        self.format_operand = format_operand(self.format, self.packing)

    def checked(self, prefix: str, state: dict[str, Any]) -> Projection:
        """This weight as `state` has it. `copy_` would take a tensor of any type, and round it."""
        data, scale, *factors = (state.get(prefix + part) for part in _PARTS)
        assert data is not None and scale is not None
        try:
            new = QuantWeight(data, scale, self.format, *factors, input_scheme=self.input_scheme)
            if new.shape[-2:] != (self.out_features, self.in_features):
                raise Error(f"its shape is {list(new.shape)}, which is not the layer's")
            if self.input_scheme != "16bit" and new.uncalibrated():
                raise Error("it has an input scale of zero, but this layer quantizes its input")
        except Error as error:
            raise Error(f"cannot load {prefix}weight: {error}") from None
        return Projection(
            FORMATS[self.format], new.data, new.scale, new.global_scale, new.input_scale
        )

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


class QuantLayer(nn.Module):
    """One or more `PackedWeight`s that an op takes together.

    Whatever layout they are in, `state_dict` and `load_state_dict` speak the checkpoint's.
    """

    preferences = ""  # as `Preferences.encode` gives them

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Unlike `__init__`, this also runs for a pickled layer."""
        imports.prepare_libraries()
        return super().__new__(cls)

    def holders(self) -> dict[str, PackedWeight]:
        """By the prefix of their state, in the order that `layouts` takes them."""
        raise NotImplementedError

    def problems(self, dtype: torch.dtype, top_k: int = 1) -> list[Problem]:
        """What its ops will put to the choice."""
        raise NotImplementedError

    def projections(self) -> list[Projection]:
        return [holder.projection() for holder in self.holders().values()]

    @property
    def layout(self) -> str:
        return layouts.name_of(self.projections()[0])

    def set_layout(self, layout: str) -> None:
        """Replaces the tensors, so that there is never more than one copy of a model's weights."""
        if layout != self.layout:
            packed = layouts.convert_ahead(self.projections(), layout)
            for holder, weight in zip(self.holders().values(), packed, strict=True):
                holder.hold(weight)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self.layout != layouts.CHECKPOINT:
            # On the CPU, since a second copy of the whole model might not fit the GPU.
            device = "meta" if self.projections()[0].data.is_meta else "cpu"
            plain = layouts.convert(self.projections(), layouts.CHECKPOINT)
            for name, weight in zip(self.holders(), plain, strict=True):
                key = f"{kwargs.get('prefix', '')}{name}weight"
                state[key], state[f"{key}_scale"] = weight.data.to(device), weight.scale.to(device)
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Checks what comes in, and packs it, to be copied into the storage that graphs hold."""
        holders = {prefix + name: holder for name, holder in self.holders().items()}
        if any(name + part in state for name in holders for part in _PARTS[:2]):
            required = [name + part for name in holders for part in _PARTS[:2]]
            if absent := [key for key in required if key not in state]:
                raise Error(f"{absent[0]} is missing: a layer's codes and scales load together")
            plain = [holder.checked(name, state) for name, holder in holders.items()]
            packed = layouts.convert_ahead(plain, self.layout)
            for (name, holder), weight in zip(holders.items(), packed, strict=True):
                if weight.scale.shape != holder.weight_scale.shape:  # Marlin's planes
                    holder.weight_scale = holder.weight_scale.new_empty(weight.scale.shape)
                for part, tensor in zip(_PARTS, weight[1:5], strict=True):
                    if name + part in state and getattr(holder, part) is not None:
                        state[name + part] = tensor
        super()._load_from_state_dict(state, prefix, *args)
