"""Quantizes a checkpoint on disk, with one layer in memory at a time.

What is not quantized is copied as it is, and every layer keeps the name that it has in the source.
"""

import copy
import json
import logging
import math
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from huggingface_hub import is_offline_mode, snapshot_download
from torch import Tensor, nn
from transformers.core_model_loading import dot_natural_key

from fp4pass.kernels.errors import Error
from fp4pass.loading import experts, files, inventory
from fp4pass.loading.architecture import Wanted
from fp4pass.loading.files import Folder
from fp4pass.loading.skeleton import Skeleton, read_config
from fp4pass.loading.stored import CPU, Stored
from fp4pass.saving import folder as output
from fp4pass.saving.compressed import Encoder
from fp4pass.weights import quantization
from fp4pass.weights.rounding import Rounder

log = logging.getLogger("fp4pass")

# Tokenizers, processors, chat templates and licences.
_COMPANIONS = (
    *("*.json", "*.jinja", "*.model", "*.spm", "*.tiktoken", "*.txt", "*.codes", "*.py"),
    *("additional_chat_templates/*.jinja", "LICEN[CS]E*", "NOTICE*"),
)
_OF_EXPERTS = re.compile(r"(.*?)(\.\d+\.\w+\.(weight|bias)|\.(gate_up|up|down)_proj(_bias)?)")


