"""Random weights in the six formats, and the ways that plain torch code dequantizes them."""

from typing import NamedTuple

E4M3 = "torch.float8_e4m3fn"
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
BLOCKS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}
FP4 = ("nvfp4", "mxfp4")

DECODERS = (
    "torch.tensor({values})[{code}.long()]",
    "{table}[{code}.long()]",
    "{table}[{code}.int()]",
    "F.embedding({code}.long(), {table}[:, None]).squeeze(-1)",
)
LONG_DECODERS = (
    "m = {table}[({code} & 7).long()]; torch.where({code} >= 8, -m, m)",
    "c = {code}.short(); ((c & 8) << 12 | (c & 7) << 9).view(torch.float16).float() * 16384.0",
    "e = ({code} >> 1 & 3).float(); m = ({code} & 1).float();"
    "torch.where(e == 0, m / 2, (1 + m / 2) * 2 ** (e - 1)) * (1 - 2 * ({code} >> 3).float())",
)
UNPACKERS = (
    "torch.stack(({0} & 15, {0} >> 4), -1).flatten(-2)",
    "torch.stack(({0} % 16, {0} // 16), -1).flatten(-2)",
    "torch.stack(({0} >> 4, {0} & 15), -1).flatten(-2)",
    "({0}[..., None] >> torch.arange(0, 8, 4) & 15).flatten(-2)",
    "out = {0}.new_empty(*{0}.shape[:-1], {k}); out[..., 0::2] = {0} & 15;"
    "out[..., 1::2] = {0} >> 4; out",
)
SCALERS = (
    "{codes} * {scale}.repeat_interleave({block}, -1)",
    "({codes}.unflatten(-1, (-1, {block})) * {scale}[..., None]).flatten(-2)",
    "{codes}.view(-1, {block}).mul_({scale}.reshape(-1, 1)); {codes}",
    "{codes} * {scale}[..., torch.arange({k}) // {block}]",
)


class Stored(NamedTuple):
    """Expressions for a weight's tensors. Its values are about K^-0.5."""

    data: str
    scale: str
    factor: str | None


def pick_format(d):
    """Formats with short dequantizers come more often, since they trace faster."""
    if d.width > 128 and d.maybe(0.8):
        return "fp8_block"
    return d.pick(*["fp8_tensor"] * 4, *["fp8_channel"] * 2, *["nvfp4"] * 2, "mxfp4", "mxfp8")


def stored(format, shape):
    *experts, n, k = shape
    if format in FP4:
        data = f"torch.randint(256, {(*experts, n, k // 2)}, dtype=torch.uint8)"
    else:
        data = f"torch.randn({shape}).to({E4M3})"
    if format not in BLOCKS:
        axes = {"fp8_tensor": (), "fp8_channel": (n,), "fp8_block": (n // 128, k // 128)}[format]
        return Stored(data, f"(torch.rand({(*experts, *axes)}) + 1) / 8", None)
    blocks = (*experts, n, k // BLOCKS[format])
    if format == "nvfp4":
        factor = f"(torch.rand({tuple(experts)}) + 1) / 32"
        return Stored(data, f"(torch.rand({blocks}) + 0.5).to({E4M3})", factor)
    return Stored(data, f"torch.randint(122, 125, {blocks}, dtype=torch.uint8)", None)


def quant_weight(format, shape, extra=""):
    data, scale, factor = stored(format, shape)
    return f"fp4pass.QuantWeight({data}, {scale}, {format!r}, {factor}{extra})"


def dequantized(d, format, shape, ids=None):
    """The float32 weight short of its global scale, and that scale if it has one.

    `ids` gathers experts before they are dequantized.
    """
    parts = stored(format, shape)
    data, scale, factor = (part and d.buffer(name, part) for name, part in parts._asdict().items())
    if ids:
        data, scale, factor = (part and d.let(f"{part}[{ids}]") for part in (data, scale, factor))
    codes = _fp4_values(d, data, shape[-1]) if format in FP4 else d.let(f"{data}.float()")
    if format == "fp8_tensor":
        return codes, scale
    if format == "fp8_channel":
        return d.let(f"{codes} * {scale}[..., None]"), None
    if format == "fp8_block":
        scale = f"{scale}.repeat_interleave(128, -2).repeat_interleave(128, -1)"
        return d.let(f"{codes} * {scale}"), None
    scale = d.let(f"{scale}.float()" if factor else f"torch.exp2({scale}.float() - 127)")
    scaler = d.pick(*SCALERS)
    return d.let(scaler.format(codes=codes, scale=scale, block=BLOCKS[format], k=shape[-1])), factor


def _fp4_values(d, data, k):
    code = d.let(d.pick(*UNPACKERS).format(data, k=k))
    decoder = d.pick(*(LONG_DECODERS if d.maybe(0.12) else DECODERS))
    table = "{table}" in decoder and d.buffer("table", f"torch.tensor({E2M1})")
    return d.let(decoder.format(code=code, table=table, values=E2M1))
