"""Fine-grained FP8, as DeepSeek, Qwen and Mistral publish it and transformers writes it."""

from collections.abc import Sequence

import torch

from fp4pass.kernels.errors import Error
from fp4pass.loading.schemes import Declaration, Fields, Kind, Scheme, Tensors, Unsupported


def parse(fields: Fields, root: Fields) -> Declaration:
    """`root` is the whole of config.json, where `expert_dtype` is."""
    method, dense = fields.word("quant_method"), _scheme(fields)
    expert_dtype = root.word("expert_dtype", root.child("text_config").word("expert_dtype", "fp8"))
    if expert_dtype not in ("fp8", "fp4"):
        raise Unsupported(f"{method} with expert_dtype {expert_dtype!r:.80} is not supported")
    # The input of FP4 experts is E4M3 with a power of two for each 128 channels. MXFP8 has one for
    # each 32, so it rounds to the same values but for those that would underflow.
    experts = Scheme("mxfp4", "mxfp8") if expert_dtype == "fp4" else dense
    skipped = fields.patterns("modules_to_not_convert", "ignored_layers")

    def find(names: Sequence[str], kind: Kind) -> Scheme | None:
        # The output head is left alone under this method, whether or not the list says so.
        if kind == "head" or skipped.find(names):
            return None
        return experts if kind == "experts" else dense

    return Declaration(method, find, _with_unsigned_codes if expert_dtype == "fp4" else dict)


def _scheme(fields: Fields) -> Scheme:
    method = fields.word("quant_method")
    if (element := fields.word("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        raise Unsupported(f"{method} with fmt {element!r:.80} is not supported; it must be e4m3")
    activations = fields.word("activation_scheme", "dynamic")
    block = fields.get("weight_block_size", [1, 32] if method == "mxfp8" else [])
    if activations not in ("dynamic", "static"):
        raise Error(f"activation_scheme must be dynamic or static, not {activations!r:.80}")
    if block == [128, 128]:
        rounded = fields.word("scale_fmt") == "ue8m0"
        scheme = Scheme("fp8_block", "fp8_group_ue8m0" if rounded else "fp8_group")
    elif block == [1, 32]:
        scheme = Scheme("mxfp8", "mxfp8")
    elif not block:
        scheme = Scheme("fp8_tensor", "fp8_token")
    else:
        raise Unsupported(
            f"{method} with weight_block_size {block!r:.80} is not supported; "
            "it must be [128, 128] or [1, 32]"
        )
    if activations == "static":
        return Scheme(scheme.format, "fp8_tensor", static=True)
    return scheme


def _with_unsigned_codes(tensors: Tensors) -> Tensors:
    """These checkpoints keep pairs of FP4 codes in int8."""
    return {
        name: tensor.viewed(tensor.shape, torch.uint8) if tensor.dtype == torch.int8 else tensor
        for name, tensor in tensors.items()
    }
