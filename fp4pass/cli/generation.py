"""The two ways in which `fp4pass run` decodes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from transformers import CompileConfig
from transformers.generation.streamers import BaseStreamer

from fp4pass.generation.decoder import Decoder

Emit = Callable[[int], None]


def warm_up_tokens(compile: bool) -> int:
    """The tokens that come before the steady state.

    The first is the prompt's. A CUDA graph then takes a step to compile and one to record.
    """
    return 4 if compile else 1


def through_loop(
    model: Any,
    prompt: Tensor,
    max_new_tokens: int,
    compile: bool,
    fusions: Sequence[str] | None,
    emit: Emit,
) -> None:
    """Continue a [1, T] prompt greedily, and hand each token to `emit` as it comes."""
    options = {"fusions": fusions} if compile else {}
    decoder = Decoder(model, prompt.shape[1] + max_new_tokens, compile=compile, **options)
    for token in decoder.generate(prompt, max_new_tokens):
        emit(token)


def through_generate(
    model: Any,
    prompt: Tensor,
    max_new_tokens: int,
    compile: bool,
    fusions: Sequence[str] | None,
    emit: Emit,
) -> None:
    """The same with transformers' loop."""
    options: Any = {"mode": "reduce-overhead" if prompt.is_cuda else "default", "fusions": fusions}
    config = CompileConfig(backend="fp4pass", mode=None, options=options)  # type: ignore[arg-type]
    generate(model, prompt, max_new_tokens, config if compile else None, emit)


def generate(model: Any, prompt: Tensor, max_new_tokens: int, config: Any, emit: Emit) -> None:
    """Eager without a `CompileConfig`."""
    settings: dict[str, Any] = {"disable_compile": True}
    if config is not None:
        config._compile_all_devices = True  # transformers would not compile for the CPU
        settings = {"cache_implementation": "static", "compile_config": config}
    model.generate(
        prompt,
        attention_mask=prompt.new_ones(prompt.shape),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        streamer=_Streamer(emit),
        **settings,
    )


class _Streamer(BaseStreamer):
    def __init__(self, emit: Emit) -> None:
        self.emit = emit

    def put(self, value: Tensor) -> None:
        if value.dim() == 1:  # the prompt comes first, as [1, T]
            self.emit(int(value))

    def end(self) -> None:
        pass
