"""The root of fp4pass's errors. It lives in the lowest layer so that every layer can raise it."""


class Error(Exception):
    """Every error that fp4pass raises on purpose."""
