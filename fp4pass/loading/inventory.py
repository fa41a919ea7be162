"""Assigns every tensor of a checkpoint to a module of the model, from the headers alone."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from fp4pass.kernels.errors import Error
from fp4pass.loading import experts, layouts
from fp4pass.loading.files import Stored
from fp4pass.loading.skeleton import Skeleton

_QUANTIZED_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
# Scales for a quantized key/value cache, and tables that the model computes itself.
_NOT_NEEDED = re.compile(r"\.((k|v|kv|q|prob)_scale|rotary_emb\.inv_freq|position_ids)$")


@dataclass
class Inventory:
    # By module, then by the rest of the tensor's name: "weight_scale" or "3.up_proj.weight".
    packed: dict[str, dict[str, Stored]] = field(default_factory=dict)
    plain: dict[str, Stored] = field(default_factory=dict)  # for transformers to load
    targets: dict[str, list[str]] = field(default_factory=dict)  # the parameters that those fill
    rearranged: set[str] = field(default_factory=set)  # modules whose tensors get converted
    unused: list[str] = field(default_factory=list)  # such as a vision tower's


def take(skeleton: Skeleton, tensors: Mapping[str, Stored]) -> Inventory:
    wanted = [tensor for name, tensor in tensors.items() if not _NOT_NEEDED.search(name)]
    inventory = Inventory(_packed(skeleton, wanted))
    claimed = {tensor.name for group in inventory.packed.values() for tensor in group.values()}
    state = skeleton.model.state_dict()
    filled: set[str] = set()
    extra = []
    for name, tensor in tensors.items():
        if name in claimed:
            continue
        converted = skeleton.converted(name)
        located = (skeleton.locate(key, state) for key in converted or [skeleton.renamed(name)])
        if targets := [key for key in located if key] or ([name] if name in state else []):
            _check_plain(tensor, state[targets[0]], converted=bool(converted))
            inventory.plain[name] = tensor
            inventory.targets[name] = targets
            inventory.rearranged.update(key.rpartition(".")[0] for key in targets if converted)
            filled.update(targets)
        elif _is_left_out(skeleton, name):
            inventory.unused.append(name)
        elif not _NOT_NEEDED.search(name):
            extra.append(name)
    if extra:
        raise Error(f"{skeleton.model_class.__name__} has no place for {listing(extra)}")
    _check_filled(skeleton, state.keys() - filled, filled, inventory.packed)
    return inventory


def listing(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")


def _packed(skeleton: Skeleton, tensors: Iterable[Stored]) -> dict[str, dict[str, Stored]]:
    """The tensors of each layer that has a scale, in the model's order."""
    layers = skeleton.layers()
    groups: dict[str, dict[str, Stored]] = defaultdict(dict)
    owners: dict[str, tuple[str, str] | None] = {}
    for tensor in tensors:
        path, _, leaf = tensor.name.rpartition(".")
        if path not in owners:
            owners[path] = _owner(skeleton, path, layers)
        if owner := owners[path]:
            layer, key = owner[0], owner[1] + leaf
            if (other := groups[layer].setdefault(key, tensor)) is not tensor:
                raise Error(f"{tensor.name} and {other.name} are both {layer}.{key}")
    packed = {name: groups[name] for name in layers if any(map(_marks_packed, groups[name]))}
    for name, group in packed.items():
        path = next(iter(group.values())).name.rpartition(".")[0]
        if not experts.is_experts(layers[name]) and skeleton.converted(f"{path}.weight"):
            raise Error(f"{path} is quantized, but transformers must split or rearrange it")
    return packed


def _owner(skeleton: Skeleton, path: str, layers: Mapping[str, object]) -> tuple[str, str] | None:
    """The layer that tensors under `path` belong to, and the part of `path` that is inside it."""
    renamed = skeleton.renamed(f"{path}.weight").removesuffix(".weight")
    if layer := skeleton.locate(renamed, layers) or skeleton.locate(path, layers):
        return layer, ""
    if expert := re.fullmatch(r"(.*)\.(\d+\.\w+)", renamed):
        layer = skeleton.locate(expert[1], layers)
        if layer and experts.is_experts(skeleton.modules[layer]):
            return layer, f"{expert[2]}."
    return None


def _marks_packed(key: str) -> bool:
    return key.rpartition(".")[2] in layouts.MARKERS or key.endswith(("_blocks", "_scales"))


def _check_plain(tensor: Stored, target: torch.Tensor, converted: bool) -> None:
    if target.is_floating_point() and (
        tensor.dtype in _QUANTIZED_DTYPES or not tensor.dtype.is_floating_point
    ):
        raise Error(
            f"{tensor.name} is {tensor.dtype}, but its weight_scale is missing, "
            "or it is not the weight of one linear layer or one expert"
        )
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
    return any(re.search(pattern, name) for pattern in patterns)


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
        if key.rpartition(".")[0] not in packed and not any(re.search(p, key) for p in optional)
    ]
    if missing:
        raise Error(f"the checkpoint is missing {listing(missing)}")
