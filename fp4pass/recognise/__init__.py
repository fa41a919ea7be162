r"""Recognition: from quantized layers in other people's graphs to the canonical ops.

    matmuls         each product, as an einsum
    dequantization  \
    subclasses       | what a product's weight is, by its source
    kitchen          |
    modelopt         |
    scaled_mm       /
    linears         one product as one op
    experts         a block of products as one op
    opening         the tensors inside a subclass, as inputs of their own

Plain torch code is cut out (`slices`), traced once for each distinct piece, and read (`reader`)
into a formula for its elements (`terms`) that holds at every position (`indices`) and for any
number of tokens (`tokens`). What has been proved is cached (`answers`).
Whatever cannot be shown to equal a canonical op raises `Unproved` and stays as it is.
"""

from fp4pass.recognise.driver import recognise
from fp4pass.recognise.opening import Opened
from fp4pass.recognise.tables import TableSwitch, assert_in_graph

__all__ = ["Opened", "TableSwitch", "assert_in_graph", "recognise"]
