"""The memory of some cards, by their makers' figures. The choice of kernels never depends on it."""

import re
from dataclasses import dataclass

import torch

from fp4pass.lowering.targets import product_key

USABLE = 0.9  # of a card's memory; the rest is for CUDA itself and for activations


@dataclass(frozen=True)
class Card:
    memory: int  # bytes
    bandwidth: float | None  # bytes a second


# GiB and GB/s. A name that is sold with several sizes stands for the usual one.
_CARDS = {
    "t4": (16, 320),
    "a100|a800": (80, 2039),
    "a30": (24, 933),
    "a10g?": (24, 600),
    "a40": (48, 696),
    "(rtx)?a4000": (16, 448),
    "(rtx)?a5000": (24, 768),
    "(rtx)?a6000": (48, 768),
    "rtx3060": (12, 360),
    "rtx3070": (8, 448),
    "rtx3080": (10, 760),
    "rtx3090": (24, 936),
    "rtx3090ti": (24, 1008),
    "l4": (24, 300),
    "l20|l40s?": (48, 864),
    "rtx4060": (8, 272),
    "rtx4070(super)?|rtx4070ti": (12, 504),
    "rtx4080": (16, 717),
    "rtx4090": (24, 1008),
    "rtx6000ada": (48, 960),
    "h20": (96, 4000),
    "h100|h800": (80, 3350),
    "h200": (141, 4800),
    "b200": (180, 8000),
    "(jetson)?thor|(dgx)?spark|gb10": (128, 273),
    "rtx5060": (8, 448),
    "rtx5070": (12, 672),
    "rtx5070ti": (16, 896),
    "rtx5080": (16, 960),
    "rtx5090": (32, 1792),
    "rtxpro6000(blackwell)?": (96, 1792),
}


def named(text: str) -> Card | None:
    """None for an architecture such as "sm90", and for a card that is not in the table."""
    key = product_key(text)
    for names, (gib, gigabytes) in _CARDS.items():
        if re.fullmatch(names, key):
            return Card(gib << 30, gigabytes * 1e9)
    return None


def of(device: torch.device) -> Card | None:
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    listed = named(properties.name)
    return Card(properties.total_memory, listed.bandwidth if listed else None)
