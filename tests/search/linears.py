"""One quantized linear from each source. Each function takes its input's name."""

from tests.search import weights
from tests.search.weights import E4M3

PRODUCTS = (
    "F.linear({x}, {w})",
    "F.linear({x}, {w}, {bias})",
    "F.linear({x}[None], {w})[0]",
    "{x} @ {w}.T",
    "torch.mm({x}, {w}.t()) + {bias}",
    "torch.matmul({w}, {x}.mT).mT",
    "torch.addmm({bias}, {x}, {w}.t())",
    "torch.einsum('tk,nk->tn', {x}, {w})",
)
SCHEMES = {"fp8_tensor": "fp8_tensor", "fp8_channel": "fp8_token", "fp8_block": "fp8_group"}
INPUT_SCALE = "torch.tensor(0.021)"
QUANTIZERS = {  # each gives the input in float and its scale
    "static": "{scale}; ({x} / {scale}).clamp(-448, 448)",
    "tensor": "{x}.abs().max().float().clamp(min=1e-12) / 448; {x}.float() / {scale}",
    "token": "{x}.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / 448;"
    "({x} / {scale}).clamp(-448, 448)",
    "group": "{x}.float().view(-1, 2, 128).abs().amax(2).clamp(min=1e-4) / 448;"
    "({x}.float().view(-1, 2, 128) / {scale}[..., None]).view(-1, 256)",
}
TORCHAO_WEIGHTS = (
    "nvfp4.NVFP4Tensor.to_nvfp4({w}, per_tensor_scale=torch.tensor(0.003))",
    "nvfp4.NVFP4Tensor.to_nvfp4({w}, is_swizzled_scales=True)",
    "ao.Float8Tensor.from_hp({w}, granularity=ao.PerRow())",
    "ao.Float8Tensor.from_hp({w}, granularity=ao.PerTensor())",
    "ao.Float8Tensor.from_hp({w}, granularity=ao.PerTensor(), mm_config=ao_float8.Float8MMConfig(),"
    " act_quant_kwargs=ao_workflows.QuantizeTensorToFloat8Kwargs(granularity=ao.PerTensor()))",
    f"mx.MXTensor.to_mx({{w}}, {E4M3}, act_quant_kwargs=mx.QuantizeTensorToMXKwargs({E4M3}))",
)
MODELOPT_OPS = (
    "torch.ops.tensorrt.quantize_op({}, {}, 8, 4, False, True)",
    "torch.ops.tensorrt.dynamic_block_quantize_op({}, 16, {}, 4, 2, 8, 4)",
)


def _product(d, x, w, spellings=PRODUCTS):
    spelling = d.pick(*spellings)
    bias = "{bias}" in spelling and d.buffer("bias", d.random(d.width))
    return d.let(spelling.format(x=x, w=w, bias=bias))


def _keep_quantized_activations(d):
    """By default the CPU would keep 16-bit activations, and so not saturate as the source does."""
    d.program.options["activations"] = "checkpoint"


def plain(d, x, format):
    w, factor = weights.dequantized(d, format, (d.width, d.width))
    scaling = d.pick(f"* {factor}", f"* {factor}", f"/ (1 / {factor})", "* 0.125") if factor else ""
    before, after = (scaling, "") if d.maybe(0.6) else ("", scaling)
    if d.maybe(0.2):
        y = _product(d, d.let(f"{x}.float()"), d.let(f"{w} {before}"), PRODUCTS[:4:3])
        return d.let(f"({y} {after}).to({d.dtype})")
    y = _product(d, x, d.let(f"({w} {before}).to({d.dtype})"))
    if d.maybe(0.25):
        bias = f"+ {d.buffer('bias', f'torch.randn({d.width})')}" if d.maybe(0.6) else ""
        y = d.let(f"{y}.float() {after} {bias}")
        return d.let(f"{y}.to({d.dtype})")
    return d.let(f"{y} {after}")


def _call_layer(d, x, weight, wrapper="{}"):
    bias = d.random(d.width) if d.maybe(0.3) else None
    layer = d.attribute("linear", wrapper.format(f"fp4pass.QuantLinear({weight}, {bias})"))
    return d.let(f"{layer}({x})")


def quant_linear(d, x, format):
    return _call_layer(d, x, weights.quant_weight(format, (d.width, d.width)))


def fp8_activations(d, x, format):
    _keep_quantized_activations(d)
    format = format if format in SCHEMES else "fp8_channel"
    static = INPUT_SCALE if format == "fp8_tensor" else None
    extra = f", {static}, input_scheme={SCHEMES[format]!r}"
    weight = weights.quant_weight(format, (d.width, d.width), extra)
    return _call_layer(d, x, weight, "fp4pass.prepack({}, activations='checkpoint')")


def scaled_mm(d, x, format):
    _keep_quantized_activations(d)
    format = format if format in SCHEMES else "fp8_tensor"
    kinds = {"fp8_channel": "token", "fp8_block": "group"}
    kind = kinds.get(format) or d.pick("static", "static", "tensor")
    find_scale, divide = QUANTIZERS[kind].split(";")
    scale = d.let(find_scale.format(x=x, scale=kind == "static" and d.buffer("s", INPUT_SCALE)))
    codes = d.let(f"({divide.format(x=x, scale=scale)}).to({E4M3})")
    data, weight_scale, _ = weights.stored(format, (d.width, d.width))
    data, weight_scale = d.buffer("data", data), d.buffer("scale", weight_scale)
    weight_scale += {"token": ".view(1, -1)", "group": ".t()"}.get(kind, "")
    scale += ".t().contiguous().t()" if kind == "group" else ""
    bias = d.buffer("bias", d.random(d.width)) if d.maybe(0.2) else None
    operands = f"{codes}, {data}.t(), {scale}, {weight_scale}"
    return d.let(f"torch._scaled_mm({operands}, bias={bias}, out_dtype={d.dtype})")


def torchao(d, x, format):
    maker = d.pick(*TORCHAO_WEIGHTS).format(w=f"{d.random(d.width, d.width)} / 6")
    w = d.attribute("weight", f"nn.Parameter({maker}, requires_grad=False)")
    if "act_quant_kwargs" in maker:
        _keep_quantized_activations(d)
        return _product(d, x, w, PRODUCTS[:3])
    return _product(d, x, w, (*PRODUCTS[:3], "torch.mm({x}, {w}.t())", "{x} @ {w}.dequantize().T"))


def modelopt(d, x, format):
    """A calibrated model, or the ops that one exports to, which mutations can get between."""
    _keep_quantized_activations(d)
    if d.maybe(0.25):
        model = f"nn.Sequential(nn.Linear({d.width}, {d.width}, dtype={d.dtype}))"
        calibrate = f"lambda model: model({d.random(8, d.width)})"
        layer = d.attribute("linear", f"mtq.quantize({model}, mtq.FP8_DEFAULT_CFG, {calibrate})")
        return d.let(f"{layer}({x})")
    op = MODELOPT_OPS[format == "nvfp4"]
    w = d.buffer("calibrated", f"{d.random(d.width, d.width)} / 6")
    w = d.let(op.format(w, d.buffer("calibrated", "torch.tensor(0.71)")))
    if d.maybe(0.7):
        x = d.let(op.format(x, d.buffer("calibrated", "torch.tensor(4.3)")))
    return _product(d, x, w)


SOURCES = {plain: 40, quant_linear: 30, fp8_activations: 7, scaled_mm: 13, torchao: 5, modelopt: 5}
