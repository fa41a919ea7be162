"""`quantize`: round a model's linear layers and experts to a packed format, in place."""

import itertools
import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from torch import nn

from fp4pass import torch_private
from fp4pass.integrations.peft import adapted
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import Format
from fp4pass.loading import bypasses, experts, layers
from fp4pass.loading.patterns import Patterns
from fp4pass.lowering.formats import check_width
from fp4pass.modules import QuantExperts
from fp4pass.parallel import collectives
from fp4pass.saving import joined
from fp4pass.weights.rounding import Rounder

log = logging.getLogger("fp4pass")

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model, format: str, ignore: Iterable[str] = (), *, rounding: str = "nearest"
) -> Model:
    """Round each linear layer and block of experts, in place, and return the model.

    With `rounding="search"`, each block takes the scale with the least squared error.
    Activations stay as they are. `ignore` holds names of layers or of their parents, with shell
    wildcards or as `re:` and a regular expression. Routers and a head that is tied to the
    embeddings are left alone; so is a layer that cannot be packed, with a warning that says why.
    If this raises, the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"quantize takes an nn.Module, not {type(model).__name__}")
    if layers.is_layer(model):
        raise Error("a layer cannot be replaced in place by itself; wrap it in nn.Sequential")
    rounder, names = Rounder(format, rounding), names_of(model)
    packed: dict[nn.Module, layers.Packed] = {}
    with collectives.lifted(model):
        for group in joined_groups(select(model, names, rounder.format, ignore), names):
            packed |= zip(group.values(), rounder.pack(group).values(), strict=True)
        for module, replacement in packed.items():
            for name in names[module]:
                model.set_submodule(name, replacement)
    if "transformers" in sys.modules:
        from fp4pass.integrations import linear_attention
        from fp4pass.loading import quantizer

        quantizer.adopt(model)
        linear_attention.bind(model)
    return model


def names_of(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each module's names. A shared module has several."""
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return names


def joined_groups(
    modules: Iterable[nn.Module], names: Mapping[nn.Module, list[str]]
) -> list[dict[str, nn.Module]]:
    """The modules by name, in groups that a serving engine runs as one matmul."""
    by_name = {names[module][0]: module for module in modules}
    return [{name: by_name[name] for name in group} for group in joined.groups(by_name)]


def select(
    model: nn.Module, names: Mapping[nn.Module, list[str]], format: Format, ignore: Iterable[str]
) -> list[nn.Module]:
    """The layers to quantize. It warns of those that cannot be, and reads no weight."""
    ignored = _ignored(names, ignore)
    inside_packed = {m for p in names if isinstance(p, QuantExperts) for m in p.modules()}
    candidates = [
        m for m in names if layers.is_layer(m) and m not in ignored and m not in inside_packed
    ]
    refused: dict[str, list[str]] = defaultdict(list)
    chosen = []
    for module in candidates:
        if reason := _refusal(model, module, names[module], format):
            refused[reason].append(names[module][0])
        elif not _is_router(model, module, names[module][0]):
            chosen.append(module)
    # Packing one user of a shared weight would add a copy, and the two would differ.
    kept = {id(p) for m in names.keys() - set(chosen) for p in m.parameters(recurse=False)}
    chosen = [m for m in chosen if id(getattr(m, "weight", None)) not in kept]

    notes = [
        f"{first}{f' and {len(rest)} more' if rest else ''}: {reason}"
        for reason, (first, *rest) in refused.items()
    ]
    if not chosen:
        why = "; ".join(notes) or "every linear layer is ignored, tied or already quantized"
        raise Error(f"there is nothing to quantize to {format.name} ({why})")
    for note in notes:
        log.warning("fp4pass: not quantizing %s", note)
    return chosen


def _ignored(names: Mapping[nn.Module, list[str]], ignore: Iterable[str] | None) -> set[nn.Module]:
    if ignore is not None and not isinstance(ignore, Iterable):
        raise Error(f"ignore must be a list of names, not {ignore!r}")
    ignored: set[nn.Module] = set()
    for entry in [ignore] if isinstance(ignore, str) else ignore or ():
        pattern = Patterns([entry])
        if not (matches := [module for module in names if pattern.find(names[module])]):
            raise Error(f"{entry!r} in ignore matches no module of the model")
        ignored.update(inner for module in matches for inner in module.modules())
    return ignored


def _is_router(model: nn.Module, module: nn.Module, name: str) -> bool:
    """Whether this is an MoE router, or the gate of a shared expert.

    That is a layer beside some experts, or inside a sibling named `router` or `gate`, with one
    output for each expert or a single output.
    """
    parts = name.split(".")
    for depth in (1, 2)[: len(parts)]:
        block = model.get_submodule(".".join(parts[:-depth]))
        for sibling_name, sibling in block.named_children():
            if experts.is_experts(sibling):
                count = collectives.whole_size(sibling) or len(experts.weights(sibling)["down"])
            elif isinstance(sibling, nn.ModuleList) and sibling_name == "experts":
                count = len(sibling)
            else:
                continue
            named_so = depth == 1 or parts[-2] in ("router", "gate")
            if named_so and getattr(module, "out_features", None) in (count, 1):
                return True
    return False


def _refusal(
    model: nn.Module, module: nn.Module, names: Sequence[str], format: Format
) -> str | None:
    if reason := layers.refusal(module) or adapted.refusal(model, names[0]):
        return reason
    if torch_private.has_hooks(module) or "forward" in vars(module):
        return "it has hooks, which its replacement would lose"
    own = dict(module.named_parameters(recurse=False))
    if not experts.is_experts(module) and type(own.get("weight")) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if any(p.numel() == 0 or not p.is_floating_point() or p.itemsize < 2 for p in own.values()):
        return "its weight is empty, or not a float of 16 bits or more"
    for name, parameter in itertools.product(names, own.keys() - {"bias"}):
        for reader, _ in bypasses.weight_uses(model, name, parameter):
            return f"{reader} reads its weight directly"
    for slot in layers.slots(module).values():
        try:
            check_width(format, slot.shape[-1])
        except Error as error:
            return str(error)
    return None
