"""vLLM with the plugin beside stock vLLM, on one GPU: full-size models with random weights.

    python -m benchmarks.serving MODEL [MODEL ...]

It takes ModelOpt NVFP4 checkpoints, of which only the configs are read. Both engines get the same
weights, and must agree on a prompt's log-probabilities. All engines start together, which takes
minutes, and are then timed one at a time.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

Figures = dict[str, float]
SHORT, LONG, ANSWER = 128, 8192, 256  # tokens
BATCHES, REPEATS = (1, 32), 3
MAX_DISAGREEMENT = 0.2  # unrelated weights give about 1.4
E2M1_RMS, BLOCK_SCALE = 2.93, 256.0


@register_model_loader("dummy")
class RandomWeights(DummyModelLoader):
    """Weights under which each token picks its own experts. vLLM's are too small for that."""

    @torch.no_grad()
    def load_weights(self, model: Any, model_config: Any) -> None:
        super().load_weights(model, model_config)
        parameters = dict(model.named_parameters())
        for name, parameter in parameters.items():
            torch.manual_seed(zlib.crc32(name.encode()))
            gain = 0.1 if any(s in name for s in ("o_proj", "out_proj", "down_proj", "w2_")) else 1
            if parameter.dtype == torch.uint8:
                parameter.random_(256)
            elif name.endswith("weight_scale_2"):
                k = 2 * parameters[name.removesuffix("_scale_2")].shape[-1]
                parameter.fill_(gain / (E2M1_RMS * BLOCK_SCALE * k**0.5))
            elif name.endswith("weight_scale"):
                parameter.fill_(BLOCK_SCALE)
            elif name.endswith("input_scale"):
                parameter.fill_(1 / 256)
            elif name.endswith("weight") and parameter.dim() > 1:
                parameter.normal_(std=1 if "embed" in name else gain / parameter.shape[-1] ** 0.5)


class Extension:
    """Naming it makes vLLM's worker import this module, and so take `RandomWeights`."""


def engine(model: str, quantization: str | None, arguments: dict[str, Any]) -> LLM:
    defaults = {
        "load_format": "dummy",
        "worker_extension_cls": "benchmarks.serving.Extension",
        "dtype": "bfloat16",
        "kv_cache_dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "enable_prefix_caching": False,
        "max_model_len": LONG + ANSWER,
        "max_num_batched_tokens": LONG,
        "max_num_seqs": max(BATCHES),
        "kv_cache_memory_bytes": 3 << 30,
        "gpu_memory_utilization": 0.05,  # or vLLM would not start beside another
        "compilation_config": {"cudagraph_capture_sizes": [2**i for i in range(9)]},
    }
    return LLM(model, quantization=quantization, **defaults | arguments)


def generate(llm: LLM, batch: int, length: int, count: int, **settings: Any) -> list[Any]:
    draw, vocabulary = random.Random(0), range(llm.model_config.get_vocab_size())
    prompts = [{"prompt_token_ids": draw.choices(vocabulary, k=length)} for _ in range(batch)]
    sampling = SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **settings
    )
    return llm.generate(prompts, sampling, use_tqdm=False)


def seconds(llm: LLM, batch: int, length: int, count: int) -> float:
    """The median, after one call that is not timed."""
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        generate(llm, batch, length, count)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def speeds(llm: LLM) -> Figures:
    figures = {}
    for batch in BATCHES:
        decoding = seconds(llm, batch, SHORT, ANSWER) - seconds(llm, batch, SHORT, 1)
        figures[f"decode, batch {batch}"] = batch * (ANSWER - 1) / decoding
    return figures | {f"prefill of {LONG}": LONG / seconds(llm, 1, LONG, 1)}


def measure(
    model: str, quantization: str | None, arguments: dict[str, Any], started: Any, turn: Any
) -> tuple[Figures, list[float]]:
    """Tokens a second, and the log-probability of each of a prompt's tokens."""
    try:
        llm = engine(model, quantization, arguments)
        (scored,) = generate(llm, 1, SHORT, 1, prompt_logprobs=0)
        generate(llm, 1, LONG, 2)  # so that nothing is left to compile while another is timed
    finally:
        started.wait()
    with turn:
        figures = speeds(llm)
        llm.llm_engine.engine_core.shutdown()
    print(model, quantization or "stock", figures, flush=True)
    pairs = zip(scored.prompt_logprobs[1:], scored.prompt_token_ids[1:], strict=True)
    return figures, [logprobs[token].logprob for logprobs, token in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--engine", type=json.loads, default={}, help="arguments of LLM, as JSON")
    args = parser.parse_args()
    context, count = multiprocessing.get_context("spawn"), 2 * len(args.models)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared = args.engine, manager.Barrier(count), manager.Lock()
        runs = {
            model: [pool.submit(measure, model, method, *shared) for method in ("fp4pass", None)]
            for model in args.models
        }
        results = {model: [run.result() for run in both] for model, both in runs.items()}
    print(torch.cuda.get_device_name(), "- tokens a second: fp4pass, stock and their ratio")
    for model, ((ours, our_scores), (stock, scores)) in results.items():
        expected = torch.tensor(scores)
        disagreement = (torch.tensor(our_scores) - expected).square().mean().sqrt() / expected.std()
        print(f"{model}: log-probabilities differ by {disagreement:.3f} standard deviations")
        if not disagreement < MAX_DISAGREEMENT:
            raise SystemExit("the engines disagree, so their speeds mean nothing")
        for case, rate in ours.items():
            print(f"  {case:20}{rate:10,.0f}{stock[case]:10,.0f}{rate / stock[case]:8.2f}")


if __name__ == "__main__":
    main()
