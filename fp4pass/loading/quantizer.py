"""fp4pass as a transformers quantizer, so that `from_pretrained` skips the packed layers."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp4pass import imports
from fp4pass.loading import counting, upcasts
from fp4pass.state import PackedWeight

_METHOD: Any = "fp4pass"

imports.prepare_libraries()  # for one rank's part of a model, even if nothing in it is packed
counting.install()  # here, so that it also happens when a model is unpickled


@register_quantization_config(_METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(
        self, layers: Iterable[str] = (), shapes: Mapping[str, list[int]] | None = None
    ) -> None:
        self.quant_method = _METHOD
        self.layers = list(layers)
        self.shapes = dict(shapes or {})  # of the parameters that this rank has a part of


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    quantization_config: PackedConfig

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Turn the packed layers' parameters into meta tensors, which transformers does not fill.

        They cannot be removed yet, because a model's `_init_weights` looks them up by name.
        """
        upcasts.drop_harmful(model)
        untie(model, self.quantization_config.layers)
        resize(model, self.quantization_config.shapes)
        for name in self.quantization_config.layers:
            module = model.get_submodule(name)
            for key, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, key)
                setattr(module, key, parameter.detach())

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # With this flag transformers refuses `.half()` and `.float()`, which packed layers survive.
        del model.is_quantized

    @property
    def is_compileable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    def is_serializable(self) -> bool:
        return False  # by transformers' own code, which `saving` takes over from


def resize(model: nn.Module, shapes: Mapping[str, list[int]]) -> None:
    """Give parameters of a weightless model other shapes."""
    for key, shape in shapes.items():
        name, _, leaf = key.rpartition(".")
        resized = nn.Parameter(model.get_parameter(key).new_empty(shape))
        setattr(model.get_submodule(name), leaf, resized)


def untie(model: Any, layers: Collection[str]) -> None:
    """Remove `layers` from the model's tied weights, as a packed layer has weights of its own."""
    for target, source in list(model.all_tied_weights_keys.items()):
        if any(key.rpartition(".")[0] in layers for key in (target, source)):
            del model.all_tied_weights_keys[target]
            for config in (model.config, model.config.get_text_config()):
                config.tie_word_embeddings = False


def adopt(root: nn.Module) -> None:
    """Mark each transformers model in `root` that has packed layers as quantized by fp4pass."""
    for model in root.modules():
        if isinstance(model, PreTrainedModel):
            layers = [name for name, m in model.named_modules() if isinstance(m, PackedWeight)]
            if layers and getattr(model, "hf_quantizer", None) is None:
                model.hf_quantizer = Quantizer(PackedConfig())  # type: ignore[assignment]
