"""`device_map`: whole layers on each GPU of one process, and the rest offloaded to the CPU."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import infer_auto_device_map
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from accelerate.utils import get_balanced_memory, get_max_memory
from torch import nn

from fp4pass.kernels.errors import Error
from fp4pass.loading.inventory import listing
from fp4pass.loading.stand_ins import QuantEmbedding
from fp4pass.loading.stored import CPU
from fp4pass.lowering.cards import USABLE
from fp4pass.state import QuantLayer

log = logging.getLogger("fp4pass")

Device = torch.device | str | int
DeviceMap = Device | Mapping[str, Device]
Budget = Mapping[int | str, int]  # bytes, by the index of a GPU or "cpu"
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class Placement:
    # By module, and "" is the whole model. As in accelerate, the string "cpu" means offloaded.
    homes: Mapping[str, torch.device | str]

    def home(self, name: str) -> torch.device | str:
        within = name
        while within not in self.homes:
            if not within:
                raise Error(f"device_map gives no device for {name}")
            within = within.rpartition(".")[0]
        return self.homes[within]

    def main(self) -> torch.device:
        """The device that also runs the layers that are offloaded."""
        return next((home for home in self.homes.values() if isinstance(home, torch.device)), CPU)

    @contextlib.contextmanager
    def replacing(self, model: nn.Module, name: str) -> Iterator[torch.device]:
        """Yield the device on which to build a layer's replacement, and then hook that up.

        accelerate's hook moves the layer's inputs to its device, and also its weights for the
        length of a call if they are offloaded. A table's rows are looked up where it is kept.
        """
        home, old = self.home(name), model.get_submodule(name)
        remove_hook_from_module(old, recurse=True)
        is_table = isinstance(old, nn.Embedding)
        offload = home == "cpu" and not is_table
        device = self.main() if offload else torch.device(home)
        yield device
        if len(set(self.homes.values())) > 1 and not is_table:
            hook = AlignDevicesHook(device, offload, offload_buffers=True, place_submodules=offload)
            add_hook_to_module(model.get_submodule(name), hook)


@dataclass(frozen=True)
class Strategy:
    """A placement that depends on the sizes of the layers."""

    name: str
    budget: Budget
    share: float = 1  # of each GPU's budget that is filled before the rest is offloaded

    def main(self) -> torch.device:
        return torch.device("cuda", next(key for key in self.budget if isinstance(key, int)))

    def place(self, packed: Any) -> Placement:
        """Spread a packed, weightless model."""
        whole = (m for m in packed.modules() if isinstance(m, QuantLayer | QuantEmbedding))
        blocks = [*(packed._no_split_modules or ()), *{type(module).__name__ for module in whole}]
        gpus = {key: size for key, size in self.budget.items() if key != "cpu"}
        budgets = [
            gpus,
            {**self.budget, **{key: int(size * self.share) for key, size in gpus.items()}},
        ]
        if self.name != "sequential":
            low = self.name == "balanced_low_0"
            budgets.insert(0, get_balanced_memory(packed, dict(gpus), blocks, low_zero=low))
        # Balancing rounds each GPU's share down to whole blocks, which can leave some over.
        for budget in budgets:
            found = infer_auto_device_map(packed, dict(budget), blocks, offload_buffers=True)
            if set(found.values()) <= gpus.keys():
                break
        if left_over := [name or "the model" for name, key in found.items() if key not in budget]:
            raise Error(
                f"the devices have {sum(self.budget.values()) / 2**30:,.1f} GiB free, which leaves "
                f"no room for {listing(left_over)}; weights are not offloaded to disk"
            )
        if offloaded := [name or "the model" for name, key in found.items() if key == "cpu"]:
            log.warning(
                "fp4pass: the GPUs have no room for %s, so the CPU holds that", listing(offloaded)
            )
        return Placement(
            {n: k if k == "cpu" else torch.device("cuda", k) for n, k in found.items()}
        )


def parse(
    device_map: DeviceMap, max_memory: Mapping[int | str, int | str] | None
) -> Placement | Strategy:
    if isinstance(device_map, str) and device_map in _STRATEGIES:
        budget = _budget(max_memory)
        share = USABLE if max_memory is None else 1
        return (
            Strategy(device_map, budget, share) if budget.keys() - {"cpu"} else Placement({"": CPU})
        )
    if max_memory is not None:
        raise Error("max_memory needs a device_map such as 'auto'")
    named = device_map if isinstance(device_map, Mapping) else {"": device_map}
    try:
        return Placement(
            {name: "cpu" if device == "cpu" else checked(device) for name, device in named.items()}
        )
    except Error as error:
        raise Error(
            f"device_map must be 'auto', a device, or modules with devices: {error}"
        ) from None


def checked(given: Device | None) -> torch.device:
    """The device, with its index if it is a GPU. None is the current GPU, or else the CPU."""
    if given is None:
        given = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise Error(f"device must be 'cpu', 'cuda' or one such as 'cuda:1', not {given!r}")
    if device.type == "cpu":
        return device
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise Error(f"there is no device {device}: torch sees {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _budget(max_memory: Mapping[int | str, int | str] | None) -> Budget:
    for key in max_memory or ():
        if key != "cpu" and not (isinstance(key, int) and checked(key)):
            raise Error(f"max_memory takes the indices of GPUs and 'cpu', not {key!r}")
    try:
        budget: Budget = get_max_memory(None if max_memory is None else dict(max_memory))
    except ValueError as error:
        raise Error(f"max_memory is not valid: {error}") from None
    return {key: size for key, size in budget.items() if key == "cpu" or isinstance(key, int)}
