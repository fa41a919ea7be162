"""What fp4pass writes for a diffusers model: each packed layer's state, and its scheme by name."""

from fp4pass.loading.schemes import Declaration, Fields, Scheme
from fp4pass.lowering.formats import format_named


def parse(fields: Fields) -> Declaration:
    schemes = {
        name: Scheme(
            format_named(layer.word("format")).name,
            layer.word("input_scheme", "16bit"),
            layer.get("static", False),
        )
        for name, layer in fields.children("layers").items()
    }
    return Declaration("fp4pass", lambda names, kind: schemes.get(names[0]))
