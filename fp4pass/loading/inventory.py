"""Assigns every tensor of a checkpoint to a module of the model, from the headers alone."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Format
from fp4pass.loading import destinations, experts, grouping, layers, layouts, sources
from fp4pass.loading.destinations import Weight
from fp4pass.loading.grouping import Leaves
from fp4pass.loading.layers import Layer
from fp4pass.loading.layouts import UnpackableError
from fp4pass.loading.skeleton import Skeleton
from fp4pass.loading.stored import Stored

# What serves only to quantize the KV cache, and tables that the model computes itself.
_NOT_NEEDED = re.compile(
    r"\.((k|v|kv|q|prob|output)_scale|(k_proj\.k|v_proj\.v)_bias|rotary_emb\.inv_freq|position_ids)$"
)


@dataclass
class Inventory:
    packed: list[Layer] = field(default_factory=list)  # in the model's order
    formats: dict[str, Format] = field(default_factory=dict)  # of those layers
    dequantized: dict[str, str] = field(default_factory=dict)  # modules, each with the reason
    plain: dict[str, Stored] = field(default_factory=dict)  # for transformers to load
    targets: dict[str, list[str]] = field(default_factory=dict)  # the parameters that those fill
    rearranged: set[str] = field(default_factory=set)  # modules whose tensors get converted
    unused: list[str] = field(default_factory=list)  # such as a vision tower's

    def add(self, skeleton: Skeleton, name: str, make: Callable[[], Layer]) -> None:
        """Enter a quantized layer as packed, or as dequantized if it cannot be."""
        try:
            if reason := layers.obstacle(skeleton.model, name):
                raise UnpackableError(reason)
            layer = make()
            self.formats[name] = layer.format(skeleton.modules[name])
            self.packed.append(layer)
        except UnpackableError as reason:
            self.dequantized[name] = str(reason)


def expect(skeleton: Skeleton) -> Inventory:
    """What a checkpoint would hold, going by its config."""
    inventory = Inventory()
    for name in skeleton.layers():
        if any((declared := skeleton.schemes(name)).values()):
            inventory.add(skeleton, name, functools.partial(Layer, name, declared, None))
    return inventory


def take(skeleton: Skeleton, tensors: Mapping[str, Stored]) -> Inventory:
    tensors, inventory = skeleton.declaration.normalise(tensors), Inventory()
    quantized = grouping.weights(_candidates(skeleton, tensors))
    claimed = {tensor.name for leaves in quantized.values() for tensor in leaves.values()}
    plain = {name: tensor for name, tensor in tensors.items() if tensor.name not in claimed}
    arriving = _by_layer(skeleton, quantized, plain)
    shared = _shared(skeleton, [*quantized, *plain])
    for name, weights in arriving.items():
        if name in shared:
            inventory.dequantized[name] = "another layer shares its weight"
        else:
            inventory.add(skeleton, name, functools.partial(_layer, skeleton, name, weights))
        if any(weight.destination.conversion for weight in weights):
            inventory.rearranged.add(name)
    # A weight that is split over several layers is packed for all of them, or for none.
    for name, reason in list(inventory.dequantized.items()):
        for other in arriving[name][0].destination.layers:
            inventory.dequantized.setdefault(other, reason)
    inventory.packed = [p for p in inventory.packed if p.name not in inventory.dequantized]
    inventory.formats = {layer.name: inventory.formats[layer.name] for layer in inventory.packed}
    in_packed = {weight.key for layer in inventory.packed for weight in arriving[layer.name]}
    plain = {name: tensor for name, tensor in plain.items() if name not in in_packed}
    for key, leaves in quantized.items():
        if key not in in_packed:
            plain |= _unpacked(skeleton, inventory, key, leaves)
    for name in inventory.dequantized.keys() & skeleton.blocks & arriving.keys():
        for key in destinations.turned(skeleton.modules[name], arriving[name]):
            plain[key] = plain[key].map(lambda stack: stack.mT.contiguous())
    _place(skeleton, inventory, plain)
    return inventory


def listing(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")


def _candidates(skeleton: Skeleton, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors that may be parts of quantized weights, and not the model's own beside them."""
    parts = {"weight", "bias", *experts.PARAMETERS}
    parts |= layouts.MARKERS - {key.rpartition(".")[2] for key in skeleton.state}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not _NOT_NEEDED.search(name)
        and (
            name.rpartition(".")[2] in parts
            or tensor.dtype in grouping.CODES
            or not skeleton.targets(name)
        )
    }


def _by_layer(
    skeleton: Skeleton, quantized: Mapping[str, Leaves], plain: Mapping[str, Stored]
) -> dict[str, list[Weight]]:
    """The weights of each layer that has a quantized one, in the model's order."""
    found = defaultdict(list)
    for key, leaves in ({k: {"weight": t} for k, t in plain.items()} | dict(quantized)).items():
        if destination := destinations.find(skeleton, key):
            for name in destination.layers:
                found[name].append(Weight(key, leaves, destination))
    return {
        name: found[name]
        for name in skeleton.modules
        if any(weight.key in quantized for weight in found[name])
    }


