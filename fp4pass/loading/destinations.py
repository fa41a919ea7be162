"""Finds the layer that each weight of a checkpoint goes to, and how that layer is read."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.core_model_loading import dot_natural_key

from fp4pass.kernels.errors import Error
from fp4pass.loading import experts, layers, layouts
from fp4pass.loading.conversions import Conversion
from fp4pass.loading.grouping import CODES, Leaves
from fp4pass.loading.layouts import UnpackableError
from fp4pass.loading.skeleton import Skeleton
from fp4pass.loading.sources import EachExpert, Matrix, Rows, Source, Stack, naming, path

_ROLES = experts.ROLES | {"gate_up_proj": experts.JOINED}
_IN_BLOCK = re.compile(r"(.*?)(?:\.([0-9]{1,6}))?\.(\w+?)(?:\.weight)?")


@dataclass(frozen=True)
class Destination:
    layers: Sequence[str]  # several if the weight is split
    conversion: Conversion | None = None
    role: str = ""
    expert: int | None = None


@dataclass(frozen=True)
class Weight:
    key: str  # as a 16-bit checkpoint would have it
    leaves: Leaves
    destination: Destination


def find(skeleton: Skeleton, key: str) -> Destination | None:
    """None if `key` is not the weight of a layer that can be packed."""
    renamed = skeleton.conversions.renamed(key)
    conversion = skeleton.conversions.of(renamed)
    parts = _IN_BLOCK.fullmatch(renamed)
    expert = int(parts[2]) if parts and parts[2] else None
    if parts and parts[3] in _ROLES and (block := _block(skeleton, parts[1])):
        return Destination([block], conversion, _ROLES[parts[3]], expert)

    targets = [target.rpartition(".") for target in skeleton.targets(key)]
    owners, leaves = [target[0] for target in targets], {target[2] for target in targets}
    if len(owners) == 1 and owners[0] in skeleton.blocks and (role := _ROLES.get(*leaves)):
        if conversion and role == experts.JOINED and len(conversion.rule.source_patterns) == 2:
            role = ("gate", "up")[conversion.position]
        is_one_of_many = conversion and "*" in conversion.rule.source_patterns[conversion.position]
        return Destination(owners, conversion, role, expert if is_one_of_many else None)
    modules = (skeleton.modules[owner] for owner in owners)
    if leaves == {"weight"} and all(
        layers.is_layer(m) or isinstance(m, nn.Embedding) for m in modules
    ):
        return Destination(owners, conversion)
    return None


def _block(skeleton: Skeleton, name: str) -> str | None:
    """The block of experts of this name, or else the only one in the same numbered layer."""
    if block := skeleton.locate(name, skeleton.blocks):
        return block
    numbered = re.fullmatch(r"(.*\.[0-9]+)\.(?:\w+\.)?experts", name)
    if not numbered or skeleton.locate(name, skeleton.modules):
        return None
    layer = skeleton.locate(numbered[1], skeleton.modules)
    inside = [block for block in skeleton.blocks if block.startswith(f"{layer}.")]
    return inside[0] if len(inside) == 1 else None


def sources(skeleton: Skeleton, name: str, weights: Sequence[Weight]) -> dict[str, Source]:
    """How layer `name` is read from the weights that go to it, by role."""
    if name in skeleton.blocks:
        with naming(name):
            return _of_experts(skeleton, name, weights)
    first, conversion = weights[0], weights[0].destination.conversion
    if len(weights) > 1 and not all(weight.destination.conversion for weight in weights):
        raise Error(f"{path(first.leaves)} and {path(weights[1].leaves)} are both {name}")
    if conversion is None:
        return {"": Matrix(first.leaves)}
    _check_packable(weights)
    if conversion.joins(dim=0):
        ordered = sorted(weights, key=lambda w: (_position(w), dot_natural_key(w.key)))
        return {"": Rows([weight.leaves for weight in ordered])}
    if len(weights) > 1:
        raise UnpackableError("transformers joins it other than by whole rows")
    with naming(path(first.leaves)):
        n, _ = layouts.shape_of(layouts.codes(first.leaves))[-2:]
    taken = conversion.rows(skeleton.model, (n,))[first.destination.layers.index(name)]
    return {"": Rows([first.leaves], taken)}


def _position(weight: Weight) -> int:
    return weight.destination.conversion.position if weight.destination.conversion else 0


def _check_packable(weights: Sequence[Weight]) -> None:
    for weight in weights:
        if weight.leaves.keys() == {"weight"} and weight.leaves["weight"].dtype not in CODES:
            raise UnpackableError("only some of its weights are quantized")
        if layouts.PRE_SCALE in weight.leaves:
            raise UnpackableError(f"it has a {layouts.PRE_SCALE}, but is not one linear layer")


def _of_experts(skeleton: Skeleton, name: str, weights: Sequence[Weight]) -> dict[str, Source]:
    module = experts.described(skeleton.modules[name])
    wanted = layers.slots(module)
    count, roles = wanted["down"].shape[0], list(wanted)
    if module.has_gate and any(w.destination.role == experts.JOINED for w in weights):
        roles = [experts.JOINED, "down"]
    placed: dict[str, dict[int | None, Weight]] = defaultdict(dict)
    for weight in weights:
        role, expert = weight.destination.role, weight.destination.expert
        if role not in roles or (expert or 0) >= count:
            raise Error(f"{count} experts of {', '.join(roles)} have no place for {weight.key}")
        other = placed[role].get(None) or placed[role].setdefault(expert, weight)
        if other is not weight or (expert is None and len(placed[role]) > 1):
            raise Error(f"{weight.key} and {other.key} are the same projection")
    for role, expert in itertools.product(roles, range(count)):
        if not placed[role].keys() & {None, expert}:
            raise Error(f"the {role} projection of expert {expert} is missing")
    _check_packable(weights)
    if len({(w.destination.role, layouts.codes(w.leaves).dtype) for w in weights}) > len(roles):
        raise UnpackableError("its experts differ in format")
    transposed = _are_transposed(module, weights)
    return {
        role: _stack(skeleton, placed[role][None], transposed)
        if None in placed[role]
        else EachExpert([placed[role][expert].leaves for expert in range(count)])
        for role in roles
    }


def _stack(skeleton: Skeleton, weight: Weight, transposed: bool) -> Stack:
    conversion, codes = weight.destination.conversion, layouts.codes(weight.leaves)
    if len(codes.shape) != 3:
        raise Error(f"{codes.name} has shape {list(codes.shape)}, which is not a stack of experts")
    if conversion is None or conversion.transposes() or conversion.joins(dim=1):
        return Stack(weight.leaves, transposed)
    if transposed:
        raise UnpackableError("transformers rearranges its columns")
    (taken,) = conversion.rows(skeleton.model, (1, codes.shape[1]))
    return Stack(weight.leaves, taken=taken)


def _are_transposed(module: Any, weights: Sequence[Weight]) -> bool:
    """Whether stacks are stored as [E, K, N]. One may be square, so they decide together."""
    wanted = layers.slots(module)
    stacks = [w for w in weights if len(layouts.codes(w.leaves).shape) == 3]
    for transposed in (module.is_transposed, not module.is_transposed):
        slots = (layers.slot_of(weight.destination.role, wanted) for weight in stacks)
        if all(
            Stack(w.leaves, transposed).fits(slot) for w, slot in zip(stacks, slots, strict=True)
        ):
            return bool(transposed)
    return False  # and their shapes are refused when they are read


def turned(block: nn.Module, weights: Sequence[Weight]) -> list[str]:
    """The keys of those stacks that are stored in the other orientation than the block has."""
    module = experts.described(block)
    if _are_transposed(module, weights) == module.is_transposed:
        return []
    return [weight.key for weight in weights if weight.destination.expert is None]
