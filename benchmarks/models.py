"""A whole model through `Decoder`, full size with random weights: prompts, batches and the start.

    python benchmarks/models.py Qwen/Qwen3-8B
    python benchmarks/models.py openai/gpt-oss-20b --format mxfp4 --ignore lm_head "*self_attn"
    python benchmarks/models.py nvidia/Qwen3.6-27B-NVFP4 --format published

Only config.json is read. No figure is printed unless an answer passes a check: in an eager pass
over all of it, its tokens must be the likeliest ones, or all but tie with them.
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from transformers.generation.streamers import BaseStreamer

import fp4pass
from fp4pass import samples
from fp4pass.bench import timing
from fp4pass.loading import inventory, layers, planning
from fp4pass.loading.architecture import Wanted
from fp4pass.loading.files import Folder
from fp4pass.loading.layouts import Projection
from fp4pass.loading.patterns import Patterns
from fp4pass.loading.schemes import Scheme
from fp4pass.loading.skeleton import Skeleton, read_config
from fp4pass.loading.sources import Slot

Figures = dict[str, float]
SHORT, PROMPTS, BATCHES = 128, (128, 2048, 8192), (1, 8, 32)
ANSWER, UNTIMED, PROFILED, CHECKED = 256, 16, 16, 128  # tokens
VERY_LONG = 32768
MAX_REGRET = 0.02  # in standard deviations of the logits; a random token is about 4 behind
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FP4PASS_CACHE_DIR", "CUDA_CACHE_PATH")


def blocks_of_experts(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def published(source: str) -> dict[str, Scheme]:
    """How a checkpoint's config says that each of its quantized layers is stored."""
    skeleton = Skeleton(*read_config(Folder(source)), Wanted())
    packed = inventory.expect(skeleton).packed
    return {layer.name: next(filter(None, layer.declared.values())) for layer in packed}


def random_model(source: str, device: torch.device, format: str | None, ignore: list[str]) -> Any:
    """Quantized layers are made packed, so the model need not fit in bf16."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(source).get_text_config()
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ignored, packed = Patterns(ignore), {}
    schemes = published(source) if format == "published" else {}
    for name, module in model.named_modules():
        if (
            format not in (None, "published")
            and layers.is_layer(module)
            and not ignored.find([name])
        ):
            schemes[name] = Scheme(format)
        if name in schemes:
            slots = layers.slots(module).items()
            parts = {role: random_projection(schemes[name], slot, device) for role, slot in slots}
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


def random_projection(scheme: Scheme, slot: Slot, device: torch.device) -> Projection:
    bias = torch.zeros(slot.shape[:-1], dtype=torch.bfloat16, device=device)
    inputs = {"input_scheme": scheme.input_scheme, "input_scale": 0.03 if scheme.static else None}
    weight = samples.random_weight(scheme.format, *slot.shape, device=device, **inputs)
    return Projection(weight, bias if slot.has_bias else None)


def bytes_a_token(model: Any) -> float:
    """All the weights, less the embeddings and the experts that a token does not pick."""
    embeddings = model.get_input_embeddings().weight
    is_tied = getattr(model.get_output_embeddings(), "weight", None) is embeddings
    total = planning.weight_bytes(model) - (0 if is_tied else embeddings.nbytes)
    for block in blocks_of_experts(model).values():
        unpicked = 1 - model.config.num_experts_per_tok / block.num_experts
        total -= unpicked * planning.weight_bytes(block)
    return total


def prompts(model: Any, count: int, length: int) -> Tensor:
    """New ones each time, so that no cache is reused."""
    return torch.randint(model.config.vocab_size, (count, length))


def arrivals(decoder: fp4pass.Decoder, given: Tensor, count: int) -> list[float]:
    """The seconds from the call to each of the first prompt's tokens."""
    start = time.perf_counter()
    pairs = decoder.generate_batch(given, count)
    return [time.perf_counter() - start for index, _ in pairs if index == 0]


def steps_a_second(times: list[float]) -> float:
    return (len(times) - 1 - UNTIMED) / (times[-1] - times[UNTIMED])


class Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def custom_generate_rate(model: Any, count: int) -> float:
    ids, clock = prompts(model, 1, SHORT).to(model.device), Clock()
    settings = {"max_new_tokens": count, "do_sample": False, "streamer": clock}
    model.generate(
        ids, attention_mask=torch.ones_like(ids), custom_generate=fp4pass.generate, **settings
    )
    return steps_a_second(clock.times)


def started(model: Any) -> tuple[fp4pass.Decoder, float]:
    """A decoder, and the seconds from the loaded model to its fourth token."""
    start = time.perf_counter()
    decoder = fp4pass.Decoder(model, max(PROMPTS) + ANSWER, max_batch=max(BATCHES))
    arrivals(decoder, prompts(model, 1, SHORT), 4)
    return decoder, time.perf_counter() - start


def warm_up(model: Any, decoder: fp4pass.Decoder) -> None:
    for batch in BATCHES:
        arrivals(decoder, prompts(model, batch, SHORT), 4)
    custom_generate_rate(model, UNTIMED + 2)


def median(count: int, measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(count))


