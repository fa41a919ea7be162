"""A denoising step of a FLUX.1-sized transformer with random weights, beside bf16 and diffusers.

    python -m benchmarks.diffusion

Every case compiles its repeated blocks, and is checked against its own weights in plain torch.
"""

import argparse
import gc
import time
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
from diffusers.quantizers.bfl import utils as bfl
from torch import Tensor, nn

import fp4pass
from benchmarks import models
from fp4pass.loading import planning
from fp4pass.preferences import Preferences
from fp4pass.state import QuantLayer

TEXT_TOKENS, UNTIMED, TIMED = 512, 3, 10
MAX_ERROR = 0.15  # FP8 activations cost a few percent; blocks that add nothing cost about 0.8
# The weights' format, the compiler's backend, and the activations.
CASES = {
    "bf16": ("bf16", "inductor", None),
    "nvfp4": ("nvfp4", "fp4pass", "16bit"),
    "nvfp4-fp8": ("nvfp4", "fp4pass", "fp8"),
    "mxfp4-fp8": ("mxfp4", "fp4pass", "fp8"),
    "fp8-fp8": ("fp8_channel", "fp4pass", "fp8"),
    "diffusers-nvfp4": ("bfl", "inductor", None),
    "diffusers-nvfp4-recognised": ("bfl", "fp4pass", None),
}


def random_model(args: argparse.Namespace, format: str) -> Any:
    torch.manual_seed(0)
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(
            num_layers=args.double_blocks,
            num_single_layers=args.single_blocks,
            num_attention_heads=args.heads,
            guidance_embeds=True,
        )
    model = model.bfloat16().eval().requires_grad_(False)
    # A layer at a time, so that a quantized model never takes the memory of a bf16 one.
    for name in [name for name, _ in model.named_modules()]:
        module = model.get_submodule(name).to_empty(device=args.device, recurse=False)
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
        if name.endswith(".linear"):
            # The modulation. A new model's gates are so small that they would hide a wrong block.
            module.bias.normal_(std=0.5)
        if isinstance(module, nn.Linear) and format != "bf16":
            model.set_submodule(name, quantized(module, format))
    return model


def quantized(plain: nn.Linear, format: str) -> nn.Module:
    if format == "bfl":
        return bfl_linear(plain)
    return fp4pass.quantize(nn.Sequential(plain), format)[0]


def bfl_linear(plain: nn.Linear) -> nn.Module:
    layer = bfl.BFLNVFP4Linear(plain.in_features, plain.out_features, True, torch.bfloat16, "meta")
    codes, layer.weight_scale, layer.weight_scale_2 = bfl.quantize_nvfp4(plain.weight)
    layer.weight, layer.bias = nn.Parameter(codes, requires_grad=False), plain.bias
    layer.input_scale = torch.full_like(layer.weight_scale_2, 0.01)  # used only on Blackwell
    return layer


def step_of(model: Any, args: argparse.Namespace) -> Callable[[], Tensor]:
    torch.manual_seed(1)
    config, side = model.config, torch.arange(args.pixels // 16.0)
    inputs = {
        "hidden_states": torch.randn(1, len(side) ** 2, config.in_channels),
        "encoder_hidden_states": torch.randn(1, TEXT_TOKENS, config.joint_attention_dim),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), side, side),
        "txt_ids": torch.zeros(TEXT_TOKENS, 3),
    }
    inputs = {name: tensor.to(args.device, torch.bfloat16) for name, tensor in inputs.items()}
    return lambda: model(**inputs).sample.float().cpu()  # which also waits for the GPU


def prefer(model: nn.Module, preferences: Preferences) -> None:
    for layer in model.modules():
        if isinstance(layer, QuantLayer):
            layer.preferences = preferences.encode()


def milliseconds(step: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    step()
    return 1e3 * (time.perf_counter() - start)


@torch.no_grad()
def measure(args: argparse.Namespace, case: str) -> models.Figures:
    format, backend, activations = CASES[case]
    model = random_model(args, format)
    step = step_of(model, args)
    prefer(model, Preferences("16bit", ("reference",)))
    expected = step()
    torch.cuda.empty_cache()  # of the weights that were expanded
    prefer(model, Preferences(activations))
    fp4pass.prepack(model)
    model.compile_repeated_blocks(backend=backend, fullgraph=True)
    error = float((step() - expected).norm() / expected.norm())
    if not error < MAX_ERROR:
        raise SystemExit(f"{case}: the output is wrong, with an error of {error:.3f}")
    models.median(UNTIMED, lambda: milliseconds(step))
    return {
        "ms a step": models.median(TIMED, lambda: milliseconds(step)),
        "MiB of weights": planning.weight_bytes(model) / 2**20,
        "error": error,
    }


def arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--pixels", default=1024, type=int, help="of the image's side")
    parser.add_argument("--double-blocks", default=19, type=int)
    parser.add_argument("--single-blocks", default=38, type=int)
    parser.add_argument("--heads", default=24, type=int, help="of 128 values each")
    return parser.parse_args(words)


def main() -> None:
    args = arguments()
    print(f"{models.machine(args.device)}, diffusers {diffusers.__version__}; {args.pixels} pixels")
    results = {}
    for case in dict.fromkeys(["bf16", *args.cases]):
        torch.compiler.reset()
        gc.collect()
        figures = results[case] = measure(args, case)
        columns = (
            f"{figures[name]:9,.1f} {name} ({figures[name] / results['bf16'][name]:.2f} of bf16's)"
            for name in ("ms a step", "MiB of weights")
        )
        print(f"{case:27}", *columns, f"error {figures['error']:.3f}", flush=True)


if __name__ == "__main__":
    main()
