"""Sequential offloading, which feeds each layer from the model's `state_dict`."""

import functools
from typing import Any

from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from torch import nn

from fp4pass.lowering.layouts import CHECKPOINT
from fp4pass.state import QuantLayer

_theirs = DiffusionPipeline.enable_sequential_cpu_offload


@functools.wraps(_theirs)
def _enable(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    pipeline.remove_all_hooks()  # as diffusers is about to; the weights are then back in place
    for model in pipeline.components.values():
        modules = model.modules() if isinstance(model, nn.Module) else ()
        if layers := [module for module in modules if isinstance(module, QuantLayer)]:
            for layer in layers:
                layer.set_layout(CHECKPOINT)  # which is that of the state_dict
            # Packed weights are buffers, which diffusers offloads only from a model that has a
            # parameter at its root. An empty slot for one will do.
            model.register_parameter("_offloads_buffers", None)
    return _theirs(pipeline, *args, **kwargs)


DiffusionPipeline.enable_sequential_cpu_offload = _enable
