"""See which kernels other GPUs would get, and why, without having one."""

import torch
from torch import nn

import fp4pass

model = fp4pass.quantize(nn.Sequential(nn.Linear(512, 512)).bfloat16(), "fp8_block")
x = torch.randn(1, 512).bfloat16()

for target in ("a100", "h100", "thor"):
    print(fp4pass.explain(model, x, target=target, activations="fp8", assume_installed=True), "\n")
