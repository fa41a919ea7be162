"""An MoE block as TensorRT layers. TensorRT-RTX has no grouped GEMM, so these are batched ones.

A *pair* is one token's use of one expert: there are P = tokens * top_k of them.
"""

from collections.abc import Callable

import torch

from fp4pass.kernels.operands import Experts, Projection
from fp4pass.kernels.reference import OSS_ALPHA, OSS_LIMIT
from fp4pass.tensorrt.network import Network, Value
from fp4pass.tensorrt.projection import project, project_gathered
from fp4pass.tensorrt.support import most_tiles


def gathered(net: Network, x: Value, ids: Value, weights: Value, block: Experts) -> Value:
    """Sort the pairs into tiles of one expert each, and gather each tile's packed weights.

    No shape may depend on the routing, so there are as many tiles as any routing can need. A tile
    has M = ceil(2 P / E) rows. Each expert leaves less than one tile empty, so fewer than
    P / M + E <= 1.5 E tiles are used, and never more than P. For few tokens, M is 1 and each pair
    is a tile.
    """
    type, count, flat = x.dtype.name, block.num_experts, net.reshape(ids, (-1,))
    pairs = net.size(flat, 0)
    height, tiles = (
        net.ceil_div(net.mul(pairs, 2), count),
        net.binary("MIN", pairs, most_tiles(count)),
    )
    hit = net.binary("EQUAL", net.unsqueeze(flat, 1), torch.arange(count))  # [P, E]
    hit = net.cast(hit, "INT32")
    is_valid = net.binary("GREATER", net.reduce("SUM", hit, [1], keep=False), 0)
    row_of_pair, experts = _sort(net, hit, net.cast(height, "INT32"), tiles)

    token_of_row = _tokens(net, row_of_pair, is_valid, net.mul(tiles, height), net.size(ids, 1))
    x = net.gather(x, net.reshape(token_of_row, (tiles, height)))
    y = _mlp(net, x, block, lambda x, stack: project_gathered(net, x, stack, experts, type))
    y = net.gather(net.reshape(y, (-1, block.down.n)), row_of_pair)

    y = net.mul(y, net.cast(net.reshape(weights, (-1, 1)), "FLOAT"))
    y = net.where(net.unsqueeze(is_valid, 1), y, 0.0)
    y = net.reshape(y, (*net.sizes(ids), block.down.n))
    return net.cast(net.reduce("SUM", y, [1], keep=False), type)


def _sort(net: Network, hit: Value, height: Value, tiles: Value) -> tuple[Value, Value]:
    """A counting sort: each pair's row (0 without an expert), and each tile's expert."""
    needed = net.ceil_div(net.reduce("SUM", hit, [0], keep=False), height)  # tiles, [E]
    ends = net.cumsum(needed, 0)
    first_row = net.unsqueeze(net.mul(net.sub(ends, needed), height), 0)
    rows = net.add(first_row, net.cumsum(hit, 0, exclusive=True))
    is_after = net.binary(
        "GREATER", net.unsqueeze(net.add(net.arange(tiles), 1), 1), net.unsqueeze(ends, 0)
    )
    experts = net.reduce("SUM", net.cast(is_after, "INT32"), [1], keep=False)
    last = hit.shape[1] - 1  # which the tiles that are left over read again
    return net.reduce("SUM", net.mul(hit, rows), [1], keep=False), net.binary("MIN", experts, last)


def _tokens(net: Network, row_of_pair: Value, is_valid: Value, rows: Value, top_k: Value) -> Value:
    """Each row's token, or token 0. Pairs without an expert go past the rows, and are cut off."""
    pairs = net.size(row_of_pair, 0)
    pair = net.arange(pairs)
    places = net.where(is_valid, row_of_pair, net.add(pair, net.cast(rows, "INT32")))
    zeros = net.full(net.add(rows, pairs), 0)
    tokens = net.binary("FLOOR_DIV", pair, net.cast(top_k, "INT32"))
    return net.resize(net.scatter(zeros, places, tokens), 0, rows)


def every(net: Network, x: Value, ids: Value, weights: Value, block: Experts, scheme: str) -> Value:
    """Run every expert on every token, and let the routing weigh the results.

    That is E / top_k times the work, but the weights keep the types that quantized inputs need.
    """
    type = x.dtype.name

    def through(x: Value, stack: Projection) -> Value:
        return net.cast(project(net, x, stack, scheme, type, native=True), "FLOAT")

    x, ids, weights = (net.unsqueeze(value, 0) for value in (x, ids, weights))
    y = _mlp(net, x, block, through)  # [E, T, N]
    hit = net.binary("EQUAL", ids, torch.arange(block.num_experts).view(-1, 1, 1))  # [E, T, top_k]
    share = net.reduce("SUM", net.where(hit, net.cast(weights, "FLOAT"), 0.0), [-1])
    # An expert that was not chosen may overflow on this token, and 0 * inf is not 0.
    y = net.where(net.binary("EQUAL", share, 0.0), share, net.mul(y, share))
    return net.cast(net.reduce("SUM", y, [0], keep=False), type)


def _mlp(
    net: Network, x: Value, block: Experts, through: Callable[[Value, Projection], Value]
) -> Value:
    if block.up is not None:
        gate = None if block.gate is None else through(x, block.gate)
        x = _activate(net, block.activation, gate, through(x, block.up))
    return through(x, block.down)


def _activate(net: Network, activation: str, gate: Value | None, up: Value) -> Value:
    if gate is None:
        return _pointwise(net, activation, up)
    if activation != "swiglu_oss":
        return net.mul(_pointwise(net, activation, gate), up)
    gate = net.binary("MIN", gate, OSS_LIMIT)
    up = net.binary("MAX", net.binary("MIN", up, OSS_LIMIT), -OSS_LIMIT)
    return net.mul(gate, net.activation("SIGMOID", net.mul(gate, OSS_ALPHA)), net.add(up, 1.0))


def _pointwise(net: Network, activation: str, x: Value) -> Value:
    if activation == "silu":
        return net.mul(x, net.activation("SIGMOID", x))
    if activation == "relu2":
        positive = net.activation("RELU", x)
        return net.mul(positive, positive)
    return net.activation({"gelu": "GELU_ERF", "gelu_tanh": "GELU_TANH"}[activation], x)
