"""Emulates a checkpoint's activation quantization, by rounding the input of a weight-only kernel.

This is how `activations="checkpoint"` is honoured on a GPU without tensor cores for the scheme.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from fp4pass.kernels import codec, reference
from fp4pass.kernels.operands import Experts, Projection
from fp4pass.lowering.problem import Offer, Problem

ExpertsKernel = Callable[[Tensor, Tensor, Tensor, Experts], Tensor]
_MARK = "as_"  # a plan's "as_nvfp4" is NVFP4 activations, emulated


def offers(weight_only: Offer, problem: Problem) -> list[Offer]:
    """A weight-only offer, and the same with the declared scheme emulated."""
    emulated = dataclasses.replace(weight_only, scheme=problem.input_scheme, emulated=True)
    return [weight_only, emulated]


def label(offer: Offer) -> str:
    """The scheme as a plan names it, and as a backend receives it."""
    return _MARK + offer.scheme if offer.emulated and offer.scheme != "16bit" else offer.scheme


def scheme_of(label: str) -> str:
    return label.removeprefix(_MARK)


def is_weight_only(label: str) -> bool:
    return label == "16bit" or label.startswith(_MARK)


def round_input(x: Tensor, scheme: str, input_scale: Tensor | None) -> Tensor:
    if scheme == "16bit":
        return x
    return codec.round_input(x.float(), scheme_of(scheme), input_scale).to(x.dtype)


def experts(
    kernel: ExpertsKernel, hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, scheme: str
) -> Tensor:
    """Run an MoE block with emulated activations, one projection at a time.

    Each row is rounded with the input scale of its own expert.
    """
    if scheme == "16bit":
        return kernel(hidden, ids, weights, block)
    row_ids = ids.reshape(-1, 1)
    in_range = row_ids.flatten().clamp(0, block.num_experts - 1)

    def project(x: Tensor, weight: Projection, factors: Tensor) -> Tensor:
        scale = None if weight.input_scale is None else weight.input_scale[in_range]
        rounded = round_input(x, scheme, scale)
        return kernel(rounded, row_ids, factors, Experts(None, None, weight, "")).float()

    x = hidden.repeat_interleave(ids.shape[1], 0)
    if block.up is not None:
        ones = torch.ones_like(row_ids, dtype=weights.dtype)
        gate = None if block.gate is None else project(x, block.gate, ones)
        x = reference.activate(block.activation, gate, project(x, block.up, ones)).to(x.dtype)
    out = project(x, block.down, weights.reshape(-1, 1))
    return out.view(*ids.shape, -1).sum(1).to(hidden.dtype)
