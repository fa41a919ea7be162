"""Ways of dequantizing in plain torch, in parts that can be combined freely."""

import torch
import torch.nn.functional as F

from tests.support.helpers import random_weight
from tests.support.tracing import Module

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
INT4 = [float(code - 8) for code in range(16)]
# Evenly spaced quantiles of a normal distribution, which is how NF4 is made.
NORMAL = torch.special.ndtri(torch.linspace(0.03, 0.97, 16)).tolist()


def literal(m, code):
    return torch.tensor(m.values, device=code.device)[code.long()]


def buffer(m, code):
    return m.table[code.int()]


def embedded(m, code):
    return F.embedding(code.long(), m.table[:, None]).squeeze(-1)


def signed(m, code):
    magnitude = torch.tensor(m.values[:8], device=code.device)[(code & 7).long()]
    return torch.where(code >= 8, -magnitude, magnitude)


def arithmetic(m, code):
    exponent, mantissa = ((code >> 1) & 3).float(), (code & 1).float()
    magnitude = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2 ** (exponent - 1))
    return magnitude * (1 - 2 * (code >> 3).float())


def bitcast(m, code):
    code = code.to(torch.int16)
    return ((code & 8) << 12 | (code & 7) << 9).view(torch.float16).float() * 2.0**14


def stacked(m, data, decode):
    return decode(m, torch.stack((data & 15, data >> 4), -1).flatten(-2))


def divided(m, data, decode):
    halves = [decode(m, data % 16)[..., None], decode(m, data // 16)[..., None]]
    return torch.cat(halves, -1).reshape(*data.shape[:-1], -1)


def strided(m, data, decode):
    out = torch.empty(*data.shape[:-1], 2 * data.shape[-1], device=data.device)
    out[..., 0::2] = decode(m, data & 15)
    out[..., 1::2] = decode(m, data >> 4)
    return out


def shifted(m, data, decode):
    shifts = torch.arange(0, 8, 4, device=data.device)
    return decode(m, (data[..., None] >> shifts) & 15).flatten(-2)


def paired(m, data, decode):
    byte = torch.arange(256, device=data.device)
    return decode(m, torch.stack((byte & 15, byte >> 4), 1))[data.long()].flatten(-2)


def flipped(m, data, decode):
    return decode(m, torch.stack((data >> 4, data & 15), -1).flip(-1).flatten(-2))


def high_first(m, data, decode):
    return decode(m, torch.stack((data >> 4, data & 15), -1).flatten(-2))


def halves(m, data, decode):
    return decode(m, torch.cat((data & 15, data >> 4), -1))


def repeated(codes, scale):
    return codes * scale.repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)


def broadcast(codes, scale):
    return (codes.view(*scale.shape, -1) * scale.unsqueeze(-1)).flatten(-2)


def in_place(codes, scale):
    codes.view(-1, codes.shape[-1] // scale.shape[-1]).mul_(scale.reshape(-1, 1))
    return codes


def indexed(codes, scale):
    k = codes.shape[-1]
    return codes * scale[..., torch.arange(k, device=codes.device) // (k // scale.shape[-1])]


def tiled_instead(codes, scale):
    return codes * scale.repeat(1, codes.shape[-1] // scale.shape[-1])


DECODERS = [literal, buffer, embedded, signed, arithmetic, bitcast]
UNPACKERS = [stacked, divided, strided, shifted, paired, flipped]
SCALERS = [repeated, broadcast, in_place, indexed]
PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w),
    "matmul": lambda x, w: x @ w.T,
    "left": lambda x, w: torch.matmul(w, x.mT).mT,
    "addmm": lambda x, w: torch.addmm(x.new_ones(w.shape[0]), x.flatten(0, -2), w.t()),
    "einsum": lambda x, w: torch.einsum("...k,nk->...n", x, w),
}
GLOBALS = {  # what happens to the weight, and what to the product
    "times": (lambda m, w: w * m.factor, lambda m, y: y),
    "over": (lambda m, w: w / m.inverse, lambda m, y: y),
    "literal": (lambda m, w: w * 0.003, lambda m, y: y),
    "times after": (lambda m, w: w, lambda m, y: y * m.factor),
    "over after": (lambda m, w: w, lambda m, y: y / m.inverse),
}


def scale_values(scale):
    return torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()


def dequantize(m, data, scale):
    return m.scaler(m.unpack(m, data, m.decode), scale_values(scale))


def plain_forward(m, x):
    weight = m.edit(m, m.before(m, dequantize(m, m.data, m.scale)))
    return m.after(m, m.product(x, weight.to(x.dtype)))


def unchanged(m, weight):
    return weight


def spell(m, decode=literal, unpack=stacked, scaler=repeated, values=E2M1):
    m.decode, m.unpack, m.scaler, m.values = decode, unpack, scaler, tuple(values)
    m.register_buffer("table", torch.tensor(values))
    return m


def plain_linear(
    format="nvfp4", n=24, k=64, product="linear", factor="times", edit=unchanged, **spelling
):
    w = random_weight(format, n, k)
    scale = torch.tensor(0.37) if w.global_scale is None else w.global_scale
    m = Module(plain_forward, data=w.data, scale=w.scale, factor=scale, inverse=1 / scale)
    m.product, (m.before, m.after), m.edit = PRODUCTS[product], GLOBALS[factor], edit
    return spell(m, **spelling)
