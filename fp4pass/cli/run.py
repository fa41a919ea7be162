"""`fp4pass run`."""

import contextlib
import enum
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import torch
import torch.distributed as dist
import typer
from rich.console import Console
from rich.status import Status

import fp4pass
from fp4pass.cli import answers
from fp4pass.cli.terminal import Activations, AllowedBackends, printable, show
from fp4pass.fusion import FUSIONS
from fp4pass.kernels.errors import Error
from fp4pass.loading import planning
from fp4pass.lowering.backends import direct
from fp4pass.lowering.formats import FORMATS, format_named
from fp4pass.lowering.targets import arch_of
from fp4pass.options import Options
from fp4pass.parallel import ranks

if TYPE_CHECKING:
    from fp4pass.cli.generation import Decode

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_FORMAT = "nvfp4"
DEMO_PROMPT = "Why is the sky blue?"
_CPU = torch.device("cpu")


class Decoding(str, enum.Enum):
    generate = "generate"
    loop = "loop"


def run(
    model: Annotated[
        str | None,
        typer.Argument(help=f"A folder or a Hub id. By default {DEMO_MODEL} as {DEMO_FORMAT}."),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help=f"What to ask. By default: {DEMO_PROMPT}")
    ] = None,
    quantize: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help=f"Round a 16-bit model to {', '.join(FORMATS)}."),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"The longest answer. By default {answers.DEFAULT_LENGTHS[0]} tokens, and then "
            f"the rest of the sentence, up to {answers.DEFAULT_LENGTHS[-1]}.",
        ),
    ] = None,
    compile: Annotated[
        bool | None,
        typer.Option(help="Compile the model. By default only on a GPU, with CUDA graphs."),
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
            "By default the loop, in a chat or when compiling for a GPU."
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
    chat: Annotated[
        bool, typer.Option("--chat", help="Hold a conversation: answer each line of the input.")
    ] = False,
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
            if chat and (mesh is not None or not tokenizer.chat_template):
                raise Error("--chat needs a tokenizer with a chat template, and a single process")
            question = DEMO_PROMPT if prompt is None else prompt
            ids = answers.encode(tokenizer, [{"role": "user", "content": question}])
            lengths = answers.answer_lengths(
                ids.shape[1], 1 if chat else max_new_tokens, network.config
            )
            show(planning.report(network, network.dtype, options.target(device)))

        if compile is None:
            on_one_gpu = device.type == "cuda" and len(_devices(network)) == 1
            compile = on_one_gpu or bool(options.fusions)
        for_gpu = compile and device.type == "cuda"
        if for_gpu and options.fusions != ():
            shown = direct.evidence_on(arch_of(device))
            print(f"\nThe decode step is fused, with kernels whose evidence is: {shown}")
        for gpu in _devices(network) - {_CPU}:
            torch.cuda.reset_peak_memory_stats(gpu)
        max_length = ids.shape[1] + lengths[-1]
        if chat:
            max_length = min(answers.CHAT_LENGTH, answers.context_of(network.config) or sys.maxsize)
        with _status("Compiling" if compile else "Preparing"):
            decode = _decode(
                network, decoder, for_gpu or chat, max_length, compile, options.fusions
            )
            if compile or device.type == "cuda":
                answers.warm_up(decode, ids, max_length - ids.shape[1])
        if chat:
            answers.chat(decode, tokenizer, prompt, max_length, max_new_tokens)
            return
        print(f"\n> {printable(question)}\n", flush=True)
        _, speed = answers.answer(decode, tokenizer, ids, lengths)
        whose = "" if mesh is None else f" of rank 0 of {mesh.size()}"
        print(
            f"\n\n{speed}, {'compiled' if compile else 'eager'}; memory{whose}: {_memory(network)}"
        )


def _decode(
    model: Any,
    asked: Decoding | None,
    prefers_loop: bool,
    max_length: int,
    compile: bool,
    fusions: Sequence[str] | None,
) -> "Decode":
    from fp4pass.cli import generation
    from fp4pass.generation.engine import UnfitError

    if asked is Decoding.loop or (asked is None and prefers_loop):
        try:
            return generation.through_loop(model, max_length, compile, fusions)
        except UnfitError as refusal:
            if asked is not None:
                raise
            print(f"\nDecoding with transformers' generate(), since {printable(str(refusal))}")
    return generation.through_generate(model, compile, fusions)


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
