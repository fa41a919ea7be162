"""FBGEMM's FP8, with a scale for each output channel, as Meta publishes it."""

from collections.abc import Sequence

from fp4pass.loading.schemes import Declaration, Fields, Kind, Scheme


def parse(fields: Fields) -> Declaration:
    skipped = fields.patterns("modules_to_not_convert")

    def find(names: Sequence[str], kind: Kind) -> Scheme | None:
        # FBGEMM bounds each token's scale by `activation_scale_ub`, lest an outlier make the rest
        # underflow. No input scheme has such a bound, so the activations keep their 16 bits.
        return None if kind == "head" or skipped.find(names) else Scheme("fp8_channel")

    return Declaration("fbgemm_fp8", find)
