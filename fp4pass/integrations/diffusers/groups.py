"""Group offloading that keeps CPU copies moves a block's buffers to the GPU, but not back."""

import functools
from typing import Any

from diffusers.hooks.group_offloading import ModuleGroup

from fp4pass.state import PackedWeight

_theirs = ModuleGroup._offload_to_memory


@functools.wraps(_theirs)
def _offload(group: Any) -> None:
    _theirs(group)
    if group.cpu_param_dict:
        for block in group.modules:
            for layer in block.modules():
                for buffer in layer.buffers() if isinstance(layer, PackedWeight) else ():
                    buffer.data = group.cpu_param_dict[buffer]


ModuleGroup._offload_to_memory = _offload
