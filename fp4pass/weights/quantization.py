"""`quantize`: round a model's linear layers and experts to a packed format, in place."""

import itertools
import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from fp4pass import torch_private
from fp4pass.kernels import codec
from fp4pass.kernels.errors import Error
from fp4pass.kernels.operands import NVFP4, Format
from fp4pass.loading import bypasses, experts, layers
from fp4pass.loading.layouts import Projection
from fp4pass.loading.patterns import Patterns
from fp4pass.lowering.formats import QuantWeight, check_width, format_named
from fp4pass.modules import QuantExperts
from fp4pass.parallel import collectives

log = logging.getLogger("fp4pass")

Model = TypeVar("Model", bound=nn.Module)
_CHUNK = 1 << 24  # elements rounded at a time, which bounds the float32 temporaries


def quantize(model: Model, format: str, ignore: Iterable[str] = ()) -> Model:
    """Round each linear layer and block of experts to nearest, in place, and return the model.

    Activations stay as they are. `ignore` holds names of layers or of their parents, with shell
    wildcards or as `re:` and a regular expression. Routers and a head that is tied to the
    embeddings are left alone; so is a layer that cannot be packed, with a warning that says why.
    If this raises, the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"quantize takes an nn.Module, not {type(model).__name__}")
    if layers.is_layer(model):
        raise Error("a layer cannot be replaced in place by itself; wrap it in nn.Sequential")
    spec = format_named(format)
    names: dict[nn.Module, list[str]] = defaultdict(list)  # a shared module has several
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)

    rounded: dict[int, QuantWeight] = {}  # so that a shared weight stays shared
    packed = {}
    with collectives.lifted(model):
        for module in _select(model, names, spec, ignore):
            with layers.naming(names[module][0]):
                packed[module] = _pack(module, spec, rounded)
        for module, replacement in packed.items():
            for name in names[module]:
                model.set_submodule(name, replacement)
    if "transformers" in sys.modules:
        from fp4pass.integrations import linear_attention
        from fp4pass.loading import quantizer

        quantizer.adopt(model)
        linear_attention.bind(model)
    return model


def _select(
    model: nn.Module, names: Mapping[nn.Module, list[str]], format: Format, ignore: Iterable[str]
) -> list[nn.Module]:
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
    for depth in (1, 2):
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
    if reason := layers.refusal(module):
        return reason
    if torch_private.has_hooks(module) or "forward" in vars(module):
        return "it has hooks, which its replacement would lose"
    own = dict(module.named_parameters(recurse=False))
    if isinstance(module, nn.Linear) and type(own.get("weight")) is not nn.Parameter:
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


def _pack(module: nn.Module, format: Format, rounded: dict[int, QuantWeight]) -> layers.Packed:
    if isinstance(module, nn.Linear):
        if id(module.weight) not in rounded:
            parts = _round(module.weight.detach(), format)
            rounded[id(module.weight)] = QuantWeight(parts[0], parts[1], format.name, *parts[2:])
        return layers.pack(module, {"": Projection(rounded[id(module.weight)], module.bias)})
    projections = {}
    biases = {role: bias.contiguous() for role, bias in experts.biases(module).items()}
    for role, stack in experts.weights(module).items():
        each = [_round(weight, format) for weight in stack]
        data, scale, *rest = (torch.stack(parts) for parts in zip(*each, strict=True))
        weight = QuantWeight(data, scale, format.name, *rest)
        projections[role] = Projection(weight, biases.get(role))
    return layers.pack(module, projections)


def _round(weight: Tensor, format: Format) -> tuple[Tensor, ...]:
    """The data and scales of an [N, K] weight, and its global scale if the format has one."""
    low, high = torch.aminmax(weight)
    largest = torch.maximum(-low, high).float()
    if not weight.is_meta and not largest.isfinite():
        raise Error("the weight holds NaN or infinity")
    if format.block_n is None:
        whole = codec.quantize(weight.float(), format)
        return whole.data, whole.scale
    factor = []
    if format == NVFP4:
        fitted = codec.divide(largest, codec.E2M1_MAX * codec.E4M3_MAX)
        factor = [torch.where(largest > 0, fitted, 1)]
    rows = max(1, _CHUNK // weight.shape[1] // format.block_n) * format.block_n
    chunks = [
        codec.quantize(part.float().contiguous(), format, *factor) for part in weight.split(rows)
    ]
    return torch.cat([c.data for c in chunks]), torch.cat([c.scale for c in chunks]), *factor
