"""Keeps diffusers' own features right for packed layers. On other models they do what they did.

    attention    `fuse_qkv_projections` is refused
    lora         FLUX's loader of adapters gets a packed layer's real shape
    sequential   sequential offloading also moves packed weights
    groups       and so does group offloading with a stream

Each is imported, and wraps a method, once diffusers has imported the module that defines it.
"""

import diffusers
from packaging.version import Version

from fp4pass import imports

_HOMES = {
    "attention": "models.attention",
    "lora": "loaders.lora_pipeline",
    "sequential": "pipelines.pipeline_utils",
    "groups": "hooks.group_offloading",
}

# An older diffusers may lack those methods, and must go on working beside packed language models.
if Version(diffusers.__version__).release >= (0, 43):
    for _ours, _theirs in _HOMES.items():
        imports.import_after(f"diffusers.{_theirs}", f"{__name__}.{_ours}")
