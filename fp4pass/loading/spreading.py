"""`device_map="auto"`: whole layers on each GPU, in one process, by their packed sizes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate import infer_auto_device_map
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from accelerate.utils import get_balanced_memory
from torch import nn

from fp4pass.kernels.errors import Error
from fp4pass.loading.inventory import listing

Placement = Mapping[str, torch.device]  # by module; "" is the whole model


def place(packed: Any, free: Mapping[int, int]) -> Placement:
    """Balance a packed, weightless model over GPUs, given each one's `free` bytes."""
    blocks = [*(packed._no_split_modules or ()), "QuantLinear", "QuantExperts"]
    # Balancing rounds each GPU's share down to whole blocks, which can leave some over.
    for budget in (get_balanced_memory(packed, dict(free), blocks), dict(free)):
        indices = infer_auto_device_map(packed, budget, blocks, offload_buffers=True)
        left_over = [name or "the model" for name, index in indices.items() if index not in free]
        if not left_over:
            return {name: torch.device("cuda", index) for name, index in indices.items()}
    raise Error(
        f"the GPUs have {sum(free.values()) / 2**30:,.1f} GiB free, which leaves no room for "
        f"{listing(left_over)}; packed weights are not offloaded"
    )


def free_memory() -> dict[int, int]:
    return {index: torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())}


def device_of(name: str, placement: Placement) -> torch.device:
    while name and name not in placement:
        name = name.rpartition(".")[0]
    return placement[name]


@contextlib.contextmanager
def replacing(model: nn.Module, name: str, placement: Placement) -> Iterator[torch.device]:
    """Yield the device of a layer that is to be replaced, then hook up its replacement.

    accelerate's hook moves the new layer's inputs to that device, as it does for the other layers.
    """
    device = device_of(name, placement)
    remove_hook_from_module(model.get_submodule(name), recurse=True)
    yield device
    if len(set(placement.values())) > 1:
        add_hook_to_module(model.get_submodule(name), AlignDevicesHook(device))