def speeds(model: Any, decoder: fp4pass.Decoder) -> Figures:
    def rate(batch: int, length: int) -> float:
        return batch * steps_a_second(arrivals(decoder, prompts(model, batch, length), ANSWER))

    def first_token_ms(length: int) -> float:
        return median(5, lambda: 1e3 * arrivals(decoder, prompts(model, 1, length), 1)[0])

    figures = {f"first token, ms, {n} tokens": first_token_ms(n) for n in PROMPTS}
    figures |= {f"tokens/s, batch {batch}": rate(batch, SHORT) for batch in BATCHES}
    figures[f"tokens/s, batch 1 after {max(PROMPTS)} tokens"] = rate(1, max(PROMPTS))
    figures["tokens/s, batch 1, custom_generate"] = custom_generate_rate(model, ANSWER)
    if model.device.type == "cuda":  # the profiler goes last, as it slows what follows
        figures["tokens/s, floor"] = 1e6 * timing.bytes_per_microsecond() / bytes_a_token(model)
        for batch in BATCHES:
            wall, (busy, kernels) = (
                batch / figures[f"tokens/s, batch {batch}"],
                step_profile(model, decoder, batch),
            )
            figures[f"kernels a step, batch {batch}"] = kernels
            figures[f"wall time over kernels' time, batch {batch}"] = wall / busy
    return figures


def step_profile(model: Any, decoder: fp4pass.Decoder, batch: int) -> tuple[float, float]:
    """For a step in the middle of an answer: the seconds in which any kernel runs, and how many."""
    pairs = decoder.generate_batch(prompts(model, batch, SHORT), ANSWER)

    def take(steps: int) -> None:
        for _ in range(steps * batch):
            next(pairs)
        torch.cuda.synchronize()

    take(ANSWER // 2)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        take(PROFILED)
    events = (event for event in profiler.events() if event.device_type.name == "CUDA")
    spans = sorted((event.time_range.start, event.time_range.end) for event in events)
    busy = reached = 0.0
    for start, end in spans:  # which overlap, under programmatic dependent launch
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    return busy / 1e6 / PROFILED, len(spans) / PROFILED


def scratch_gib(model: Any) -> float:
    """What torch reserves to read a very long prompt, beyond the weights and the cache."""
    decoder = fp4pass.Decoder(model, VERY_LONG + 1, max_batch=2)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    arrivals(decoder, prompts(model, 1, VERY_LONG), 1)
    return (torch.cuda.max_memory_reserved() - before) / 2**30


class LoggedExperts(nn.Module):
    """Notes the routing that a block of experts is given, or else gives it the one that it noted.

    Rounding decides a near tie between two experts. In a random model the other expert changes the
    later layers' choices too, and two right answers end up far apart.
    """

    def __init__(self, block: nn.Module, top_k: int) -> None:
        super().__init__()
        self.block, self.repeats = block, False
        self.ids = nn.Buffer(torch.zeros(SHORT + CHECKED, top_k, dtype=torch.int64))
        self.weights = nn.Buffer(torch.zeros(SHORT + CHECKED, top_k))
        self.count = nn.Buffer(torch.tensor(0))

    def forward(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens = hidden.shape[0]
        if self.repeats:
            return self.block(hidden, self.ids[:tokens].to(ids), self.weights[:tokens].to(weights))
        positions = (self.count + torch.arange(tokens, device=hidden.device)) % len(self.ids)
        self.ids[positions], self.weights[positions] = ids.long(), weights.float()
        self.count.add_(tokens)
        return self.block(hidden, ids, weights)


def regret(model: Any, **options: Any) -> float:
    """How far an answer's tokens are behind the likeliest. It leaves logs in the model."""
    logs = []
    for name, block in blocks_of_experts(model).items():
        logs.append(LoggedExperts(block, model.config.num_experts_per_tok).to(model.device))
        model.set_submodule(name, logs[-1])
    decoder = fp4pass.Decoder(model, SHORT + CHECKED, max_batch=2, **options)
    arrivals(decoder, prompts(model, 1, SHORT), 2)  # compiling runs the layers on other tokens
    for log in logs:
        log.count.zero_()
    prompt = prompts(model, 1, SHORT).to(model.device)
    answer = prompt.new_tensor([list(decoder.generate(prompt, CHECKED))])
    for log in logs:
        log.repeats = True
    return regret_of(model, prompt, answer)


def regret_of(model: Any, prompt: Tensor, answer: Tensor) -> float:
    ids = torch.cat([prompt, answer[:, :-1]], 1)
    logits = model(ids, use_cache=False, logits_to_keep=CHECKED).logits[0].float()
    return float(((logits.amax(1) - logits.gather(1, answer.T)[:, 0]) / logits.std(1)).mean())


def checked(behind: float) -> float:
    if not behind < MAX_REGRET:
        raise SystemExit(f"the answer is wrong: it is {behind:.3f} behind the likeliest tokens")
    return behind


def machine(device: torch.device) -> str:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{card}, torch {torch.__version__}"


def model_of(args: argparse.Namespace) -> Any:
    format = None if args.format == "bf16" else args.format
    return random_model(args.model, args.device, format, args.ignore)


@torch.no_grad()
def cold_run(args: argparse.Namespace) -> Figures:
    model = model_of(args)
    decoder, seconds = started(model)
    warm_up(model, decoder)
    figures = {**speeds(model, decoder), "to the 4th token, s, caches empty": seconds}
    del decoder
    if model.device.type == "cuda":
        figures[f"GiB of scratch for {VERY_LONG} tokens"] = scratch_gib(model)
    return {**figures, "regret": checked(regret(model))}


def warm_run(args: argparse.Namespace) -> Figures:
    with torch.no_grad():
        return {"to the 4th token, s, caches filled": started(model_of(args))[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hub id, or a folder with a config.json")
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument(
        "--format", default="nvfp4", help="or bf16, or published: as the config says"
    )
    parser.add_argument("--ignore", default=["lm_head", "shared_expert_gate"], nargs="*")
    args, figures = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({name: os.path.join(folder, name) for name in CACHES})
        for run in (cold_run, warm_run):  # each in a new process, which remembers nothing
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                figures |= pool.submit(run, args).result()
    print(f"{machine(args.device)}; {args.model} in {args.format}")
    for name, value in figures.items():
        print(f"{name:45}{value:12,.3f}")


if __name__ == "__main__":
    main()
