"""Packed modules for layers that are not called as `nn.Linear` or as transformers' experts are.

Pickled models name these classes.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from fp4pass.kernels import codec
from fp4pass.kernels.operands import FP8_BLOCK, Projection
from fp4pass.lowering.formats import QuantWeight
from fp4pass.lowering.problem import Problem
from fp4pass.modules import QuantExperts, QuantLinear
from fp4pass.state import PackedWeight

_ROWS_OF_TILES = replace(FP8_BLOCK, block_n=1)


class ScaledInputLinear(QuantLinear):
    """A linear layer whose input channels are each multiplied by a factor first, as in AWQ."""

    pre_quant_scale: Tensor

    def __init__(self, w: QuantWeight, bias: Tensor | None, factor: Tensor) -> None:
        super().__init__(w, bias)
        self.register_buffer("pre_quant_scale", factor)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward((x * self.pre_quant_scale).to(x.dtype))


class GroupedLinear(nn.Module):
    """A linear layer for each of G groups: [..., G, K] to [..., G, N]."""

    def __init__(self, groups: Iterable[QuantLinear]) -> None:
        super().__init__()
        self.groups = nn.ModuleList(groups)

    def forward(self, x: Tensor) -> Tensor:
        inputs = x.unbind(-2)
        return torch.stack([group(inputs[index]) for index, group in enumerate(self.groups)], -2)


class BatchedExperts(QuantExperts):
    """Experts that each get a row for every token, which is zero unless the token chose them."""

    def forward(self, rows: Tensor) -> Tensor:  # type: ignore[override]
        """[E * T, H] to [E * T, H]."""
        each = rows.reshape(self.num_experts, -1, rows.shape[-1])
        experts = torch.arange(self.num_experts, device=rows.device)[:, None]
        # A row of zeros would give zeros, so it goes to no expert.
        ids = torch.where((each != 0).any(-1), experts, -1).view(-1, 1)
        return super().forward(each.flatten(0, 1), ids, torch.ones_like(ids, dtype=rows.dtype))

    def problems(self, dtype: torch.dtype, top_k: int = 1) -> list[Problem]:
        return super().problems(dtype, 1)


class QuantEmbedding(nn.Module):
    """`nn.Embedding` on a packed table, of which only the rows that are asked for are decoded."""

    weight: Tensor

    def __init__(self, table: QuantWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self.table = PackedWeight(table)
        self.num_embeddings, self.embedding_dim = table.shape
        # It is empty, and tells a parent the device and the type of the rows.
        empty = table.data.new_empty(0, dtype=dtype)
        self.register_buffer("weight", empty, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        table = self.table.projection()
        index, block = ids.flatten().to(table.data.device), table.format.block_n

        def take(tensor: Tensor, index: Tensor) -> Tensor:
            bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            return bits.index_select(0, index).view(tensor.dtype)

        scale, factor = table.scale, table.global_scale
        if block:  # each row gets the scales of its block
            scale = take(scale, index // block)
        if factor is not None and factor.dim():
            factor = take(factor, index)
        rows = Projection(
            table.format if block in (None, 1) else _ROWS_OF_TILES,
            take(table.data, index),
            scale,
            factor,
        )
        out = codec.dequantize(rows).view(*ids.shape, self.embedding_dim)
        return out.to(ids.device, self.weight.dtype)
