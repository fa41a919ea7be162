"""Launches cuda/pipeline.cu: FP4 weights and many tokens, on Hopper."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4pass.kernels.chip import Chip, multiprocessors
from fp4pass.kernels.launchers.arguments import (
    BoundLinear,
    Results,
    Shape,
    aligned,
    cdiv,
    new_outputs,
    next_power_of_2,
    prepare,
    same_tiles,
    weight_fields,
    with_aligned_rows,
)
from fp4pass.kernels.launchers.schedule import split
from fp4pass.kernels.operands import Experts, Format, Fused, Groups, Projection
from fp4pass.kernels.runtime.driver import Kernel, tensor_map

STEP = 128
_ARRANGING_THREADS = 128


def fits(format: Format, dtype: torch.dtype, n: int, k: int, chip: Chip) -> bool:
    """Whether the kernel takes this FP4 weight.

    TMA needs rows of whole 16-byte units, so K must be a multiple of 32. Outputs are stored in
    pairs, so N must be even.
    """
    in_range = dtype == torch.bfloat16 or not format.is_mx
    return chip.has("wgmma") and format.bits == 4 and in_range and k % 32 == 0 and n % 2 == 0


class Tile(NamedTuple):
    tokens: int
    consumers: int  # warpgroups that multiply
    resident: int = 1  # blocks that must fit a multiprocessor together
    arranged: bool = False  # x is in the order of cuda/arrange.cu

    @property
    def rows(self) -> int:
        """The weight rows in a tile, counting both gate's and up's."""
        return 64 * self.consumers


def _wgmma_macros(tokens: int, dtype: torch.dtype) -> dict[str, int | str]:
    kind, sums = "f16" if dtype == torch.float16 else "bf16", tokens // 2
    d, a = (", ".join(f"%{i}" for i in r) for r in (range(sums), range(sums, sums + 4)))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{kind}.{kind}"
    return {
        # The last four: add to the sums, negate neither operand, and do not transpose B.
        "WGMMA_TEXT": f'"{instruction} {{{d}}}, {{{a}}}, %{sums + 4}, 1, 1, 1, 0;"',
        "WGMMA_SUMS": ", ".join(f'"+f"(sums[{i}])' for i in range(sums)),
    }


@functools.cache
def pipeline_kernel(
    shape: Shape,
    results: Results,
    tile: Tile,
    row_tiles: int,
    grouped: bool,
    scale_unit: int,
    chip: Chip,
) -> Kernel:
    """The kernel for one shape and tile.

    Only the first projection of experts has an activation, and the second reads its result.
    """
    stage_bytes = 2 * tile.tokens * STEP + tile.rows * (STEP // 2 + 16) + 16
    stages = min(8, (chip.shared_memory // tile.resident - 1024) // stage_bytes)
    macros = {
        **shape.macros(chip),
        **results.macros(),
        **{name.upper(): int(value) for name, value in tile._asdict().items()},
        **_wgmma_macros(tile.tokens, shape.dtype),
        "STAGES": stages,
        "SHARED_BYTES": stages * stage_bytes,
        "ARRANGED_OUTPUT": int(grouped and shape.activation != "none"),
        "ROW_TILES": row_tiles,
        "GROUPED": int(grouped),
        "SCALE_UNIT": f"u{8 * scale_unit}",
    }
    threads = 128 * (tile.consumers + 1)
    return Kernel("pipeline", macros, f"{chip.binary}a", threads, stages * stage_bytes)


@functools.cache
def arrange_kernel(shape: Shape, chip: Chip) -> Kernel:
    macros = {**shape.macros(chip), "THREADS": _ARRANGING_THREADS}
    return Kernel("arrange", macros, chip.binary, _ARRANGING_THREADS)


def _arrange(kernel: Kernel, x: Tensor, tokens: int, stride: int) -> Tensor:
    out = x.new_empty(x.shape)
    blocks = -(-x.numel() // (32 * kernel.threads))
    kernel.launch(x.device, blocks, (x.data_ptr(), stride, out.data_ptr(), tokens))
    return out


def _scale_unit(weight: Projection) -> int:
    """The most bytes of a step's scales that one load can take."""
    if weight.tiled:
        return 4
    units = (8, 4, 2, 1)[1 if weight.format.is_mx else 0 :]
    return next(u for u in units if weight.scale.shape[-1] % u == 0 and aligned(weight.scale, u))


