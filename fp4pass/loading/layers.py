"""The packed replacement for one module: from its tensors, or from the config alone."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Format
from fp4pass.loading import experts, layouts
from fp4pass.loading.files import Stored, read_stack
from fp4pass.loading.layouts import Projection
from fp4pass.loading.schemes import Scheme
from fp4pass.lowering.formats import FORMATS
from fp4pass.modules import QuantExperts, QuantLinear
from fp4pass.preferences import Preferences

log = logging.getLogger("fp4pass")

Packed = QuantLinear | QuantExperts
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Slot:
    """The shape that the model expects of one projection, and whether it has a bias."""

    shape: tuple[int, ...]
    has_bias: bool


def is_layer(module: nn.Module) -> bool:
    """Whether this is the kind of module that gets quantized."""
    return isinstance(module, nn.Linear) or experts.is_experts(module)


def slots(module: Any) -> dict[str, Slot]:
    """Each projection's `Slot`, by role: "gate", "up" and "down", or "" for a linear layer."""
    if experts.is_experts(module):
        weights = experts.weights(module)
        return {role: Slot(tuple(w.shape), module.has_bias) for role, w in weights.items()}
    return {"": Slot(tuple(module.weight.shape), module.bias is not None)}


def refusal(module: nn.Module) -> str | None:
    """Why no packed module can stand in for this one."""
    if experts.is_experts(module):
        return experts.refusal(module)
    if type(module).forward is not nn.Linear.forward:
        return f"{type(module).__name__} has a forward of its own"
    return None


def pack(module: nn.Module, projections: Mapping[str, Projection]) -> Packed:
    packed = (
        QuantLinear(*projections[""]) if "" in projections else experts.pack(module, projections)
    )
    return packed.train(module.training)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a layer's name in front of an error that lacks it."""
    try:
        yield
    except Error as error:
        raise Error(f"{name}: {error}") from None


@dataclass(frozen=True)
class Layer:
    """A quantized layer of a checkpoint. Without `tensors`, it is planned from the config alone."""

    name: str
    declared: Mapping[str, Scheme | None]  # by role
    tensors: Mapping[str, Stored] | None
    held: tuple[range, int] | None = None  # if only some experts are read: which, and of how many

    def build(
        self, module: nn.Module, device: torch.device, dtype: torch.dtype, preferences: Preferences
    ) -> Packed:
        """Read the tensors, and return the packed replacement for `module`.

        On the meta device nothing is read, and everything but the values is checked.
        """
        if reason := refusal(module):
            raise Error(f"{self.name} is quantized, but cannot run packed: {reason}")
        projections = self._calibrated(self._projections(module, device), preferences)
        for role, (weight, bias) in projections.items():
            projections[role] = Projection(weight, None if bias is None else bias.to(dtype))
        with naming(self.name):
            packed = pack(module, projections)
        packed.preferences = preferences.encode()
        return packed

    def format(self, module: nn.Module) -> Format:
        """The layer's format.

        This checks its tensors' names, types and shapes, and reads no data.
        """
        projection = next(iter(self._projections(module, torch.device("meta")).values()))
        return FORMATS[projection.weight.format]

    def _projections(self, module: nn.Module, device: torch.device) -> dict[str, Projection]:
        wanted = slots(module)
        if self.tensors is None:
            return {role: self._placeholder(role, slot) for role, slot in wanted.items()}
        if "" in wanted:
            return {"": self._read_one(self.tensors, "", wanted[""], device)}
        if any("." in key for key in self.tensors):
            with naming(self.name):
                each = _by_expert(self.tensors, wanted, self._experts(wanted["down"])[1])
            return {r: self._read_each(each[r], r, slot, device) for r, slot in wanted.items()}
        with naming(self.name):
            stacks = _read_blocks(self.tensors, module, device)
            return {role: self._decode(stacks[role], role, slot) for role, slot in wanted.items()}

    def _experts(self, slot: Slot) -> tuple[range, int]:
        return self.held or (range(slot.shape[0]), slot.shape[0])

    def _placeholder(self, role: str, slot: Slot) -> Projection:
        with naming(self.name):
            if (scheme := self.declared[role]) is None:
                raise Error(f"the experts are quantized, but not their {role} projection")
            return layouts.placeholder(scheme, slot.shape, slot.has_bias)

    def _read_one(
        self, tensors: Mapping[str, Stored], role: str, slot: Slot, device: torch.device
    ) -> Projection:
        with naming(_path(tensors)):
            return self._decode({k: t.read(device) for k, t in tensors.items()}, role, slot)

    def _read_each(
        self, each: list[dict[str, Stored]], role: str, slot: Slot, device: torch.device
    ) -> Projection:
        """One projection of every expert that is held, as a stack."""
        examples = {leaf: tensor for expert in each for leaf, tensor in expert.items()}
        each = [each[index] for index in self._experts(slot)[0]]
        stacks = {}
        for leaf, example in examples.items():
            lacking = [expert for expert in each if leaf not in expert]
            present = [index for index, expert in enumerate(each) if leaf in expert]
            if lacking and leaf not in layouts.INPUT_SCALES:
                there = (each[present[0]][leaf] if present else example).name
                raise Error(f"{_path(lacking[0])}.{leaf} is missing, though there is {there}")
            stored = [each[index][leaf] for index in present] or [example]
            stack = stacks[leaf] = read_stack(stored, device)
            if lacking:  # calibration never reached those experts
                stacks[leaf] = stack.new_zeros((len(each), *stack.shape[1:]))
                stacks[leaf][present] = stack[: len(present)]
        try:
            return self._decode(stacks, role, slot)
        except Error as error:
            for expert in each:  # to name the one at fault
                self._read_one(expert, role, Slot(slot.shape[1:], slot.has_bias), device)
            raise Error(f"{self.name}: {error}") from None

    def _decode(self, tensors: Mapping[str, Tensor], role: str, slot: Slot) -> Projection:
        projection = layouts.decode(tensors, slot.shape, self.declared[role])
        if slot.has_bias and projection.bias is None:
            raise Error("bias is missing")
        if not slot.has_bias and projection.bias is not None:
            raise Error("there is a bias, but the model in config.json has none")
        return projection

    def _calibrated(
        self, projections: dict[str, Projection], preferences: Preferences
    ) -> dict[str, Projection]:
        """Make the layer weight-only if an input scale is zero, as quantizing by it gives NaN."""
        unset = sorted({i for p in projections.values() for i in p.weight.uncalibrated()})
        if not unset:
            return projections
        unset = [self.held[0][index] for index in unset] if self.held else unset
        whose = "" if "" in projections else f" for experts {', '.join(map(str, unset))}"
        fault = f"{self.name} has no usable input scale{whose}"
        if preferences.activations == "checkpoint":
            raise Error(f"{fault}, so activations='checkpoint' cannot be honoured")
        log.warning("fp4pass: %s, so its activations stay in 16 bits", fault)
        return {role: layouts.weight_only(p) for role, p in projections.items()}


