"""`fp4pass run`."""

import contextlib
import enum
import io
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer
from rich.console import Console
from rich.status import Status
from torch import Tensor

import fp4pass
from fp4pass.cli.terminal import Activations, AllowedBackends, printable, show
from fp4pass.fusion import FUSIONS
from fp4pass.generation.decoder import refuse_model
from fp4pass.kernels.errors import Error
from fp4pass.loading import planning
from fp4pass.lowering.backends import direct
from fp4pass.lowering.formats import FORMATS, format_named
from fp4pass.lowering.targets import arch_of
from fp4pass.options import Options
from fp4pass.parallel import ranks

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_FORMAT = "nvfp4"
_CPU = torch.device("cpu")
# By default an answer stops at the first end of a sentence within this range of lengths.
_DEFAULT_LENGTHS = range(64, 129)
_SENTENCE_END = re.compile(r"([^\d\s][.!?]['\")*]*|[\u3002\uff01\uff1f])\s*$")  # "1." is not one


class _SentenceEndedError(Exception):
    """Leaves a decoding loop early."""


class Decoding(str, enum.Enum):
    generate = "generate"
    loop = "loop"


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
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"The longest answer. By default {_DEFAULT_LENGTHS[0]} tokens, and then the rest "
            f"of the sentence, up to {_DEFAULT_LENGTHS[-1]}.",
        ),
    ] = None,
    compile: Annotated[
        bool | None,
        typer.Option(help="Compile the decode step. By default only on a GPU, with CUDA graphs."),
    ] = None,
    device_map: Annotated[
        str | None,
        typer.Option(metavar="auto", help="Spread whole layers over the GPUs of one process."),
    ] = None,
    activations: Activations = None,
    allowed_backends: AllowedBackends = None,
    decoder: Annotated[
        Decoding | None,
        typer.Option(
            help="transformers' generate(), or our loop that runs a step ahead. "
            "By default the loop, when compiling for a GPU."
        ),
    ] = None,
    fusions: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help=f"When compiling: all, none or some of {', '.join(FUSIONS)}. "
            "On a GPU, all by default.",
        ),
    ] = None,
) -> None:
    """Load a model, print the plan, stream an answer, and report speed and memory.

    Under torchrun, the model is split over the ranks.
    """
    given: dict[str, Any] = {"activations": activations, "allowed_backends": allowed_backends}
    options = Options.parse({**given, "fusions": fusions})
    if options.fusions and compile is False:
        raise Error("--fusions changes the compiled step, so it does not go with --no-compile")
    if model is None:
        model, quantize = DEMO_MODEL, quantize or DEMO_FORMAT
    if quantize is not None:
        quantize = format_named(quantize.lower()).name

    with ranks.launched() as mesh, _speaking(mesh is None or mesh.get_rank() == 0):
        network = fp4pass.load(model, device_mesh=mesh, device_map=device_map, **given)
        with ranks.together(mesh):
            if not network.can_generate() or network.config.is_encoder_decoder:
                raise Error(f"{type(network).__name__} is not a causal language model")
            tokenizer = _tokenizer(model, network.config)
            if quantize is not None:
                _quantize(network, quantize, given)
            device = network.device
            ids = _encode(tokenizer, prompt).to(device)
            lengths = _answer_lengths(ids.shape[1], max_new_tokens, network.config)
            show(planning.report(network, network.dtype, options.target(device)))

        if compile is None:
            on_one_gpu = device.type == "cuda" and len(_devices(network)) == 1
            compile = on_one_gpu or bool(options.fusions)
        for_gpu = compile and device.type == "cuda"
        if for_gpu and options.fusions != ():
            shown = direct.evidence_on(arch_of(device))
            print(f"\nThe decode step is fused, with kernels whose evidence is: {shown}")
        if decoder is None:
            decoder = Decoding.loop if for_gpu and not refuse_model(network) else Decoding.generate
        for gpu in _devices(network) - {_CPU}:
            torch.cuda.reset_peak_memory_stats(gpu)
        print(f"\n> {printable(prompt)}\n", flush=True)
        speed = _answer(network, tokenizer, ids, lengths, decoder, compile, options.fusions)
        whose = "" if mesh is None else f" of rank 0 of {mesh.size()}"
        print(
            f"\n\n{speed}, {'compiled' if compile else 'eager'}; memory{whose}: {_memory(network)}"
        )


