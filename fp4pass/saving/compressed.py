"""Packed layers as compressed-tensors stores them: their tensors, and the `quantization_config`."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp4pass.kernels.errors import Error
from fp4pass.lowering.formats import FORMATS
from fp4pass.modules import QuantExperts, QuantLinear
from fp4pass.saving import joined
from fp4pass.saving.names import Names
from fp4pass.state import PackedWeight

log = logging.getLogger("fp4pass")


def _args(bits: int, strategy: str, **more: Any) -> dict[str, Any]:
    return {"num_bits": bits, "type": "float", "symmetric": True, "strategy": strategy, **more}


# Of a format or an input scheme.
_ARGS = {
    "nvfp4": _args(4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn"),
    "mxfp4": _args(4, "group", group_size=32, scale_dtype="torch.uint8"),
    "mxfp8": _args(8, "group", group_size=32, scale_dtype="torch.uint8"),
    "fp8_tensor": _args(8, "tensor"),
    "fp8_channel": _args(8, "channel"),
    "fp8_block": _args(8, "block", block_structure=[128, 128]),
    "fp8_token": _args(8, "token"),
    "fp8_group": _args(8, "group", group_size=128),
}
_COMPRESSORS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
# Input schemes that round their scales in a way that the config cannot say.
_CLOSEST = {
    "fp8_group_ue8m0": "fp8_group",
    "mxfp8_floor": "mxfp8",
    "mxfp4_ceil": "mxfp4",
    "mxfp4_floor": "mxfp4",
}
_EXPERTS_IN_TRANSFORMERS = ("mxfp4", "fp8_tensor", "fp8_channel")  # the formats that it decodes


class _Scheme(NamedTuple):
    format: str
    inputs: str
    static: bool  # the input has a stored scale

    def group(self, targets: list[str]) -> dict[str, Any]:
        dynamic = "local" if self.inputs == "nvfp4" else not self.static
        inputs = None if self.inputs == "16bit" else {**_ARGS[self.inputs], "dynamic": dynamic}
        return {
            "targets": targets,
            "format": _COMPRESSORS.get(self.format, "float-quantized"),
            "weights": {**_ARGS[self.format], "dynamic": False},
            "input_activations": inputs,
        }


class Encoder:
    """Encodes the layers of one checkpoint, and then gives its config and its warnings.

    `model` has the original modules, and needs no weights. A layer has a `name` in the model and
    a `path` on disk. transformers matches the config against the one, and vLLM against the other.
    """

    def __init__(self, model: Any) -> None:
        self.names = Names(model)
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._head = model.get_output_embeddings()
        self._schemes: dict[str, _Scheme] = {}
        self._paths: dict[str, str] = {}
        self._global_scales: dict[str, Tensor] = {}
        self._notes: dict[str, dict[str, None]] = defaultdict(dict)  # the layers of each

    def encode(
        self, name: str, path: str, layer: QuantLinear | QuantExperts, state: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """The tensors on disk of a layer whose `state_dict` is `state`."""
        self._check_place(name, layer)
        self._paths[name] = path
        for prefix, holder in layer.holders().items():
            scheme = self._schemes[name] = self._scheme(name, holder)
            own = {k.removeprefix(prefix): t for k, t in state.items() if k.startswith(prefix)}
            tensors = self._tensors(name, scheme, own)
            if "weight_global_scale" in tensors:
                self._global_scales[f"{name}.{prefix}".rstrip(".")] = tensors["weight_global_scale"]
            if isinstance(layer, QuantLinear):
                yield from ((f"{path}.{key}", tensor) for key, tensor in tensors.items())
                continue
            leaf = self.names.projections(name)[prefix.rstrip(".")]
            for key, stack in tensors.items():
                yield from ((f"{path}.{e}.{leaf}.{key}", tensor) for e, tensor in enumerate(stack))

    def config(self, plain: Mapping[str, int]) -> dict[str, Any]:
        """The `quantization_config`. `plain` has the number of axes of each other stored tensor."""
        layers = defaultdict(list)
        for name, scheme in self._schemes.items():
            layers[scheme].append(name)
        groups: list[dict[str, Any]] = []
        for scheme, names in sorted(layers.items(), key=lambda item: -len(item[1])):
            if groups:
                groups.append(scheme.group(self._targets(names)))
            else:  # to vLLM, the head is no Linear
                heads = [name for name in names if self._modules[name] is self._head]
                groups.append(scheme.group([*self._targets(heads), "Linear"]))
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": self._ignored(plain),
        }

    def warn(self) -> None:
        """Say what the files do not hold exactly, and what other programs would misread."""
        for group in joined.groups(self._global_scales):
            first, *rest = (self._global_scales[name].cpu() for name in group)
            if any(not torch.equal(first, other) for other in rest):
                self._note(
                    group[0],
                    "vLLM would give wrong results, as it joins the layer to others whose global "
                    "scale differs. fp4pass.quantize gives them the same one",
                )
        blocks = [name for name, module in self._modules.items() if _is_experts(module)]
        formats = [self._schemes[name].format for name in blocks if name in self._schemes]
        for name in blocks:
            if reason := self._misread(name, formats):
                self._note(name, f"{reason}; load the checkpoint with fp4pass.load")
        for note, (first_name, *others) in self._notes.items():
            more = f" and {len(others)} more" if others else ""
            log.warning("fp4pass: saved %s%s, but %s", first_name, more, note)

    def _misread(self, experts: str, formats: list[str]) -> str | None:
        """Why transformers' own reader cannot load a block. `formats` are those of all blocks."""
        each = self.names.has_each_expert(experts)
        if experts not in self._schemes:
            has_fp4 = any(FORMATS[scheme.format].bits == 4 for scheme in self._schemes.values())
            if each and has_fp4:
                return "transformers may skip unquantized experts in an FP4 checkpoint"
        elif not each:
            return "transformers reads this model's experts only as stacks, and would skip them"
        elif len(set(formats)) > 1:
            return "transformers reads all experts in one format"
        elif formats[0] not in _EXPERTS_IN_TRANSFORMERS:
            return f"transformers misreads {formats[0]} experts"
        return None

    def _note(self, name: str, note: str) -> None:
        self._notes[note][name] = None

    def _check_place(self, name: str, layer: QuantLinear | QuantExperts) -> None:
        original = self._modules.get(name)
        if original is None:
            raise Error(
                f"cannot save {name}: the model's config describes no such layer. "
                "It is inside an adapter, or a wrapper such as torch.compile's"
            )
        if isinstance(layer, QuantExperts):
            fits = _is_experts(original)
        else:
            shape = layer.out_features, layer.in_features
            fits = isinstance(original, nn.Linear) and original.weight.shape == shape
        if not fits:
            raise Error(
                f"cannot save {name}: compressed-tensors cannot load it into the "
                f"{type(original).__name__} that the model's config describes"
            )

    def _scheme(self, name: str, holder: PackedWeight) -> _Scheme:
        inputs, has_scale = holder.input_scheme, holder.input_scale is not None
        if inputs == "nvfp4" and not has_scale:
            self._note(name, "with 16-bit activations, as NVFP4 ones need a stored input scale")
            inputs = "16bit"
        elif inputs in _CLOSEST:
            self._note(name, f"with {_CLOSEST[inputs]} activations, as the format has no {inputs}")
            inputs = _CLOSEST[inputs]
        return _Scheme(holder.format, inputs, has_scale and inputs in ("nvfp4", "fp8_tensor"))

    def _tensors(self, name: str, scheme: _Scheme, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """One projection's tensors under their names on disk, with any leading E."""
        data, scale, factor = own["weight"], own["weight_scale"], own.get("weight_scale_2")
        experts, format = data.shape[:-2], FORMATS[scheme.format]
        tensors = {
            "weight_packed" if format.bits == 4 else "weight": data,
            "weight_scale": scale if format.block_k else scale[..., None],
        }
        if scheme.format == "nvfp4":
            rows = (torch.ones(experts) if factor is None else factor).reshape(*experts, -1)
            if (rows != rows[..., :1]).any() or (rows <= 0).any():
                raise Error(
                    f"cannot save {name}: compressed-tensors holds one positive global scale for "
                    "a weight, and this has one for each row, or one that is not positive"
                )
            tensors["weight_global_scale"] = self._reciprocal(name, rows[..., :1])
        elif factor is not None and (factor != 1).any():
            raise Error(
                f"cannot save {name}: compressed-tensors holds a global scale only for nvfp4, "
                f"and this is {scheme.format}"
            )
        if scheme.static and scheme.inputs == "nvfp4":
            tensors["input_global_scale"] = self._reciprocal(name, own["input_scale"][..., None])
        elif scheme.static:
            tensors["input_scale"] = own["input_scale"][..., None]
        return tensors | ({"bias": own["bias"]} if "bias" in own else {})

    def _reciprocal(self, name: str, factor: Tensor) -> Tensor:
        divisor = factor.reciprocal()
        if not divisor.isfinite().all():
            raise Error(f"cannot save {name}: a global scale is too small to store as a divisor")
        if not torch.equal(divisor.reciprocal(), factor):
            self._note(name, "a global scale changes in its last bit, as it is stored as a divisor")
        return divisor

    def _targets(self, names: list[str]) -> list[str]:
        """The entries of a list in the config that match these layers."""
        entries = []
        for name in names:
            for spelling in (self._paths.get(name, name), name):
                is_block = _is_experts(self._modules[name])
                entries.append(_all_under(spelling) if is_block else spelling)
        return list(dict.fromkeys(entries))

    def _ignored(self, plain: Mapping[str, int]) -> list[str]:
        """Whatever some program may take for a Linear, such as a router or one plain expert."""
        paths = self._paths.values()
        parents = {path.rsplit(".", depth)[0] for path in paths for depth in (0, 2)}
        entries = []
        for key, axes in plain.items():
            block = re.match(r"(.*\bexperts)\.", key)
            if block and block[1] not in parents:  # none of its experts is packed
                entries.append(_all_under(block[1]))
            elif axes == 2 and key.endswith(".weight"):
                entries.append(key.removesuffix(".weight"))
        left = [
            name
            for name, module in self._modules.items()
            if name not in self._schemes and (isinstance(module, nn.Linear) or _is_experts(module))
        ]
        return list(dict.fromkeys([*entries, *self._targets(left)]))


def _all_under(path: str) -> str:
    return rf"re:{re.escape(path)}\..*"


def _is_experts(module: nn.Module) -> bool:
    """Whether this is one of transformers' blocks of stacked experts."""
    stack = getattr(module, "down_proj", None)
    return isinstance(stack, Tensor) and stack.dim() == 3