def _shared(skeleton: Skeleton, keys: Iterable[str]) -> set[str]:
    """The modules whose weight is tied to one that the checkpoint therefore leaves out."""
    ties = skeleton.model.all_tied_weights_keys.items()
    stored = {target for key in keys for target in skeleton.targets(key)} if ties else set()
    return {key.rpartition(".")[0] for pair in ties if not stored >= set(pair) for key in pair}


def _layer(skeleton: Skeleton, name: str, weights: list[Weight]) -> Layer:
    paths = {weight.destination.role: sources.path(weight.leaves) for weight in weights[::-1]}
    return Layer(name, skeleton.schemes(name, paths), destinations.sources(skeleton, name, weights))


def _unpacked(
    skeleton: Skeleton, inventory: Inventory, key: str, leaves: Leaves
) -> dict[str, Stored]:
    """What transformers is to load in place of a quantized weight that no packed layer takes."""
    as_stored = {tensor.name: tensor for tensor in leaves.values()}
    owners = [target.rpartition(".")[0] for target in skeleton.targets(key)]
    has_codes = any(tensor.dtype in grouping.CODES for tensor in leaves.values())
    if not owners or not (has_codes or owners[0] in inventory.dequantized):
        return as_stored  # to be left out, or refused by name
    for owner in owners:
        kind = type(skeleton.modules[owner]).__name__
        inventory.dequantized.setdefault(owner, f"there is no packed form of {kind}")
    bias = {leaves["bias"].name: leaves["bias"]} if "bias" in leaves else {}
    return {key: sources.dequantized(key, leaves), **bias}


def _place(skeleton: Skeleton, inventory: Inventory, tensors: Mapping[str, Stored]) -> None:
    """Find the parameters that the unquantized tensors fill, and check that none stays empty."""
    placeless = []
    for name, tensor in tensors.items():
        if targets := skeleton.targets(name):
            converted = skeleton.conversion(name) is not None
            _check_plain(tensor, skeleton.state[targets[0]], converted)
            inventory.plain[name] = tensor
            inventory.targets[name] = targets
            inventory.rearranged.update(key.rpartition(".")[0] for key in targets if converted)
        elif not _NOT_NEEDED.search(name) and not grouping.is_stray_input_scale(name, tensors):
            placeless.append(name)
    inventory.unused = [name for name in placeless if _is_left_out(skeleton, name)]
    if extra := set(placeless) - set(inventory.unused):
        raise Error(f"{skeleton.model_class.__name__} has no place for {listing(extra)}")
    filled = {target for targets in inventory.targets.values() for target in targets}
    _check_filled(skeleton, skeleton.state.keys() - filled, filled, inventory.formats)


def _check_plain(tensor: Stored, target: torch.Tensor, converted: bool) -> None:
    if target.is_floating_point() and (
        tensor.dtype in grouping.CODES or not tensor.dtype.is_floating_point
    ):
        raise Error(f"{tensor.name} is {tensor.dtype}, but its weight_scale is missing")
    if not converted and tensor.shape != target.shape:
        raise Error(
            f"{tensor.name} has shape {list(tensor.shape)}, "
            f"but the model in config.json needs {list(target.shape)}"
        )


def _is_left_out(skeleton: Skeleton, name: str) -> bool:
    """Whether the model may ignore a tensor: of a vision tower, or for multi-token prediction."""
    patterns = list(skeleton.model._keys_to_ignore_on_load_unexpected or ())
    text = skeleton.config.get_text_config()
    if isinstance(count := getattr(text, "num_nextn_predict_layers", None), int):
        first = text.num_hidden_layers
        patterns += [rf"\.layers\.{first + index}\." for index in range(count)]
    if any(re.search(pattern, name) for pattern in patterns):
        return True
    owner = skeleton.conversions.renamed(name).rpartition(".")[0]
    return skeleton.wanted.may_be_a_part() and not skeleton.locate(owner, skeleton.modules)


def _check_filled(
    skeleton: Skeleton, empty: set[str], filled: set[str], packed: Collection[str]
) -> None:
    ties = skeleton.model.all_tied_weights_keys.items()
    sources = {source for target, source in ties if target in filled or source in filled}
    tied = sources | {target for target, source in ties if source in sources}
    optional = skeleton.model._keys_to_ignore_on_load_missing or ()
    missing = [
        key
        for key in empty - tied
        if key.rpartition(".")[0] not in packed
        and not skeleton.is_in_new_head(key)
        and not any(re.search(p, key) for p in optional)
    ]
    if missing:
        raise Error(f"the checkpoint is missing {listing(missing)}")
