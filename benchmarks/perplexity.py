"""Perplexity unquantized, and in each format through the reference and through the GPU kernels.

    python benchmarks/perplexity.py [MODEL [CHECKPOINT ...]]

Both roundings also get their squared weight error, and their KL divergence from the unquantized
model. Any checkpoints, quantized from MODEL by other tools, are measured instead of the formats.

The text is the start of some chapters of Python's language reference, which comes with Python.
"""

import copy
import hashlib
import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from transformers import AutoTokenizer, DynamicCache

import fp4pass
from fp4pass.generation.caching import cache_keyword
from fp4pass.kernels import codec, widening
from fp4pass.kernels.operands import NVFP4
from fp4pass.lowering.formats import FORMATS

CHAPTERS = ("objects", "execmodel", "customization")
WINDOWS, LENGTH, CHUNK = 16, 256, 16
DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float32  # which CPUs are faster in
KERNELS = (("direct", True), ("direct", False), ("triton", False))  # and whether by chunks


@torch.no_grad()
def predictions(model: Module, ids: Tensor, by_chunks: bool = False) -> Iterator[Tensor]:
    """Each window's log-probabilities.

    Whole windows reach the kernels for many tokens; chunks of one window, those for few.
    """
    for window in ids:
        cache = {cache_keyword(model): DynamicCache(config=model.config)}
        pieces = window[None].split(CHUNK if by_chunks else LENGTH, 1)
        logits = torch.cat([model(piece, use_cache=True, **cache).logits[0] for piece in pieces])
        yield logits[:-1].float().log_softmax(-1)


def perplexity(predicted: Iterable[Tensor], ids: Tensor) -> float:
    losses = [F.nll_loss(each, window[1:]) for each, window in zip(predicted, ids, strict=True)]
    return math.exp(torch.stack(losses).mean())


def quality(model: Module, original: Module, ids: Tensor, expected: list[Tensor]) -> str:
    """Perplexity, KL divergence per token, and the weights' squared error over their square."""
    predicted = list(predictions(fp4pass.prepack(model, allowed_backends=["reference"]), ids))
    pairs = zip(predicted, expected, strict=True)
    divergence = sum(F.kl_div(p, q, log_target=True, reduction="batchmean") for p, q in pairs)
    error = whole = 0.0
    for name, layer in model.named_modules():
        if isinstance(layer, fp4pass.QuantLinear):
            weight = original.get_submodule(name).weight.detach().float()
            error += float((codec.dequantize(layer.projection()) - weight).square().sum())
            whole += float(weight.square().sum())
    return (
        f"reference {perplexity(predicted, ids):.3f}  KL {divergence / len(ids):.4f}  "
        f"weight error {error / whole:.3e}"
    )


def widened(model: Module) -> Module:
    """Make the reference compute what `activations="fp8"` does for many tokens on Hopper."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, fp4pass.QuantLinear):
            weight = layer.projection()
            if weight.format == NVFP4:
                weight = widening.round_to_fp8(weight)
            stored = fp4pass.QuantWeight(
                weight.data, weight.scale, weight.format.name, input_scheme="fp8_token"
            )
            model.set_submodule(name, fp4pass.QuantLinear(stored, weight.bias))
    return fp4pass.prepack(model, activations="checkpoint")


def main(source: str = "HuggingFaceTB/SmolLM2-135M-Instruct", *checkpoints: str) -> None:
    original = fp4pass.load(source, dtype=DTYPE)
    text = "\n".join(topics[chapter] for chapter in CHAPTERS)
    tokens = AutoTokenizer.from_pretrained(source)(text)["input_ids"][: WINDOWS * LENGTH]
    ids = torch.tensor(tokens, device=original.device).view(WINDOWS, LENGTH)
    expected = list(predictions(original, ids))
    print(f"{ids.numel()} tokens of text {hashlib.sha256(text.encode()).hexdigest()[:12]}")
    print(f"unquantized  {perplexity(expected, ids):.3f}")
    for checkpoint in checkpoints:
        model = fp4pass.load(checkpoint, dtype=DTYPE)
        print(f"{checkpoint}  {quality(model, original, ids, expected)}")
    if checkpoints:
        return

    for format, rounding in itertools.product(FORMATS, ("nearest", "search")):
        model = fp4pass.quantize(copy.deepcopy(original), format, rounding=rounding)
        line = f"{format:<13}{rounding:<9}{quality(model, original, ids, expected)}"
        for backend, by_chunks in KERNELS if ids.is_cuda and rounding == "nearest" else ():
            fp4pass.prepack(model, allowed_backends=[backend])
            value = perplexity(predictions(model, ids, by_chunks), ids)
            line += f"  {backend}, {CHUNK if by_chunks else LENGTH} tokens {value:.3f}"
        print(line, flush=True)

    for format in ("nvfp4", "mxfp4"):
        model = widened(fp4pass.quantize(copy.deepcopy(original), format))
        print(f"{format} with FP8 activations  {quality(model, original, ids, expected)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
