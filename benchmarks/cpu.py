"""What a decode step costs on the CPU, in bfloat16 and in some packed formats.

    python benchmarks/cpu.py [FORMAT ...]

The models take turns, a token at a time on one thread, and the clock is that thread's CPU time. So
other work on the machine slows all of them alike.
"""

import copy
import statistics
import sys
import time

import torch

import fp4pass
from fp4pass.cli.run import DEMO_FORMAT, DEMO_MODEL

PROMPT, STEPS = 32, 16


@torch.no_grad()
def main(formats: list[str]) -> None:
    torch.set_num_threads(1)
    plain = fp4pass.load(DEMO_MODEL, "cpu", dtype=torch.bfloat16)
    models = {"bf16": plain} | {f: fp4pass.quantize(copy.deepcopy(plain), f) for f in formats}
    caches = {name: plain(torch.arange(PROMPT)[None]).past_key_values for name in models}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for step in range(STEPS):
        for name, model in models.items():
            start = time.thread_time()
            model(torch.tensor([[step]]), past_key_values=caches[name])
            seconds[name].append(time.thread_time() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:12} {1000 * median:6.1f} ms a token, {median / medians['bf16']:.1f} x bf16")


if __name__ == "__main__":
    main(sys.argv[1:] or [DEMO_FORMAT])
