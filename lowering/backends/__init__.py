"""One module per backend: what it accepts and how it is called."""

from fp4pass.kernels.errors import Error
from fp4pass.lowering.backend import Backend
from fp4pass.lowering.backends import (
    cublas,
    cutlass,
    deepgemm,
    direct,
    marlin,
    reference,
    triton,
)

# In order of preference. Each is passed over where its offer says that it is not the fast way.
_IN_ORDER = (direct, cutlass, deepgemm, cublas, marlin, triton, reference)
BACKENDS: dict[str, Backend] = {module.BACKEND.name: module.BACKEND for module in _IN_ORDER}


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        raise Error(f"there is no backend {name!r}; was this graph made by a newer fp4pass?")
    return BACKENDS[name]
