"""`fp4pass run`."""

import os
import sys
import time
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from torch import Tensor

import fp4pass
from fp4pass.cli.terminal import Activations, AllowedBackends, printable, show
from fp4pass.kernels.errors import Error
from fp4pass.loading import planning
from fp4pass.lowering.formats import FORMATS, format_named
from fp4pass.options import Options

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_FORMAT = "nvfp4"


def run(
    model: Annotated[
        str | None,
        typer.Argument(help=f"A folder or a Hub id. By default {DEMO_MODEL} as {DEMO_FORMAT}."),
    ] = None,
    prompt: Annotated[str, typer.Option(help="What to ask.")] = "Why is the sky blue?",
    quantize: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help=f"Round a 16-bit model to {', '.join(FORMATS)}."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 64,
    compile: Annotated[
        bool | None,
        typer.Option(help="Compile the decode step. By default only on a GPU, with CUDA graphs."),
    ] = None,
    activations: Activations = None,
    allowed_backends: AllowedBackends = None,
) -> None:
    """Load a model, print the plan, stream an answer, and report speed and memory."""
    given: dict[str, Any] = {"activations": activations, "allowed_backends": allowed_backends}
    options = Options.parse(given)
    if model is None:
        model, quantize = DEMO_MODEL, quantize or DEMO_FORMAT
    if quantize is not None:
        quantize = format_named(quantize.lower()).name

    if not sys.stderr.isatty():
        _hide_progress_bars()
    network = fp4pass.load(model, **given)
    if not network.can_generate() or network.config.is_encoder_decoder:
        raise Error(f"{type(network).__name__} is not a causal language model")
    tokenizer = _tokenizer(model, network.config)
    if quantize is not None:
        with Console(stderr=True).status(f"Quantizing to {quantize}"):
            fp4pass.prepack(fp4pass.quantize(network, quantize), **given)
    device = network.device
    ids = _encode(tokenizer, prompt, max_new_tokens, network.config).to(device)
    show(planning.report(network, network.dtype, options.target(device)))

    compile = device.type == "cuda" if compile is None else compile
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    print(f"\n> {printable(prompt)}\n", flush=True)
    speed = _answer(network, tokenizer, ids, max_new_tokens, compile)
    print(f"\n\n{speed}, {'compiled' if compile else 'eager'}; {_memory(network)}")


def _hide_progress_bars() -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()


def _tokenizer(source: str, config: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            os.path.expanduser(source), config=config, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises bare exceptions
        cause = " ".join(str(error).split())
        raise Error(f"{source} has no tokenizer that transformers can load: {cause}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # made up from the config alone
        raise Error(f"{source} has no tokenizer files")
    return tokenizer


def _encode(tokenizer: Any, prompt: str, max_new_tokens: int, config: Any) -> Tensor:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    else:
        tokens = tokenizer(prompt)
    ids = tokens["input_ids"]
    if not ids:
        raise Error("the prompt is empty")
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and len(ids) + max_new_tokens > limit:
        raise Error(
            f"a prompt of {len(ids)} tokens and {max_new_tokens} new ones exceed "
            f"the model's context of {limit}; lower --max-new-tokens"
        )
    return torch.tensor([ids])


def _answer(model: Any, tokenizer: Any, ids: Tensor, max_new_tokens: int, compile: bool) -> str:
    """Stream the answer, and say how fast it came once warm."""
    from fp4pass.cli import generation

    warm_up = generation.warm_up_tokens(compile)
    tokens: list[int] = []
    times: list[float] = []
    shown = 0

    def flush(final: bool = False) -> None:
        nonlocal shown
        text = tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        if final or not text.endswith("\ufffd"):  # else the rest of a character is yet to come
            print(printable(text[shown:]), end="", flush=True)
            shown = len(text)

    def emit(token: int) -> None:
        tokens.append(token)
        times.append(time.perf_counter())
        if len(tokens) == warm_up:
            status.stop()
        if len(tokens) >= warm_up:
            flush()

    with Console(stderr=True).status("Compiling" if compile else "Reading the prompt") as status:
        generation.generate(model, ids, max_new_tokens, compile, emit)
    flush(final=True)
    if len(tokens) <= warm_up:
        return f"{len(tokens)} tokens, too few to measure tokens/s"
    rate = (len(tokens) - warm_up) / (times[-1] - times[warm_up - 1])
    return f"{len(tokens)} tokens at {rate:.1f} tokens/s"


def _memory(model: Any) -> str:
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    text = f"memory: weights {weights / 2**20:,.1f} MiB"
    if model.device.type != "cuda":
        return f"{text} on the CPU"
    peak = torch.cuda.max_memory_allocated(model.device)
    return f"{text}, peak {peak / 2**20:,.1f} MiB on {torch.cuda.get_device_name(model.device)}"
