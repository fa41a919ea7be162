"""One module per backend: what it accepts and how it is called."""

from fp4pass.lowering.backends import (
    cublas,
    cutlass,
    deepgemm,
    direct,
    marlin,
    reference,
    triton,
)
from fp4pass.lowering.problem import Backend

# In order of preference. Each is passed over where its offer says that it is not the fast way.
BACKENDS: dict[str, Backend] = {
    "direct": direct,
    "cutlass": cutlass,
    "deepgemm": deepgemm,
    "cublas": cublas,
    "marlin": marlin,
    "triton": triton,
    "reference": reference,
}
