"""The entry point of fp4pass's vLLM plugin.

vLLM runs it in every process, whatever the model. It is outside the package, so that fp4pass is
imported only for `--quantization fp4pass`.
"""

from typing import Any

NAME = "fp4pass"


def register() -> None:
    from vllm.model_executor.layers.quantization import (
        QuantizationConfig,
        register_quantization_config,
    )

    class Deferred(QuantizationConfig):
        """What vLLM asks of a method before it has an instance."""

        def __new__(cls) -> "Deferred":
            raise ValueError(
                "--quantization fp4pass serves quantized checkpoints, but this one has no "
                "quantization_config; `fp4pass quantize` makes one"
            )

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def override_quantization_method(
            cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
        ) -> str | None:
            return NAME if user_quant == NAME else None

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            from fp4pass.serving import quantization_config

            return quantization_config(config)

    register_quantization_config(NAME)(Deferred)
