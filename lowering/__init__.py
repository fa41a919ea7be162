"""Formats, targets, the choice of a kernel, and the backends that it chooses from."""
