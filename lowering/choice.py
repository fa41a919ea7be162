"""Which kernel serves a layer, at each number of tokens: a pure function of problem and target."""

import functools
from dataclasses import dataclass

from fp4pass.kernels.errors import Error
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.formats import INPUT_SCHEMES
from fp4pass.lowering.problem import Evidence, Offer, Problem, Refusal
from fp4pass.lowering.targets import Target

ACTIVATION_MODES = ("auto", "checkpoint", "16bit", "fp8")


@dataclass(frozen=True)
class Step:
    """The kernel that runs from `min_tokens` up to the next step."""

    min_tokens: int
    backend: str
    scheme: str
    evidence: Evidence


@dataclass(frozen=True)
class Choice:
    steps: tuple[Step, ...]
    rejected: tuple[tuple[str, Refusal], ...]  # each backend that serves no step, and why


@functools.cache
def choose(
    problem: Problem,
    target: Target,
    activations: str = "auto",
    allowed_backends: tuple[str, ...] | None = None,
) -> Choice:
    """At each token count, the first backend in order that is fast there."""
    rejected: dict[str, Refusal] = {}
    candidates: list[tuple[str, Offer]] = []
    for name in dict.fromkeys((*(allowed_backends or ()), *BACKENDS)):
        offers = _permitted_offers(name, problem, target, activations)
        if isinstance(offers, Refusal):
            rejected[name] = offers
        elif allowed_backends is not None and name not in allowed_backends:
            rejected[name] = "not in allowed_backends"
        elif name == "reference" and allowed_backends is None and candidates:
            rejected[name] = "expands the weights on every call; only a last resort"
        else:
            candidates += [(name, offer) for offer in offers]
    if not candidates:
        reasons = "; ".join(f"{name}: {rejected[name]}" for name in allowed_backends or BACKENDS)
        raise Error(
            f"no allowed backend runs this {problem.format.name} {problem.op} "
            f"on {target.arch.name} ({reasons})"
        )
    steps = _steps(candidates, strict_order=allowed_backends is not None)
    used = list(dict.fromkeys(step.backend for step in steps))
    for name, _ in candidates:
        if name not in used:
            rejected[name] = f"could run, but ranks below {' and '.join(used)}"
    return Choice(steps, tuple((name, rejected[name]) for name in BACKENDS if name in rejected))


def _permitted_offers(
    name: str, problem: Problem, target: Target, activations: str
) -> list[Offer] | Refusal:
    offers = BACKENDS[name].offers(problem, target)
    if isinstance(offers, Refusal):
        return offers
    declared = problem.input_scheme
    if permitted := [offer for offer in offers if _permits(activations, declared, offer)]:
        return permitted
    schemes = " or ".join(dict.fromkeys(offer.scheme for offer in offers))
    return (
        f"takes {schemes} activations, which activations={activations!r} rules out "
        f"for a checkpoint that declares {declared}"
    )


def _permits(activations: str, declared: str, offer: Offer) -> bool:
    if activations == "checkpoint":
        return offer.scheme == declared
    if offer.scheme == "16bit":
        return True
    if activations == "16bit" or offer.emulated:
        return False
    fp8_will_do = activations == "fp8" or INPUT_SCHEMES[declared] == "fp4"
    return offer.scheme == declared or (fp8_will_do and INPUT_SCHEMES[offer.scheme] == "fp8")


def _steps(candidates: list[tuple[str, Offer]], strict_order: bool) -> tuple[Step, ...]:
    """A user's order of backends holds even where a later one would be faster for few tokens.

    Only a kernel made for few tokens steps aside in either case, if there is another.
    """

    def best(tokens: int) -> tuple[str, Offer]:
        roomy = [c for c in candidates if c[1].max_tokens is None or tokens <= c[1].max_tokens]
        roomy = roomy or candidates
        if strict_order:
            roomy = [c for c in roomy if c[0] == roomy[0][0]]
        return next((c for c in roomy if tokens >= c[1].min_tokens), roomy[0])

    edges = {1, *(offer.min_tokens for _, offer in candidates)}
    edges |= {offer.max_tokens + 1 for _, offer in candidates if offer.max_tokens is not None}
    steps: list[Step] = []
    for tokens in sorted(edges):
        name, offer = best(tokens)
        if not steps or (steps[-1].backend, steps[-1].scheme) != (name, offer.scheme):
            steps.append(Step(tokens, name, offer.scheme, offer.evidence))
    return tuple(steps)
