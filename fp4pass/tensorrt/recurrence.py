"""The gated delta rule as TensorRT layers. ops/delta_rule.py defines it, and names its tensors.

All are float32: the state is [B, H, K, V], and the others are [B, H, T, width].
"""

import functools
from collections.abc import Sequence

import torch

from fp4pass.ops.delta_rule import CHUNK
from fp4pass.tensorrt.network import Network, Value


def scan(net: Network, state: Value, *operands: Value) -> Sequence[Value]:
    """The results and the last state. If the length varies, a branch keeps decoding cheap."""
    step, chunks = functools.partial(_step, net), functools.partial(_chunks, net)
    if (length := operands[0].shape[2]) >= 0:
        return (step if length == 1 else chunks)(state, *operands)
    is_one = net.binary("EQUAL", net.size(operands[0], 2), 1)
    return net.branch(is_one, step, chunks, state, *operands)


def _step(net: Network, state: Value, *operands: Value) -> Sequence[Value]:
    """One token, without a GEMM."""
    q, k, v, g, beta = (net.resize(x, 2, 1) for x in operands)
    q, k = net.transpose(q), net.transpose(k)
    state = net.mul(state, net.unary("EXP", g))
    update = net.mul(beta, net.sub(v, net.reduce("SUM", net.mul(k, state), [2])))
    state = net.add(state, net.mul(k, update))
    out = net.reduce("SUM", net.mul(q, state), [2])
    # Both branches must give the same shape, even for lengths at which this one does not run.
    return net.resize(out, 2, net.sizes(operands[0])[2], fill=0.0), state


def _chunks(net: Network, state: Value, *operands: Value) -> Sequence[Value]:
    """What does not depend on the state is done for all chunks at once, and the rest in a loop."""
    length = net.sizes(operands[0])[2]
    padded = net.mul(net.ceil_div(net.size(operands[0], 2), CHUNK), CHUNK)
    q, k, v, g, beta = (  # [B, H, chunks, CHUNK, width]. A token of zeros changes nothing.
        net.reshape(net.resize(x, 2, padded, fill=0.0), (0, 0, -1, CHUNK, x.shape[3]))
        for x in operands
    )
    sums = net.cumsum(g, 3)
    total = net.reduce("MIN", sums, [3])  # the last one, with the same rounding as the others
    since = net.unary("EXP", net.binary("MIN", net.sub(sums, net.transpose(sums)), 0.0))
    decay, kept = net.mul(since, torch.ones(CHUNK, CHUNK).tril()), net.unary("EXP", sums)
    inverse = _invert(net, net.mul(beta, decay, net.matmul_transposed(k, k)))
    terms = (
        net.matmul(inverse, net.mul(beta, v)),
        net.matmul(inverse, net.mul(beta, kept, k)),
        net.mul(kept, q),
        net.mul(decay, net.matmul_transposed(q, k)),
        net.transpose(net.mul(k, net.unary("EXP", net.sub(total, sums)))),
        net.unary("EXP", total),
    )
    outs, state = net.scan(functools.partial(_chunk, net), state, terms, axis=2)
    return net.resize(net.reshape(outs, (0, 0, -1, v.shape[4])), 2, length), state


def _chunk(net: Network, state: Value, *terms: Value) -> Sequence[Value]:
    from_values, from_state, queries, scores, keys, kept = terms
    updates = net.sub(from_values, net.matmul(from_state, state))
    out = net.add(net.matmul(queries, state), net.matmul(scores, updates))
    return out, net.add(net.mul(kept, state), net.matmul(keys, updates))


def _invert(net: Network, a: Value) -> Value:
    """(I + A)^-1 for the part A below the diagonal, from diagonal blocks that double in size.

    The inverse of [[L, 0], [C, R]] has -R^-1 C L^-1 in its corner. Blocks of one are their own.
    """
    index = torch.arange(CHUNK)

    def corners(size: int) -> Value:
        block = index // size
        return net.mul(a, -((block[:, None] == block + 1) & (block % 2 == 0)).float())

    inverse, size = net.add(corners(1), torch.eye(CHUNK)), 2
    while size < CHUNK:
        inverse = net.add(inverse, net.matmul(net.matmul(inverse, corners(size)), inverse))
        size *= 2
    return inverse
