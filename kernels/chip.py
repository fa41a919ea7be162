"""What a kernel needs to know of the GPU that it is built for."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Chip:
    name: str
    # fp16, bf16, fp8, fp4: tensor cores for that type. wgmma, tcgen05: those instructions.
    # pdl: programmatic dependent launch.
    features: frozenset[str] = frozenset()
    shared_memory: int = 0  # bytes that one block may use
    binary: str = ""  # NVRTC's name for it, or for an earlier minor version whose cubins it runs

    def has(self, feature: str) -> bool:
        return feature in self.features


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
