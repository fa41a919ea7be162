"""The ways in which a checkpoint can hold one projection, each of which reads as a `Projection`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp4pass.kernels.errors import Error
from fp4pass.loading import layouts, rows
from fp4pass.loading.grouping import Leaves
from fp4pass.loading.layouts import Projection
from fp4pass.loading.schemes import Scheme
from fp4pass.loading.stored import CPU, META, Stored, derive, read_rows, read_stack


@dataclass(frozen=True)
class Slot:
    """The shape that the model expects of one projection, and whether it has a bias."""

    shape: tuple[int, ...]
    has_bias: bool


@dataclass(frozen=True)
class Matrix:
    """The tensors of one linear layer."""

    leaves: Leaves

    def read(self, slot: Slot, declared: Scheme | None, device: torch.device) -> Projection:
        with naming(path(self.leaves)):
            return _decode({k: t.read(device) for k, t in self.leaves.items()}, slot, declared)


@dataclass(frozen=True)
class Rows:
    """Matrices that the model joins, and which of the rows of the whole it then takes."""

    parts: Sequence[Leaves]
    taken: Tensor | None = None

    def read(self, slot: Slot, declared: Scheme | None, device: torch.device) -> Projection:
        if whole := self._with_one_scale():
            return Matrix(whole).read(slot, declared, device)
        projections = []
        for part in self.parts:
            own = Slot((*layouts.codes(part).shape[:1], slot.shape[1]), slot.has_bias)
            projections.append(Matrix(part).read(own, declared, on_host(device)))
        joined = rows.join(projections)
        if self.taken is not None:
            joined = rows.select(joined, self.taken)
        if joined.weight.shape != slot.shape:
            raise Error(
                f"{path(self.parts[0])} gives a weight of shape {list(joined.weight.shape)}, "
                f"but the model needs {list(slot.shape)}"
            )
        return rows.moved(joined, device)

    def _with_one_scale(self) -> Leaves | None:
        """The shards of a table as one matrix, which is read with no second copy."""
        scale = self.parts[0].get("weight_scale")
        if self.taken is not None or not scale:
            return None
        if any(len(part) != 2 or part.get("weight_scale") is not scale for part in self.parts):
            return None
        shards = [layouts.codes(part) for part in self.parts]
        whole = derive(shards[0].name, lambda device: read_rows(shards, device))
        return {"weight": whole, "weight_scale": scale}


@dataclass(frozen=True)
class EachExpert:
    """One linear layer for each expert."""

    experts: Sequence[Leaves]
    held: range | None = None

    def part(self, held: range) -> "EachExpert":
        return replace(self, held=held)

    def read(self, slot: Slot, declared: Scheme | None, device: torch.device) -> Projection:
        examples = {leaf: tensor for expert in self.experts for leaf, tensor in expert.items()}
        each = [self.experts[index] for index in self.held or range(len(self.experts))]
        stacks = {}
        for leaf, example in examples.items():
            lacking = [expert for expert in each if leaf not in expert]
            present = [index for index, expert in enumerate(each) if leaf in expert]
            if lacking and leaf not in layouts.INPUT_SCALES:
                there = (each[present[0]][leaf] if present else example).name
                raise Error(f"{path(lacking[0])}.{leaf} is missing, though there is {there}")
            stored = [each[index][leaf] for index in present] or [example]
            stack = stacks[leaf] = read_stack(stored, device)
            if lacking:  # calibration never reached those experts
                stacks[leaf] = stack.new_zeros((len(each), *stack.shape[1:]))
                stacks[leaf][present] = stack[: len(present)]
        try:
            return _decode(stacks, slot, declared)
        except Error as error:
            for expert in each:  # to name the one at fault
                Matrix(expert).read(Slot(slot.shape[1:], slot.has_bias), declared, device)
            raise Error(f"{path(each[0])}: {error}") from None


@dataclass(frozen=True)
class Stack:
    """All the experts in one tensor: [E, N, K], or [E, K, N] if `transposed`."""

    leaves: Leaves
    transposed: bool = False
    taken: Tensor | None = None  # the model's order of the rows

    def part(self, held: range) -> "Stack":
        count = layouts.codes(self.leaves).shape[:1]
        leaves = {
            k: t.narrow(0, held) if t.shape[:1] == count else t for k, t in self.leaves.items()
        }
        return replace(self, leaves=leaves)

    def fits(self, slot: Slot) -> bool:
        codes = layouts.codes(self.leaves).read(META)
        return layouts.shape_of(codes.mT if self.transposed else codes) == slot.shape

    def read(self, slot: Slot, declared: Scheme | None, device: torch.device) -> Projection:
        with naming(path(self.leaves)):
            projection = _decode(self.tensors(on_host(device)), slot, declared)
            if self.taken is not None:
                projection = rows.select(projection, self.taken)
        return rows.moved(projection, device)

    def tensors(self, device: torch.device) -> dict[str, Tensor]:
        """Each tensor with the experts first, then N, then K."""
        tensors = {leaf: stored.read(device) for leaf, stored in self.leaves.items()}
        if (codes := layouts.codes(tensors)).dim() != 3:
            raise Error(f"the weight has shape {list(codes.shape)}, but needs 3 axes: [E, N, K]")
        for leaf, tensor in tensors.items():
            if self.transposed and tensor.dim() == 3:
                tensors[leaf] = tensor.mT
            elif tensor.numel() == 1:
                tensors[leaf] = tensor.reshape(1).expand(len(codes))
        return tensors


Source = Matrix | Rows | EachExpert | Stack


def dequantized(key: str, leaves: Leaves) -> Stored:
    """The tensor that a 16-bit checkpoint would have, in float32."""
    leaves = {leaf: tensor for leaf, tensor in leaves.items() if leaf != "bias"}

    def compute(device: torch.device) -> Tensor:
        with naming(path(leaves)):
            codes, scale = layouts.codes(leaves), leaves.get("weight_scale")
            if len(codes.shape) != 3:
                return layouts.dequantize({k: t.read(device) for k, t in leaves.items()})
            # Scales are coarser along K than along N, or else it makes no difference.
            scale = scale or leaves.get("weight_scale_inv", codes)
            transposed = scale.shape[2:] == codes.shape[2:] and scale.shape != codes.shape
            weight = layouts.dequantize(Stack(leaves, transposed).tensors(device))
            return weight.mT.contiguous() if transposed else weight

    return derive(key, compute)


def on_host(device: torch.device) -> torch.device:
    """Where to rearrange a weight, so that a GPU never holds two copies of it."""
    return device if device.type == "meta" else CPU


def path(leaves: Leaves) -> str:
    """The name on disk of the projection that these tensors make up."""
    name = (leaves.get("weight") or next(iter(leaves.values()))).name
    module, _, leaf = name.rpartition(".")
    return module if leaf in ("weight", "bias", *layouts.MARKERS) else name


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a layer's name in front of an error that lacks it."""
    try:
        yield
    except layouts.UnpackableError:
        raise
    except Error as error:
        raise Error(f"{name}: {error}") from None


def _decode(tensors: Mapping[str, Tensor], slot: Slot, declared: Scheme | None) -> Projection:
    projection = layouts.decode(tensors, slot.shape, declared)
    if slot.has_bias and projection.bias is None:
        raise Error("bias is missing")
    if not slot.has_bias and projection.bias is not None:
        raise Error("there is a bias, but the model in config.json has none")
    if projection.bias is not None and projection.bias.shape != slot.shape[:-1]:
        shape, needed = list(projection.bias.shape), list(slot.shape[:-1])
        raise Error(f"bias has shape {shape}, but the model needs {needed}")
    return projection
