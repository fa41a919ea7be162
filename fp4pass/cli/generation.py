"""The two ways in which `fp4pass run` decodes, both greedy."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from transformers import CompileConfig
from transformers.generation.streamers import BaseStreamer

from fp4pass.generation.decoder import Decoder

Emit = Callable[[int], None]
# Continues a [1, T] prompt by up to so many tokens, and hands each to the function as it comes.
Decode = Callable[[Tensor, int, Emit], None]


def through_loop(
    model: Any, max_length: int, compile: bool, fusions: Sequence[str] | None
) -> Decode:
    options: dict[str, Any] = {"fusions": fusions} if compile else {}
    decoder = Decoder(model, max_length, compile=compile, **options)

    def decode(prompt: Tensor, max_new_tokens: int, emit: Emit) -> None:
        for token in decoder.generate(prompt, max_new_tokens):
            emit(token)

    return decode


def through_generate(model: Any, compile: bool, fusions: Sequence[str] | None) -> Decode:
    """transformers' own loop."""
    settings: dict[str, Any] = {"disable_compile": True}
    if compile:
        mode = "reduce-overhead" if model.device.type == "cuda" else "default"
        options: Any = {"mode": mode, "fusions": fusions}
        config: Any = CompileConfig(backend="fp4pass", mode=None, options=options)  # type: ignore[arg-type]
        config._compile_all_devices = True  # transformers would not compile for the CPU
        settings = {"cache_implementation": "static", "compile_config": config}

    def decode(prompt: Tensor, max_new_tokens: int, emit: Emit) -> None:
        model.generate(
            prompt.to(model.device),
            attention_mask=prompt.new_ones(prompt.shape, device=model.device),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            streamer=_Streamer(emit),
            **settings,
        )

    return decode


class _Streamer(BaseStreamer):
    def __init__(self, emit: Emit) -> None:
        self.emit = emit

    def put(self, value: Tensor) -> None:
        if value.dim() == 1:  # the prompt comes first, as [1, T]
            self.emit(int(value))

    def end(self) -> None:
        pass
