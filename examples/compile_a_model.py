"""Quantize any module to NVFP4 and compile it."""

import torch
from torch import nn

import fp4pass

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(256, 512), nn.SiLU(), nn.Linear(512, 256)).to(device).half()
x = torch.randn(4, 256, device=device).half()

with torch.no_grad():
    before = model(x)
    fp4pass.quantize(model, "nvfp4")
    after = torch.compile(model, backend="fp4pass", fullgraph=True)(x)

print(f"NVFP4 changes the output by {(after - before).norm() / before.norm():.0%}")
