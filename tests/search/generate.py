"""The program of a seed: a pattern or two, and then mutations that eager mode can still run."""

import random

from tests.search.draft import Draft
from tests.search.editor import Editor, observe
from tests.search.mutations import MUTATIONS
from tests.search.patterns import NARROW, PATTERNS, add_pattern

ATTEMPTS = 6  # at each mutation


def generate(seed):
    """None if eager mode cannot run its patterns, as when their library is not installed."""
    rng = random.Random(seed)
    program = _compose(rng)
    try:
        sites = observe(program)
    except Exception:
        return None
    for mutation in rng.choices(list(MUTATIONS), MUTATIONS.values(), k=rng.choice([1, 2, 2, 3, 4])):
        for _ in range(ATTEMPTS):
            editor = Editor(rng, program, sites, mutation.__name__)
            try:
                mutation(editor)
                if editor.program != program:
                    program, sites = editor.program, observe(editor.program)
                    break
            except Exception:
                continue
    if not any(line.reads("n") for line in program.inputs):
        del program.sizes[2:]
    return program


def _compose(rng):
    patterns = rng.choices(list(PATTERNS), PATTERNS.values(), k=2 if rng.random() < 0.08 else 1)
    traced = rng.choice([3, 3, 3, 5])
    d = Draft(
        rng,
        dtype=rng.choice(["torch.float32", "torch.float16", "torch.bfloat16"]),
        width=32 if NARROW.intersection(patterns) else rng.choices([32, 64, 256], [65, 31, 4])[0],
        tokens=rng.choices([traced, "n", 1, 17], [83, 7, 8, 2])[0],
    )
    d.program.sizes = [traced, 9, 2]
    d.program.options["fusions"] = "all"
    if d.maybe(0.6):
        d.program.options["allowed_backends"] = ["reference"]
    x = d.argument("x", d.random(d.tokens, d.width))
    for pattern in patterns:
        x = add_pattern(d, pattern, x)
    d.program.outputs.append(x)
    return d.program
