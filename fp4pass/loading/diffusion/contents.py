"""A checkpoint's tensors, as quantized weights and plain ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fp4pass.kernels.errors import Error
from fp4pass.loading import grouping, sources
from fp4pass.loading.diffusion import byte_orders
from fp4pass.loading.grouping import Leaves
from fp4pass.loading.schemes import Scheme, Tensors
from fp4pass.loading.stored import InFile, Stored

# ModelOpt adds this to a file's header when it pads, tiles or marks what it has exported. It does
# not note which of those it did.
MODELOPT_HEADER = "quantization_config"


@dataclass(frozen=True)
class Weight:
    """A quantized weight without its bias: stored matrices, and which of their rows it takes."""

    parts: Sequence[Leaves]
    scheme: Scheme | None
    rows: Tensor | None = None  # None is all of a single part


@dataclass(frozen=True)
class Contents:
    """Both kinds are under the names that a 16-bit checkpoint would give them."""

    weights: Mapping[str, Weight]
    plain: Mapping[str, Stored]
    unused: Sequence[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Leaving out a part of a quantized layer, such as a low-rank branch, would change it."""
        layers = tuple(k.removesuffix("weight") for k in self.weights if k.endswith(".weight"))
        for name in self.plain:
            if name.startswith(layers) and name.removesuffix("bias") not in layers:
                raise Error(f"{name} is in a quantized layer, but belongs to no supported scheme")

    def names(self) -> set[str]:
        return {*self.weights, *self.plain}


def header_of(tensors: Tensors) -> Mapping[str, str]:
    files = (tensor.metadata for tensor in tensors.values() if isinstance(tensor, InFile))
    return next(files, {})


def sort(
    tensors: Tensors,
    scheme: Callable[[str], Scheme | None],
    byte_order: Callable[[str, Leaves], str | None],
) -> Contents:
    """`scheme` and `byte_order` give what is known of a layer, by its name."""
    weights, taken = {}, set()
    for key, with_bias in grouping.weights(tensors).items():
        layer = key.removesuffix(".weight")
        leaves = {leaf: tensor for leaf, tensor in with_bias.items() if leaf != "bias"}
        with sources.naming(sources.path(leaves)):
            ordered = byte_orders.reordered(leaves, byte_order(layer, leaves))
        weights[key] = Weight([ordered], scheme(layer))
        taken |= {tensor.name for tensor in leaves.values()}
    plain = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.name not in taken and not _is_left_from_calibration(name, tensors)
    }
    return Contents(weights, plain)


def _is_left_from_calibration(name: str, tensors: Tensors) -> bool:
    return grouping.is_stray_input_scale(name, tensors) or name.endswith("_quantizer._amax")
