"""compressed-tensors, which llmcompressor writes."""

from collections.abc import Mapping, Sequence
from typing import Any

from fp4pass.kernels.errors import Error
from fp4pass.loading.patterns import Patterns
from fp4pass.loading.schemes import Declaration, Entries, Fields, Kind, Scheme, Unsupported

# By bits, strategy and block.
_WEIGHTS = {
    (4, "tensor_group", "16"): "nvfp4",
    (4, "group", "32"): "mxfp4",
    (8, "group", "32"): "mxfp8",
    (8, "tensor", ""): "fp8_tensor",
    (8, "channel", ""): "fp8_channel",
    (8, "block", "128x128"): "fp8_block",
}
_INPUTS = {
    (4, "tensor_group", "16"): "nvfp4",
    (4, "group", "32"): "mxfp4",
    (8, "group", "32"): "mxfp8",
    (8, "tensor", ""): "fp8_tensor",
    (8, "token", ""): "fp8_token",
    (8, "group", "128"): "fp8_group",
}
_FOLDED = ("weight_input", "weight_output")  # transforms there are part of the stored weights


def parse(fields: Fields) -> Declaration:
    _check_transforms(fields.child("transform_config"))
    if (sparsity := fields.child("sparsity_config").word("format", "dense")) != "dense":
        raise Unsupported(f"a sparsity_config of format {sparsity!r:.80} is not supported")
    groups = fields.children("config_groups")
    if not groups and "kv_cache_scheme" not in fields.values:
        raise Error("the compressed-tensors config has no config_groups")
    schemes = Entries(groups, _group_scheme)
    group_of = {
        str(target): name
        for name, group in groups.items()
        for target in group.get("targets", list[Any]())
    }
    # As in that library: a name beats a pattern, which beats a class; patterns go alphabetically.
    targets = Patterns(sorted(group_of), exact=True)
    ignored = fields.patterns("ignore", exact=True)

    def find(names: Sequence[str], kind: Kind) -> Scheme | None:
        if ignored.find(names):
            return None
        return schemes.get(group_of.get(targets.find(names) or "Linear"))

    return Declaration("compressed-tensors", find)


def _check_transforms(config: Fields) -> None:
    if config.values and "config_groups" not in config.values:
        raise Error("the transform_config has no config_groups")
    for group in config.children("config_groups").values():
        for use in group.get("apply", list[Any]()):
            if (location := Fields(use, group.where).word("location")) not in _FOLDED:
                raise Unsupported(
                    f"the transform_config has a transform at {location!r:.80}, which would have "
                    f"to run at inference; only {' and '.join(_FOLDED)} are supported"
                )


def _group_scheme(group: Fields) -> Scheme:
    format = _look_up(group.child("weights"), _WEIGHTS)
    inputs = group.child("input_activations")
    if not inputs.values:
        return Scheme(format)
    input_scheme = _look_up(inputs, _INPUTS)
    dynamic = str(inputs.values.get("dynamic")).lower() == "true"  # "local" keeps a global scale
    return Scheme(format, input_scheme, input_scheme in ("nvfp4", "fp8_tensor") and not dynamic)


def _look_up(fields: Fields, table: Mapping[tuple[int, str, str], str]) -> str:
    kind, bits, strategy = fields.word("type"), fields.get("num_bits", 0), fields.word("strategy")
    block = ""
    if strategy == "block":
        sizes = fields.values.get("block_structure")
        block = "x".join(map(str, sizes)) if isinstance(sizes, list) else str(sizes)
    elif strategy.endswith("group"):
        block = str(fields.get("group_size", 0))
    symmetric = fields.get("symmetric", True)
    if kind != "float" or not symmetric or (bits, strategy, block) not in table:
        scheme = f"{'' if symmetric else 'asymmetric '}{kind}{bits} per {strategy} {block}".strip()
        raise Unsupported(
            f"{fields.where} are {scheme!r:.80}, which is not supported; "
            f"fp4pass reads {', '.join(table.values())}"
        )
    return table[bits, strategy, block]
