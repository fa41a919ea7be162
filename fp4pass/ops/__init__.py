"""The torch ops, one to a file. op.py says what an op consists of.

Importing this package defines them all, which a stored program needs before it is loaded.
"""

import importlib
import pkgutil

from fp4pass.ops.op import BoundOp, LayerOp, Op

_MODULES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
OPS: dict[str, Op] = {module.OP.name: module.OP for module in _MODULES if hasattr(module, "OP")}
for _op in OPS.values():
    _op.define()
CANONICAL = {op.canonical: op for op in OPS.values() if isinstance(op, LayerOp)}
BOUND = {op.canonical: op for op in OPS.values() if isinstance(op, BoundOp)}
