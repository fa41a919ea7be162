"""For each CUDA kernel: its tile, its compile-time macros and its arguments."""
