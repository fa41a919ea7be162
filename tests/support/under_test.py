"""The weight-only kernels, behind one interface, so that every case runs on each of them."""

import os
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from fp4pass.kernels import reference
from fp4pass.kernels.launchers import fused, hopper, stream, tiled
from fp4pass.kernels.triton import weight_only
from fp4pass.lowering import plan
from fp4pass.lowering.targets import ARCHS, arch_of
from fp4pass.ops.experts import ExpertsCall
from fp4pass.ops.linear import LinearCall
from tests.support import emulator, refusals

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


class Reference:
    @staticmethod
    def linear(x, weight, chip):
        return reference.linear(x, weight)

    @staticmethod
    def experts(hidden, ids, weights, block, chip):
        return reference.experts(hidden, ids, weights, block)


class Emulated:
    linear = staticmethod(emulator.emulating()(stream.linear))
    experts = staticmethod(emulator.emulating()(stream.experts))
    fused = staticmethod(emulator.emulating()(fused.fused))


class Arranged:
    """The pipeline as it runs the largest layers, at any size."""

    @staticmethod
    def linear(x, weight, chip):
        with mock.patch.object(hopper, "dense_tile", lambda *_: hopper.Tile(64, 2, arranged=True)):
            return hopper.linear(x, weight, chip)

    @staticmethod
    def experts(*args):
        pytest.skip("experts are always arranged")


@dataclass
class Offered:
    """A backend's fastest kernel for a layer, whatever that does to the activations."""

    name: str

    def run(self, call, arch):
        offer = refusals.require(self.name, call.problem("16bit"))[0]
        if self.name == "triton" and offer.scheme == "16bit":
            pytest.skip("weight-only, which is tested as such")
        return call.run(plan.of_one(self.name, offer), arch)

    def linear(self, x, weight, arch):
        return self.run(LinearCall(x, weight), arch)

    def experts(self, hidden, ids, weights, block, arch):
        return self.run(ExpertsCall(hidden, ids, weights, block), arch)


def to_device(value, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


@dataclass
class Kernel:
    module: object
    device: str
    dtype: torch.dtype

    @property
    def chip(self):
        return ARCHS["sm80"] if self.device == "cpu" else arch_of(torch.device(self.device))

    @property
    def rounding(self):
        """A bound on the relative error of rounding once to the dtype: half its epsilon."""
        return torch.finfo(self.dtype).eps / 2

    def takes(self, format, n, k):
        if self.module in (hopper, Arranged):
            dtypes = [torch.bfloat16] if format.is_mx else [torch.bfloat16, torch.float16]
            listed = format.bits == 4 and self.dtype in dtypes and k % 32 == 0 and n % 2 == 0
            assert hopper.fits(format, self.dtype, n, k, self.chip) == listed
            return listed
        if self.module is tiled:
            return k % (32 if format.bits == 4 else 16) == 0
        return self.module not in (stream, Emulated) or k % 8 == 0

    def skip_unless_it_takes(self, *weights):
        if not all(self.takes(w.format, w.n, w.k) for w in weights):
            pytest.skip("not a case for this kernel")

    def on_device(self, op, x, *rest):
        self.skip_unless_it_takes(*(rest if op == "linear" else rest[-1].projections))
        args = to_device((x.to(self.dtype), *rest), self.device)
        return getattr(self.module, op)(*args, self.chip)

    def linear(self, x, weight):
        return self.on_device("linear", x, weight).cpu()

    def experts(self, hidden, ids, weights, block):
        return self.on_device("experts", hidden, ids, weights, block).cpu()


def _params():
    if INTERPRETING:  # its bf16 arithmetic is wrong
        return [pytest.param(Kernel(weight_only, "cpu", torch.float16), id="interpreted")]
    chip = arch_of(torch.device("cuda")) if torch.cuda.is_available() else ARCHS["sm90"]
    kernels = [
        ("stream", stream, "bf16"),
        ("tiled", tiled, "bf16"),
        ("hopper", hopper, "wgmma"),
        ("arranged", Arranged, "wgmma"),
        ("triton", weight_only, "fp16"),
    ]
    gpu = [
        pytest.param(Kernel(module, "cuda", dtype), id=f"{name}-{short}", marks=pytest.mark.gpu)
        for name, module, needs in kernels
        for short, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16))
        if chip.has(needs) and chip.has(short)
    ]
    emulated = Kernel(Emulated, "cpu", torch.bfloat16)
    return [
        pytest.param(Kernel(Reference, "cpu", torch.float16), id="reference"),
        pytest.param(emulated, id="emulated", marks=emulator.needs_gcc),
        *gpu,
    ]


_OFFERED = [
    pytest.param(
        Kernel(Offered(name), "cuda", torch.bfloat16), id=f"{name}-offer", marks=pytest.mark.gpu
    )
    for name in ("cutlass", "deepgemm", "cublas", "marlin", "triton")
    if not INTERPRETING
]
each_kernel = pytest.mark.parametrize("kernel", _params())
each_backend = pytest.mark.parametrize("kernel", _params() + _OFFERED)


def halves(*shape):
    """Random values that bf16 and fp16 both hold exactly."""
    return torch.randn(shape).bfloat16().half().float()
