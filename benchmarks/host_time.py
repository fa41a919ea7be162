"""The host's microseconds for an eager call of a quantized linear, beside `nn.Linear`.

The layers are so small that the GPU never holds the host up.
"""

import statistics
import time

import torch
from torch import Tensor, nn

import fp4pass
from fp4pass import samples
from fp4pass.lowering.formats import FORMATS

SIZE, CALLS, ROUNDS = 1024, 200, 15


def microseconds(layer: nn.Module, x: Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        layer(x)
    return (time.perf_counter() - start) * 1e6 / CALLS


@torch.no_grad()
def main() -> None:
    layers: dict[str, nn.Module] = {
        "nn.Linear": nn.Linear(SIZE, SIZE, False, "cuda", torch.bfloat16)
    }
    for format in FORMATS:
        weight = samples.random_weight(format, SIZE, SIZE, device="cuda")
        layers[format] = fp4pass.QuantLinear(weight)
    for format in ("fp8_channel", "fp8_block"):  # whose input is quantized for many tokens
        scheme = samples.usual_scheme(format)
        weight = samples.random_weight(format, SIZE, SIZE, device="cuda", input_scheme=scheme)
        layers[f"{format} x {scheme}"] = fp4pass.QuantLinear(weight)
    print(torch.cuda.get_device_name())
    for tokens in (1, 128):
        x = torch.randn(1, tokens, SIZE, dtype=torch.bfloat16, device="cuda")
        rounds = [[microseconds(layer, x) for layer in layers.values()] for _ in range(ROUNDS)]
        medians = list(map(statistics.median, zip(*rounds, strict=True)))
        for name, taken in zip(layers, medians, strict=True):
            print(f"{tokens:4} tokens  {name:25}{taken:7.1f}{taken / medians[0]:6.2f}x")


if __name__ == "__main__":
    main()