@contextlib.contextmanager
def _speaking(speaks: bool) -> Iterator[None]:
    """Every rank has the same to say, so the others keep to errors and warnings."""
    if not speaks or not sys.stderr.isatty():
        _hide_progress_bars()
    with contextlib.redirect_stdout(sys.stdout if speaks else io.StringIO()):
        yield


def _status(text: str) -> Status:
    return Console(stderr=True, quiet=dist.is_initialized() and dist.get_rank() > 0).status(text)


def _hide_progress_bars() -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()


def _quantize(model: Any, format: str, options: dict[str, Any]) -> None:
    before = planning.weight_bytes(model)
    with _status(f"Quantizing to {format}"):
        fp4pass.prepack(fp4pass.quantize(model, format), **options)
    after = planning.weight_bytes(model)
    print(
        f"Quantized to {format}: the weights went from {_mib(before)} to {_mib(after)}, "
        f"of which {_mib(after - planning.packed_bytes(model))} are not quantized\n"
    )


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


def _encode(tokenizer: Any, prompt: str) -> Tensor:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    else:
        tokens = tokenizer(prompt)
    ids = tokens["input_ids"]
    if not ids:
        raise Error("the prompt is empty")
    return torch.tensor([ids])


def _answer_lengths(prompt_length: int, max_new_tokens: int | None, config: Any) -> range:
    """The lengths at which the end of a sentence stops the answer. The last stops it anyway."""
    lengths = range(max_new_tokens, max_new_tokens + 1) if max_new_tokens else _DEFAULT_LENGTHS
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not limit:
        return lengths
    if prompt_length + lengths[0] > limit:
        raise Error(
            f"a prompt of {prompt_length} tokens and {lengths[0]} new ones exceed "
            f"the model's context of {limit}; lower --max-new-tokens"
        )
    return range(lengths.start, min(lengths.stop, limit - prompt_length + 1))


def _answer(
    model: Any,
    tokenizer: Any,
    ids: Tensor,
    lengths: range,
    decoder: Decoding,
    compile: bool,
    fusions: Sequence[str] | None,
) -> str:
    """Stream the answer, and say how fast it came once warm."""
    from fp4pass.cli import generation

    warm_up = generation.warm_up_tokens(compile)
    tokens: list[int] = []
    times: list[float] = []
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
        if len(tokens) == warm_up:
            status.stop()
        if len(tokens) >= warm_up:
            text = flush()
            if len(tokens) in lengths[:-1] and _SENTENCE_END.search(text):
                raise _SentenceEndedError

    ahead = decoder is Decoding.loop
    with _status("Compiling" if compile else "Reading the prompt") as status:
        decode = generation.through_loop if ahead else generation.through_generate
        with contextlib.suppress(_SentenceEndedError):
            decode(model, ids, lengths[-1], compile, fusions, emit)
    flush(final=True)
    # The loop hands over each token but the last after starting the next.
    steady = times[warm_up - 1 : -1 if ahead else None]
    if len(steady) < 2:
        return f"{len(tokens)} tokens, too few to measure tokens/s"
    rate = (len(steady) - 1) / (steady[-1] - steady[0])
    return f"{len(tokens)} tokens at {rate:.1f} tokens/s"


def _devices(model: Any) -> set[torch.device]:
    return {tensor.device for tensor in (*model.parameters(), *model.buffers())}


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def _memory(model: Any) -> str:
    text = f"weights {_mib(planning.weight_bytes(model))}"
    if not (gpus := sorted(_devices(model) - {_CPU}, key=lambda gpu: gpu.index)):
        return f"{text} on the CPU"
    peaks = [(torch.cuda.max_memory_allocated(g), torch.cuda.get_device_name(g)) for g in gpus]
    return f"{text}, peak " + ", ".join(f"{_mib(peak)} on {gpu}" for peak, gpu in peaks)
