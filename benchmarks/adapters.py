"""Training memory and decode speed with a rank-16 LoRA on every linear but the head, beside bf16.

    python -m benchmarks.adapters Qwen/Qwen3-8B

It takes a dense model, of which only config.json is read. Answers are checked as in models.py.
"""

import argparse
import gc
import time
from typing import Any

import peft
import torch

import fp4pass
from benchmarks import models

RANK, STEPS = 16, 3


def adapted(model: Any, dtype: torch.dtype) -> Any:
    """With an adapter that starts out random, so that leaving it out would change the answer."""
    config = peft.LoraConfig(
        r=RANK, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config, autocast_adapter_dtype=dtype == torch.float32)


def training(model: Any, tokens: int) -> models.Figures:
    """AdamW on one sequence. The peak includes the weights, and the first step is not timed."""
    ids, times = models.prompts(model, 1, tokens).to(model.device), []
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    if ids.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(1 + STEPS):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():  # which also waits for the GPU
            raise SystemExit(f"the loss is {loss.item()}")
        times.append(time.perf_counter())
    figures = {"s a step": (times[-1] - times[0]) / STEPS}
    if ids.is_cuda:
        figures["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
    return figures


@torch.no_grad()
def decoding(model: Any) -> models.Figures:
    decoder = fp4pass.Decoder(model.eval(), models.SHORT + models.ANSWER)
    prompt = models.prompts(model, 1, models.SHORT).to(model.device)
    answer = prompt.new_tensor([list(decoder.generate(prompt, models.CHECKED))])
    regret = models.checked(models.regret_of(model, prompt, answer))

    def rate() -> float:
        given = models.prompts(model, 1, models.SHORT)
        return models.steps_a_second(models.arrivals(decoder, given, models.ANSWER))

    return {"tokens/s": models.median(3, rate), "regret": regret}


def show(case: str, figures: models.Figures) -> None:
    columns = (f"{value:10,.3f} {name}" for name, value in figures.items())
    print(f"{case:45}", *columns, flush=True)


def new_model(args: argparse.Namespace, format: str) -> Any:
    gc.collect()  # the last one must not count towards this one's peak
    packed = None if format == "bf16" else format
    with torch.no_grad():
        model = models.random_model(args.model, args.device, packed, ["lm_head"])
    if models.blocks_of_experts(model):
        raise SystemExit("routed experts take no adapter; give a dense model")
    return model


def train(args: argparse.Namespace, format: str) -> None:
    model = adapted(new_model(args, format), torch.bfloat16).train()
    show(f"train, {format}", training(model, args.tokens))
    model.gradient_checkpointing_enable()
    show(f"train, {format}, gradient checkpointing", training(model, args.tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hub id, or a folder with a config.json")
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--tokens", default=2048, type=int, help="of a training step")
    parser.add_argument("--only", choices=["train", "decode"])
    args = parser.parse_args()
    print(f"{models.machine(args.device)}, peft {peft.__version__}; {args.model}")
    if args.only != "decode":
        for format in (args.format, "bf16"):
            train(args, format)
    if args.only != "train":
        for format, dtype in (
            (args.format, torch.bfloat16),
            (args.format, None),
            ("bf16", torch.bfloat16),
            (args.format, torch.float32),
        ):
            model = new_model(args, format)
            case = f"decode, {format}, " + (f"adapter in {dtype}" if dtype else "no adapter")
            show(case, decoding(adapted(model, dtype) if dtype else model))


if __name__ == "__main__":
    main()
