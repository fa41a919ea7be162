"""Tensors in, tensors out: the plain-torch reference, the CUDA kernels and the Triton kernels."""
