"""Runs each op's samples through every kernel that is legal on a device, against its definition."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from fp4pass import torch_private
from fp4pass.doctor.cases import cases
from fp4pass.generation.cuda_graphs import Recorder
from fp4pass.kernels import widening
from fp4pass.lowering import providers, warm_up
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.formats import INPUT_SCHEMES
from fp4pass.lowering.problem import Offer, Problem
from fp4pass.lowering.targets import CPU, Target, arch_of
from fp4pass.ops import OPS
from fp4pass.ops.op import LayerOp, Op, Sample

_HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Check:
    op: Op
    sample: Sample
    backend: str
    offer: Offer
    case: str = "basic"
    in_graph: bool = False  # on a side stream, and then replayed from a CUDA graph

    @property
    def format(self) -> str:
        problem = self.sample.problem
        return problem.format.name if isinstance(problem, Problem) else ""

    @property
    def bound(self) -> float:
        return self.op.tolerance(self.offer)

    def error(self) -> float:
        """The largest relative error, against the definition in float32."""
        by_shape: dict[tuple[int, torch.Size], list[Tensor]] = defaultdict(list)
        for operands in self.sample.calls:
            exact = self._defined(_widened(operands))
            with warm_up.untuned():
                if self.in_graph:
                    actual = self._replayed(operands)
                    exact *= len(actual)
                else:
                    actual = self._outputs(operands, self.backend, self.offer)
            for index, pair in enumerate(zip(actual, exact, strict=True)):
                by_shape[index, operands[0].shape].append(torch.stack(pair))
        pairs = (torch.cat(group, 1) for group in by_shape.values())
        return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())

    def _defined(self, operands: Sequence[Any]) -> list[Tensor]:
        """The definition's outputs, from weights that are rounded if the offer says so."""
        scheme = self.offer.scheme
        if not self.offer.rounds_weights:
            return self._outputs(operands, "reference", Offer(scheme, self.offer.evidence))
        assert isinstance(self.op, LayerOp)
        call: Any = self.op.parse(operands)
        *inputs, layer = call
        return [self.op.definition(*inputs, widening.rounded_layer(layer), scheme).flatten()]

    def _outputs(self, operands: Sequence[Any], backend: str, offer: Offer) -> list[Tensor]:
        """The results, and then the operands that the op writes to, each flat in float32."""
        written = [i for i, text in enumerate(self.op.operands.split(", ")) if "!" in text]
        own = [x.clone() if i in written and x is not None else x for i, x in enumerate(operands)]
        outputs = torch_private.leaves(self.op.run_offer(own, backend, offer))
        outputs += [own[i] for i in written if own[i] is not None]
        return [output.float().flatten() for output in outputs]

    def _replayed(self, operands: Sequence[Any]) -> list[Tensor]:
        """An op's one result from a side stream, and from two replays of a graph.

        The second replay finds the kernel's scratch memory as the first left it.
        """
        (out,) = self._outputs(operands, self.backend, self.offer)

        def run() -> None:
            out.copy_(self._outputs(operands, self.backend, self.offer)[0])

        out.fill_(torch.nan)
        replay = Recorder(out.device).record(run, None)
        results = [out.clone()]
        for _ in range(2):
            out.fill_(torch.nan)
            replay()
            results.append(out.clone())
        return results


def checks(device: torch.device) -> Iterator[Check]:
    return (check for op in OPS.values() for check in checks_of(op, device))


def checks_of(op: Op, device: torch.device) -> Iterator[Check]:
    target = Target.of(arch_of(device))
    for sample in op.samples(device, _dtype(target)):
        yield from (Check(op, sample, *kernel) for kernel in _kernels(sample, target))


def case_checks(device: torch.device) -> list[Check]:
    """The checks on `cases`. On a GPU each comes again, on a side stream and in a CUDA graph.

    Those are last, since a capture that fails can spoil whatever follows it.
    """
    target, found = Target.of(arch_of(device)), []
    for name, op, sample in cases(device, _dtype(target)):
        for backend, offer in _kernels(sample, target):
            if calls := _calls_for(offer, sample):
                found.append(Check(op, sample._replace(calls=calls), backend, offer, name))
    return found + [replace(check, in_graph=True) for check in found if target.arch != CPU]


def _calls_for(offer: Offer, sample: Sample) -> list[tuple[Any, ...]]:
    """Which of a case's two calls to judge a kernel by: none if no plan could name it."""
    assert isinstance(sample.problem, Problem)
    few, many = sample.calls
    if offer.scheme == "16bit":
        return [few] if offer.max_tokens else [few, many]
    is_ruled_out = INPUT_SCHEMES[offer.scheme] == "fp4" and sample.problem.input_scheme == "16bit"
    # With rounded inputs, the error of a few tokens varies too much to judge by.
    return [] if is_ruled_out else [many]


def _dtype(target: Target) -> torch.dtype:
    return torch.bfloat16 if target.arch.has("bf16") else torch.float16


def _kernels(sample: Sample, target: Target) -> Iterator[tuple[str, Offer]]:
    """On a GPU the reference is only the yardstick. On the CPU it is all that there is to check."""
    for name, backend in BACKENDS.items():
        if (name == "reference") == (target.arch == CPU):
            offers = backend.offers(sample.problem, target)
            if not isinstance(offers, str) and not providers.load_fault(name):
                yield from ((name, offer) for offer in offers if not offer.emulated)


def _widened(operands: tuple[Any, ...]) -> Any:
    def widen(operand: Any) -> Any:
        if isinstance(operand, Tensor):
            return operand.float() if operand.dtype in _HALVES else operand
        return torch.float32 if operand in _HALVES else operand

    return fx.node.map_aggregate(operands, widen)