def dense_tile(tokens: int, n: int, k: int, sms: int) -> Tile:
    """Choose a linear's tile.

    Decoding the weights costs the same however many tokens share them, so a tile takes as many as
    it can.
    """
    if tokens <= 64:
        height = max(16, next_power_of_2(tokens))
        # Arranging x is a launch of 3 microseconds, which takes about a sixth off the rest.
        is_long = n * k >= sms << 20
        return Tile(height, 2, arranged=True) if is_long else Tile(height, 1, resident=2)
    # With little work for each multiprocessor, summing the parts of tall tiles outweighs the gain.
    steps = -(-tokens // 256) * -(-n // 128) * -(-k // STEP)
    token_tiles = -(-tokens // (256 if steps >= 16 * sms else 128))
    return Tile(-(-tokens // (64 * token_tiles)) * 64, 2)


def grouped_tile(tokens: int) -> Tile:
    """Choose the experts' tile. Their input is copied anyway, so arranging it is free."""
    return Tile(tokens, 4 if tokens <= 64 else 2, arranged=True)


def _bind(
    layer: Fused,
    dtype: torch.dtype,
    groups: Groups | None,
    tile: Tile,
    token_tiles: int,
    chip: Chip,
) -> Callable[[Tensor, int, int], list[Tensor]]:
    """The launch for prepared weights, and an x that fills `token_tiles` tiles."""
    matrices, results, widths, residual = (
        layer.projections,
        Results.of(layer),
        layer.widths,
        layer.residual,
    )
    k, device = matrices[0].k, matrices[0].data.device
    rows = tile.rows // 2 if results.gated else tile.rows
    row_tiles, unit = sum(cdiv(n, rows) for n in widths), min(map(_scale_unit, matrices))
    kernel = pipeline_kernel(
        Shape.of(layer, dtype), results, tile, row_tiles, groups is not None, unit, chip
    )

    tiles, slots = row_tiles * token_tiles, multiprocessors(device) * tile.resident
    if groups is None:
        blocks, streamed = split(tiles, -(-k // STEP), slots)
    else:
        blocks, streamed = min(tiles, slots), 0
    flag_bytes = blocks * 4 * tile.consumers * 8
    scratch_bytes = flag_bytes + blocks * tile.rows * tile.tokens * 4

    weights: list[int] = []
    for weight in matrices:
        stack = weight.data if groups is not None else weight.data[None]
        layout = tuple(stack.shape), stack.stride(), 1
        weights += tensor_map(device.index, stack.data_ptr(), *layout, (1, rows, STEP // 2))
    for weight in matrices:
        weights += weight_fields(weight)
    schedule = tiles, streamed, 0 if groups is None else groups.tiles.data_ptr()
    padding = (0,) * (-(len(weights) + 2 * len(widths)) % 8)  # the struct is aligned to 64 bytes
    box = (1, tile.tokens, 64)

    def launch(x: Tensor, tokens: int, stride: int) -> list[Tensor]:
        outputs, written = new_outputs(x, widths, residual, wide=False)
        scratch = x.new_empty(scratch_bytes, dtype=torch.uint8) if streamed else None
        flags = 0 if scratch is None else scratch.data_ptr()
        layout = (1, tokens, k), (tokens * stride, stride, 1), 2
        x_map = tensor_map(device.index, x.data_ptr(), *layout, box)
        work = tokens, *schedule, flags, flags + flag_bytes
        kernel.launch(device, blocks, (*x_map, *weights, *work, *written, *padding))
        return outputs

    return launch


def _bind_dense(
    layer: Fused, dtype: torch.dtype, tokens: int, is_arranged: bool, chip: Chip
) -> tuple[Tile, Callable[[Tensor, int, int], list[Tensor]]]:
    """The tile, and a launch that first arranges x if the tile wants that and nothing has."""
    first, n = layer.projections[0], sum(weight.n for weight in layer.projections)
    tile = dense_tile(tokens, n, first.k, multiprocessors(first.data.device))
    tile = tile._replace(arranged=True) if is_arranged else tile
    multiply = _bind(layer, dtype, None, tile, cdiv(tokens, tile.tokens), chip)
    if is_arranged or not tile.arranged:
        return tile, multiply
    k = first.k
    arrange = arrange_kernel(Shape(first.format, 0, k, dtype), chip)
    return tile, lambda x, tokens, stride: multiply(_arrange(arrange, x, tokens, stride), tokens, k)


def takes(layer: Fused, dtype: torch.dtype, chip: Chip) -> bool:
    return not layer.wide and all(fits(w.format, dtype, w.n, w.k, chip) for w in layer.projections)


def fused(x: Tensor, layer: Fused, chip: Chip, is_arranged: bool = False) -> list[Tensor]:
    """For a layer without a norm. See fused.py."""
    layer = layer._replace(projections=[prepare(w, x.dtype, 16) for w in layer.projections])
    _, launch = _bind_dense(layer, x.dtype, len(x), is_arranged, chip)
    return launch(x, len(x), x.stride(0))


def linear(x: Tensor, weight: Projection, chip: Chip) -> Tensor:
    return fused(with_aligned_rows(x, 16), Fused([weight]), chip)[0]


def bind_linear(weight: Projection, dtype: torch.dtype, tokens: int, chip: Chip) -> BoundLinear:
    """Bind a prepared weight's launch, for all token counts that use the same tiles as `tokens`."""
    tile, launch = _bind_dense(Fused([weight]), dtype, tokens, False, chip)
    # `dense_tile` changes only after 16 tokens, after 32, and after each multiple of 64.
    served = same_tiles(tokens, min(tile.tokens, 64), least=16)
    return BoundLinear(served, lambda *call: launch(*call)[0])


def experts(hidden: Tensor, ids: Tensor, weights: Tensor, block: Experts, chip: Chip) -> Tensor:
    from fp4pass.kernels.triton import grouped

    tokens = grouped.tile_tokens(ids.numel(), block.num_experts, most=128)

    def matmul(
        x: Tensor, matrices: Sequence[Projection], activation: str, groups: Groups
    ) -> Tensor:
        x, matrices = with_aligned_rows(x, 16), [prepare(w, x.dtype, 16) for w in matrices]
        tile, token_tiles = grouped_tile(tokens), len(groups.tiles)
        launch = _bind(
            Fused(matrices, activation=activation), x.dtype, groups, tile, token_tiles, chip
        )
        return launch(x, len(x), x.stride(0))[0]

    return grouped.experts(matmul, tokens, hidden, ids, weights, block, arranged=True)
