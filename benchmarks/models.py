"""A whole model at batch 1, full size with random weights, beside itself in bf16 under Inductor.

    python benchmarks/models.py Qwen/Qwen3-8B
    python benchmarks/models.py openai/gpt-oss-20b --format mxfp4 --ignore lm_head "*self_attn"

Only config.json is read. Each answer is checked: in an eager pass over all of it, its tokens must
be the likeliest ones, or all but tie with them. That pass uses the experts that the answer used.
"""

import argparse
import contextlib
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from torch._inductor.utils import fresh_cache
from torch.profiler import ProfilerActivity, profile

import fp4pass
from fp4pass import samples
from fp4pass.bench import timing
from fp4pass.cli import generation
from fp4pass.loading import layers, planning
from fp4pass.loading.layouts import Projection
from fp4pass.loading.patterns import Patterns

WARM_UP, FIRST_TIMED, PROFILED, PROMPT = 4, 16, 8, 8  # tokens
MAX_REGRET = 0.02  # in standard deviations of the logits; a random token is about 4 behind
Emit = Callable[[int], None]


class Run(NamedTuple):
    quantized: bool
    decode: Callable[..., None]
    fusions: str = "none"


def through_inductor(model: Any, prompt: Tensor, count: int, *unused: Any, emit: Emit) -> None:
    config = transformers.CompileConfig(mode="reduce-overhead" if prompt.is_cuda else "default")
    generation.generate(model, prompt, count, config, emit)


RUNS = {
    "bf16": Run(False, through_inductor),
    "bf16-loop": Run(False, generation.through_loop),
    "generate": Run(True, generation.through_generate),
    "generate-fused": Run(True, generation.through_generate, "all"),
    "loop": Run(True, generation.through_loop),
    "loop-fused": Run(True, generation.through_loop, "all"),
}


class Enough(Exception):
    pass


