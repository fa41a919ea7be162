"""Streaming the answers of `fp4pass run`, to one prompt or in a chat."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fp4pass.cli.terminal import printable
from fp4pass.kernels.errors import Error

if TYPE_CHECKING:
    from fp4pass.cli.generation import Decode

# By default an answer stops at the first end of a sentence within this range of lengths.
DEFAULT_LENGTHS = range(64, 129)
CHAT_LENGTH = 8192  # of a whole conversation, unless the model's context is shorter
_SENTENCE_END = re.compile(r"([^\d\s][.!?]['\")*]*|[\u3002\uff01\uff1f])\s*$")  # "1." is not one
_WARM_UP_TOKENS = 4  # the prompt's, a step to compile, one to record a CUDA graph, and a replay


class _EnoughError(Exception):
    """Leaves a decoding loop early."""


def encode(tokenizer: Any, messages: list[dict[str, str]]) -> Tensor:
    """[1, T]. A tokenizer without a chat template gets the last message as plain text."""
    if tokenizer.chat_template:
        tokens = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )
    else:
        tokens = tokenizer(messages[-1]["content"])
    if not tokens["input_ids"]:
        raise Error("the prompt is empty")
    return torch.tensor([tokens["input_ids"]])


def context_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def answer_lengths(prompt_length: int, max_new_tokens: int | None, config: Any) -> range:
    """The lengths at which the end of a sentence stops the answer. The last stops it anyway."""
    lengths = range(max_new_tokens, max_new_tokens + 1) if max_new_tokens else DEFAULT_LENGTHS
    limit = context_of(config)
    if not limit:
        return lengths
    if prompt_length + lengths[0] > limit:
        raise Error(
            f"a prompt of {prompt_length} tokens and {lengths[0]} new ones exceed "
            f"the model's context of {limit}; lower --max-new-tokens"
        )
    return range(lengths.start, min(lengths.stop, limit - prompt_length + 1))


def warm_up(decode: "Decode", prompt: Tensor, max_new_tokens: int) -> None:
    """Starts an answer, so that compiling is not counted in the time of the real one."""
    tokens = []

    def emit(token: int) -> None:
        tokens.append(token)
        if len(tokens) == _WARM_UP_TOKENS:
            raise _EnoughError

    with contextlib.suppress(_EnoughError):
        decode(prompt, max_new_tokens, emit)


def answer(decode: "Decode", tokenizer: Any, prompt: Tensor, lengths: range) -> tuple[str, str]:
    """Streams an answer. Returns its text, and how fast it came."""
    tokens: list[int] = []
    times = [time.perf_counter()]
    shown = 0

    def flush(final: bool = False) -> str:
        nonlocal shown
        text: str = tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        if final or not text.endswith("\ufffd"):  # else the rest of a character is yet to come
            print(printable(text[shown:]), end="", flush=True)
            shown = len(text)
        return text

    def emit(token: int) -> None:
        tokens.append(token)
        times.append(time.perf_counter())
        text = flush()
        if len(tokens) in lengths[:-1] and _SENTENCE_END.search(text):
            raise _EnoughError

    with contextlib.suppress(_EnoughError):
        decode(prompt, lengths[-1], emit)
    first = f"first token after {1e3 * (times[1] - times[0]):,.0f} ms"
    steady = times[1:-1]  # our loop hands over each token but the last after starting the next
    if len(steady) < 2:
        return flush(final=True), f"{first}; {len(tokens)} tokens, too few to measure tokens/s"
    rate = (len(steady) - 1) / (steady[-1] - steady[0])
    return flush(final=True), f"{first}; {len(tokens)} tokens at {rate:.1f} tokens/s"


def chat(
    decode: "Decode", tokenizer: Any, first: str | None, max_length: int, max_new_tokens: int | None
) -> None:
    """Answers each line of the standard input, until that ends."""
    messages: list[dict[str, str]] = []
    for line in _lines(first):
        messages.append({"role": "user", "content": line})
        prompt = encode(tokenizer, messages)
        if (room := max_length - prompt.shape[1]) < 1:
            raise Error(f"the conversation has passed its limit of {max_length} tokens")
        most = min(room, max_new_tokens or room)
        text, speed = answer(decode, tokenizer, prompt, range(most, most + 1))
        messages.append({"role": "assistant", "content": text})
        print(f"\n\n({speed})")


def _lines(first: str | None) -> Iterator[str]:
    if first is not None:
        print(f"\n> {printable(first)}\n", flush=True)
        yield first
    while True:
        print("\n> ", end="", flush=True)
        if not (line := sys.stdin.readline()):
            print()
            return
        if line.strip():
            print("" if sys.stdin.isatty() else printable(line), flush=True)
            yield line.strip()
