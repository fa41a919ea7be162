"""What an attention layer does between its linears, besides attending."""

from typing import NamedTuple

from torch import Tensor

from fp4pass.kernels.operands import Norm


class Rope(NamedTuple):
    """Turns each pair (a, b) of a head's first `width` values to (a cos - b sin, b cos + a sin).

    The tables are [B or 1, width], or [B or 1, width / 2] with one entry for each pair.
    """

    cos: Tensor
    sin: Tensor
    width: int
    interleaved: bool  # a pair is two neighbours, and not one value from each half


class AttentionSteps(NamedTuple):
    """In the order in which they apply. Attention itself comes before the gate."""

    query_norm: Norm | None = None  # of each head
    key_norm: Norm | None = None
    rope: Rope | None = None  # of the query and the key
    gate: Tensor | None = None  # of the result's shape. Its sigmoid multiplies the result
