"""Which kernel serves a layer, at each number of tokens: a pure function of problem and target."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp4pass.kernels.errors import Error
from fp4pass.lowering import emulation, layouts
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.formats import INPUT_SCHEMES
from fp4pass.lowering.problem import Evidence, Offer, Problem, Refusal, Sizes
from fp4pass.lowering.targets import Target

ACTIVATION_MODES = ("auto", "checkpoint", "16bit", "fp8")
ANY_LAYOUT = "any"  # as a problem's layout: choose as if converting were free


@dataclass(frozen=True)
class Step:
    """The kernel that runs from `min_tokens` up to the next step."""

    min_tokens: int
    backend: str
    scheme: str  # as `emulation.label` gives it
    evidence: Evidence
    layout: str | None
    batch: int | None = None  # if set, tokens go through the kernel exactly this many at a time
    kernels: tuple[tuple[int, str], ...] = ()  # the backend's own, as its offer lists them
    rounds_weights: bool = False

    @property
    def precision(self) -> str:
        return INPUT_SCHEMES[emulation.scheme_of(self.scheme)]


@dataclass(frozen=True)
class Choice:
    steps: tuple[Step, ...]
    rejected: tuple[tuple[str, Refusal], ...]  # each backend that serves no step, and why
    hints: tuple[str, ...] = ()

    def at(self, tokens: int) -> Step:
        return next(step for step in reversed(self.steps) if tokens >= step.min_tokens)


class _Candidate(NamedTuple):
    backend: str
    offer: Offer
    fast_from: float  # tokens, given the layout that the weights are in

    @property
    def is_native(self) -> bool:
        """Whether it multiplies on FP8 or FP4 tensor cores."""
        return self.offer.scheme != "16bit" and not self.offer.emulated


@functools.cache
def choose(
    problem: Problem,
    target: Target,
    activations: str = "auto",
    allowed_backends: tuple[str, ...] | None = None,
) -> Choice:
    """At each token count, the first backend in order that is fast there."""
    rejected: dict[str, Refusal] = {}
    candidates: list[_Candidate] = []
    for name in dict.fromkeys((*(allowed_backends or ()), *BACKENDS)):
        offers = _permitted_offers(name, problem, target, activations)
        if isinstance(offers, Refusal):
            rejected[name] = offers
        elif allowed_backends is not None and name not in allowed_backends:
            rejected[name] = "not in allowed_backends"
        elif name == "reference" and allowed_backends is None and candidates:
            rejected[name] = "expands the weights on every call; only a last resort"
        elif offers[0].caveat and allowed_backends is None:
            rejected[name] = f"{offers[0].caveat}; name it in allowed_backends to accept that"
        else:
            candidates += [_Candidate(name, o, _fast_from(o, problem.layout)) for o in offers]
    if not candidates:
        reasons = "; ".join(f"{name}: {rejected[name]}" for name in allowed_backends or BACKENDS)
        raise Error(
            f"no allowed backend runs this {problem.format.name} {problem.op} "
            f"on {target.arch.name} ({reasons})"
        )
    steps = _steps(candidates, allowed_backends is not None, problem.batch_invariant)
    used = list(dict.fromkeys(step.backend for step in steps))
    for name, _, fast_from in candidates:
        if name not in used and fast_from == math.inf:
            rejected[name] = f"would convert the weights from the {problem.layout} layout each call"
        elif name not in used:
            rejected[name] = f"could run, but ranks below {' and '.join(used)}"
    return Choice(steps, tuple((name, rejected[name]) for name in BACKENDS if name in rejected))


def first_offer(
    problem: Problem | Sizes, target: Target, allowed_backends: Sequence[str] | None = None
) -> tuple[str, Offer] | Refusal:
    """The backend for a fused op, with its offer, or why each one refuses.

    The reference serves only if it is named: without a kernel, the graph is best left to Inductor.
    """
    names = allowed_backends
    if names is None:
        names = [name for name, backend in BACKENDS.items() if problem.op in backend.kernels]
    reasons = []
    for name in names:
        offers = BACKENDS[name].offers(problem, target)
        if not isinstance(offers, Refusal):
            return name, offers[0]
        reasons.append(f"{name}: {offers}")
    return "; ".join(reasons) or "no backend is allowed for every layer"


def _permitted_offers(
    name: str, problem: Problem, target: Target, activations: str
) -> list[Offer] | Refusal:
    offers = BACKENDS[name].offers(problem, target)
    if isinstance(offers, Refusal):
        return offers
    if problem.batch_invariant and not (offers := _invariant(offers, problem)):
        return "its result for a token may depend on the rest of the batch"
    declared = problem.input_scheme
    if permitted := [offer for offer in offers if _permits(activations, declared, offer)]:
        return permitted
    schemes = " or ".join(dict.fromkeys(offer.scheme for offer in offers))
    return (
        f"takes {schemes} activations, which activations={activations!r} rules out "
        f"for a checkpoint that declares {declared}"
    )


def _invariant(offers: list[Offer], problem: Problem) -> list[Offer]:
    """The offers that are batch-invariant, each extended to every token count.

    None may take a scale from the whole batch.
    """
    return [
        dataclasses.replace(offer, max_tokens=None, outpaced_from=None)
        for offer in offers
        if offer.invariant_batch and not problem.scales_by_batch(offer.scheme)
    ]


def _permits(activations: str, declared: str, offer: Offer) -> bool:
    if offer.widens:
        return activations == "fp8"
    if activations == "checkpoint":
        return offer.scheme == declared
    if offer.scheme == "16bit":
        return True
    if activations == "16bit" or offer.emulated:
        return False
    fp8_will_do = activations == "fp8" or INPUT_SCHEMES[declared] == "fp4"
    return offer.scheme == declared or (fp8_will_do and INPUT_SCHEMES[offer.scheme] == "fp8")


def _fast_from(offer: Offer, layout: str) -> float:
    in_place = layout in (layouts.SHARED if offer.layout is None else (offer.layout,))
    if in_place or layout == ANY_LAYOUT:
        return offer.min_tokens
    if offer.converts_from is None or layout not in layouts.SHARED:
        return math.inf
    return max(offer.min_tokens, offer.converts_from)


def _is_meant_for(offer: Offer, tokens: int) -> bool:
    least = offer.min_tokens if offer.rounds_weights else 1
    return least <= tokens <= (offer.max_tokens or math.inf)


def _steps(candidates: list[_Candidate], strict_order: bool, invariant: bool) -> tuple[Step, ...]:
    """The best candidate for each range of token counts.

    With `strict_order`, the user's order of backends holds even where a later one would be faster.
    In either case a kernel made for few tokens gives way above its range, if there is another, and
    one that rounds the weights below its range. One that is outpaced gives way to narrower types.
    """

    def best(tokens: int) -> _Candidate:
        roomy = [c for c in candidates if _is_meant_for(c.offer, tokens)]
        roomy = roomy or [c for c in candidates if not c.offer.rounds_weights] or candidates
        if any(c.is_native and c.fast_from <= tokens for c in roomy):
            roomy = [c for c in roomy if tokens < (c.offer.outpaced_from or math.inf)]
        if strict_order:
            roomy = [c for c in roomy if c.backend == roomy[0].backend]
        # Of those that tie, the first.
        return min(roomy, key=lambda c: (max(c.fast_from, tokens), not c.offer.widens))

    edges = {1, *(int(c.fast_from) for c in candidates if c.fast_from != math.inf)}
    edges |= {c.offer.max_tokens + 1 for c in candidates if c.offer.max_tokens is not None}
    edges |= {c.offer.outpaced_from for c in candidates if c.offer.outpaced_from is not None}
    steps: list[Step] = []
    for tokens in sorted(edges):
        name, offer, _ = best(tokens)
        scheme = emulation.label(offer)
        if not steps or (steps[-1].backend, steps[-1].scheme) != (name, scheme):
            batch = offer.invariant_batch if invariant else None
            kernels = offer.kernels[:1] if invariant else offer.kernels
            step = Step(tokens, name, scheme, offer.evidence, offer.layout, batch, kernels)
            steps.append(dataclasses.replace(step, rounds_weights=offer.rounds_weights))
    return tuple(steps)
