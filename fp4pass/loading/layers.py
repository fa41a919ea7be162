"""The packed replacement for one module: from its tensors, or from the config alone."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Format
from fp4pass.loading import bypasses, experts, layouts, probes, rows, stand_ins
from fp4pass.loading.layouts import Projection, UnpackableError
from fp4pass.loading.schemes import Scheme
from fp4pass.loading.sources import Matrix, Rows, Slot, Source, naming, on_host
from fp4pass.loading.stored import META
from fp4pass.lowering.formats import FORMATS
from fp4pass.modules import QuantExperts, QuantLinear
from fp4pass.preferences import Preferences
from fp4pass.state import QuantLayer

log = logging.getLogger("fp4pass")

Packed = QuantLinear | QuantExperts


def is_layer(module: nn.Module) -> bool:
    """Whether this is the kind of module that gets quantized."""
    return isinstance(module, nn.Linear) or is_conv1d(module) or experts.has_stacks(module)


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' `Conv1D`, a linear layer whose weight is [K, N]."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def matrix(module: Any) -> torch.Tensor:
    """The weight of a layer other than experts, as [N, K]."""
    weight: torch.Tensor = module.weight
    return weight.T if is_conv1d(module) else weight


def slots(module: Any) -> dict[str, Slot]:
    """Each projection's `Slot`, by role: "gate", "up" and "down", or "" for a linear layer."""
    module = experts.described(module)
    if experts.is_experts(module):
        weights = experts.weights(module)
        return {role: Slot(tuple(w.shape), module.has_bias) for role, w in weights.items()}
    return {"": Slot(tuple(matrix(module).shape), getattr(module, "bias", None) is not None)}


def slot_of(role: str, wanted: Mapping[str, Slot]) -> Slot:
    if role != experts.JOINED:
        return wanted[role]
    count, width, hidden = wanted["up"].shape
    return Slot((count, 2 * width, hidden), wanted["up"].has_bias)


def refusal(module: nn.Module) -> str | None:
    """Why neither `QuantLinear` nor `QuantExperts` can stand in for this module."""
    if experts.is_experts(module):
        return experts.refusal(module)
    if type(module).forward is not nn.Linear.forward and not is_conv1d(module):
        return f"{type(module).__name__} has a forward of its own"
    return None


def obstacle(model: Any, name: str) -> str | None:
    """Why the model needs this layer's real weight, whatever format the checkpoint has it in."""
    module = model.get_submodule(name)
    harmless: tuple[str, ...] = () if experts.has_stacks(module) else ("device",)
    if isinstance(module, nn.Embedding):
        harmless = ("device", "dtype")
        if reason := _table_refusal(model, name):
            return reason
    elif (reason := refusal(module)) and not _has_stand_in(module):
        return reason
    for parameter in dict(module.named_parameters(recurse=False)).keys() - {"bias"}:
        for reader, use in bypasses.weight_uses(model, name, parameter, at_inference=True):
            if use not in harmless:
                return f"{reader} reads its weight directly"
    return None


def _has_stand_in(module: nn.Module) -> bool:
    if isinstance(module, nn.Linear):
        return probes.linear_groups(module) is not None
    return not experts.is_experts(module) and probes.are_experts(module)


def _table_refusal(model: Any, name: str) -> str | None:
    module = model.get_submodule(name)
    if type(module).forward is not nn.Embedding.forward or module.max_norm is not None:
        return f"{type(module).__name__} does more than look up rows"
    tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
    if f"{name}.weight" in tied or module is model.get_input_embeddings():
        return "transformers reads the input embeddings directly"
    return None


def pack(module: nn.Module, projections: Mapping[str, Projection]) -> Packed:
    """The replacement for a linear layer or a block of experts."""
    if "" in projections:
        return QuantLinear(*projections[""]).train(module.training)
    is_batched = not experts.is_experts(module) and probes.is_batched(module)
    kind = stand_ins.BatchedExperts if is_batched else QuantExperts
    return experts.pack(experts.described(module), projections, kind).train(module.training)


