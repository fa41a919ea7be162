"""Runs each op's samples through every kernel that is legal on a device, against its definition."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fp4pass import torch_private
from fp4pass.lowering import providers
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.problem import Offer, Problem
from fp4pass.lowering.targets import CPU, Target, arch_of
from fp4pass.ops import OPS
from fp4pass.ops.op import Op, Sample

_HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Check:
    op: Op
    sample: Sample
    backend: str
    offer: Offer

    @property
    def format(self) -> str:
        problem = self.sample.problem
        return problem.format.name if isinstance(problem, Problem) else ""

    @property
    def bound(self) -> float:
        return self.op.tolerance(self.offer)

    def error(self) -> float:
        """The largest relative error, against the definition in float32."""
        exactly = Offer(self.offer.scheme, self.offer.evidence)
        by_shape: dict[tuple[int, torch.Size], list[Tensor]] = defaultdict(list)
        for operands in self.sample.calls:
            exact = self._outputs(_widened(operands), "reference", exactly)
            actual = self._outputs(operands, self.backend, self.offer)
            for index, pair in enumerate(zip(actual, exact, strict=True)):
                by_shape[index, operands[0].shape].append(torch.stack(pair))
        pairs = (torch.cat(group, 1) for group in by_shape.values())
        return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())

    def _outputs(self, operands: Sequence[Any], backend: str, offer: Offer) -> list[Tensor]:
        """The results, and then the operands that the op writes to, each flat in float32."""
        written = [i for i, text in enumerate(self.op.operands.split(", ")) if "!" in text]
        own = [x.clone() if i in written and x is not None else x for i, x in enumerate(operands)]
        outputs = torch_private.leaves(self.op.run_offer(own, backend, offer))
        outputs += [own[i] for i in written if own[i] is not None]
        return [output.float().flatten() for output in outputs]


def checks(device: torch.device) -> Iterator[Check]:
    return (check for op in OPS.values() for check in checks_of(op, device))


def checks_of(op: Op, device: torch.device) -> Iterator[Check]:
    """On a GPU the reference is only the yardstick. On the CPU it is all that there is to check."""
    target = Target.of(arch_of(device))
    dtype = torch.bfloat16 if target.arch.has("bf16") else torch.float16
    names = [name for name in BACKENDS if (name == "reference") == (target.arch == CPU)]
    for sample in op.samples(device, dtype):
        for name in names:
            offers = BACKENDS[name].offers(sample.problem, target)
            if not isinstance(offers, str) and not providers.load_fault(name):
                yield from (Check(op, sample, name, o) for o in offers if not o.emulated)


def _widened(operands: tuple[Any, ...]) -> Any:
    def widen(operand: Any) -> Any:
        if isinstance(operand, Tensor):
            return operand.float() if operand.dtype in _HALVES else operand
        return torch.float32 if operand in _HALVES else operand

    return fx.node.map_aggregate(operands, widen)
