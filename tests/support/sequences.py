"""An op with a recurrent state, by its definition or by its Triton kernels, behind one call."""

from dataclasses import dataclass

import pytest
import torch

from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.targets import arch_of
from fp4pass.ops.op import BoundOp
from tests.support.under_test import INTERPRETING, to_device


@dataclass
class Way:
    backend: str
    device: str
    dtype: torch.dtype

    @property
    def eps(self):
        """The definition's is not that of one rounding, as it sums many terms in its own dtype."""
        return 1e-5 if self.dtype == torch.float32 else torch.finfo(self.dtype).eps

    def run(self, op, *operands):
        kernel = BACKENDS[self.backend].kernel(op.name, op.definition).run
        operands = to_device(operands, self.device)
        if isinstance(op, BoundOp):
            op.problem(*operands)
        return kernel(*operands, arch_of(torch.device(self.device))).cpu()


def _ways():
    if INTERPRETING:  # its bf16 arithmetic is wrong
        return [pytest.param(Way("triton", "cpu", torch.float16), id="interpreted")]
    on_gpu = [
        pytest.param(Way("triton", "cuda", dtype), id=str(dtype), marks=pytest.mark.gpu)
        for dtype in (torch.float16, torch.bfloat16)
    ]
    return [pytest.param(Way("reference", "cpu", torch.float32), id="definition"), *on_gpu]


each_way = pytest.mark.parametrize("way", _ways())
each_kernel_way = pytest.mark.parametrize("way", [w for w in _ways() if w.id != "definition"])


def ragged(length):
    """The rows, among 5, and the counts of a full sequence, an absent one and two short ones."""
    return torch.tensor([3, 1 << 40, 0, 4]), torch.tensor([length, 0, min(length, 2), length // 2])


def poison_padding(x, counts):
    for sequence, count in zip(x, counts, strict=True):
        sequence[count:] = torch.nan
