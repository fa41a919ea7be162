"""From a checkpoint on disk to a transformers model whose quantized layers are still packed.

What is on disk:

    files         the folder and its JSON; `stored` has its tensors, which are read on demand
    producers     one parser for each producer's config, which gives `schemes`
    patterns      the lists of names in a config
    grouping      which tensors make up one quantized weight
    layouts       those tensors as a `QuantWeight`; `rows` joins and splits such weights
    sources       the ways in which one projection can be stored

What the model needs:

    architecture  the config and the model's class
    skeleton      the model without weights; `conversions` has transformers' rules for its names
    destinations  the layer that each weight goes to
    inventory     the fate of every tensor: packed, dequantized, loaded as it is, or unused
    layers        the packed replacement for one module; `experts` for a block of them
    probes        what a module with its own `forward` computes; `stand_ins` replace those
    bypasses      model code that reads a weight itself, which `dequantized` then serves

Where it goes:

    split         the model's own tensor-parallel plan, as a cut for each layer
    shards        one rank's part of a model that is split over processes
    spreading     whole layers over the devices of one process

The steps in order:

    rehearsal     packs a weightless model, for which `planning` chooses the kernels
    model         loads; `quantizer` is the hook through which transformers loads the rest
    registration  sends transformers' `from_pretrained` here
    towers        and `counting` keep transformers' interface true of the loaded model

`diffusion` builds on these for single files, and for the models of diffusers.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from fp4pass.kernels.errors import Error

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from fp4pass.loading.spreading import DeviceMap


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    revision: str | None = None,
    device_mesh: "DeviceMesh | None" = None,
    device_map: "DeviceMap | None" = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    model_class: type | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    subfolder: str = "",
    local_files_only: bool = False,
    force_download: bool = False,
    **options: Any,
) -> Any:
    """The transformers or diffusers model in a folder or Hub repository, with its weights packed.

    `device` defaults to the GPU if there is one. `dtype` is that of the activations and of the
    unquantized weights; it defaults to the checkpoint's, or to one that the GPU's kernels take.
    `model_class` is a model's class or an auto class, such as `AutoModelForImageTextToText`.

    For a model larger than one GPU, every rank of a `device_mesh` makes this call and gets its
    part; or `device_map` spreads whole layers over the GPUs of one process, and the CPU.

    Of the other keywords, `activations` and `allowed_backends` stay with the model, in eager mode
    and when compiled. `attn_implementation` and the config's own settings override the config.
    """
    from fp4pass.loading import model
    from fp4pass.loading.architecture import Wanted
    from fp4pass.loading.diffusion import folders
    from fp4pass.loading.files import Folder, Hub
    from fp4pass.parallel import ranks

    mesh = None if device_mesh is None else ranks.tensor_parallel(device_mesh)
    with ranks.together(mesh):
        where = model.devices(device, mesh, device_map, max_memory)
        hub = Hub(token, cache_dir, subfolder, local_files_only, force_download)
        folder = Folder(source, revision, hub)
        if not folder.is_diffusers():
            return model.load(folder, Wanted(model_class), where, dtype, options, mesh)
        if mesh is not None:
            raise Error("device_mesh cannot split a diffusers model")
        return folders.load(folder, model_class, where, dtype, options)
