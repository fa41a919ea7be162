"""CPU versions of the ops that the sources can run only on a GPU."""

import contextlib
import importlib.util

import torch


def scaled_product(a, b, scale_a, scale_b, bias=None, *_, dtype=torch.float64, **__):
    """`_scaled_mm` with a scale for each tensor, row or block, before its result is rounded."""

    def scaled(codes, scale):
        for axis, blocks in enumerate(scale.shape if scale.numel() > 1 else ()):
            scale = scale.repeat_interleave(codes.shape[axis] // blocks, axis)
        return codes.to(dtype) * scale.to(dtype)

    product = scaled(a, scale_a) @ scaled(b, scale_b)
    return product if bias is None else product + bias.to(dtype)


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, fast=False):
    if a.itemsize != 1 or b.itemsize != 1 or scale_result is not None:
        raise RuntimeError("_scaled_mm takes two FP8 matrices")
    product = scaled_product(a, b, scale_a, scale_b, bias, dtype=torch.float32)
    return product.to(out_dtype or a.dtype)


def _modelopt_nvfp4(x, block, amax, *bits):
    """By ModelOpt's code for writing checkpoints."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    if (block, *bits[:4]) != (16, 4, 2, 8, 4):
        raise RuntimeError("only NVFP4 has a stand-in")
    factor = amax.float() / (6 * 448)
    packed, scale, _ = NVFP4QTensor.quantize(x.float(), 16, weights_scaling_factor_2=factor)
    rounded = packed.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
    return rounded.to(x.dtype)


@contextlib.contextmanager
def installed():
    with contextlib.ExitStack() as stack:

        def override(namespace, name, function):
            library = stack.enter_context(torch.library._scoped_library(namespace, "IMPL"))
            library.impl(name, function, "CPU", allow_override=True)

        override("aten", "_scaled_mm", _scaled_mm)
        if importlib.util.find_spec("modelopt"):
            importlib.import_module("modelopt.torch.quantization")  # defines the op
            override("tensorrt", "dynamic_block_quantize_op", _modelopt_nvfp4)
        yield