class RoutingLog(nn.Module):
    """Notes what a block of experts is told, in one more kernel or two, and then tells it the same.

    Rounding decides a near tie between two experts. In a random model the other expert changes the
    later layers' choices too, and two right answers end up far apart.
    """

    def __init__(self, length: int, top_k: int) -> None:
        super().__init__()
        self.ids = nn.Buffer(torch.zeros(length, top_k, dtype=torch.int64))
        self.weights = nn.Buffer(torch.zeros(length, top_k))
        self.count = nn.Buffer(torch.tensor(0))

    def note(self, experts: nn.Module, args: tuple[Tensor, ...]) -> None:
        hidden, ids, weights = args
        positions = self.count + torch.arange(len(hidden), device=hidden.device)
        self.ids[positions], self.weights[positions] = ids.long(), weights.float()
        self.count.add_(len(hidden))

    def repeat(self, experts: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, ids, weights = args
        return hidden, self.ids[: len(hidden)].to(ids), self.weights[: len(hidden)].to(weights)


def blocks_of_experts(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


@contextlib.contextmanager
def routing(model: Any, action: str) -> Iterator[None]:
    """Each block's log does `action`, from the first position on."""
    with contextlib.ExitStack() as hooks:
        for block in blocks_of_experts(model):
            block.log.count.zero_()
            hooks.enter_context(block.register_forward_pre_hook(getattr(block.log, action)))
        yield


def random_model(source: str, device: torch.device, format: str | None, ignore: list[str]) -> Any:
    """Quantized layers are made packed, so the model need not fit in bf16."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(source).get_text_config()
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ignored, packed = Patterns(ignore), {}
    for name, module in model.named_modules():
        if format and layers.is_layer(module) and not ignored.find([name]):
            slots = layers.slots(module).items()
            parts = {role: random_projection(format, slot, device) for role, slot in slots}
            packed[name] = layers.pack(module, parts)
        else:
            module.to_empty(device=device, recurse=False)
    model.initialize_weights()
    if not config.tie_word_embeddings:
        # Beside embeddings as small as a new model's, a layer's rounding grows through the next.
        model.get_input_embeddings().weight.normal_(std=2)
    model.tie_weights()
    for name, module in packed.items():
        model.set_submodule(name, module)
    model.generation_config.eos_token_id = None
    return fp4pass.prepack(model.eval()) if packed else model.eval()


def random_projection(format: str, slot: layers.Slot, device: torch.device) -> Projection:
    bias = torch.zeros(slot.shape[:-1], dtype=torch.bfloat16, device=device)
    weight = samples.random_weight(format, *slot.shape, device=device)
    return Projection(weight, bias if slot.has_bias else None)


def bytes_a_token(model: Any) -> float:
    """All the weights, less the embeddings and the experts that a token does not pick."""
    embeddings = model.get_input_embeddings().weight
    is_tied = getattr(model.get_output_embeddings(), "weight", None) is embeddings
    total = planning.weight_bytes(model) - (0 if is_tied else embeddings.nbytes)
    for block in blocks_of_experts(model):
        unpicked = 1 - model.config.num_experts_per_tok / block.num_experts
        total -= unpicked * planning.weight_bytes(block)
    return total


def decoded(model: Any, run: Run, prompt: Tensor, count: int) -> tuple[list[int], dict[str, float]]:
    """One answer: its first tokens compile, its last are profiled, and those between are timed."""
    tokens, times = [], [time.perf_counter()]
    profiler, last_timed = profile(activities=[ProfilerActivity.CUDA]), count - PROFILED - 1

    def emit(token: int) -> None:
        tokens.append(token)
        times.append(time.perf_counter())
        if prompt.is_cuda and len(tokens) in (last_timed, last_timed + PROFILED):
            torch.cuda.synchronize()
            (profiler.start if len(tokens) == last_timed else profiler.stop)()

    run.decode(model, prompt, count, True, run.fusions, emit=emit)
    rate = (last_timed - FIRST_TIMED) / (times[last_timed] - times[FIRST_TIMED])
    figures = {"tokens/s": rate, "cold s": times[WARM_UP] - times[0]}
    if prompt.is_cuda:
        events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        figures["kernels"] = len(events) / PROFILED
        figures["% of floor"] = rate * bytes_a_token(model) / timing.bytes_per_microsecond() / 1e4
    return tokens, figures


def warm_compile_seconds(model: Any, run: Run, prompt: Tensor, count: int) -> float:
    """With the same length of cache, so that the graph is the same."""
    tokens, start = [], time.perf_counter()

    def emit(token: int) -> None:
        tokens.append(token)
        if len(tokens) == WARM_UP:
            raise Enough

    with contextlib.suppress(Enough):
        run.decode(model, prompt, count, True, run.fusions, emit=emit)
    return time.perf_counter() - start


def regret(model: Any, prompt: Tensor, tokens: list[int]) -> float:
    answer = prompt.new_tensor([tokens])
    with routing(model, "repeat"):
        logits = model(torch.cat([prompt, answer[:, :-1]], 1)).logits[0, PROMPT - 1 :].float()
    return float(((logits.amax(1) - logits.gather(1, answer.T)[:, 0]) / logits.std(1)).mean())


def prefill_rate(model: Any, length: int) -> float:
    ids = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    rates = []
    for _ in range(5):  # the first builds the kernels
        start = time.perf_counter()
        model(ids, logits_to_keep=1).logits.cpu()
        rates.append(length / (time.perf_counter() - start))
    return statistics.median(rates)


@contextlib.contextmanager
def fresh_kernel_cache() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, FP4PASS_CACHE_DIR=folder),
    ):
        yield


def measure(model: Any, run: Run, count: int) -> dict[str, float]:
    prompt = torch.arange(1, PROMPT + 1, device=model.device)[None]
    for block in blocks_of_experts(model):
        block.log = RoutingLog(PROMPT + count, model.config.num_experts_per_tok).to(model.device)
    with fresh_cache(), fresh_kernel_cache():
        torch.compiler.reset()
        if prompt.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        with routing(model, "note"):
            tokens, figures = decoded(model, run, prompt, count)
        if prompt.is_cuda:
            figures["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
        if not (behind := regret(model, prompt, tokens)) < MAX_REGRET:
            raise SystemExit(f"the answer is wrong: it is {behind:.3f} behind the likeliest tokens")
        torch.compiler.reset()
        with routing(model, "note"):
            figures["warm s"] = warm_compile_seconds(model, run, prompt, count)
    return {**figures, "regret": behind}


def rows(args: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    if args.device.type == "cuda":
        timing.bytes_per_microsecond()  # outside any peak
    for name in args.runs:
        format = args.format if RUNS[name].quantized else None
        model = random_model(args.model, args.device, format, args.ignore)
        prefill = prefill_rate(model, args.prefill)
        yield name, {**measure(model, RUNS[name], args.tokens), "prefill/s": prefill}
        del model
        torch.compiler.reset()
        gc.collect()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hub id, or a folder with a config.json")
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--ignore", default=["lm_head", "shared_expert_gate"], nargs="*")
    parser.add_argument("--runs", default=list(RUNS), nargs="+", choices=RUNS)
    parser.add_argument("--tokens", default=504, type=int)
    parser.add_argument("--prefill", default=2048, type=int)
    args = parser.parse_args()
    if args.tokens <= FIRST_TIMED + PROFILED + 1:
        parser.error(f"--tokens must be over {FIRST_TIMED + PROFILED + 1}")
    card = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}; {args.model} in {args.format}")
    first = None
    with torch.no_grad():
        for name, figures in rows(args):
            first = first or (name, figures["tokens/s"])
            cells = "".join(f"  {key} {value:,.3f}" for key, value in figures.items())
            print(f"{name:15}{figures['tokens/s'] / first[1]:5.2f}x {first[0]}{cells}", flush=True)