@dataclass(frozen=True)
class Layer:
    """A quantized layer of a checkpoint. Without `sources`, it is planned from the config alone."""

    name: str
    declared: Mapping[str, Scheme | None]  # by role
    sources: Mapping[str, Source] | None  # by role
    held: range | None = None  # if only some experts are read

    def build(
        self, module: nn.Module, device: torch.device, dtype: torch.dtype, preferences: Preferences
    ) -> nn.Module:
        """Read the tensors, and return the packed replacement for `module`.

        On the meta device nothing is read, and everything but the values is checked.
        """
        projections = self._calibrated(self._projections(module, device), preferences)
        for role, (weight, bias) in projections.items():
            projections[role] = Projection(weight, None if bias is None else bias.to(dtype))
        with naming(self.name):
            packed = self._replacement(module, projections, dtype).train(module.training)
        for part in packed.modules():
            if isinstance(part, QuantLayer):
                part.preferences = preferences.encode()
        return packed

    def format(self, module: nn.Module) -> Format:
        """The layer's format.

        This checks its tensors' names, types and shapes, and reads no data. If they are valid but
        cannot stay packed, it raises `UnpackableError`.
        """
        projections = self._projections(module, META)
        if len({p.weight.format for p in projections.values()}) > 1:
            raise UnpackableError("the projections of its experts differ in format")
        if "" in projections:
            with naming(self.name):
                self._replacement(module, projections, torch.float32)
        return FORMATS[next(iter(projections.values())).weight.format]

    def _replacement(
        self, module: nn.Module, projections: Mapping[str, Projection], dtype: torch.dtype
    ) -> nn.Module:
        if "" not in projections:
            return pack(module, projections)
        weight, bias = whole = projections[""]
        groups = probes.linear_groups(module) if isinstance(module, nn.Linear) else 1
        source = (self.sources or {}).get("")
        if isinstance(source, Rows) and len(source.parts) == 1:  # which has the part's inputs
            source = Matrix(source.parts[0])
        if isinstance(source, Matrix) and (stored := source.leaves.get(layouts.PRE_SCALE)):
            if groups != 1 or isinstance(module, nn.Embedding):
                raise UnpackableError(f"it has a {layouts.PRE_SCALE}, but is not a linear layer")
            factor = layouts.pre_scale(stored.read(weight.data.device), weight.shape[1])
            return stand_ins.ScaledInputLinear(weight, bias, factor)
        if isinstance(module, nn.Embedding):
            return stand_ins.QuantEmbedding(weight, dtype)
        if groups is not None and groups > 1:
            parts = torch.arange(weight.shape[0], device="cpu").chunk(groups)
            return stand_ins.GroupedLinear(QuantLinear(*rows.select(whole, p)) for p in parts)
        return pack(module, projections)

    def _projections(self, module: nn.Module, device: torch.device) -> dict[str, Projection]:
        wanted = slots(module)
        if self.sources is None:
            return {role: self._placeholder(role, slot) for role, slot in wanted.items()}
        projections = {}
        for role, source in self.sources.items():
            slot = slot_of(role, wanted)
            if role == experts.JOINED:
                both = source.read(slot, self.declared["up"], on_host(device))
                order = torch.arange(slot.shape[1], device="cpu")[None]
                for half, taken in experts.split(experts.described(module), order).items():
                    projections[half] = rows.moved(rows.select(both, taken[0]), device)
            else:
                projections[role] = source.read(slot, self.declared[role], device)
        declared = {scheme.input_scheme for scheme in self.declared.values() if scheme}
        if declared == {"fp8_group_ue8m0"} and layouts.share_fp8_group(projections.values()):
            log.warning("fp4pass: the scales of %s are not the declared powers of two", self.name)
        return projections

    def _placeholder(self, role: str, slot: Slot) -> Projection:
        if (scheme := self.declared[role]) is None:
            raise UnpackableError(f"its {role} projections are not quantized")
        with naming(self.name):
            return layouts.placeholder(scheme, slot.shape, slot.has_bias)

    def _calibrated(
        self, projections: dict[str, Projection], preferences: Preferences
    ) -> dict[str, Projection]:
        """Make the layer weight-only if an input scale is zero, as quantizing by it gives NaN."""
        unset = sorted({i for p in projections.values() for i in p.weight.uncalibrated()})
        if not unset:
            return projections
        unset = [self.held[index] for index in unset] if self.held else unset
        whose = "" if "" in projections else f" for experts {', '.join(map(str, unset))}"
        fault = f"{self.name} has no usable input scale{whose}"
        if preferences.activations == "checkpoint":
            raise Error(f"{fault}, so activations='checkpoint' cannot be honoured")
        log.warning("fp4pass: %s, so its activations stay in 16 bits", fault)
        return {role: layouts.weight_only(p) for role, p in projections.items()}
