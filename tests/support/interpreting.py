"""A pytest plugin that spares Triton's interpreter two costs and mends two of its faults."""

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

    # A scalar is an array of one element, which NumPy no longer takes as the bound of a range.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_ranges(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_ranges
