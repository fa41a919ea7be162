"""The parallel plan that a transformers model declares, as a cut for each layer.

A layer that is cut on its own takes and gives whole tensors, so it is right in any model. Where the
plan pairs column- and row-parallel siblings, what passes between them stays in parts, which saves
all but one collective. Experts need no plan: each rank takes some of them.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Format
from fp4pass.loading import bypasses, experts, layers
from fp4pass.parallel import cuts
from fp4pass.parallel.cuts import Axis, Cut, Parts

_PAIRED = ("colwise", "rowwise")
_WIDTH_UNITS = (128, 64, 32, 16, 8, 1)
_SUGGESTED_SIZES = range(2, 17)


@dataclass
class Split:
    cuts: dict[str, Cut] = field(default_factory=dict)
    # By attention module and rank, the query heads for each key/value head.
    kv_groups: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Member:
    """A layer to be cut."""

    name: str
    axis: Axis
    size: int
    format: Format | None

    def __str__(self) -> str:
        block = cuts.scale_block(self.format, self.axis)
        blocks = f" in {self.format.name} blocks of {block}" if self.format and block > 1 else ""
        return f"{self.name} has {self.axis}={self.size}{blocks}"


@dataclass(frozen=True)
class _Group:
    """Layers that must be cut at the same places, which lie between `count` equal shares."""

    name: str
    members: list[_Member]
    count: int  # of experts, query heads, or channels
    kv_group: int | None = None  # for attention, the query heads for each key/value head

    def cut(self, world_size: int) -> Parts | None:
        if self.members[0].axis == "E":
            return cuts.evenly(self.count, world_size) if self.count >= world_size else None
        choices = [
            parts
            for parts in self._candidates(world_size)
            if len(parts) == world_size
            and all(cuts.fits(self.of(m, p), m.format, m.axis) for m in self.members for p in parts)
        ]
        return cuts.best(choices)

    def of(self, member: _Member, part: range) -> range:
        """The rows or columns of `member` that go with the shares in `part`.

        Ranks that share a key/value head each get a copy of it.
        """
        group = self.kv_group or 1
        head_dim = self.members[-1].size // self.count
        if group > 1 and member.size * group == self.count * head_dim:
            return range(part.start // group * head_dim, -(-part.stop // group) * head_dim)
        width = member.size // self.count
        return range(part.start * width, part.stop * width)

    def _candidates(self, world_size: int) -> Iterator[Parts]:
        if self.kv_group is None:
            for first in range(len(_WIDTH_UNITS)):
                yield cuts.divide(range(self.count), _WIDTH_UNITS[first:], world_size)
            return
        # More heads at a time, until they end where scale blocks do.
        for groups in (1, 2, 4, 8):
            units = (groups * self.kv_group, self.kv_group, 1)
            yield cuts.divide(range(self.count), units, world_size)


def plan(model: Any, formats: Mapping[str, Format], fixed: Collection[str], size: int) -> Split:
    """Cut a weightless, unpacked model for `size` ranks. The layers in `fixed` stay whole."""
    split = Split()
    if size == 1:
        return split
    groups, singles = _groups(model, formats, fixed)
    if not groups and not singles:
        raise Error(
            f"{type(model).__name__} declares no tensor-parallel plan and has no experts, so it "
            "cannot be split over ranks; device_map='auto' spreads its layers over GPUs"
        )
    for group in groups:
        if (parts := group.cut(size)) is None:
            raise Error(_refusal(group, groups, size))
        for member in group.members:
            own = tuple(group.of(member, part) for part in parts)
            split.cuts[member.name] = Cut(member.axis, own, paired=member.axis != "E")
        if group.kv_group is not None:
            split.kv_groups[group.name] = tuple(min(len(part), group.kv_group) for part in parts)
    for member in singles:  # one with fewer blocks than there are ranks is small, and stays whole
        if parts := _Group(member.name, [member], member.size).cut(size):
            split.cuts[member.name] = Cut(member.axis, parts)
    return split


def _groups(
    model: Any, formats: Mapping[str, Format], fixed: Collection[str]
) -> tuple[list[_Group], list[_Member]]:
    """The layers that must be cut together, and those to be cut on their own."""
    groups: list[_Group] = []
    singles: list[_Member] = []
    siblings: dict[str, list[_Member]] = defaultdict(list)
    irregular = set()  # parents with a planned layer that cannot be paired
    tied = {key.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for key in pair}
    for name, module in model.named_modules():
        parent, style = name.rpartition(".")[0], _style(model, name)
        if experts.is_experts(module):
            if not experts.refusal(module):
                count = len(module.down_proj)
                groups.append(_Group(name, [_Member(name, "E", count, None)], count))
        elif "colwise" in style or "rowwise" in style:
            is_tied = name in tied and name not in formats
            can_cut = not is_tied and name not in fixed and _is_plain_linear(model, name)
            if can_cut:
                axis: Axis = "N" if "colwise" in style else "K"
                size = module.out_features if axis == "N" else module.in_features
                member = _Member(name, axis, size, formats.get(name))
                (siblings[parent] if style in _PAIRED else singles).append(member)
            if not can_cut or style not in _PAIRED:
                irregular.add(parent)
    for parent, members in siblings.items():
        group = None if parent in irregular else _pair(parent, model.get_submodule(parent), members)
        if group is None:
            singles += members
        else:
            groups.append(group)
    return groups, singles


def _style(model: Any, name: str) -> str:
    declared: Mapping[str, str] = model.tp_plan or {}
    return declared.get(name) or declared.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), "")


def _is_plain_linear(model: nn.Module, name: str) -> bool:
    """Whether it is only ever called, and computes what `nn.Linear` does."""
    module = model.get_submodule(name)
    uses = (
        use for part in ("weight", "bias") for _, use in bypasses.weight_uses(model, name, part)
    )
    is_linear = isinstance(module, nn.Linear) and not layers.refusal(module)
    return is_linear and all(use in ("dtype", "device") for use in uses)


def _pair(name: str, parent: Any, members: list[_Member]) -> _Group | None:
    """The members as an MLP or as attention, with the row-parallel one last; None if neither."""
    members = sorted(members, key=lambda member: member.axis == "K")
    *columns, row = members
    if {member.axis for member in columns} != {"N"} or row.axis != "K":
        return None
    if next(parent.parameters(recurse=False), None) is not None:
        return None  # such as a sink for each head
    if not any("head" in attribute or attribute == "is_causal" for attribute in vars(parent)):
        return _Group(name, members, row.size) if {m.size for m in columns} == {row.size} else None
    head_dim = getattr(parent, "v_head_dim", None) or getattr(parent, "head_dim", None)
    kv_group = getattr(parent, "num_key_value_groups", None)
    if not head_dim or not kv_group or row.size % (head_dim * kv_group):
        return None
    heads = row.size // head_dim
    # Each is a key or value projection, or has a whole number of heads' widths for each query head.
    step = row.size if kv_group > 1 else heads
    if all(m.size * kv_group == row.size or m.size % step == 0 for m in columns):
        return _Group(name, members, heads, kv_group)
    return None


def _refusal(group: _Group, groups: list[_Group], size: int) -> str:
    last = group.members[-1]
    if last.axis == "E":
        cause = f"it has {group.count} experts"
    elif group.kv_group is not None:
        cause = f"it has {group.count} heads of {last.size // group.count}, and {last}"
    else:
        cause = str(last)
    sizes = [1, *(n for n in _SUGGESTED_SIZES if all(other.cut(n) for other in groups))]
    return (
        f"{group.name} cannot be cut for {size} ranks: {cause}. "
        f"Of the world sizes up to {_SUGGESTED_SIZES[-1]}, these work: {', '.join(map(str, sizes))}"
    )
