"""The quantization config that vLLM asks for each layer's method."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from fp4pass.kernels.errors import Error
from fp4pass.loading import producers
from fp4pass.loading.files import MODELOPT_CONFIG
from fp4pass.loading.schemes import Declaration, Kind
from fp4pass.loading.sources import naming
from fp4pass.serving import names
from fp4pass.serving.experts import Fp4passExpertsMethod
from fp4pass.serving.linear import Fp4passLinearMethod
from fp4pass.serving.plan import Plan
from fp4pass.serving.tensors import Storage

_METHODS = ("modelopt", "compressed-tensors", "fp8", "mxfp8", "mxfp4")


class Fp4passConfig(QuantizationConfig):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        if settings.get("quant_method") == "gpt_oss_mxfp4":  # as vLLM renames it
            settings = {**settings, "quant_method": "mxfp4"}
        self._config: dict[str, Any] = {"quantization_config": settings}
        self._modelopt_file: dict[str, Any] = {}
        self._is_head_tied = False
        self._mappers: list[WeightsMapper] = []

    def __getstate__(self) -> dict[str, Any]:
        """vLLM pickles this for its workers, and each makes these two for itself."""
        return {k: v for k, v in vars(self).items() if k not in ("declaration", "plan")}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Fp4passConfig":
        return cls(config)

    def get_name(self) -> str:
        return "fp4pass"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # the choice decides, and gives its reasons

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """Read the rest of the checkpoint's settings, and refuse it before a worker starts."""
        text = hf_config.get_text_config()
        self._is_head_tied = getattr(text, "tie_word_embeddings", False)
        self._config["expert_dtype"] = getattr(text, "expert_dtype", None)
        self._modelopt_file = get_hf_file_to_dict(MODELOPT_CONFIG, model_name, revision) or {}
        method = self.declaration.method
        if method not in _METHODS:
            raise Error(f"in vLLM, fp4pass reads {', '.join(_METHODS)}, but not {method}")
        # These store tensors that must be converted first, or that scale a layer's input.
        is_awq = "NVFP4_AWQ" in json.dumps([self._config, self._modelopt_file]).upper()
        if is_awq or self.declaration.normalise is not dict:
            raise Error("in vLLM, fp4pass reads no NVFP4_AWQ, W4A8_NVFP4_FP8 or expert_dtype fp4")

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self._mappers.append(hf_to_vllm_mapper)

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        """Accept transformers' names for scales. Of those, vLLM's models expect only a block's."""
        renamed = {".activation_scale": ".input_scale"}
        if self._config["quantization_config"].get("weight_block_size") != [128, 128]:
            renamed[".weight_scale_inv"] = ".weight_scale"
        return WeightsMapper(orig_to_new_suffix=renamed)

    @functools.cached_property
    def declaration(self) -> Declaration:
        return producers.declaration(self._config, self._modelopt_file)

    @functools.cached_property
    def plan(self) -> Plan:
        return Plan()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        """None leaves a layer to vLLM's 16-bit kernels, except that a linear must be told so."""
        if isinstance(layer, Attention | MLAAttention):
            return BaseKVCacheMethod(self)
        if isinstance(layer, LinearBase):
            parts = names.parts(prefix, self.packed_modules_mapping)
            if storage := self._storage(prefix, parts, "linear"):
                return Fp4passLinearMethod(prefix, storage, self.plan)
            return UnquantizedLinearMethod()
        if isinstance(layer, ParallelLMHead) and not self._is_head_tied:
            storage = self._storage(prefix, [prefix], "head")
            if storage and storage.format.name == "fp8_block":
                raise Error(f"{prefix}: vLLM cannot load an output head with block scales")
            return storage and Fp4passLinearMethod(prefix, storage, self.plan)
        if isinstance(layer, RoutedExperts):
            leaves = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            parts = [f"{prefix}.0.{leaf}" for leaf in leaves if leaf]
            storage = self._storage(prefix, parts, "experts")
            return storage and Fp4passExpertsMethod(prefix, storage, self.plan, layer)
        return None

    def _storage(self, name: str, parts: Sequence[str], kind: Kind) -> Storage | None:
        """How the layer `name` is stored. The `parts` that it runs as one must agree."""
        whole = names.spellings(name, self._mappers)
        with naming(name):
            schemes = {
                part: self.declaration.scheme([*names.spellings(part, self._mappers), *whole], kind)
                for part in parts
            }
        scheme, *others = set(schemes.values())
        if others:
            kinds = ", ".join(
                f"{part.rpartition('.')[2]} is "
                + (f"{own.format} with {own.input_scheme} input" if own else "not quantized")
                for part, own in schemes.items()
            )
            raise Error(f"{name}: vLLM runs its parts as one layer, but {kinds}")
        if scheme is None:
            self.plan.skipped.append((name, "not quantized"))
            return None
        return Storage(self.declaration.method, scheme)
