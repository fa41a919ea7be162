"""One rank's part of a split model: the shapes of its layers, and the slices that fill them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from fp4pass.kernels.operands import Format
from fp4pass.loading import experts, layouts
from fp4pass.loading.layers import Layer
from fp4pass.loading.sources import EachExpert, Matrix, Stack
from fp4pass.loading.split import Split
from fp4pass.loading.stored import Stored
from fp4pass.parallel.collectives import Link
from fp4pass.parallel.cuts import Axis

_OF_ONE_EXPERT = re.compile(r"\.(\d+)\.\w+\.(weight|bias)$")


@dataclass(frozen=True)
class Shard:
    split: Split
    formats: Mapping[str, Format]  # of the packed layers
    rank: int = 0

    def shapes(self, model: nn.Module) -> dict[str, list[int]]:
        """The shapes here of the parameters of each cut layer in an unpacked model."""
        shapes = {}
        for name, cut in self.split.cuts.items():
            for key, parameter in model.get_submodule(name).named_parameters(name, recurse=False):
                shape = shapes[key] = list(parameter.shape)
                if (dim := _dim(cut.axis)) < len(shape):
                    shape[dim] = len(cut.parts[self.rank])
        return shapes

    def layer(self, layer: Layer) -> Layer:
        """A packed layer, with only this rank's part left to read."""
        cut = self.split.cuts.get(layer.name)
        if cut is None or layer.sources is None:
            return layer
        part, format, parts = cut.parts[self.rank], self.formats[layer.name], dict(layer.sources)
        for role, source in parts.items():
            if isinstance(source, Matrix):
                parts[role] = Matrix(layouts.narrow(source.leaves, format, cut.axis, part))
            else:
                assert isinstance(source, EachExpert | Stack)  # joined rows are never cut
                parts[role] = source.part(part)
        return replace(layer, sources=parts, held=part if cut.axis == "E" else None)

    def plain(
        self, tensors: Mapping[str, Stored], targets: Mapping[str, list[str]]
    ) -> dict[str, Stored]:
        """This rank's part of each unquantized tensor.

        `targets` has the parameters that each fills.
        """
        held = {}
        for name, tensor in tensors.items():
            cut = self.split.cuts.get(targets[name][0].rpartition(".")[0])
            if cut is None or _dim(cut.axis) >= len(tensor.shape):
                held[name] = tensor
            elif cut.axis == "E" and (expert := _OF_ONE_EXPERT.search(name)):
                if int(expert[1]) in cut.parts[self.rank]:
                    held[name] = tensor
            else:
                held[name] = tensor.narrow(_dim(cut.axis), cut.parts[self.rank])
        return held

    def settle(self, model: Any) -> None:
        """Update the model's size attributes, such as `num_experts`, to match its cut weights."""
        for name, cut in self.split.cuts.items():
            module = model.get_submodule(name)
            if experts.is_experts(module):
                module.num_experts = len(module.down_proj)
            elif isinstance(module, nn.Linear):
                module.out_features, module.in_features = module.weight.shape
            if cut.axis == "K" and self.rank:
                module.bias = None  # the parts are added up, and it must count once
        for name, groups in self.split.kv_groups.items():
            model.get_submodule(name).num_key_value_groups = groups[self.rank]

    def link(self, model: nn.Module, group: str) -> None:
        for name, cut in self.split.cuts.items():
            Link(cut, self.rank, group).attach(model.get_submodule(name))
        model.requires_grad_(False)


def _dim(axis: Axis) -> int:
    return 1 if axis == "K" else 0
