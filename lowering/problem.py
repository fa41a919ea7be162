"""What a backend is asked (`Problem`, `Sizes`), and what it answers (`Offer`s or a `Refusal`)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fp4pass.kernels.codec import FP8_SCHEMES
from fp4pass.kernels.operands import Experts, Format, Projection
from fp4pass.lowering import layouts
from fp4pass.lowering.layouts import CHECKPOINT
from fp4pass.lowering.targets import GPUS, Arch

# executed: run on this architecture against the reference. compiled: built for it, and the
# instructions checked. declared: only the source says that it works.
Evidence = Literal["executed", "compiled", "declared"]


@dataclass(frozen=True)
class Problem:
    """Everything about a layer that the choice may depend on: types and shapes, never values."""

    op: str  # "linear" or "experts", or a fused form of one
    format: Format
    n: int  # for experts, N and K are the down projection's: hidden and intermediate size
    k: int
    dtype: torch.dtype
    input_scheme: str = "16bit"  # as the checkpoint declares it
    static_input: bool = False  # whether it has an input scale
    global_scale: Literal["", "tensor", "row"] = ""
    layout: str = CHECKPOINT
    num_experts: int = 1
    top_k: int = 1
    activation: str = ""  # empty for experts that are a single projection
    gated: bool = False
    batch_invariant: bool = False

    @staticmethod
    def of_linear(weight: Projection, dtype: torch.dtype, input_scheme: str = "16bit") -> "Problem":
        return _problem("linear", [weight], dtype, input_scheme)

    @staticmethod
    def of_experts(
        block: Experts, top_k: int, dtype: torch.dtype, input_scheme: str = "16bit"
    ) -> "Problem":
        return _problem(
            *("experts", block.projections, dtype, input_scheme),
            *(int(block.num_experts), int(top_k), block.activation, block.gate is not None),
        )

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The (N, K) of its products."""
        return [(self.n, self.k), (self.k, self.n)][: 2 if self.activation else 1]

    def tokens_for(self, rows: int) -> int:
        """How many tokens give a weight, or the average expert, `rows` rows of input."""
        return -(-rows * self.num_experts // self.top_k)

    def scales_by_batch(self, scheme: str) -> bool:
        """Whether `scheme` would take a scale from all tokens, for want of an input scale."""
        return scheme in ("nvfp4", "fp8_tensor") and not self.static_input

    def native_scheme(self) -> str:
        """The declared scheme, or else the one that tensor cores pair with this format."""
        if self.input_scheme != "16bit":
            return self.input_scheme
        if self.format.scale_dtype != torch.float32:
            return self.format.name
        return "fp8_group" if self.format.block_k else "fp8_token"


def _problem(
    op: Literal["linear", "experts"],
    weights: Sequence[Projection],
    dtype: torch.dtype,
    input_scheme: str,
    *routing: Any,
) -> Problem:
    first = weights[0]
    ranks = {w.global_scale.dim() for w in weights if w.global_scale is not None}
    per_row = (2 if op == "experts" else 1) in ranks
    return Problem(
        *(op, first.format, int(first.n), int(first.k), dtype, input_scheme),
        all(weight.input_scale is not None for weight in weights),
        "row" if per_row else "tensor" if ranks else "",
        layouts.name_of(first),
        *routing,
    )


@dataclass(frozen=True)
class Sizes:
    """The problem of an op that has no quantized weight: its type, and the sizes that matter."""

    op: str
    dtype: torch.dtype
    named: tuple[tuple[str, int], ...]

    @staticmethod
    def of(op: str, dtype: torch.dtype, **sizes: int) -> "Sizes":
        return Sizes(op, dtype, tuple(sizes.items()))

    def __getitem__(self, name: str) -> int:
        return dict(self.named)[name]


@dataclass(frozen=True)
class Offer:
    """One way in which a backend can serve a problem. It is right for any number of tokens."""

    scheme: str  # what it does to the activations
    evidence: Evidence
    min_tokens: int = 1  # the range in which it is the fast way
    max_tokens: int | None = None
    outpaced_from: int | None = None  # the tokens from which FP8 or FP4 tensor cores beat it
    emulated: bool = False  # it rounds the activations, but gains no speed from that
    layout: str | None = None  # the layout that it needs; None if it reads the shared ones
    converts_from: int | None = None  # the tokens from which it wins even converting on each call
    # Given exactly this many tokens, it computes each in the same way whatever the others are.
    invariant_batch: int | None = None
    # It makes FP8 of FP4 weights for the call. From `min_tokens` on that beats any weight-only
    # kernel, but it may round a weight, so only activations="fp8" permits it.
    widens: bool = False
    # Widening rounds ordinary weights too, as kernels/widening.py defines. The report says so.
    rounds_weights: bool = False
    by_columns: bool = False  # it reads the block scales of an FP8 input in column-major order
    kernels: tuple[tuple[int, str], ...] = ()  # if it has several: each one's first tokens and name
    # How it is less precise than the op's definition. It then serves only where it is named.
    caveat: str = ""


Refusal = str  # a sentence, with the numbers in it


def evidence(arch: Arch, executed: Sequence[str] = (), compiled: bool = False) -> Evidence:
    """How well a kernel is tested on `arch`.

    `executed` names the architectures on which the tests have passed with the kernel as it is now.
    `compiled` is for our own kernels, which the tests build for every known GPU.
    """
    if arch.name in executed:
        return "executed"
    return "compiled" if compiled and arch in GPUS else "declared"


def only_fp8_inputs(offers: list[Offer] | Refusal) -> list[Offer] | Refusal:
    """Those of a linear's offers that can also start from an input which is FP8 already."""
    if isinstance(offers, Refusal):
        return offers
    found = [offer for offer in offers if offer.scheme in FP8_SCHEMES and not offer.emulated]
    return found or "does not multiply these weights by an FP8 input"


def refuse_tensor_cores(format: Format, arch: Arch) -> Refusal | None:
    if format.scale_dtype == torch.float32:
        return None if arch.has("fp8") else f"{arch.name} has no FP8 tensor cores"
    kind = "FP4" if format.bits == 4 else "block-scaled"
    if arch not in GPUS:
        return f"{arch.name} is not known to have {kind} tensor cores"
    return None if arch.has("fp4") else f"{arch.name} has no {kind} tensor cores"


def refuse_widths(problem: Problem, n: int, k: int) -> Refusal | None:
    for shape in problem.shapes:
        for name, size, unit in zip("NK", shape, (n, k), strict=True):
            if size % unit:
                return f"{name}={size} is not a multiple of {unit}"
    return None


def refuse_dtype(dtype: torch.dtype, arch: Arch) -> Refusal | None:
    """Refuse unless `arch` has tensor cores for 16-bit `dtype`, which every GPU kernel needs."""
    if arch.name == "cpu":
        return "needs a GPU"
    feature = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if feature is None:
        return f"needs bfloat16 or float16 activations, not {str(dtype).removeprefix('torch.')}"
    if arch.has(feature):
        return None
    if arch.has("fp16"):
        return f"{arch.name} has no bfloat16 tensor cores; use float16"
    return f"{arch.name} is older than Turing (sm75)"
