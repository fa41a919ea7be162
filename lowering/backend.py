"""What a backend is: the formats that it reads, and a kernel for each op that it can run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fp4pass.kernels.errors import Error
from fp4pass.kernels.launchers.arguments import BoundLinear
from fp4pass.kernels.operands import Format
from fp4pass.lowering.problem import Offer, Problem, Refusal, Sizes
from fp4pass.lowering.targets import Target


@dataclass(frozen=True)
class Kernel:
    """One backend's way of running one op."""

    offers: Callable[[Any, Target], list[Offer] | Refusal]  # given the op's problem
    run: Callable[..., Any]  # takes the arguments of the op's definition, and then the architecture
    # For a weight-only linear: (weight, dtype, tokens, arch) to a launch for later calls, if any.
    bind: Callable[..., BoundLinear | None] | None = None


@dataclass(frozen=True)
class Backend:
    name: str
    formats: tuple[Format, ...]
    kernels: Mapping[str, Kernel]  # by the name of the op

    def offers(self, problem: Problem | Sizes, target: Target) -> list[Offer] | Refusal:
        """The ways in which it can serve a problem, or why there is none."""
        if problem.op not in self.kernels:
            return f"has no {problem.op} kernel"
        if isinstance(problem, Problem) and problem.format not in self.formats:
            return f"takes only {', '.join(format.name for format in self.formats)} weights"
        return self.kernels[problem.op].offers(problem, target)

    def kernel(self, op: str, definition: Callable[..., Any]) -> Kernel:
        """Its kernel for `op`.

        Only the reference backend uses `definition`, the op in plain torch.
        """
        if op not in self.kernels:
            raise Error(f"{self.name} has no {op} kernel; was this graph made by a newer fp4pass?")
        return self.kernels[op]
