"""`fp4pass plan`: what loading a checkpoint would give, without reading its weights."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Format
from fp4pass.loading import inventory, layers, rehearsal, spreading
from fp4pass.loading.architecture import Wanted
from fp4pass.loading.files import Folder
from fp4pass.loading.inventory import Inventory, listing
from fp4pass.loading.schemes import Scheme
from fp4pass.loading.skeleton import Skeleton, read_config
from fp4pass.lowering.formats import format_named
from fp4pass.options import Options
from fp4pass.report import Report
from fp4pass.weights import quantization


@dataclass(frozen=True)
class Rank:
    """What one process of a split model would hold."""

    report: Report
    model: Any  # packed, on the meta device


def ranks(
    source: str, options: Options, world_size: int = 1, quantize: str | None = None
) -> Iterator[Rank]:
    """Plan from the headers of local weights if there are any, and otherwise from the config.

    `quantize` is a format, to which `fp4pass.quantize` would round the model after loading it.
    """
    folder = Folder(source)
    skeleton = Skeleton(*read_config(folder), Wanted())
    target = options.target(spreading.checked(None))
    dtype = rehearsal.dtype(None, skeleton.config.dtype, target.arch)
    if folder.has_weights():
        found = inventory.take(skeleton, folder.tensors())
    else:
        found = inventory.expect(skeleton)
    if quantize is not None:
        _add_rounded(skeleton, found, format_named(quantize))
    shard = rehearsal.shard(skeleton, found, world_size)
    for rank in range(world_size):
        model = copy.deepcopy(skeleton.model) if rank < world_size - 1 else skeleton.model
        yield Rank(
            rehearsal.run(model, found, replace(shard, rank=rank), dtype, target, options), model
        )


def _add_rounded(skeleton: Skeleton, found: Inventory, format: Format) -> None:
    """Add the layers that `fp4pass.quantize` would pack to the inventory."""
    if found.packed:
        raise Error(f"--quantize is for 16-bit models, but {listing(found.formats)} is quantized")
    names = quantization.names_of(skeleton.model)
    for module in quantization.select(skeleton.model, names, format, ()):
        schemes = dict.fromkeys(layers.slots(module), Scheme(format.name))
        name = names[module][0]
        found.add(skeleton, name, functools.partial(layers.Layer, name, schemes, None))
