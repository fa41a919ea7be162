"""The epilogue of a library's GEMM: global scales, biases, the activation, and removing padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

import triton
import triton.language as tl
from fp4pass.kernels.launchers.arguments import cdiv
from fp4pass.kernels.operands import Groups, Projection
from fp4pass.kernels.triton.grouped import owner_of
from fp4pass.kernels.triton.weights import output, weight_arguments

_COLUMNS = tl.constexpr(1024)


@triton.jit
def _finish(
    up_products: tl.tensor,
    gate_products: tl.tensor,
    out: tl.tensor,
    up: tl.tuple,
    gate: tl.tuple,
    tiles: tl.tensor,
    stride: tl.tensor,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    expert, used = owner_of(tiles, token, HEIGHT)
    if not used:
        return
    row = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    at, mask = (token * stride + row)[:, None], (row < N)[:, None]
    ups = tl.load(up_products + at, mask).to(tl.float32)
    gates = ups if gate is None else tl.load(gate_products + at, mask).to(tl.float32)
    values = output(ups, gates, up, gate, expert, tl.minimum(row, N - 1), "none", ACTIVATION)
    tl.store(out + (token * N + row)[:, None], values, mask)


def finish(
    products: Sequence[Tensor],
    matrices: Sequence[Projection],
    activation: str = "none",
    groups: Groups | None = None,
) -> Tensor:
    """Applies the `global_scale` and `bias` of [up] or [up, gate] to their products [M, >= N]."""
    up, product = matrices[0], products[0]
    plain = up.global_scale is None and up.bias is None and activation == "none"
    if plain and product.shape[1] == up.n:
        return product
    out = product.new_empty((len(product), up.n))
    with torch.cuda.device_of(out):
        _finish[(len(out), cdiv(up.n, _COLUMNS.value))](
            *(product, products[-1], out, *weight_arguments(matrices, out.dtype)),
            *(groups and groups.tiles, product.stride(0), up.n, activation),
            HEIGHT=groups.height if groups else 0,
        )
    return out
