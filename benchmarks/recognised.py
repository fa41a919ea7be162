"""Recognised models against the same weights in QuantLinear, and the time that the pass takes.

    python benchmarks/recognised.py             one token through NVFP4 MLP blocks, in CUDA graphs
    python benchmarks/recognised.py --pass-time the pass alone on 125 to 1000 linears, on the CPU

The first needs torchao. Each model's output is checked against the float32 result.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

import fp4pass
from fp4pass.backend import backend
from fp4pass.kernels.tiling import untile_scales

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
MAX_ERROR = 0.02  # bf16 arithmetic through a few blocks


class PlainLinear(nn.Module):
    """NVFP4 as one would write it with no library."""

    def __init__(self, weight: fp4pass.QuantWeight, table_in_buffer: bool = False) -> None:
        super().__init__()
        self.register_buffer("data", weight.data)
        self.register_buffer("scale", weight.scale)
        self.register_buffer("global_scale", weight.global_scale)
        table = torch.tensor(E2M1, device=weight.data.device) if table_in_buffer else None
        self.register_buffer("table", table)

    def forward(self, x: Tensor) -> Tensor:
        table = torch.tensor(E2M1, device=x.device) if self.table is None else self.table
        codes = torch.stack((self.data & 15, self.data >> 4), -1).flatten(-2)
        scale = self.scale.float().repeat_interleave(16, 1) * self.global_scale
        return F.linear(x, (table[codes.long()] * scale).to(x.dtype))


class Block(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(hidden, width, bias=False, dtype=torch.bfloat16)
        self.up = nn.Linear(hidden, width, bias=False, dtype=torch.bfloat16)
        self.down = nn.Linear(width, hidden, bias=False, dtype=torch.bfloat16)

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, x.shape[-1:])
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def converted(model: nn.Module, make: Callable[[fp4pass.QuantWeight], nn.Module]) -> nn.Module:
    """A torchao model's weights, in other modules."""
    blocks = [copy.copy(block) for block in model.children()]
    for block in blocks:
        layers, block._modules = block._modules, {}
        for name, layer in layers.items():
            w, (n, k) = layer.weight, layer.weight.shape
            tiles = w.scale.view(-(-n // 128), -1, 32, 4, 4)
            scale = untile_scales(tiles, n, k // 16)
            weight = fp4pass.QuantWeight(w.qdata, scale, "nvfp4", w.per_tensor_scale)
            block.add_module(name, make(weight))
    return nn.Sequential(*blocks)


def microseconds(step: Callable[[], object], on_gpu: bool) -> float:
    """The median of five timings of calls made back to back."""
    timings, calls = [], 40 if on_gpu else 1
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if on_gpu:
            torch.cuda.synchronize()
        timings.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(timings[1:])


@torch.no_grad()
def decode(device: torch.device, blocks: int, hidden: int, width: int) -> None:
    from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
    from torchao.quantization import quantize_

    torch.manual_seed(0)
    with device:
        theirs = nn.Sequential(*(Block(hidden, width) for _ in range(blocks)))
        x = 0.1 * torch.randn(1, hidden, dtype=torch.bfloat16)
    quantize_(theirs, NVFP4WeightOnlyConfig())
    plain = converted(theirs, PlainLinear)
    expected = plain(x.float())
    runs = [
        ("QuantLinear", converted(theirs, fp4pass.QuantLinear), backend),
        ("torchao", theirs, backend),
        ("plain torch", plain, backend),
        ("plain, tables in buffers", converted(theirs, lambda w: PlainLinear(w, True)), backend),
        ("torchao", theirs, "inductor"),
        ("plain torch", plain, "inductor"),
    ]
    on_gpu = device.type == "cuda"
    print(torch.cuda.get_device_name(device) if on_gpu else "CPU", f"torch {torch.__version__}")
    print(f"{blocks} blocks of {hidden} x {width}, one token\n")
    print(f"{'model':26}{'backend':10}{'us':>10}{'/ QuantLinear':>15}{'error':>8}")
    times = {}
    for name, model, compiler in runs:
        torch.compiler.reset()
        mode = "reduce-overhead" if on_gpu else None
        compiled = torch.compile(model, backend=compiler, mode=mode, fullgraph=True)
        label = "inductor" if compiler == "inductor" else "fp4pass"
        times[name, label] = taken = microseconds(lambda run=compiled: run(x), on_gpu)
        error = float((compiled(x) - expected).norm() / expected.norm())
        if not error < MAX_ERROR:
            raise SystemExit(f"{name} on {label} is wrong: its relative error is {error:.3g}")
        ratio = taken / times["QuantLinear", "fp4pass"]
        print(f"{name:26}{label:10}{taken:10.1f}{ratio:15.2f}{error:8.4f}", flush=True)
    for name in ("torchao", "plain torch"):
        print(f"{name}: {times[name, 'inductor'] / times[name, 'fp4pass']:.1f}x Inductor's speed")


@torch.no_grad()
def pass_time(counts: list[int]) -> None:
    """Recognising and lowering, on the graph that Dynamo hands over; tracing is not counted."""
    data, scale = torch.zeros(64, 32, dtype=torch.uint8), torch.ones(64, 4).to(torch.float8_e4m3fn)

    def timed(module: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        size, start = len(module.graph.nodes), time.perf_counter()
        report = fp4pass.lower(module, inputs)
        taken, layers = time.perf_counter() - start, len(report.to_dict()["layers"])
        print(f"{layers:8}{size:8}{taken:10.2f}{taken / layers * 1e3:14.2f}", flush=True)
        return module.forward

    print(f"{'linears':>8}{'nodes':>8}{'seconds':>10}{'ms / linear':>14}")
    for count in counts:
        torch.compiler.reset()
        weights = (fp4pass.QuantWeight(data, scale, "nvfp4", 1.0) for _ in range(count))
        model = nn.Sequential(*map(PlainLinear, weights))
        torch.compile(model, backend=timed, fullgraph=True)(torch.ones(1, 64))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--blocks", default=4, type=int)
    parser.add_argument("--hidden", default=5120, type=int)
    parser.add_argument("--width", default=17408, type=int)
    parser.add_argument("--pass-time", nargs="*", type=int, metavar="LINEARS")
    args = parser.parse_args()
    if args.pass_time is None:
        decode(args.device, args.blocks, args.hidden, args.width)
    else:
        pass_time(args.pass_time or [125, 250, 500, 1000])
