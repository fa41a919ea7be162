"""From a checkpoint on disk to a transformers model whose quantized layers are still packed.

    files        the folder: its JSON, and its tensors
    schemes      what the config declares for a layer; `patterns` matches the names in it
    skeleton     the model without weights, and what its modules are called on disk
    inventory    which tensors make up which module
    layouts      a producer's tensors as a `QuantWeight`
    experts      transformers' experts as `QuantExperts`
    layers       the packed replacement for one module
    bypasses     model code that would read a packed weight itself
    planning     the choice for each packed layer, without tracing
    split        the model's own tensor-parallel plan, as a cut for each layer
    shards       one rank's part of a model that is split over processes
    spreading    whole layers over the GPUs of one process
    quantizer    the hook through which transformers loads everything else
    model        the steps in order, for loading and for planning

Only `skeleton`, `quantizer` and their users import transformers.
"""

import os
from typing import TYPE_CHECKING, Any

import torch

from fp4pass.options import Options

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from transformers import PreTrainedModel


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    revision: str | None = None,
    device_mesh: "DeviceMesh | None" = None,
    device_map: str | None = None,
    **options: Any,
) -> "PreTrainedModel":
    """The transformers model in a folder or Hub repository, with its quantized weights packed.

    `device` defaults to the GPU if there is one. `dtype` is that of the activations and of the
    unquantized weights; it defaults to the checkpoint's, or to one that the GPU's kernels take.
    `activations` and `allowed_backends` stay with the model, in eager mode and when compiled.

    For a model larger than one GPU, every rank of a `device_mesh` makes this call and gets its
    part; or `device_map="auto"` spreads whole layers over the GPUs of one process.
    """
    parsed = Options.parse(options)

    from fp4pass.loading import model

    return model.load(source, device, dtype, revision, parsed, device_mesh, device_map)
