"""A pytest plugin that spares Triton's interpreter two costs and mends one of its types."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def pytest_configure():
    # The checks for overflow are computed for every integer operation, and read only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a helper patches the language again, though its kernel's launch already has.
    # Triton's own helpers see `triton.language.core`, which the launch leaves as it is.
    call = interpreter.InterpretedFunction.__call__

    def call_helper(self, *args, **kwargs):
        if self.fn.__module__.startswith("fp4pass."):
            return self.rewrite()(*args, **kwargs)
        return call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_helper

    # A comparison is labelled with its operands' type, so a broadcast one is a mask of integers,
    # which Triton 3.9 refuses to load with. The compiler types it as one bit.
    binary_op = builder.binary_op

    def typed_binary_op(lhs, rhs, op):
        result = binary_op(lhs, rhs, op)
        return dataclasses.replace(result, dtype=tl.int1) if result.data.dtype == bool else result

    builder.binary_op = typed_binary_op
