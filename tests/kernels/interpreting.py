"""A pytest plugin that spares Triton's interpreter two costs. Neither changes a result."""

import dataclasses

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
