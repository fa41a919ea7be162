"""Asks the choice "what if": which layout to pack for, and what would unlock a faster kernel."""

import dataclasses
import functools

from fp4pass.lowering import layouts
from fp4pass.lowering.choice import ANY_LAYOUT, Choice, Step, choose
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import Target

Allowed = tuple[str, ...] | None


def best_layout(problem: Problem, target: Target, activations: str, allowed: Allowed) -> str:
    """The layout to pack a layer's weights in.

    A weight has one layout, so a backend gets its own only if the kernels for every token count can
    read it.
    """
    anyhow = dataclasses.replace(problem, layout=ANY_LAYOUT)
    steps = choose(anyhow, target, activations, allowed).steps
    wanted = next((step.layout for step in reversed(steps) if step.layout), layouts.CHECKPOINT)
    if wanted in layouts.SHARED or all(step.layout == wanted for step in steps):
        return wanted
    return layouts.CHECKPOINT


@functools.cache
def advise(problem: Problem, target: Target, activations: str, allowed: Allowed) -> Choice:
    """The choice, with a hint for each thing that would unlock a faster kernel.

    Another hint says where the weights are rounded.
    """
    choice = choose(problem, target, activations, allowed)

    def packed_steps(target: Target, activations: str) -> tuple[Step, ...]:
        layout = best_layout(problem, target, activations, allowed)
        return choose(
            dataclasses.replace(problem, layout=layout), target, activations, allowed
        ).steps

    def new_step(steps: tuple[Step, ...], old: tuple[Step, ...]) -> Step | None:
        kernels = {(step.backend, step.scheme) for step in old}
        return next((s for s in reversed(steps) if (s.backend, s.scheme) not in kernels), None)

    layers, hints = f"{problem.format.name} {problem.op} layers", []
    packed, equipped = (
        packed_steps(target, activations),
        packed_steps(Target(target.arch), activations),
    )
    layout = best_layout(problem, target, activations, allowed)
    if layout != problem.layout and (layout != layouts.CHECKPOINT or packed != choice.steps):
        hints.append(f"fp4pass.prepack(model) would convert the weights of {layers} once, ahead")
    if step := new_step(equipped, packed):
        need = dict(choice.rejected).get(step.backend, "it needs a newer Triton; upgrade torch")
        hints.append(f"{step.backend} could be faster for {layers}, but {need}")
    if activations == "auto" and (
        step := new_step(packed_steps(Target(target.arch), "fp8"), equipped)
    ):
        hints.append(
            f"activations='fp8' would give {layers} the {step.backend} kernel "
            f"from {step.min_tokens} tokens, at some cost in accuracy"
        )
    hints += [
        f"from {step.min_tokens} tokens, {step.backend} rounds the weights of {layers} to FP8, "
        "an error of about 1.5%; activations='auto' keeps them exact"
        for step in choice.steps
        if step.rounds_weights
    ]
    return dataclasses.replace(choice, hints=tuple(hints))
