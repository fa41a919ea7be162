"""Perplexity unquantized, and in each format through the reference and through the GPU kernels.

    python benchmarks/perplexity.py [MODEL]

The text is the start of some chapters of Python's language reference, which comes with Python.
"""

import copy
import hashlib
import math
import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, DynamicCache

import fp4pass
from fp4pass.generation.caching import cache_keyword
from fp4pass.lowering.formats import FORMATS

CHAPTERS = ("objects", "execmodel", "customization")
WINDOWS, LENGTH, CHUNK = 16, 256, 16


@torch.no_grad()
def perplexity(model: torch.nn.Module, ids: torch.Tensor, by_chunks: bool = False) -> float:
    """Whole windows reach the kernels for many tokens; chunks of one window, those for few."""
    total = 0.0
    for window in ids:
        cache = {cache_keyword(model): DynamicCache(config=model.config)}
        pieces = window[None].split(CHUNK if by_chunks else LENGTH, 1)
        logits = torch.cat([model(piece, use_cache=True, **cache).logits[0] for piece in pieces])
        total += float(F.cross_entropy(logits[:-1].float(), window[1:]))
    return math.exp(total / len(ids))


def main(source: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    original = fp4pass.load(source, dtype=torch.bfloat16)
    text = "\n".join(topics[chapter] for chapter in CHAPTERS)
    tokens = AutoTokenizer.from_pretrained(source)(text)["input_ids"][: WINDOWS * LENGTH]
    ids = torch.tensor(tokens, device=original.device).view(WINDOWS, LENGTH)
    print(f"{ids.numel()} tokens of text {hashlib.sha256(text.encode()).hexdigest()[:12]}")
    print(f"unquantized  {perplexity(original, ids):.3f}")
    for format in FORMATS:
        model = fp4pass.quantize(copy.deepcopy(original), format)
        results = {}
        for backend in ("reference", "direct", "triton") if ids.is_cuda else ("reference",):
            fp4pass.prepack(model, allowed_backends=[backend])
            results[backend] = perplexity(model, ids, by_chunks=backend == "direct")
            if backend == "direct":
                results["direct, whole windows"] = perplexity(model, ids)
        print(f"{format:<13}" + "  ".join(f"{name} {value:.3f}" for name, value in results.items()))

    model = fp4pass.quantize(copy.deepcopy(original), "mxfp4")
    for layer in model.modules():
        if isinstance(layer, fp4pass.QuantLinear):
            layer.input_scheme = "fp8_token"
    fp4pass.prepack(model, allowed_backends=["reference"], activations="checkpoint")
    print(f"mxfp4 with FP8 activations  reference {perplexity(model, ids):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