def _path(tensors: Mapping[str, Stored]) -> str:
    """The name on disk of the projection that these tensors make up."""
    return next(iter(tensors.values())).name.rpartition(".")[0]


def _by_expert(
    tensors: Mapping[str, Stored], wanted: Mapping[str, Slot], count: int
) -> dict[str, list[dict[str, Stored]]]:
    """Sort tensors named like "3.up_proj.weight" by role, then expert, then their last part."""
    each: dict[str, list[dict[str, Stored]]] = {r: [{} for _ in range(count)] for r in wanted}
    for key, tensor in tensors.items():
        parts = re.fullmatch(r"([0-9]{1,6})\.(\w+)\.(\w+)", key)
        role = experts.ROLES.get(parts[2], "") if parts else ""
        if not parts or role not in wanted or int(parts[1]) >= count:
            roles = ", ".join(wanted)
            raise Error(f"{count} experts of {roles} have no place for {tensor.name}")
        if (other := each[role][int(parts[1])].setdefault(parts[3], tensor)) is not tensor:
            raise Error(f"{tensor.name} and {other.name} are the same projection")
    for role, stack in each.items():
        if {} in stack:
            raise Error(f"the {role} projection of expert {stack.index({})} is missing")
    return each


def _read_blocks(
    tensors: Mapping[str, Stored], module: Any, device: torch.device
) -> dict[str, dict[str, Tensor]]:
    """Read experts that are stored stacked, as gpt-oss has them.

    Gate and up are one tensor, and the codes are [E, N, K/32, 16].
    """
    leaves = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}
    stacks = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    known = {f"{stack}_{part}": (stack, leaf) for stack in stacks for part, leaf in leaves.items()}
    for key in known:
        if key not in tensors and not key.endswith("_bias"):
            raise Error(f"{key} is missing")
    by_role: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, stored in tensors.items():
        if key not in known:
            raise Error(f"there is no place for {stored.name}")
        stack, leaf = known[key]
        rank = {"weight": 4, "weight_scale": 3, "bias": 2}[leaf]
        if len(stored.shape) != rank or stored.shape[1] < 2:
            raise Error(f"{key} has shape {list(stored.shape)}, but needs {rank} axes: [E, N, ...]")
        tensor = stored.read(device if device.type == "meta" else _CPU)
        tensor = tensor.flatten(2) if leaf == "weight" else tensor
        whole = {stack.removesuffix("_proj"): tensor}
        for role, rows in (
            experts.split(module, tensor) if stack == "gate_up_proj" else whole
        ).items():
            by_role[role][leaf] = rows.contiguous().to(device)
    return by_role
