"""gpt-oss's method, under which only the routed experts are quantized."""

from collections.abc import Sequence

from fp4pass.loading.schemes import Declaration, Fields, Kind, Scheme


def parse(fields: Fields) -> Declaration:
    skipped = fields.patterns("modules_to_not_convert")

    def find(names: Sequence[str], kind: Kind) -> Scheme | None:
        return Scheme("mxfp4") if kind == "experts" and not skipped.find(names) else None

    return Declaration("mxfp4", find)