def convert(
    source: Folder,
    destination: Path,
    format: str,
    rounding: str,
    ignore: Iterable[str],
    shard_size: int | str,
    progress: Callable[[int, int], None],
) -> int:
    """Write a compressed-tensors checkpoint, and return the bytes of the source's tensors.

    `progress` gets the bytes that are read so far, and that total.
    """
    if destination.is_dir() and destination.samefile(source.path):
        raise Error(f"{destination} is the model itself, which would be lost; give another folder")
    config = source.json(files.CONFIG)
    parsed, declaration = read_config(source)
    if declaration.method != "unquantized":
        raise Error(f"{source.source} is quantized already ({declaration.method})")
    skeleton = Skeleton(parsed, declaration, Wanted())
    names = quantization.names_of(skeleton.model)
    chosen = quantization.select(skeleton.model, names, Rounder(format, rounding).format, ignore)
    encoder = Encoder(skeleton.model)

    with output.staged(destination) as staging:
        tensors = source.tensors()
        _copy_companions(source, staging)
        reader = _Reader(skeleton, tensors, progress)
        groups = quantization.joined_groups(reader.readable(chosen, names), names)
        used = {key for group in groups for name in group for key in reader.keys[name]}
        plain = {key: tensor for key, tensor in tensors.items() if key not in used}

        def encoded() -> Iterator[tuple[str, Tensor]]:
            for group in groups:
                packed = Rounder(format, rounding).pack({n: reader.layer(n) for n in group})
                for name, layer in packed.items():
                    yield from encoder.encode(name, reader.path(name), layer, layer.state_dict())
            yield from ((key, reader.read(key, CPU)) for key in plain)

        output.write_shards(staging, encoded(), shard_size)
        config["quantization_config"] = encoder.config({k: len(t.shape) for k, t in plain.items()})
        (staging / files.CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    encoder.warn()
    return reader.total


def _copy_companions(source: Folder, staging: Path) -> None:
    if not source.is_local:
        try:
            snapshot_download(
                source.source,
                revision=source.path.name,  # the commit that the config is from
                allow_patterns=list(_COMPANIONS),
                local_files_only=is_offline_mode(),
            )
        except Exception as error:  # the Hub's own errors, its HTTP client's, and the disk's
            raise Error(f"cannot fetch the tokenizer of {source.source}: {error}") from error
    for path in (path for pattern in _COMPANIONS for path in source.path.glob(pattern)):
        if path.is_file() and not path.name.endswith(".index.json"):
            target = staging / path.relative_to(source.path)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


class _Reader:
    """Reads single layers of a 16-bit checkpoint, as transformers would load them."""

    def __init__(
        self,
        skeleton: Skeleton,
        tensors: Mapping[str, Stored],
        progress: Callable[[int, int], None],
    ) -> None:
        self._skeleton, self._tensors, self._progress = skeleton, tensors, progress
        found = inventory.take(skeleton, tensors)
        if quantized := [*found.formats, *found.dequantized]:
            raise Error(f"{inventory.listing(quantized)} is quantized already")
        self._targets = found.targets
        self.keys: dict[str, list[str]] = defaultdict(list)  # the tensors of each module
        for key in sorted(found.targets, key=dot_natural_key):
            for name in {target.rpartition(".")[0] for target in found.targets[key]}:
                self.keys[name].append(key)
        self._device = torch.device("cuda") if torch.cuda.is_available() else CPU
        self._done = 0
        self.total = sum(math.prod(t.shape) * t.dtype.itemsize for t in tensors.values())

    def readable(
        self, modules: Sequence[nn.Module], names: Mapping[nn.Module, list[str]]
    ) -> list[nn.Module]:
        """Those of the layers that have tensors of their own, with a warning about the others."""
        parameters = self._skeleton.model.named_parameters(remove_duplicate=False)
        users = Counter(id(parameter) for _, parameter in parameters)
        found = [
            module
            for module in modules
            if self.path(names[module][0]) and all(users[id(p)] == 1 for p in module.parameters())
        ]
        if left := {names[module][0] for module in modules} - {names[m][0] for m in found}:
            why = "the checkpoint has them merged, split or shared"
            if not found:
                raise Error(f"there is nothing to quantize ({inventory.listing(left)}: {why})")
            log.warning("fp4pass: not quantizing %s: %s", inventory.listing(left), why)
        return found

    def path(self, name: str) -> str:
        """A layer's name in the checkpoint; empty if it has no single one."""
        paths = set()
        for key in self.keys[name]:
            if len(self._targets[key]) > 1:
                return ""
            if experts.is_experts(self._skeleton.modules[name]):
                renamed = self._skeleton.conversions.renamed(key)
                match = _OF_EXPERTS.fullmatch(key) or _OF_EXPERTS.fullmatch(renamed)
                paths.add(match[1] if match else "")
            else:
                paths.add("" if self._skeleton.conversion(key) else key.rpartition(".")[0])
        return paths.pop() if len(paths) == 1 else ""

    def read(self, key: str, device: torch.device) -> Tensor:
        tensor = self._tensors[key].read(device)
        self._done += tensor.nbytes
        self._progress(self._done, self.total)
        return tensor

    def layer(self, name: str) -> nn.Module:
        """A copy of the module, with its weights."""
        original = self._skeleton.modules[name]
        module = copy.deepcopy(original)
        for leaf, empty in original.named_parameters(recurse=False):
            keys = [key for key in self.keys[name] if self._targets[key] == [f"{name}.{leaf}"]]
            tensor = self._parameter(keys)
            if tensor.shape != empty.shape:
                raise Error(
                    f"the checkpoint gives {name}.{leaf} the shape {list(tensor.shape)}, "
                    f"but the model needs {list(empty.shape)}"
                )
            setattr(module, leaf, nn.Parameter(tensor, requires_grad=False))
        return module

    def _parameter(self, keys: list[str]) -> Tensor:
        """The parameter that transformers makes of these tensors."""
        conversions = [c for key in keys if (c := self._skeleton.conversion(key))]
        if not conversions:
            return self.read(keys[0], self._device)
        rule = copy.deepcopy(conversions[0].rule)
        (target,) = self._targets[keys[0]]
        for key, conversion in zip(keys, conversions, strict=True):
            pattern = rule.source_patterns[conversion.position]
            rule.add_tensor(target, key, pattern, self.read(key, self._device))
        model = self._skeleton.model
        try:
            (made,) = rule.convert(target, model=model, config=model.config).values()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Error(f"the tensors of {target} do not fit together: {error}") from error
        tensor: Tensor = made[0] if isinstance(made, list) else made
        return tensor
