"""`vllm serve MODEL --quantization fp4pass`: vLLM's layers on our ops.

vLLM builds the model, and shards the checkpoint into parameters that we declare. Once they are
loaded, each layer's become a `QuantLinear` or a `QuantExperts`.

    config      the quantization config, which gives each of vLLM's layers its method
    names       a layer's names in the checkpoint, which is what the config speaks of
    tensors     what a producer stores for one projection
    linear      the method for linear layers and the output head; `experts` for routed experts
    plan        the choice for each layer, checked before the weights load and logged after
    fusion      linears with their norm, gate and residual; `compiling` hands that pass to vLLM
"""

from importlib import metadata
from typing import Any

from fp4pass.kernels.errors import Error
from fp4pass.lowering.providers import VLLM


def quantization_config(settings: dict[str, Any]) -> Any:
    """The config for a checkpoint's settings. The modules below import only on vLLM's release."""
    version = metadata.version("vllm")
    if version.split(".")[:2] != VLLM.split("."):
        raise Error(f"--quantization fp4pass needs vLLM {VLLM}, but this is {version}")
    from fp4pass.serving.config import Fp4passConfig

    return Fp4passConfig(settings)
